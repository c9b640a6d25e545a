"""The reference examples as ready-made batches, shared out among the ranks."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_tcav.data.batches import extent, main_input, map_tensors
from lightning_tcav.data.reference import ExampleSet, Reference
from lightning_tcav.engine.runtime import Runtime
from lightning_tcav.errors import TCAVError


class Part(NamedTuple):
    examples: ExampleSet
    rows: Tensor
    batch: Any


class Feed:
    """Collates this rank's share once, and keeps it on the host, pinned if the device is a GPU."""

    def __init__(self, reference: Reference, batch_size: int, runtime: Runtime) -> None:
        self._runtime, ranks = runtime, runtime.ranks
        ends = [reference.size * rank // ranks.size for rank in range(ranks.size + 1)]
        self.shares = [slice(ends[rank], ends[rank + 1]) for rank in range(ranks.size)]
        share = self.shares[ranks.rank]
        self.parts: list[Part] = []
        for examples in reference.sets:
            rows = range(max(share.start, examples.start), min(share.stop, examples.rows.stop))
            # Sequences of like length share a batch, so that little is spent on padding.
            ordered = sorted(rows, key=lambda row: extent(main_input(examples.items[row - examples.start])))
            for chunk in (ordered[start : start + batch_size] for start in range(0, len(ordered), batch_size)):
                batch = collated(examples, [examples.items[row - examples.start] for row in chunk])
                if runtime.device.type == "cuda":
                    batch = map_tensors(batch, lambda t: t.pin_memory() if t.device.type == "cpu" else t)
                self.parts.append(Part(examples, torch.tensor(chunk, device=runtime.work_device), batch))
            del examples.items[2:]

    def __iter__(self) -> Iterator[Part]:
        for examples, rows, batch in self.parts:
            yield Part(examples, rows, self.place(batch))

    def place(self, batch: Any) -> Any:
        if self._runtime.edits_on_host or self._runtime.device == torch.device("cpu"):
            return self._runtime.place(map_tensors(batch, Tensor.clone))
        return self._runtime.place(map_tensors(batch, lambda t: t if t.device.type == "cpu" else t.clone()))


def collated(examples: ExampleSet, items: list[Any]) -> Any:
    try:
        return examples.collate([dict(item) if type(item) is dict else item for item in items])
    except Exception as error:
        raise TCAVError(
            f"{examples.owner} cannot be collated ({type(error).__name__}: {error}). Make its items like the "
            "validation set's. Inputs of unequal length need a validation DataLoader whose collate_fn pads."
        ) from error
