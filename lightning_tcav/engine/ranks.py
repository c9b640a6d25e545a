"""The processes that share an evaluation, over the process group that Lightning's strategy set up."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeVar, cast

import torch.distributed as dist
from torchmetrics import Metric

from lightning_tcav.errors import TCAVError

T = TypeVar("T")


class _Outcome(NamedTuple):
    """How one rank's part of a `together` block ended."""

    numbers: list[int]
    failure: str = ""
    kind: type[Exception] = RuntimeError


@dataclass(frozen=True)
class Ranks:
    """Every method is a collective: all ranks must call it, in the same order."""

    rank: int = 0
    size: int = 1

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def first(self, value: T | None) -> T | None:
        """The value of the first rank that has one."""
        holders = self.gather(value is not None)
        if self.size == 1 or not any(holders):
            return value
        parcel = [value]
        dist.broadcast_object_list(parcel, holders.index(True))
        return cast(T, parcel[0])

    def merge(self, metric: Metric) -> None:
        """Have torchmetrics merge a metric's state. `tcav()` is one rank alone, even inside a process group."""
        metric.sync(distributed_available=lambda: self.size > 1)

    @contextmanager
    def together(self) -> Iterator[list[int]]:
        """Make a failure on one rank a failure on all, so that none waits at the next collective.

        Yields a list for numbers to share in the same exchange. After the block, it holds those of all ranks.
        """
        numbers: list[int] = []
        try:
            yield numbers
        except Exception as error:
            kind = type(error) if isinstance(error, TCAVError) else RuntimeError
            self.gather(_Outcome([], f"{type(error).__name__}: {error}", kind))
            raise
        outcomes = self.gather(_Outcome(numbers))
        for rank, outcome in enumerate(outcomes):
            if outcome.failure:
                raise outcome.kind(f"rank {rank} failed with {outcome.failure}")
        numbers[:] = [number for outcome in outcomes for number in outcome.numbers]
