"""What is computed from the scored examples. A new analysis follows `protocol.Analysis` and is listed here."""

from collections.abc import Callable

from lightning_tcav.engine.analyses.examples import ExampleAudit
from lightning_tcav.engine.analyses.interventions import InterventionAudit
from lightning_tcav.engine.analyses.protocol import Analysis, Context
from lightning_tcav.engine.analyses.scores import SubgroupAnalysis


def analyses_for(context: Context) -> list[Analysis]:
    """Those that the options ask for, beside the scores."""
    options = context.plan.options
    is_wanted: dict[Callable[[Context], Analysis], bool] = {
        SubgroupAnalysis: options.subgroups is not None,
        ExampleAudit: "examples" in options.audits,
        InterventionAudit: "interventions" in options.audits,
    }
    return [analysis(context) for analysis, wanted in is_wanted.items() if wanted]
