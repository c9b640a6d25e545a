"""One evaluation: from what was kept of a validation to its result."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from lightning_tcav.data.fields import Batch
from lightning_tcav.data.layout import Rows
from lightning_tcav.devices import host_by_default, to_device
from lightning_tcav.engine import frames
from lightning_tcav.engine.analyses import analyses_for
from lightning_tcav.engine.analyses.protocol import Analysis, Context, Objective, ScoredBatch
from lightning_tcav.engine.analyses.scores import ScoreAnalysis
from lightning_tcav.engine.collector import ValidationSample
from lightning_tcav.engine.fitting import Progress, fit_cavs
from lightning_tcav.engine.passes import run_passes
from lightning_tcav.engine.plan import EvaluationPlan
from lightning_tcav.engine.provenance import describe
from lightning_tcav.engine.selection import Chosen
from lightning_tcav.results.result import TCAVResult


@host_by_default()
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
            analyses = [scores, *analyses_for(context, scores)]
        batch_size = plan.budget.gradient_batch_size(min(ranks.gather(plan.runtime.training_batch_size())))
        for examples, interested in _audiences(analyses):
            compute, keep = partial(_score, context, interested), partial(_hand_over, interested, progress)
            batch_size = run_passes(plan, sample.chunks(), examples, batch_size, compute, keep)
        for analysis in analyses:
            analysis.merge(ranks)
        with ranks.together():
            tables = {name: table for analysis in analyses for name, table in analysis.tables().items()}
            provenance = describe(context) | dict(stamp)
            cavs = frames.main_cavs(context.cavs)
            detectors = {key: detector for key, detector in context.cavs.detectors.items() if key in cavs}
            return TCAVResult(tables, provenance, cavs, scores.histograms(), detectors)


def _audiences(analyses: Sequence[Analysis]) -> Iterator[tuple[Chosen, list[Analysis]]]:
    """Split the examples by which analyses want them, so that each example is passed once and for those alone."""
    audience = sum(analysis.examples.astype(np.int64) << bit for bit, analysis in enumerate(analyses))
    for code in np.unique(audience)[::-1].tolist():
        if interested := [analysis for bit, analysis in enumerate(analyses) if code >> bit & 1]:
            yield audience == code, interested


def _score(context: Context, analyses: Sequence[Analysis], loaded: Batch, ids: Rows) -> ScoredBatch:
    """Differentiate each example's own targets, for each objective that the analyses have."""
    plan, probe, task = context.plan, context.probe, context.task
    batch, counted = plan.runtime.place(loaded), torch.from_numpy(ids >= 0)
    members = task.members(context.sample.lines.labels[ids]) & counted[:, None]
    rounds = [to_device(target, plan.runtime.device) for target in task.rounds(members, fixed=plan.spec.is_sharded)]
    objectives = list(dict.fromkeys(analysis.objective for analysis in analyses if analysis.objective))
    gradients: dict[Objective, list[Mapping[str, Tensor]]] = {objective: [] for objective in objectives}
    with probe.trace(batch, None if objectives else ()) as trace:
        for objective, target in product(objectives, rounds):
            is_last = objective is objectives[-1] and target is rounds[-1]
            by_layer = probe.gradients(trace, objective(task, trace.outputs, target), again=not is_last)
            plan.spec.check_widths(by_layer, "A validation batch")
            gradients[objective].append(by_layer)
    return ScoredBatch(probe, loaded, batch, ids, replace(trace, outputs=trace.outputs.detach()), rounds, gradients)


def _hand_over(analyses: Sequence[Analysis], progress: Progress, scored: ScoredBatch, ids: Rows) -> None:
    for analysis in analyses:
        analysis.update(scored)
    progress(int((ids >= 0).sum()))
