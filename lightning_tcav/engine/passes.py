"""Turning stored examples into batches of the right size, and passing them through the model on every rank."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import chain
from typing import TypeVar

import numpy as np
import torch

from lightning_tcav.data.fields import Batch
from lightning_tcav.data.layout import Rows
from lightning_tcav.data.reference import Chunk
from lightning_tcav.engine.plan import EvaluationPlan
from lightning_tcav.engine.selection import Chosen

_MAX_FORMS = 64  # Of batches that are waiting to be filled.
T = TypeVar("T")


def run_passes(
    plan: EvaluationPlan,
    chunks: Iterable[Chunk],
    wanted: Chosen,
    batch_size: int,
    compute: Callable[[Batch, Rows], T],
    keep: Callable[[T, Rows], None],
    merge: Callable[[int], None] = lambda _: None,
) -> int:
    """Call `keep(compute(batch, ids), ids)` until each wanted example has been in one batch. Others have the id -1.

    A model's pass may be a collective, as under FSDP or with CLIP's gathered features. So all ranks make equally
    many, of equal sizes, and a rank that has run out repeats examples. A failure on one rank stops all.

    If a batch proves too large, all go on with batches of half the size. Returns the size that fitted.

    Args:
        merge: Called after each `keep` that succeeded on all ranks, with the size of all ranks' batches together.
            Unlike `keep`, it may be a collective.
    """
    ranks, layout = plan.runtime.ranks, plan.layout
    waiting = regrouped(plan, chunks, wanted, batch_size)
    while True:
        with ranks.together() as sizes:
            chunk = next(waiting, None)
            sizes.append(len(chunk.ids) if chunk else 0)
        size = max(sizes)
        if not size:
            return batch_size
        with ranks.together() as fitted:
            # A model that calls `squeeze()` would lose the batch axis of a single example.
            batch = layout.filled(chunk.batch if chunk else plan.filler, max(size, min(2, batch_size)))
            ids = np.full(layout.size_of(batch), -1)
            ids[: len(chunk.ids) if chunk else 0] = chunk.ids if chunk else ()
            outcome = _unless_too_large(plan, compute, batch, ids)
            fitted.append(bool(outcome))
        if all(fitted):
            with ranks.together():
                keep(outcome.pop(), ids)
            merge(size * ranks.size)
        else:
            batch_size = len(ids) // 2
            waiting = regrouped(plan, chain([chunk] if chunk else [], waiting), wanted, batch_size)


def regrouped(plan: EvaluationPlan, chunks: Iterable[Chunk], wanted: Chosen, batch_size: int) -> Iterator[Chunk]:
    """The wanted examples, in batches of `batch_size` as far as their forms allow."""
    layout = plan.layout
    unfilled: dict[Hashable, list[Chunk]] = {}

    def joined(form: Hashable) -> Chunk:
        batches, ids = zip(*unfilled.pop(form), strict=True)
        return Chunk(layout.join(batches), np.concatenate(ids))

    for batch, ids in chunks:
        is_wanted = (ids >= 0) & wanted[ids]
        if not is_wanted.any():
            continue
        if not layout.is_divisible:
            yield Chunk(batch, np.where(is_wanted, ids, -1))
            continue
        rows, form = np.flatnonzero(is_wanted), layout.form_of(batch)
        while len(rows):
            room = batch_size - sum(len(part.ids) for part in unfilled.setdefault(form, []))
            taken, rows = rows[:room], rows[room:]
            unfilled[form].append(Chunk(batch if len(taken) == len(ids) else layout.take(batch, taken), ids[taken]))
            if len(taken) == room or not plan.can_join_batches:
                yield joined(form)
        if len(unfilled) > _MAX_FORMS:
            yield joined(next(iter(unfilled)))
    yield from map(joined, list(unfilled))


def _unless_too_large(plan: EvaluationPlan, compute: Callable[[Batch, Rows], T], batch: Batch, ids: Rows) -> list[T]:
    """A batch may not fit in memory, or be larger than any that the user's code has had to handle."""
    try:
        return [compute(batch, ids)]
    except Exception as error:
        known_to_work = 1 if isinstance(error, torch.OutOfMemoryError) else max(plan.budget.loader_batch_size, 2)
        if not plan.layout.is_divisible or len(ids) <= known_to_work:
            raise
        return []
