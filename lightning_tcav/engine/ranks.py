"""The processes that share an evaluation, over the process group that Lightning's strategy set up."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor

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

    def add_up(self, tensors: Iterable[Tensor]) -> None:
        if self.size > 1:
            for tensor in tensors:
                dist.all_reduce(tensor)

    def broadcast(self, tensor: Tensor, source: int) -> None:
        if self.size > 1 and tensor.numel():
            dist.broadcast(tensor, source)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Make a failure on one rank a failure on all, so that none waits at the next collective.

        The block itself must hold no collective.
        """
        try:
            yield
        except Exception as error:
            self.gather(f"{type(error).__name__}: {error}")
            raise
        for rank, failure in enumerate(self.gather("")):
            if failure:
                raise RuntimeError(f"rank {rank} failed with {failure}")
