"""Reading a user's dataset without leaving a trace on it.

Indexing a dataset can advance its generators, fill its caches, or open a file that its workers would then
share. So the reading happens in a forked worker process, which is thrown away.
"""

import os
import pickle
import stat
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import cast

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_tcav.data.fields import Item, copy_of
from lightning_tcav.data.objects import independent_copy
from lightning_tcav.errors import TCAVError

_ITEMS_PER_MESSAGE = 32
_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class Reading:
    """What to read.

    Attributes:
        dataset: Anything that can be indexed or, if `indices` is `None`, iterated.
        prepare: Applied to each item where it is read, since a transform may have state too.
        worker_init: The `worker_init_fn` of the dataset's own loader.
    """

    dataset: object
    indices: Sequence[int] | None = None
    prepare: Callable[[Item], Item] | None = None
    worker_init: Callable[[int], None] | None = None


def read_apart(reading: Reading, owner: str, limit: Callable[[Item], int]) -> list[Item]:
    """The items of `reading`, at most `limit(first_item)` of them. `owner` names them in errors.

    Where there is no safe fork, or the worker fails, as it does on a dataset of GPU tensors, a copy of the
    dataset is read in its place.
    """
    worker_failure = None
    if sys.platform == "linux":
        try:
            return _take(_read_in_worker(reading), limit)
        except Exception as error:
            worker_failure = error
    try:
        twin = replace(reading, dataset=independent_copy(reading.dataset), prepare=independent_copy(reading.prepare))
    except Exception as error:
        raise TCAVError(
            f"{owner} cannot be read without changing it ({worker_failure or error}). "
            "Read the examples yourself, and pass them as a list or a tensor."
        ) from error
    return read_here(twin, limit)


def read_here(reading: Reading, limit: Callable[[Item], int]) -> list[Item]:
    """Like `read_apart`, for data that reading cannot change."""
    if reading.indices is None:
        items = iter(cast(Iterable[Item], reading.dataset))
    else:
        items = (cast(Sequence[Item], reading.dataset)[index] for index in reading.indices)
    return _take(map(reading.prepare, items) if reading.prepare else items, limit)


def _take(items: Iterable[Item], limit: Callable[[Item], int]) -> list[Item]:
    items = iter(items)
    first = list(islice(items, 1))
    return list(islice(chain(first, items), limit(first[0]))) if first else []


def _read_in_worker(reading: Reading) -> Iterable[Item]:
    dataset = reading.dataset
    if reading.indices is None and not isinstance(dataset, IterableDataset):
        dataset = _Stream(cast(Iterable[Item], dataset))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About the number of workers, which the user did not choose.
        messages = iter(
            DataLoader(
                cast(Dataset[Item], dataset),
                batch_size=_ITEMS_PER_MESSAGE,
                sampler=reading.indices,
                num_workers=1,
                collate_fn=partial(_pack, reading.prepare),
                worker_init_fn=partial(_start_worker, _open_descriptors(), reading.worker_init),
                multiprocessing_context="fork",
                generator=torch.Generator().manual_seed(torch.initial_seed()),
                timeout=_TIMEOUT_SECONDS,
            )
        )
    return (item for message in messages for item in pickle.loads(message))


class _Stream(IterableDataset[Item]):
    def __init__(self, items: Iterable[Item]) -> None:
        self.items = items

    def __iter__(self) -> Iterator[Item]:
        return iter(self.items)


def _pack(prepare: Callable[[Item], Item] | None, items: list[Item]) -> bytes:
    """Bytes, since tensors would each take a file descriptor. Copies, since a view pickles its whole storage."""
    return pickle.dumps([copy_of(prepare(item) if prepare else item) for item in items])


def _open_descriptors() -> dict[int, os.stat_result]:
    found = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # One of them was the listing's own.
            found[descriptor] = os.fstat(descriptor)
    return found


def _start_worker(inherited: dict[int, os.stat_result], users_init: Callable[[int], None] | None, worker: int) -> None:
    """A fork shares its parent's file positions and connections. Take positions of our own, and hang up."""
    import fcntl  # Not on Windows.

    for descriptor, before in inherited.items():
        with suppress(OSError):
            if descriptor <= 2 or not os.path.samestat(before, os.fstat(descriptor)):
                continue
            if stat.S_ISREG(before.st_mode):
                own = os.open(f"/proc/self/fd/{descriptor}", fcntl.fcntl(descriptor, fcntl.F_GETFL))
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            elif stat.S_ISSOCK(before.st_mode) or stat.S_ISFIFO(before.st_mode):
                own = os.open(os.devnull, os.O_RDWR)
            else:
                continue
            os.dup2(own, descriptor)
            os.close(own)
    if users_init:
        users_init(worker)
