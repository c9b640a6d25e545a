"""What is kept from the batches of one validation: a line for every example, and the examples that are chosen."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_tcav.data import loaders
from lightning_tcav.data.fields import Batch
from lightning_tcav.data.fingerprint import SKETCH_SIZE, Fingerprint, fingerprint, hashes, sketches, with_labels
from lightning_tcav.data.layout import Rows
from lightning_tcav.data.reference import Chunk
from lightning_tcav.data.validation import ValidationData
from lightning_tcav.engine import selection
from lightning_tcav.engine.plan import EvaluationPlan, read_labels
from lightning_tcav.engine.selection import Chosen
from lightning_tcav.engine.store import BatchStore
from lightning_tcav.errors import TCAVError
from lightning_tcav.model.lineage import StepRecorder
from lightning_tcav.model.readers import StepReader
from lightning_tcav.model.route import find_route
from lightning_tcav.stats.states import Records

AUTO_BYTES = 2**28  # With max_per_class="auto", the scored examples' inputs take no more than this.


class Lines(NamedTuple):
    """A row for each example."""

    hashes: Tensor
    indices: Tensor  # In the dataset or, if there are none, in this rank's stream.
    ranks: Tensor
    labels: Tensor
    sketches: Tensor


@dataclass(frozen=True)
class ValidationSample:
    """A whole validation, over all ranks. Examples are known by their row in `lines`."""

    data: ValidationData
    lines: Lines
    pool: Rows
    scored: Chosen
    store: BatchStore
    row_of: Rows  # For each id in the store. It is -1 where another rank sees to the example.

    @property
    def fingerprint(self) -> Fingerprint:
        return fingerprint(self.lines.sketches.sum(0))

    def chunks(self) -> Iterator[Chunk]:
        """This rank's batches, with rows for ids."""
        for batch, ids in self.store:
            yield Chunk(batch, np.where(ids >= 0, self.row_of[ids], -1))


class Collector:
    """Takes each batch of one validation. `add` is local, and `finish` is a collective."""

    def __init__(self, plan: EvaluationPlan, data: ValidationData) -> None:
        self.plan, self._data = plan, data
        self._order = loaders.fixed_order(data.loader) if "examples" in plan.options.audits else None
        counts = torch.empty(0, dtype=torch.int64)
        labels, sums = torch.empty(0, plan.task.label_width), torch.empty(0, SKETCH_SIZE, dtype=torch.float64)
        self._ledger = Records(**Lines(counts, counts, counts, labels, sums)._asdict())
        self._store = BatchStore(plan.layout)
        self._batches = self._position = self._counted = 0

    def add(self, batch: Batch, placed: Batch | None = None, record: StepRecorder | None = None) -> None:
        """Note a batch as the loader gave it. It must be a copy of our own.

        Args:
            placed: The batch after the user's transfer hooks, if there are any and it is at hand.
            record: A recording of the user's step on it, if one was made.
        """
        plan, size = self.plan, self.plan.layout.size_of(batch)
        positions = np.arange(self._position, self._position + size)
        counted = self._data.counted(self._position, size, self._batches)
        self._batches, self._position = self._batches + 1, self._position + size
        labels = self._labels(batch, placed, record, size)
        sketch = sketches(batch, plan.layout)
        lines = Lines(
            hashes(batch, plan.layout),
            torch.from_numpy(positions if self._order is None else self._order[positions]),
            torch.full((size,), plan.runtime.ranks.rank),
            labels,
            sketch if plan.task.kind == "regression" else with_labels(sketch, labels),
        )
        self._ledger.update(**{name: column[counted] for name, column in lines._asdict().items()})
        if counted.any():
            self._store.add(Chunk(batch, np.where(counted, self._counted + counted.cumsum() - 1, -1)))
            self._counted += int(counted.sum())
        if self._store.is_due_for_pruning:
            own = Lines(**self._ledger.compute())
            pool, chosen = self._choose(selection.keys_of(own.hashes.numpy(), plan.options.seed), own)
            chosen[pool] = True
            self._store.prune(chosen)

    def finish(self) -> ValidationSample:
        plan, ranks = self.plan, self.plan.runtime.ranks
        if ranks.size > 1:
            ranks.merge(self._ledger.to(plan.runtime.work_device))
        lines = Lines(**self._ledger.compute())
        if not len(lines.hashes):
            raise TCAVError("The validation data is empty. Give it at least one example.")
        plan.task.check(lines.labels)
        rows_by_rank = [np.flatnonzero(lines.ranks.numpy() == rank) for rank in range(ranks.size)]
        keys_by_rank = [selection.keys_of(lines.hashes.numpy()[rows], plan.options.seed) for rows in rows_by_rank]
        keys, row_of = np.concatenate(keys_by_rank), rows_by_rank[ranks.rank]
        if ranks.size > 1 and all(np.array_equal(np.sort(own), np.sort(keys_by_rank[0])) for own in keys_by_rank):
            # Every rank has validated the same examples. They count once, and the ranks take turns at them.
            keys, lines = keys_by_rank[0], Lines(*(column[rows_by_rank[0]] for column in lines))
            places = keys_by_rank[ranks.rank].argsort().argsort()
            row_of = np.where(places % ranks.size == ranks.rank, keys.argsort()[places], -1)
        pool, scored = self._choose(keys, lines)
        if not (scored.any() or plan.task.explicit):
            raise TCAVError("No validation example has a label that counts. Check the labels and `targets`.")
        return ValidationSample(self._data, lines, pool, scored, self._store, row_of)

    def _choose(self, keys: selection.Keys, lines: Lines) -> tuple[Rows, Chosen]:
        """The pool, and the examples to score."""
        plan, cap = self.plan, self.plan.options.max_per_class
        if plan.task.kind == "regression":
            examples, targets = np.arange(len(keys)), np.zeros(len(keys), dtype=np.int64)
        else:
            examples, targets = (part.numpy() for part in plan.task.memberships(lines.labels))
        if cap == "auto":
            scored = selection.lowest_per_stratum(keys, examples, targets, None, AUTO_BYTES // plan.example_bytes)
        else:
            scored = selection.lowest_per_stratum(keys, examples, targets, cap)
        return selection.lowest(keys, 0 if plan.reference.pool else selection.POOL_SIZE), scored

    def _labels(self, batch: Batch, placed: Batch | None, record: StepRecorder | None, size: int) -> Tensor:
        plan, reading = self.plan, self.plan.reading
        if record and isinstance(plan.reader, StepReader) and reading.labels_need_a_pass:
            sighting = find_route(record, plan.options.head)
            return reading.as_labels(sighting.labels if sighting else None, size)
        if not reading.labels_need_a_pass and (placed is not None or not plan.runtime.has_transfer_hooks):
            return read_labels(reading, batch if placed is None else placed, size)
        with plan.probing() as probe:
            placed = plan.runtime.place(batch)
            if reading.labels_need_a_pass:
                return reading.as_labels(probe.labels(placed), size)
            return read_labels(reading, placed, size)
