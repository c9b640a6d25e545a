"""Reliance from each example's own change in output: under an edit, or after a step towards a concept."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_tcav.data.layout import Rows
from lightning_tcav.engine.analyses.measurement import Measurement
from lightning_tcav.engine.analyses.protocol import Context, ScoredBatch
from lightning_tcav.engine.ranks import Ranks
from lightning_tcav.engine.selection import Chosen
from lightning_tcav.stats.reliance import from_changes
from lightning_tcav.stats.resampling import Contrast
from lightning_tcav.stats.states import Records

STEPPED_SIZE = 512


class _OutputRecorder:
    """Keeps the model's outputs for some examples, in several versions of each."""

    objective = None

    def __init__(self, context: Context, examples: Chosen, versions: int) -> None:
        self._context, self.examples = context, examples
        empty = {
            "ids": torch.empty(0, versions, dtype=torch.int64),
            "outputs": torch.empty(0, versions, context.task.output_width),
        }
        self._records = Records(context.plan.runtime.work_device, **empty)

    def merge(self, ranks: Ranks) -> None:
        ranks.merge(self._records)

    def tables(self) -> dict[str, pd.DataFrame]:
        return {}

    def _record(self, ids: list[Rows], outputs: list[Tensor]) -> None:
        """For each version: the examples' ids, or -1 where it does not count, and the outputs."""
        stacked = torch.stack([version.detach().float() for version in outputs], dim=1)
        self._records.update(ids=torch.tensor(np.stack(ids, axis=1)), outputs=stacked)

    def _halves(self, ids: Rows) -> Tensor:
        """`(examples, 2, targets)`: the weight of each example in each half."""
        sample, used = self._context.sample, np.zeros_like(self.examples)
        used[ids] = True
        weights = torch.tensor(sample.sampling_weights(used)[ids])
        return self._context.task.halves(sample.lines.labels[ids]) * weights[:, None, None]

    def _measure(self, halves: Tensor, before: Tensor, after: Tensor, groups: Rows) -> Measurement:
        task = self._context.task
        old, new = (task.probabilities(outputs).double() for outputs in (before, after))
        estimate = from_changes(new - old, halves, torch.tensor(pd.factorize(groups)[0]))
        weights = halves.sum(1)
        flips = (task.flips(before, after) * weights).sum(0) / weights.sum(0)
        return Measurement(estimate.scaled(self._per_unit(before)), len(before), flips.numpy())

    def _per_unit(self, outputs: Tensor) -> np.ndarray | float:
        """A regression's reliance is in standard deviations of its output."""
        task = self._context.task
        return (1 / task.probabilities(outputs).double().std(0)).numpy() if task.kind == "regression" else 1.0


class EditAnalysis(_OutputRecorder):
    """Only examples that an edit changes count, so those that have the concept already do not dilute it."""

    def __init__(self, context: Context) -> None:
        edits = len(context.plan.editors)
        super().__init__(context, context.sample.with_bystanders(context.sample.edited) & bool(edits), 1 + edits)

    def update(self, scored: ScoredBatch) -> None:
        plan, ids, outputs = self._context.plan, [scored.ids], [scored.trace.outputs]
        for editor in plan.editors.values():
            edited = editor(scored.loaded, self._context.sample.keys[scored.ids])
            ids.append(np.where(edited.changed, scored.ids, -1))
            outputs.append(scored.probe.run(plan.runtime.place(edited.batch)).outputs)
        self._record(ids, outputs)

    def measurements(self) -> dict[str, Measurement]:
        if not self._context.plan.editors:
            return {}
        plan, (all_ids, outputs), found = self._context.plan, self._records.columns().values(), {}
        for version, name in enumerate(plan.editors, 1):
            rows = all_ids[:, version] >= 0
            ids = all_ids[rows, version].numpy()
            groups = self._context.sample.groups(plan.annotations.position(name, "groups"))[ids]
            found[name] = self._measure(self._halves(ids), outputs[rows, 0], outputs[rows, version], groups)
        return found


class StepAnalysis(_OutputRecorder):
    """Steps along the difference between a concept's mean and its negatives' at the deepest layer of all, the output.

    At an earlier layer, averaging turns a mark that can lie anywhere, or a word in a sentence, into a haze that
    the rest of the model does not respond to.
    """

    def __init__(self, context: Context) -> None:
        self._indices = [index for index, design in enumerate(context.cavs.designs) if design.evidence == "examples"]
        super().__init__(
            context, context.sample.with_bystanders(context.sample.at_most(STEPPED_SIZE)) & bool(self._indices), 1
        )

    def update(self, scored: ScoredBatch) -> None:
        self._record([scored.ids], [scored.trace.outputs])

    def measurements(self) -> dict[str, Measurement]:
        cavs, task, (all_ids, outputs) = self._context.cavs, self._context.task, self._records.columns().values()
        ids, before = all_ids[all_ids >= 0].numpy(), outputs[all_ids >= 0]
        halves, groups, found = self._halves(ids), self._context.sample.groups(None)[ids], {}
        shares = (halves / halves.sum(0)).nanmean(1).float()  # Of each example in each target's reliance.
        deepest = cavs.layers[self._context.plan.spec.deepest]
        for index in self._indices:
            design = cavs.designs[index]
            parts = [(1.0, design.contrast)]
            parts += [(-deepest.nuisance_share(index), design.nuisance)] if design.nuisance else []
            differences = [factor * _mean_difference(cavs.outputs, contrast) for factor, contrast in parts]
            after = task.stepped(before, torch.stack(differences).sum(0))
            measurement = self._measure(halves, before, after, groups)
            # Most of the error lies in which examples of the concept were picked. The delta method carries it over.
            slopes = task.slopes(after, shares) * torch.as_tensor(self._per_unit(before)).reshape(-1, 1)
            variance = sum(factor**2 * _variance(slopes, cavs.outputs, contrast) for factor, contrast in parts)
            estimate = measurement.estimate.widened(np.asarray(variance), design.contrast.freedom)
            found[design.name] = Measurement(estimate, design.contrast.size, measurement.flips)
        return found


def _mean_difference(outputs: Tensor, contrast: Contrast) -> Tensor:
    return 2 * contrast.fits.weights[0].float() @ outputs[contrast.fits.rows]


def _variance(slopes: Tensor, outputs: Tensor, contrast: Contrast) -> np.ndarray:
    values = slopes.to(outputs) @ outputs[contrast.fits.rows].T
    return contrast.variance(contrast.unit_means(values.double())).numpy()
