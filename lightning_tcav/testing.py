"""Assertions for regression tests. A failure prints the offending rows."""

import pandas as pd

from lightning_tcav.errors import TCAVError, suggest
from lightning_tcav.results import display
from lightning_tcav.results.comparison import TOLERANCE, compare
from lightning_tcav.results.result import Stored, as_result
from lightning_tcav.stats import status

MIN_SCORED = 10
_SHOWN = 12


def assert_no_regression(baseline: Stored, candidate: Stored, *, tolerance: float = TOLERANCE) -> None:
    """Fail if `compare(baseline, candidate)` finds a regression. Each may be a result or a path."""
    __tracebackhide__ = True
    comparison = compare(baseline, candidate, tolerance=tolerance)
    if comparison.regressed:
        raise AssertionError(repr(comparison))


def assert_relies_on(
    result: Stored, concept: str, *, target: int | str | None = None, layer: str | None = None, min_effect: float = 0.5
) -> None:
    """Fail unless the concept raises the target's output at some layer.

    That takes a significant row with an effect of at least `min_effect`, for a learnable concept whose
    score does not say the opposite.

    Args:
        result: A result, or the path of a saved one.
        concept: The concept's name.
        target: The class. By default, any class will do.
        layer: The layer. By default, any layer will do.
        min_effect: The smallest effect that counts as reliance.
    """
    __tracebackhide__ = True
    rows = _select(result, concept, target, layer)
    sound = rows["significant"] & rows["learnable"] & (rows["status"] != status.CONFLICT)
    if not (sound & (rows["effect"] >= min_effect)).any():
        _fail(f"No row shows reliance on {concept!r}: a significant effect of at least {min_effect}.", rows)


def assert_does_not_rely_on(
    result: Stored, concept: str, *, target: int | str | None = None, layer: str | None = None, max_effect: float = 1.0
) -> None:
    """Fail unless every row's effect is shown to be small: its whole 95% interval within `max_effect` of 0.

    Too little data widens the interval, and so fails. So does a row that was not measured, or that rests
    on fewer than ten scored examples.

    Args:
        result: A result, or the path of a saved one.
        concept: The concept's name.
        target: The class. By default, all classes.
        layer: The layer. By default, all layers.
        max_effect: The largest effect, of either sign, that is harmless.
    """
    __tracebackhide__ = True
    rows = _select(result, concept, target, layer)
    small = (rows["effect_low"] >= -max_effect) & (rows["effect_high"] <= max_effect) & (rows["n"] >= MIN_SCORED)
    large = rows["significant"] & (rows["effect"].abs() > max_effect)
    if large.any():
        _fail(
            f"The model relies on {concept!r}: {large.sum()} rows have an effect beyond {max_effect}.",
            rows[large],
        )
    if not small.all():
        _fail(
            f"Cannot rule out an effect of {concept!r} beyond {max_effect} in {(~small).sum()} rows. "
            f"Add concept examples, and score at least {MIN_SCORED} of each class.",
            rows[~small],
        )


def _select(result: Stored, concept: str, target: int | str | None, layer: str | None) -> pd.DataFrame:
    __tracebackhide__ = True
    result = as_result(result)
    if result.missing:
        raise AssertionError(repr(result))
    rows = result.tables["scores"]
    for key, wanted in (("concept", concept), ("layer", layer), ("target", target)):
        if wanted is not None:
            matches = rows[key].astype(str) == str(wanted)
            if not matches.any():
                raise TCAVError(f"The result has no {key} {wanted!r}. {suggest(wanted, rows[key].unique())}")
            rows = rows[matches]
    return rows


def _fail(reason: str, rows: pd.DataFrame) -> None:
    __tracebackhide__ = True
    rows = display.strongest(rows, _SHOWN)
    table = display.readable(rows).drop(columns=["95% interval", "random"])
    table.insert(6, "95% interval", list(map(display.interval, rows["effect_low"], rows["effect_high"])))
    raise AssertionError(f"{reason}\n{display.text(table)}")
