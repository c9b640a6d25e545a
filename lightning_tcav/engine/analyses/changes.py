"""Reliance from each example's own change in output: under an edit, or after a step along a concept."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_tcav.engine.analyses.measurement import Measurement
from lightning_tcav.engine.analyses.protocol import FOCUS_SIZE, Context, ScoredBatch
from lightning_tcav.engine.ranks import Ranks
from lightning_tcav.engine.selection import Chosen
from lightning_tcav.stats.reliance import from_changes
from lightning_tcav.stats.states import Totals

EDITED_SIZE = 4096  # The error of a mean change in probability is then under 0.01.


class ChangeAnalysis:
    """Sums of changes, for some of the concepts. Groups are dealt into a few buckets, which bounds the state."""

    objective = None

    def __init__(self, context: Context, examples: Chosen, groups: Mapping[str, int | None], buckets: int) -> None:
        self._context, self.examples, self._names = context, examples, list(groups)
        sample, device, targets = context.sample, context.plan.runtime.work_device, len(context.task.names)
        self._weights = sample.sampling_weights(examples)
        self._buckets = {
            position: _deal(sample.groups(position), examples, buckets) for position in set(groups.values())
        }
        self._positions = list(groups.values())
        self._by_bucket = Totals(len(groups), buckets, 2, 2, targets).to(device)  # Weights and changes, in each half.
        self._overall = Totals(len(groups), 1, 7, targets).to(device)

    def add(self, index: int, scored: ScoredBatch, after: Tensor, counted: np.ndarray) -> None:
        task, before, device = self._context.task, scored.trace.outputs.detach(), self._overall.device
        weights = torch.tensor(self._weights[scored.ids] * counted, device=device)[:, None]
        halves = task.halves(self._context.sample.lines.labels[scored.ids]).to(device) * weights[:, None]
        old, new = (
            task.probabilities(outputs).to(device).double().where(weights > 0, 0) for outputs in (before, after)
        )
        buckets = torch.tensor(self._buckets[self._positions[index]][scored.ids])
        self._by_bucket.update((index,), buckets, torch.stack([halves, halves * (new - old)[:, None]], dim=1))
        ones, slopes = torch.ones_like(old), halves * (new * (1 - new))[:, None]
        flips = task.flips(before, after).to(device)
        overall = [ones * (weights > 0), ones * weights, flips * weights, old * weights, old.square() * weights]
        self._overall.update((index,), torch.zeros_like(buckets), torch.stack([*overall, *slopes.unbind(1)], dim=1))

    def merge(self, ranks: Ranks) -> None:
        ranks.merge(self._by_bucket)
        ranks.merge(self._overall)

    def tables(self) -> dict[str, pd.DataFrame]:
        return {}

    def measurements(self) -> dict[str, Measurement]:
        found = {}
        for name, sums, overall in zip(self._names, self._by_bucket.compute(), self._overall.compute(), strict=True):
            count, weight, flips, total, squares = overall[0, :5].numpy()
            estimate = from_changes(sums[:, 0], sums[:, 1])
            with np.errstate(all="ignore"):
                if self._context.task.kind == "regression":
                    slope = 1 / np.sqrt(squares / weight - (total / weight) ** 2)
                    estimate = estimate.scaled(slope)
                else:
                    slope = (overall[0, 5:] / sums[:, 0].sum(0)).nanmean(0).numpy()
                found[name] = Measurement(estimate, int(count[0]), flips / weight, slope)
        return found


class EditAnalysis(ChangeAnalysis):
    """Only examples that an edit changes count, so those that have the concept already do not dilute it."""

    def __init__(self, context: Context) -> None:
        groups = {name: context.plan.annotations.position(name, "groups") for name in context.plan.editors}
        super().__init__(context, context.sample.with_bystanders(EDITED_SIZE) & bool(groups), groups, 128)

    def update(self, scored: ScoredBatch) -> None:
        plan = self._context.plan
        for index, editor in enumerate(plan.editors.values()):
            edited = editor(scored.loaded, self._context.sample.keys[scored.ids])
            after = scored.probe.run(plan.runtime.place(edited.batch)).outputs
            self.add(index, scored, after, edited.changed & (scored.ids >= 0))


class StepAnalysis(ChangeAnalysis):
    """Adds the difference between a concept's mean activations and its negatives' at the deepest layer.

    At an earlier layer a mark that can lie anywhere is averaged into a haze that the model does not respond to.
    """

    def __init__(self, context: Context) -> None:
        cavs = context.cavs.layers[context.probe.deepest]
        self._steps = {d.name: cavs.mean_difference(i) for i, d in enumerate(cavs.designs) if d.evidence == "examples"}
        examples = context.sample.with_bystanders(FOCUS_SIZE) & bool(self._steps)
        super().__init__(context, examples, dict.fromkeys(self._steps), 32)

    def update(self, scored: ScoredBatch) -> None:
        probe, size = scored.probe, len(scored.ids)
        for index, step in enumerate(self._steps.values()):
            steps = step.to(scored.trace.outputs.device).expand(size, -1)
            self.add(
                index, scored, probe.outputs_after(scored.batch, probe.deepest, steps, scored.trace), scored.ids >= 0
            )


def _deal(groups: np.ndarray, examples: Chosen, buckets: int) -> np.ndarray:
    return np.searchsorted(np.unique(groups[examples]), groups) % buckets
