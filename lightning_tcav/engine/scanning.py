"""Running a model over any data, in order and batch by batch, for the questions that need no CAVs fitted."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import TypeVar, cast

import numpy as np
from torch import nn

from lightning_tcav.data import loaders
from lightning_tcav.data.fields import Batch, copy_of
from lightning_tcav.data.forms import Form, completed, lacks_labels
from lightning_tcav.data.layout import Rows
from lightning_tcav.data.reference import Chunk
from lightning_tcav.devices import host_by_default
from lightning_tcav.engine.offline import device_of, owned_loader, plan_for, progress_bar
from lightning_tcav.engine.options import Options
from lightning_tcav.engine.passes import run_passes
from lightning_tcav.engine.plan import EvaluationPlan
from lightning_tcav.model.isolation import private_randomness
from lightning_tcav.model.probe import Probe

T = TypeVar("T")


@dataclass(frozen=True)
class Scan:
    plan: EvaluationPlan
    probe: Probe
    loader: object
    chunks: Iterator[Chunk]  # With each example's position for its id. They can be read once.
    has_labels: bool

    @cached_property
    def order(self) -> Rows | None:
        """The dataset index at each position, if the data has indices."""
        return loaders.fixed_order(self.loader)

    def indices(self, count: int) -> Rows:
        """Of the first `count` examples: in the dataset or, if there are none, in the stream."""
        return np.arange(count) if self.order is None else self.order[:count]

    def map(self, batch: Batch, compute: Callable[[Batch], T]) -> list[tuple[T, int]]:
        """`compute` on parts of a batch that fit in memory, each with how many of its first rows are real."""
        size, found = self.plan.layout.size_of(batch), list[tuple[T, int]]()

        def keep(outcome: T, ids: Rows) -> None:
            found.append((outcome, int((ids >= 0).sum())))

        chunks, everyone = [Chunk(batch, np.arange(size))], np.ones(size, dtype=bool)
        run_passes(
            self.plan, chunks, everyone, self.plan.budget.forward_batch_size, lambda part, _: compute(part), keep
        )
        return found


@contextmanager
def scanning(
    model: nn.Module, data: object, options: Options, form: Form | None = None, progress: bool = False
) -> Iterator[Scan]:
    """The model is left as it was. With a `form`, the data need have no labels."""
    with host_by_default(), private_randomness(options.seed, device_of(model)):
        owned = owned_loader(data)
        loader = owned.loader
        if loaders.is_indexed(loader) and loader.batch_size:  # A training loader may shuffle, or drop its last batch.
            loader = loaders.in_order(loader, loader.batch_size)
        batches = map(copy_of, islice(cast(Iterable[Batch], loader), owned.max_batches))
        first = list(islice(batches, 1))
        has_labels = not (first and lacks_labels(first[0], form))
        if form and not has_labels:
            first, batches = [completed(first[0], form)], (completed(batch, form) for batch in batches)  # type: ignore[assignment]
        plan = plan_for(model, owned._replace(loader=loader if has_labels else first), options, next(iter(first), None))
        total = len(loaders.population(loader)) if loaders.is_indexed(loader) else None
        with plan.probing() as probe, progress_bar("Running the model", total, progress) as bar:
            yield Scan(plan, probe, loader, numbered(plan, chain(first, batches), bar.update), has_labels)


def numbered(
    plan: EvaluationPlan, batches: Iterable[Batch], progress: Callable[[int], object] = lambda _: None
) -> Iterator[Chunk]:
    start = 0
    for batch in batches:
        size = plan.layout.size_of(batch)
        yield Chunk(batch, np.arange(start, start + size))
        start += size
        progress(size)
