"""One evaluation: from what was kept of a validation to its result."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch

from lightning_tcav.data.fields import Batch
from lightning_tcav.data.layout import Rows
from lightning_tcav.engine import frames
from lightning_tcav.engine.analyses import analyses_for
from lightning_tcav.engine.analyses.protocol import Analysis, Context, ScoredBatch
from lightning_tcav.engine.analyses.scores import ScoreAnalysis
from lightning_tcav.engine.collector import ValidationSample
from lightning_tcav.engine.fitting import Progress, fit_cavs
from lightning_tcav.engine.passes import run_passes
from lightning_tcav.engine.plan import EvaluationPlan
from lightning_tcav.engine.provenance import describe
from lightning_tcav.results.result import TCAVResult


def evaluate(
    plan: EvaluationPlan, sample: ValidationSample, stamp: Mapping[str, object], progress: Progress = lambda _: None
) -> TCAVResult:
    """Score the model's current weights. It is a collective, and fails on all ranks or on none.

    Args:
        stamp: What the caller knows of the moment, such as the step. It goes into the provenance.
    """
    ranks = plan.runtime.ranks
    with plan.probing() as probe:
        context = Context(plan, probe, sample, fit_cavs(plan, probe, sample, progress))
        with ranks.together():
            scores = ScoreAnalysis(context)
            analyses = [scores, *analyses_for(context)]
        run_passes(plan, sample.chunks(), sample.scored, partial(_score, context, analyses, progress))
        for analysis in analyses:
            analysis.merge(ranks)
        with ranks.together():
            tables = {name: table for analysis in analyses for name, table in analysis.tables().items()}
            provenance = describe(plan, sample) | dict(stamp)
            return TCAVResult(tables, provenance, frames.main_cavs(context.cavs), scores.histograms())


def _score(context: Context, analyses: Sequence[Analysis], progress: Progress, batch: Batch, ids: Rows) -> None:
    """Differentiate each example's own targets, and hand the outcome to every analysis."""
    plan, probe, task = context.plan, context.probe, context.plan.task
    counted = torch.from_numpy(ids >= 0)
    members = task.members(context.sample.lines.labels[ids]) & counted[:, None]
    rounds = [target.to(plan.runtime.device) for target in task.rounds(members, fixed=plan.spec.is_sharded)]
    with probe.trace(batch) as trace:
        gradients = [probe.gradients(trace, task.weights(target), again=target is not rounds[-1]) for target in rounds]
    for by_layer in gradients:
        plan.spec.check_widths(by_layer, "A validation batch")
    scored = ScoredBatch(probe, batch, ids, trace, rounds, gradients)
    for analysis in analyses:
        analysis.update(scored)
    progress(int(counted.sum()))
