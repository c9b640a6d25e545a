"""Reliance from each example's own change in output under an edit."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_tcav.data.layout import Rows
from lightning_tcav.engine.analyses.measurement import Measurement
from lightning_tcav.engine.analyses.protocol import Context, ScoredBatch
from lightning_tcav.engine.ranks import Ranks
from lightning_tcav.stats.reliance import from_changes
from lightning_tcav.stats.states import Records


class EditAnalysis:
    """Only examples that an edit changes count, so those that have the concept already do not dilute it."""

    objective = None

    def __init__(self, context: Context) -> None:
        sample, versions = context.sample, 1 + len(context.plan.editors)  # As it is, and with each edit.
        self._context, self.examples = context, sample.with_bystanders(sample.edited) & (versions > 1)
        ids, outputs = torch.empty(0, versions, dtype=torch.int64), torch.empty(0, versions, context.task.output_width)
        self._records = Records(context.plan.runtime.work_device, ids=ids, outputs=outputs)

    def update(self, scored: ScoredBatch) -> None:
        plan, ids, outputs = self._context.plan, [scored.ids], [scored.trace.outputs]
        for editor in plan.editors.values():
            edited = editor(scored.loaded, self._context.sample.keys[scored.ids])
            ids.append(np.where(edited.changed, scored.ids, -1))
            outputs.append(scored.probe.run(plan.runtime.place(edited.batch)).outputs)
        stacked = torch.stack([version.detach().float() for version in outputs], dim=1)
        self._records.update(ids=torch.tensor(np.stack(ids, axis=1)), outputs=stacked)

    def merge(self, ranks: Ranks) -> None:
        ranks.merge(self._records)

    def tables(self) -> dict[str, pd.DataFrame]:
        return {}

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
        return Measurement(estimate.scaled(task.per_unit(old)), len(before), flips.numpy())
