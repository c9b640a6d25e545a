"""What is kept from the batches of one validation: a line for every example, and the examples that are chosen."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_tcav.data import loaders
from lightning_tcav.data.columns import MAX_CATEGORIES, Amounts, amounts_of, is_categorical
from lightning_tcav.data.fields import Batch, plain
from lightning_tcav.data.fingerprint import SKETCH_SIZE, Fingerprint, fingerprint, hashes, sketches, with_labels
from lightning_tcav.data.layout import Rows
from lightning_tcav.data.reference import Chunk
from lightning_tcav.data.validation import ValidationData
from lightning_tcav.devices import CPU, host_by_default
from lightning_tcav.engine import selection
from lightning_tcav.engine.plan import EvaluationPlan, labels_of, read_labels
from lightning_tcav.engine.selection import Chosen
from lightning_tcav.engine.store import BatchStore
from lightning_tcav.errors import TCAVError
from lightning_tcav.model.lineage import StepRecorder
from lightning_tcav.model.readers import StepReader
from lightning_tcav.model.route import find_route
from lightning_tcav.model.task import Task
from lightning_tcav.stats.states import Records


@dataclass
class Delivery:
    """What is seen of one batch on its way through a validation, filled in as it goes."""

    batch: Batch | None = None  # Our own copy of it, as the loader gave it.
    placed: Batch | None = None  # After the user's transfer hooks, if there are any.
    record: StepRecorder | None = None  # Of the user's step, if it had something to tell us.
    outputs: Tensor | None = None  # As the user's step made them.


class Choice(NamedTuple):
    pool: Rows  # A uniform draw.
    rare: Rows  # More examples, for the columns' values that the pool has too few of.
    scored: Chosen
    edited: Chosen
    bystanders: Rows  # Some that have a label, but none of the targets.


class Lines(NamedTuple):
    """A row for each example."""

    hashes: Tensor
    indices: Tensor  # In the dataset or, if there are none, in this rank's stream.
    ranks: Tensor
    labels: Tensor
    sketches: Tensor
    annotations: Tensor  # The concepts' columns and groups.


@dataclass(frozen=True)
class ValidationSample:
    """A whole validation, over all ranks. Examples are known by their row in `lines`."""

    data: ValidationData
    task: Task
    lines: Lines
    outputs: Tensor  # A row for each line, if the plan needs all outputs.
    keys: selection.Keys
    columns: Mapping[str, list[Amounts]]  # The concepts in each column.
    pool: Rows
    rare: Rows
    scored: Chosen
    edited: Chosen
    bystanders: Rows
    store: BatchStore
    row_of: Rows  # For each id in the store. It is -1 where another rank sees to the example.

    @property
    def fingerprint(self) -> Fingerprint:
        return fingerprint(self.lines.sketches.sum(0))

    def at_most(self, total: int) -> Chosen:
        """About `total` of the scored examples, spread evenly over the targets."""
        examples, targets = _memberships(self.task, self.lines.labels)
        is_scored = self.scored[examples]
        return selection.lowest_per_stratum(self.keys, examples[is_scored], targets[is_scored], None, total)

    def with_bystanders(self, examples: Chosen) -> Chosen:
        chosen = examples.copy()
        chosen[self.bystanders] = True
        return chosen

    def sampling_weights(self, chosen: Chosen) -> np.ndarray:
        """How many validation examples each chosen one stands for, so that the classes keep their true mix."""
        examples, targets = _memberships(self.task, self.lines.labels)
        strata = self.task.has_label(self.lines.labels).long().numpy()  # 1 is left for the bystanders.
        strata[examples] = 2 + (targets if self.task.has_one_class_each else 0)
        return (np.bincount(strata) / np.bincount(strata, chosen).clip(min=1))[strata]

    def groups(self, position: int | None) -> Rows:
        """Group numbers from the annotation at `position`. Without one, only repeats of an example belong together."""
        codes = self.lines.hashes.numpy() if position is None else self.lines.annotations[:, position].numpy()
        numbers = np.unique(codes, return_inverse=True, equal_nan=False)[1]
        # Numbered by key, which unlike an id or the order of arrival is the same in every run.
        return pd.factorize(numbers[self.keys.argsort()])[0][self.keys.argsort().argsort()]

    def chunks(self) -> Iterator[Chunk]:
        """This rank's batches, with rows for ids."""
        for batch, ids in self.store:
            yield Chunk(batch, np.where(ids >= 0, self.row_of[ids], -1))


