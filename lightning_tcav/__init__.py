"""Testing with Concept Activation Vectors (TCAV) for PyTorch Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING

from lightning_tcav.version import VERSION

if TYPE_CHECKING:
    from lightning_tcav.callback import TCAVCallback as TCAVCallback
    from lightning_tcav.checkpoints import tcav_checkpoints as tcav_checkpoints
    from lightning_tcav.data.concept import Concept as Concept
    from lightning_tcav.discovery import discover as discover
    from lightning_tcav.errors import TCAVError as TCAVError
    from lightning_tcav.functional import tcav as tcav
    from lightning_tcav.reporting.report import write_report as write_report
    from lightning_tcav.results.comparison import compare as compare
    from lightning_tcav.results.findings import Finding as Finding
    from lightning_tcav.results.result import TCAVResult as TCAVResult
    from lightning_tcav.search import carriers as carriers
    from lightning_tcav.search import locate as locate
    from lightning_tcav.stats.metric import TCAVScore as TCAVScore
    from lightning_tcav.unlearning import ConceptUnlearning as ConceptUnlearning

__version__ = VERSION

# Imported on first use, so that comparing two stored results never waits for torch.
_HOMES = {
    "Concept": "data.concept",
    "ConceptUnlearning": "unlearning",
    "Finding": "results.findings",
    "TCAVCallback": "callback",
    "TCAVError": "errors",
    "TCAVResult": "results.result",
    "TCAVScore": "stats.metric",
    "carriers": "search",
    "compare": "comparison",
    "discover": "discovery",
    "locate": "search",
    "tcav": "functional",
    "tcav_checkpoints": "checkpoints",
    "write_report": "reporting.report",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in ("captum", "plots", "testing"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
