"""Everything about a measurement that stays the same from one validation to the next."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor, nn
from torch.utils.data import default_collate

from lightning_tcav.data.edits import Editor
from lightning_tcav.data.fields import Batch, node_at
from lightning_tcav.data.layout import BatchLayout, Rows
from lightning_tcav.data.reference import Reference
from lightning_tcav.data.validation import Collate
from lightning_tcav.engine.annotations import Annotations
from lightning_tcav.engine.budget import Budget
from lightning_tcav.engine.options import Options
from lightning_tcav.engine.runtime import Runtime
from lightning_tcav.model.isolation import Reset, isolated
from lightning_tcav.model.probe import Probe
from lightning_tcav.model.readers import Reader, Reading
from lightning_tcav.model.spec import ModelSpec
from lightning_tcav.model.task import Task


@dataclass(frozen=True)
class EvaluationPlan:
    """Built by `planning.build_plan`, where bad configurations fail. It holds for any weights of the model."""

    model: nn.Module
    options: Options
    runtime: Runtime
    spec: ModelSpec
    task: Task
    reference: Reference
    labels: Mapping[str, Tensor]  # Of the examples of each concept that has them.
    editors: Mapping[str, Editor]
    annotations: Annotations
    layout: BatchLayout  # Of batches as the loader gives them.
    collate: Collate
    budget: Budget
    filler: Batch  # A few validation examples, for passes whose contents do not matter.
    sample_hashes: Rows  # Of the validation items that it was planned on.

    @property
    def reader(self) -> Reader:
        return self.spec.template.reader

    @property
    def reading(self) -> Reading:
        return self.reader.reading

    @property
    def needs_all_outputs(self) -> bool:
        """Whether a concept's reliance compares the outputs of validation examples."""
        return bool(self.labels) or any(concept.column is not None for concept in self.options.named.values())

    @cached_property
    def can_join_batches(self) -> bool:
        """A collate_fn may sort a batch by length for an RNN, and two sorted batches do not make one."""
        return self.collate is default_collate or not any(isinstance(part, nn.RNNBase) for part in self.model.modules())

    @contextmanager
    def probing(self) -> Iterator[Probe]:
        """Access to the model that leaves no trace on it."""
        with isolated_run(self.model, self.options, self.runtime, self.collate) as reset:
            yield self.spec.probe(reset)


def read_labels(reading: Reading, batch: Batch, size: int) -> Tensor:
    """The labels of a batch that has been through the transfer hooks, where they take no pass to find."""
    return reading.as_labels(None if reading.label_path is None else node_at(batch, reading.label_path), size)


def labels_of(probe: Probe, batch: Batch) -> Tensor:
    """The labels of a batch on the model's device, by a pass if need be."""
    reading = probe.reader.reading
    return (
        probe.labels(batch) if reading.labels_need_a_pass else read_labels(reading, batch, probe.layout.size_of(batch))
    )


@contextmanager
def isolated_run(model: nn.Module, options: Options, runtime: Runtime, collate: Collate) -> Iterator[Reset]:
    edits = [concept.edit for concept in options.named.values()]
    with isolated(model, runtime.device, options.seed, others=[runtime.datamodule, collate, *edits]) as reset:
        yield reset
