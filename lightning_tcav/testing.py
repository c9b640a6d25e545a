"""Assertions for regression tests. A failure prints the offending rows."""

from lightning_tcav.results import expectations
from lightning_tcav.results.comparison import compare
from lightning_tcav.results.result import Stored, TCAVResult, as_result
from lightning_tcav.results.verdicts import THRESHOLD


def assert_no_regression(baseline: Stored, candidate: Stored, *, max_change: float | None = None) -> None:
    """Fail if `compare(baseline, candidate)` finds a regression. Each may be a result or a path."""
    __tracebackhide__ = True
    comparison = compare(baseline, candidate, max_change=max_change)
    if comparison.regressed:
        raise AssertionError(repr(comparison))


def assert_relies_on(
    result: Stored,
    concept: str,
    *,
    target: int | str | None = None,
    min_reliance: float = THRESHOLD,
    accept_associated: bool = False,
) -> None:
    """Fail unless the concept has the verdict `relies`.

    Args:
        result: A result, or the path of a saved one.
        concept: The concept's name. That of a column with categories stands for any of them.
        target: The class whose probability it must raise. By default, any class and either direction will do.
        min_reliance: The smallest change in probability that counts.
        accept_associated: Also accept `associated`, which is the most that examples alone can show.
    """
    __tracebackhide__ = True
    if failure := expectations.lacks_reliance(_measured(result), concept, target, min_reliance, accept_associated):
        raise AssertionError(str(failure))


def assert_does_not_rely_on(
    result: Stored, concept: str, *, target: int | str | None = None, max_reliance: float = THRESHOLD
) -> None:
    """Fail unless the reliance is shown to be small: its whole 95% interval within `max_reliance` of 0.

    Too little data widens the interval, and so fails. So does a concept that was not measured, that the watched
    layers cannot see, or that one of them responds to strongly.

    Args:
        result: A result, or the path of a saved one.
        concept: The concept's name. That of a column with categories stands for all of them.
        target: The class. By default, all classes.
        max_reliance: The largest change in probability, of either sign, that is harmless.
    """
    __tracebackhide__ = True
    if failure := expectations.may_rely(_measured(result), concept, target, max_reliance):
        raise AssertionError(str(failure))


def _measured(stored: Stored) -> TCAVResult:
    __tracebackhide__ = True
    result = as_result(stored)
    if result.missing:
        raise AssertionError(repr(result))
    return result
