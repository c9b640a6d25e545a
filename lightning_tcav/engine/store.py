"""Holding validation batches on the host until the validation ends."""

import pickle
import tempfile
import weakref
from collections.abc import Iterator
from functools import cached_property
from typing import IO

import numpy as np

from lightning_tcav.data.fields import bytes_of
from lightning_tcav.data.layout import BatchLayout
from lightning_tcav.data.reference import Chunk
from lightning_tcav.engine.selection import Chosen

MAX_BYTES = 2**30  # Past this, chosen examples wait in a temporary file.
_PRUNE_EVERY_BYTES = 2**26


class BatchStore:
    def __init__(self, layout: BatchLayout) -> None:
        self._layout = layout
        self._chunks: list[Chunk] = []
        self._new_bytes = 0
        self._spilled = 0

    @property
    def is_due_for_pruning(self) -> bool:
        return self._new_bytes >= _PRUNE_EVERY_BYTES

    def add(self, chunk: Chunk) -> None:
        self._chunks.append(chunk)
        self._new_bytes += bytes_of(chunk.batch)

    def prune(self, chosen: Chosen) -> None:
        """Drop the examples whose ids are not `chosen`, as far as their batches can be divided."""
        waiting, self._chunks, self._new_bytes = self._chunks[::-1], [], 0
        while waiting:  # One at a time, so that no more than one is ever held twice.
            batch, ids = waiting.pop()
            rows = np.flatnonzero((ids >= 0) & chosen[ids])
            if len(rows) == len(ids) or (len(rows) and not self._layout.is_divisible):
                self._chunks.append(Chunk(batch, ids))
            elif len(rows):
                self._chunks.append(Chunk(self._layout.take(batch, rows), ids[rows]))
        if sum(bytes_of(chunk.batch) for chunk in self._chunks) > MAX_BYTES:
            for chunk in self._chunks:
                pickle.dump(chunk, self._file)
            self._chunks, self._spilled = [], self._spilled + len(self._chunks)

    def __iter__(self) -> Iterator[Chunk]:
        if self._spilled:
            self._file.seek(0)
        for _ in range(self._spilled):
            yield pickle.load(self._file)  # Only we can have written it: the file has no name.
        yield from self._chunks

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file
