"""What is computed from the scored examples. A new analysis follows `protocol.Analysis` and is listed here."""

from collections.abc import Callable

from lightning_tcav.engine.analyses.changes import EditAnalysis
from lightning_tcav.engine.analyses.comparisons import ComparisonAnalysis
from lightning_tcav.engine.analyses.examples import ExampleAudit
from lightning_tcav.engine.analyses.interventions import InterventionAudit
from lightning_tcav.engine.analyses.protocol import Analysis, Context
from lightning_tcav.engine.analyses.reliance import RelianceTable
from lightning_tcav.engine.analyses.scores import MarginAnalysis, ScoreAnalysis, SubgroupAnalysis


def analyses_for(context: Context, scores: ScoreAnalysis) -> list[Analysis]:
    """Those that go with the scores: reliance, and whatever the options ask for."""
    options = context.plan.options
    measuring = EditAnalysis(context), ComparisonAnalysis(context)
    has_logits = context.task.name in ("multiclass", "segmentation")  # Other outputs are log-odds already.
    margins = [MarginAnalysis(context)] if has_logits else []
    is_wanted: dict[Callable[[Context], Analysis], bool] = {
        SubgroupAnalysis: options.subgroups is not None,
        ExampleAudit: "examples" in options.audits,
        InterventionAudit: "interventions" in options.audits,
    }
    audits = [analysis(context) for analysis, wanted in is_wanted.items() if wanted]
    return [*measuring, *margins, RelianceTable(context, measuring, next(iter(margins), scores)), *audits]
