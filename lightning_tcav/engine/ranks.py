"""The processes that share an evaluation, over the process group that Lightning's strategy set up."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar, cast

import torch.distributed as dist
from torchmetrics import Metric

from lightning_tcav.errors import TCAVError

T = TypeVar("T")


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
    def together(self) -> Iterator[None]:
        """Make a failure on one rank a failure on all, so that none waits at the next collective."""
        try:
            yield
        except Exception as error:
            self.gather(
                (type(error) if isinstance(error, TCAVError) else RuntimeError, f"{type(error).__name__}: {error}")
            )
            raise
        for rank, (kind, failure) in enumerate(self.gather((RuntimeError, ""))):
            if failure:
                raise kind(f"rank {rank} failed with {failure}")
