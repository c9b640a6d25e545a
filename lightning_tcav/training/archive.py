"""The callback's history, on its way into checkpoints and out of spawned processes."""

import contextlib
import multiprocessing
import os
import pickle
import shutil
import tempfile
import uuid
import weakref
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import cast

from lightning_tcav.errors import TCAVError
from lightning_tcav.results import history, storage
from lightning_tcav.results.result import COLUMNS, TCAVResult

STATE_VERSION = 2  # As version 1, but its results may have format version 2.


class Archive:
    def __init__(self) -> None:
        self._results: list[TCAVResult] = []
        self._packed: list[bytes] = []  # Each result is compressed once, not at every checkpoint.
        self._mailbox = Path(tempfile.gettempdir()) / f"lightning-tcav-{uuid.uuid4().hex}"
        weakref.finalize(self, shutil.rmtree, self._mailbox, ignore_errors=True)

    @property
    def results(self) -> list[TCAVResult]:
        with contextlib.suppress(FileNotFoundError):
            # Only our own child process can have written this: the name is random and the folder private.
            self._results, self._packed = pickle.loads((self._mailbox / str(os.getpid())).read_bytes())
            shutil.rmtree(self._mailbox)
        return self._results

    def append(self, result: TCAVResult) -> None:
        history.extend(self._results, result)

    def send_to_parent(self) -> None:
        """A spawned process works on a copy of the callback, which Lightning does not send back."""
        self._mailbox.mkdir(mode=0o700, exist_ok=True)
        addressee = getattr(multiprocessing.parent_process(), "pid", None)  # So that no sibling collects it.
        storage.write_atomically(self._mailbox / str(addressee), pickle.dumps((self._results, self._packed)))

    def state(self) -> dict[str, object]:
        """Plain data, which `torch.load(weights_only=True)` reads: each result as compressed JSON."""
        for result in self.results[len(self._packed) :]:
            self._packed.append(zlib.compress(storage.dumps(result.tables_only().tables, result.provenance).encode()))
        return {"version": STATE_VERSION, "history": list(self._packed)}

    def restore(self, state: Mapping[str, object]) -> None:
        if state.get("version") not in range(1, STATE_VERSION + 1):
            raise TCAVError(
                f"The checkpoint's TCAV state has version {state.get('version')!r}, and this release reads up to "
                f"{STATE_VERSION}. Upgrade lightning-tcav."
            )
        self._packed = list(cast(list[bytes], state["history"]))
        self._results = [
            TCAVResult(*storage.loads(zlib.decompress(packed), "The checkpoint's TCAV history", COLUMNS))
            for packed in self._packed
        ]
