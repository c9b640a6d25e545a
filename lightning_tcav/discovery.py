"""Looking for shortcuts that nobody has thought of."""

from collections.abc import Sequence

from torch import nn

from lightning_tcav.engine.discovering import CANDIDATES, Discovery, find_candidates
from lightning_tcav.engine.options import NO_CONCEPTS, Options, whole_number
from lightning_tcav.model.readers import Adapter

__all__ = ["Discovery", "discover"]


def discover(
    model: nn.Module,
    data: object,
    *,
    candidates: int = CANDIDATES,
    layers: str | Sequence[str] | None = None,
    head: str | None = None,
    forward: Adapter | None = None,
    progress: bool = True,
) -> Discovery:
    """Propose features that may be shortcuts, with no examples of them. `write_report` shows what each looks like.

    Args:
        model: As for `tcav`.
        data: As for `tcav`: labelled examples, 1,000 or more if possible.
        candidates: How many to propose, at most.
        layers: See `Options`.
        head: See `Options`.
        forward: See `Options`.
        progress: Show a progress bar once the work has taken two seconds.
    """
    options = Options(concepts=NO_CONCEPTS, layers=layers, head=head, forward=forward)
    return find_candidates(model, data, options, whole_number("candidates", candidates, 1, 20), progress)
