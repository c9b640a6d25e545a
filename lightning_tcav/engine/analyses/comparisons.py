"""Reliance from comparing examples that have a concept with others, within each class where the classes are known."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_tcav.data.layout import Rows
from lightning_tcav.engine.analyses.measurement import Measurement
from lightning_tcav.engine.analyses.protocol import Context, ScoredBatch
from lightning_tcav.engine.designs import joint_groups
from lightning_tcav.engine.ranks import Ranks
from lightning_tcav.engine.strata import strata_of
from lightning_tcav.model.task import Task
from lightning_tcav.stats.reliance import Estimate, concatenated, within_strata


class ComparisonAnalysis:
    """It needs no scored example: the outputs that it compares have been made already."""

    objective = None

    def __init__(self, context: Context) -> None:
        self._context, self.examples = context, np.zeros_like(context.sample.scored)

    def update(self, scored: ScoredBatch) -> None:
        pass

    def merge(self, ranks: Ranks) -> None:
        pass

    def tables(self) -> dict[str, pd.DataFrame]:
        return {}

    def measurements(self) -> dict[str, Measurement]:
        cavs = self._context.cavs
        values = self._context.task.unlabelled_probabilities(cavs.outputs).double()
        alone = {
            design.name: self._across_classes(index, values)
            for index, design in enumerate(cavs.designs)
            if design.evidence == "examples"
        }
        return alone | self._within_classes()

    def _across_classes(self, index: int, values: Tensor) -> Measurement:
        """The mean prediction on a concept's examples, less that on its negatives. `values` are all the predictions.

        Stepping the logits by their mean difference is no better: retraining changes their scale, and so the figure.
        """
        cavs, task = self._context.cavs, self._context.task
        design = cavs.designs[index]
        parts = [(1.0, design.contrast)]
        if design.nuisance:
            parts.append((-cavs.layers[self._context.plan.spec.deepest].nuisance_share(index), design.nuisance))
        value, variance = np.zeros((2, len(task.names)))
        for factor, contrast in parts:
            own = values[contrast.fits.rows]
            value += factor * (2 * contrast.fits.weights[0].double() @ own).numpy()
            variance += factor**2 * contrast.variance(contrast.unit_means(own.T)).numpy()
        estimate = Estimate(value, variance, np.full(len(value), design.contrast.freedom))
        pool = values[cavs.layout.pool.start : cavs.layout.pool.stop]
        return Measurement(estimate.scaled(task.per_unit(pool)), design.contrast.size)

    def _within_classes(self) -> dict[str, Measurement]:
        plan, sample, task = self._context.plan, self._context.sample, self._context.task
        if not plan.needs_all_outputs:
            return {}
        labels, validated, found = sample.lines.labels, task.probabilities(sample.outputs), {}
        per_unit = task.per_unit(validated)
        for name, columns in sample.columns.items():
            groups = sample.groups(plan.annotations.position(name, "groups"))
            for row_name, amounts, _ in columns:
                count = int(np.isfinite(amounts).sum())
                found[row_name] = _compare(task, amounts, validated, labels, groups, count, per_unit)
        cavs = self._context.cavs
        for name in plan.labels:
            rows = cavs.layout.sets[plan.reference.concepts[name]]
            own = task.probabilities(cavs.outputs[rows.start : rows.stop])
            amounts = (np.arange(len(own) + len(labels)) < len(own)).astype(float)
            groups = joint_groups(plan, sample, name, np.arange(len(labels)))
            both = torch.cat([own, validated]), torch.cat([plan.labels[name], labels])
            found[name] = _compare(task, amounts, *both, groups, len(own), per_unit)
        return found


def _compare(
    task: Task,
    amounts: np.ndarray,
    outputs: Tensor,
    labels: Tensor,
    groups: Rows,
    count: int,
    per_unit: np.ndarray | float,
) -> Measurement:
    if task.has_one_class_each:
        return Measurement(_within(amounts, outputs, strata_of(task, labels), list(task.classes), groups), count)
    parts = []
    for column, output in enumerate(task.classes):
        values, strata = outputs[:, [column]], strata_of(task, labels, output)
        if task.kind == "multilabel":
            strata = np.where(strata >= 0, (labels[:, output] > 0.5).numpy(), -1)
        elif labels.shape[1] == task.width:
            values = _less_trend(values, labels[:, output], strata, amounts)
        parts.append(_within(amounts, values, strata, [1 if task.kind == "multilabel" else -1], groups))
    if task.kind != "regression":
        return Measurement(concatenated(parts), count)
    across = _within(amounts, outputs, np.zeros(len(amounts), dtype=np.int64), [-1] * len(task.classes), groups)
    with np.errstate(all="ignore"):
        return Measurement(concatenated(parts).scaled(per_unit), count, across_labels=across.scaled(per_unit))


def _within(amounts: np.ndarray, outputs: Tensor, strata: Rows, own: list[int], groups: Rows) -> Estimate:
    known = np.flatnonzero(np.isfinite(amounts) & (strata >= 0))
    if not len(known):
        return Estimate(*np.full((3, len(own)), np.nan))
    numbers, distinct = pd.factorize(strata[known])
    arguments = numbers, pd.Index(distinct).get_indexer(own), pd.factorize(groups[known])[0]
    return within_strata(torch.tensor(amounts[known]), outputs[known], *map(torch.tensor, arguments))


def _less_trend(outputs: Tensor, label: Tensor, strata: Rows, amounts: np.ndarray) -> Tensor:
    """Take out what is left of the label's own effect inside each bin of it."""
    known = (strata >= 0) & np.isfinite(amounts) & outputs[:, 0].isfinite().numpy()
    design = np.stack([label.numpy(), amounts, np.ones(len(amounts))], axis=1)[known]
    slope = np.linalg.lstsq(design, outputs[known, 0].double().numpy(), rcond=None)[0][0]
    return outputs.double() - slope * label[:, None].double()
