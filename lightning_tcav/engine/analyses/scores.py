"""TCAV scores and effects, for all scored examples and for subgroups of them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_tcav.data.columns import read_field
from lightning_tcav.devices import to_host
from lightning_tcav.engine import frames
from lightning_tcav.engine.analyses.protocol import Context, Objective, ScoredBatch, log_odds, own_output
from lightning_tcav.engine.ranks import Ranks
from lightning_tcav.errors import TCAVError, plain_text
from lightning_tcav.results.result import COLUMNS, Histogram
from lightning_tcav.stats import distribution
from lightning_tcav.stats.gradients import MAX_PENDING, PENDING_VALUES, GradientStats
from lightning_tcav.stats.table import Columns, tabulate

MAX_SUBGROUPS = 100
_MARGIN_SIZE = 512  # The test needs only each class's mean gradient.


class ScoreAnalysis:
    """The tables "scores" and "cosines"."""

    def __init__(self, context: Context) -> None:
        self._context, self.examples = context, context.sample.scored
        self.objective: Objective = own_output
        targets = len(context.task.names)
        self.stats = {name: GradientStats(cavs, targets) for name, cavs in context.cavs.layers.items()}
        self._enough = min(max(PENDING_VALUES // sum(context.plan.spec.widths.values()), 32), MAX_PENDING)
        self._pending: list[tuple[Tensor, Mapping[str, Tensor]]] = []

    def update(self, scored: ScoredBatch) -> None:
        for target, gradients in zip(scored.rounds, scored.gradients[self.objective], strict=True):
            self.add(target, gradients)

    def add(self, target: Tensor, gradients: Mapping[str, Tensor]) -> None:
        self._pending.append((target, gradients))
        if sum(len(target) for target, _ in self._pending) >= self._enough:
            self.flush()

    def flush(self) -> None:
        pending, self._pending = self._pending, []
        for name, stats in self.stats.items() if pending else ():
            gradients = torch.cat([by_layer[name] for _, by_layer in pending])
            stats.add_gradients(self._context.cavs.layers[name], gradients, torch.cat([t for t, _ in pending]))

    def merge(self, ranks: Ranks) -> None:
        with ranks.together():
            self.flush()
        for stats in self.stats.values():
            ranks.merge(stats)

    def tables(self) -> dict[str, pd.DataFrame]:
        context = self._context
        return {"scores": _frame(context, self.columns), "cosines": frames.cosines(context.cavs)}

    @cached_property
    def columns(self) -> Columns:
        """Each figure as an array of `(concepts, layers, targets)`. Ask only after `merge`."""
        return _measure(self._context, [self])[0]

    def histograms(self) -> dict[tuple[str, str], Histogram]:
        centres, targets = distribution.centres().numpy(), self._context.task.names
        on_host = to_host({layer: stats.histogram for layer, stats in self.stats.items()})
        counts = {layer: histogram.numpy() for layer, histogram in on_host.items()}
        return {
            (concept, layer): Histogram(centres, dict(zip(targets, counts[layer][:, index], strict=True)))
            for index, concept in enumerate(self._context.cavs.names)
            for layer in counts
        }


class MarginAnalysis(ScoreAnalysis):
    """TCAV's test on the log-odds, for the verdicts. On a logit it would move with a term added to all logits."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.examples, self.objective = (
            context.sample.at_most(min(context.plan.budget.scored // 2, _MARGIN_SIZE)),
            log_odds,
        )

    def tables(self) -> dict[str, pd.DataFrame]:
        return {}


class SubgroupAnalysis:
    """The table "subgroups": the scores again, within each subgroup."""

    def __init__(self, context: Context) -> None:
        self._context, self.examples, self.objective = context, context.sample.scored, own_output
        self._parts: dict[str, ScoreAnalysis] = defaultdict(lambda: ScoreAnalysis(context))

    def update(self, scored: ScoredBatch) -> None:
        field = self._context.plan.options.subgroups
        assert field is not None
        names = np.array([plain_text(name) for name in read_field(field, scored.batch, len(scored.ids), "`subgroups`")])
        for name in np.unique(names[scored.ids >= 0]).tolist():
            self._check_count(len({*self._parts, name}))
            rows = torch.tensor(np.flatnonzero(names == name))
            for target, gradients in zip(scored.rounds, scored.gradients[self.objective], strict=True):
                self._parts[name].add(target[rows], {layer: values[rows] for layer, values in gradients.items()})

    def merge(self, ranks: Ranks) -> None:
        names = sorted({name for known in ranks.gather(list(self._parts)) for name in known})
        self._check_count(len(names))
        with ranks.together():
            self._parts = {name: self._parts[name] for name in names}
        for part in self._parts.values():
            part.merge(ranks)

    def tables(self) -> dict[str, pd.DataFrame]:
        if not self._parts:
            return {}
        tables = [_frame(self._context, columns) for columns in _measure(self._context, list(self._parts.values()))]
        for name, table in zip(self._parts, tables, strict=True):
            table.insert(3, "subgroup", name)
        return {"subgroups": pd.concat(tables, ignore_index=True)}

    @staticmethod
    def _check_count(count: int) -> None:
        if count > MAX_SUBGROUPS:
            raise TCAVError(f"`subgroups` has more than {MAX_SUBGROUPS} values. Pass a function that bins them.")


def _measure(context: Context, analyses: Sequence[ScoreAnalysis]) -> list[Columns]:
    """The figures of each analysis, with p-values adjusted over all of them."""
    cavs, options, count = context.cavs, context.plan.options, len(context.cavs.layers)
    parts = [(cavs.layers[name], stats) for analysis in analyses for name, stats in analysis.stats.items()]
    by_layer = tabulate(parts, cavs.layout.pool, options.draws, options.test)
    return [
        {name: np.stack([table[name] for table in by_layer[start : start + count]], axis=1) for name in by_layer[0]}
        for start in range(0, len(by_layer), count)
    ]


def _frame(context: Context, columns: Columns) -> pd.DataFrame:
    return frames.keyed(context.cavs, context.task, {name: columns[name] for name in COLUMNS[3:]})
