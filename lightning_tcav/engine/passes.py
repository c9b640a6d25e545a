"""Turning stored examples into batches of the right size, and passing them through the model on every rank."""

from collections.abc import Callable, Hashable, Iterable, Iterator

import numpy as np

from lightning_tcav.data.fields import Batch
from lightning_tcav.data.layout import Rows
from lightning_tcav.data.reference import Chunk
from lightning_tcav.engine.plan import EvaluationPlan
from lightning_tcav.engine.selection import Chosen

_MAX_FORMS = 64  # Of batches that are waiting to be filled.


def run_passes(
    plan: EvaluationPlan, chunks: Iterable[Chunk], wanted: Chosen, work: Callable[[Batch, Rows], None]
) -> None:
    """Call `work(batch, ids)` until each wanted example has been in one batch on the host. Other examples have the id -1.

    A model's pass may be a collective, as under FSDP or with CLIP's gathered features. So all ranks make equally
    many, of equal sizes, and a rank that has run out repeats examples. A failure on one rank stops all.
    """
    ranks, layout = plan.runtime.ranks, plan.layout
    waiting = regrouped(plan, chunks, wanted)
    while True:
        with ranks.together():
            chunk = next(waiting, None)
        size = max(ranks.gather(len(chunk.ids) if chunk else 0))
        if not size:
            return
        with ranks.together():
            batch, ids = chunk or Chunk(plan.pair, np.full(2, -1))
            if len(ids) != size and layout.is_divisible:
                rows = np.arange(size).clip(max=len(ids) - 1)
                batch, ids = layout.take(batch, rows), np.where(rows == np.arange(size), ids[rows], -1)
            work(batch, ids)


def regrouped(plan: EvaluationPlan, chunks: Iterable[Chunk], wanted: Chosen) -> Iterator[Chunk]:
    layout = plan.layout
    unfilled: dict[Hashable, list[Chunk]] = {}

    def joined(form: Hashable) -> Chunk:
        batches, ids = zip(*unfilled.pop(form), strict=True)
        return Chunk(layout.join(batches), np.concatenate(ids))

    for batch, ids in chunks:
        is_wanted = (ids >= 0) & wanted[ids]
        if not layout.is_divisible:
            yield from [Chunk(batch, np.where(is_wanted, ids, -1))] if is_wanted.any() else []
            continue
        rows, form = np.flatnonzero(is_wanted), layout.form_of(batch)
        while len(rows):
            room = plan.batch_size - sum(len(part.ids) for part in unfilled.setdefault(form, []))
            taken, rows = rows[:room], rows[room:]
            unfilled[form].append(Chunk(batch if len(taken) == len(ids) else layout.take(batch, taken), ids[taken]))
            if len(taken) == room or not plan.can_join_batches:
                yield joined(form)
        if len(unfilled) > _MAX_FORMS:
            yield joined(next(iter(unfilled)))
    yield from map(joined, list(unfilled))