class Collector:
    """Takes each batch of one validation. `add` is local, and `finish` is a collective."""

    @host_by_default()
    def __init__(self, plan: EvaluationPlan, data: ValidationData) -> None:
        self.plan, self._data = plan, data
        needs_indices = "examples" in plan.options.audits or plan.annotations.sequences
        self._order = loaders.fixed_order(data.loader) if needs_indices else None
        self._words: dict[float, str] = {}  # The text behind each code in the annotations.
        counts = torch.empty(0, dtype=torch.int64)
        labels, sums = torch.empty(0, plan.task.label_width), torch.empty(0, SKETCH_SIZE, dtype=torch.float64)
        annotations = torch.empty(0, len(plan.annotations.sources), dtype=torch.float64)
        outputs = torch.empty(0, plan.task.output_width if plan.needs_all_outputs else 0)
        self._ledger = Records(CPU, **Lines(counts, counts, counts, labels, sums, annotations)._asdict())
        # Apart, so that they can stay on the device until the end.
        self._outputs = Records(plan.runtime.work_device if plan.needs_all_outputs else CPU, outputs=outputs)
        self._store = BatchStore(plan.layout)
        self._batches = self._position = self._counted = 0

    @host_by_default()
    def add(self, delivery: Delivery) -> None:
        batch = delivery.batch
        plan, size = self.plan, self.plan.layout.size_of(batch)
        positions = np.arange(self._position, self._position + size)
        counted = self._data.counted(self._position, size, self._batches)
        self._batches, self._position = self._batches + 1, self._position + size
        indices = positions if self._order is None else self._order[positions]
        labels, outputs = self._observe(delivery, size)
        sketch = sketches(batch, plan.layout)
        lines = Lines(
            hashes(batch, plan.layout),
            torch.from_numpy(indices),
            torch.full((size,), plan.runtime.ranks.rank),
            labels,
            sketch if plan.task.kind == "regression" else with_labels(sketch, labels),
            torch.from_numpy(plan.annotations.read(batch, indices, self._words)),
        )
        self._ledger.update(**{name: column[counted] for name, column in lines._asdict().items()})
        self._outputs.update(outputs=outputs if counted.all() else outputs[torch.from_numpy(counted)])
        if counted.any():
            self._store.add(Chunk(batch, np.where(counted, self._counted + counted.cumsum() - 1, -1)))
            self._counted += int(counted.sum())
        if self._store.is_due_for_pruning:
            own = Lines(**self._ledger.columns())
            pool, rare, scored, edited, bystanders = self._choose(
                selection.keys_of(own.hashes.numpy(), plan.options.seed), own
            )
            chosen = scored | edited
            chosen[np.concatenate([pool, rare, bystanders])] = True
            self._store.prune(chosen)

    @host_by_default()
    def finish(self) -> ValidationSample:
        plan, ranks = self.plan, self.plan.runtime.ranks
        if ranks.size > 1:
            ranks.merge(self._ledger.to(plan.runtime.work_device, non_blocking=True))
        if plan.needs_all_outputs:
            ranks.merge(self._outputs)
        lines, outputs = Lines(**self._ledger.columns()), self._outputs.columns()["outputs"]
        if not len(lines.hashes):
            raise TCAVError("The validation data is empty. Give it at least one example.")
        task, words = plan.task.settled(lines.labels), dict(ChainMap(*ranks.gather(self._words)))
        rows_by_rank = [np.flatnonzero(lines.ranks.numpy() == rank) for rank in range(ranks.size)]
        keys_by_rank = [selection.keys_of(lines.hashes.numpy()[rows], plan.options.seed) for rows in rows_by_rank]
        keys, row_of = np.concatenate(keys_by_rank), rows_by_rank[ranks.rank]
        if ranks.size > 1 and all(np.array_equal(np.sort(own), np.sort(keys_by_rank[0])) for own in keys_by_rank):
            # Every rank has validated the same examples. They count once, and the ranks take turns at them.
            keys, lines = keys_by_rank[0], Lines(*(column[rows_by_rank[0]] for column in lines))
            outputs = outputs[: len(keys)]
            places = keys_by_rank[ranks.rank].argsort().argsort()
            row_of = np.where(places % ranks.size == ranks.rank, keys.argsort()[places], -1)
        choice = self._choose(keys, lines)
        if not (choice.scored.any() or plan.task.explicit):
            raise TCAVError("No validation example has a label that counts. Check the labels and `targets`.")
        columns = {
            name: amounts_of(name, codes.numpy(), words, is_categorical(plan.options.named[name].column))
            for name, codes in self._columns(lines).items()
        }
        return ValidationSample(self._data, task, lines, outputs, keys, columns, *choice, self._store, row_of)

    def _choose(self, keys: selection.Keys, lines: Lines) -> Choice:
        plan, cap = self.plan, self.plan.options.max_per_class
        examples, targets = _memberships(plan.task, lines.labels)
        if cap == "auto":
            scored = selection.lowest_per_stratum(keys, examples, targets, None, plan.budget.scored)
        else:
            scored = selection.lowest_per_stratum(keys, examples, targets, cap)
        limit = cap if isinstance(cap, int) else None
        edited = selection.lowest_per_stratum(keys, examples, targets, limit, plan.budget.edited) & bool(plan.editors)
        needs_pool = plan.reference.pool is None or plan.needs_all_outputs or plan.editors
        pool, is_rare = (
            selection.lowest(keys, plan.budget.pool if needs_pool else 0),
            np.zeros(len(keys), dtype=bool),
        )
        for codes in self._columns(lines).values():
            values, distinct = pd.factorize(codes.numpy())
            if len(distinct) <= MAX_CATEGORIES:
                known = np.flatnonzero(values >= 0)
                is_rare |= selection.lowest_per_stratum(keys, known, values[known], selection.PER_VALUE)
        is_rare[pool] = False
        is_bystander = plan.task.has_label(lines.labels).numpy()
        is_bystander[examples] = False
        rare = selection.lowest_among(keys, is_rare, selection.MAX_RARE)
        return Choice(pool, rare, scored, edited, selection.lowest_among(keys, is_bystander, selection.BYSTANDERS))

    def _columns(self, lines: Lines) -> dict[str, Tensor]:
        keys = enumerate(self.plan.annotations.sources)
        return {key.concept: lines.annotations[:, position] for position, key in keys if key.option == "column"}

    def _observe(self, delivery: Delivery, size: int) -> tuple[Tensor, Tensor]:
        """The labels and the outputs: from the user's own step where it was seen, or else from a pass of ours."""
        plan, reader, reading = self.plan, self.plan.reader, self.plan.reading
        labels, outputs = None, None if plan.needs_all_outputs else torch.empty(size, 0)
        if isinstance(reader, StepReader):
            if delivery.record and reading.labels_need_a_pass:
                sighting = find_route(delivery.record, plan.options.head)
                labels = reading.as_labels(sighting.labels if sighting else None, size)
            if outputs is None and delivery.outputs is not None and not reading.segmentation:
                outputs = reader.as_logits(delivery.outputs)
        placed = delivery.placed if plan.runtime.has_transfer_hooks else delivery.batch
        if placed is not None and not reading.labels_need_a_pass:
            labels = read_labels(reading, placed, size)
        if labels is None or outputs is None:
            with plan.probing() as probe:
                placed = plan.runtime.place(delivery.batch)
                labels = labels_of(probe, placed) if labels is None else labels
                outputs = probe.run(placed).outputs if outputs is None else outputs
        return labels, plain(outputs.detach()).float()


def _memberships(task: Task, labels: Tensor) -> tuple[Rows, Rows]:
    """Pairs of an example and a target that it counts for. All of a regression's targets have the same examples."""
    if task.kind == "regression":
        return np.arange(len(labels)), np.zeros(len(labels), dtype=np.int64)
    examples, targets = task.memberships(labels)
    return examples.numpy(), targets.numpy()
