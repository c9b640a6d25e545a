"""What an analysis is given, and what it must provide."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import pandas as pd
from torch import Tensor

from lightning_tcav.data.fields import Batch
from lightning_tcav.data.layout import Rows
from lightning_tcav.engine.collector import ValidationSample
from lightning_tcav.engine.fitting import FittedCAVs
from lightning_tcav.engine.plan import EvaluationPlan
from lightning_tcav.engine.ranks import Ranks
from lightning_tcav.engine.selection import Chosen
from lightning_tcav.model.probe import Probe, Trace
from lightning_tcav.model.task import Task

# From the task, the outputs and each example's target: the weights on the outputs of the sum to differentiate.
Objective = Callable[[Task, Tensor, Tensor], Tensor]


def own_output(task: Task, _outputs: Tensor, target: Tensor) -> Tensor:
    return task.weights(target)


def log_odds(task: Task, outputs: Tensor, target: Tensor) -> Tensor:
    return task.margin_weights(outputs, target)


@dataclass(frozen=True)
class Context:
    """All that is known before the first example is scored. It is the same on every rank."""

    plan: EvaluationPlan
    probe: Probe
    sample: ValidationSample
    cavs: FittedCAVs

    @property
    def task(self) -> Task:
        return self.sample.task


@dataclass(frozen=True)
class ScoredBatch:
    probe: Probe
    loaded: Batch  # As the loader gave it.
    batch: Batch  # On the model's device.
    ids: Rows  # Each example's row in the sample, or -1 if it does not count.
    trace: Trace
    rounds: Sequence[Tensor]  # For each backward pass, each example's target, or -1.
    gradients: Mapping[Objective, Sequence[Mapping[str, Tensor]]]  # For each backward pass, by layer.

    @cached_property
    def activations(self) -> dict[str, Tensor]:
        return self.probe.pool(self.trace)


class Analysis(Protocol):
    """Built from a `Context`. Whatever it accumulates is the state of a torchmetrics `Metric`."""

    @property
    def examples(self) -> Chosen:
        """Those of the sample's scored examples that it wants to see."""

    @property
    def objective(self) -> Objective | None:
        """What it wants the gradients of, if anything."""

    def update(self, scored: ScoredBatch) -> None:
        """Take in a batch. If it runs the model, it must do so equally often on every rank."""

    def merge(self, ranks: Ranks) -> None:
        """Merge the ranks' states. It is a collective, and must fail on all ranks or on none."""

    def tables(self) -> dict[str, pd.DataFrame]:
        """Its tables for the result, by name."""
