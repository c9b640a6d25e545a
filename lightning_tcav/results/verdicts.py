"""From a reliance and its interval to a verdict, with the reason where that is `unclear`."""

import math

import numpy as np
import pandas as pd

from lightning_tcav.stats import status

RELIES, ASSOCIATED, IGNORES, UNCLEAR = "relies", "associated", "ignores", "unclear"
THRESHOLD = 0.05  # The smallest reliance that matters, in probability.
_CLEARLY_MORE = 0.1
LEVEL = 0.05
# A significant effect of this many standard deviations at a layer is more than a trace.
ASSOCIATED_EFFECT, CONTRADICTING_EFFECT = 0.5, 1.0
COLUMNS = [
    *("concept", "target", "evidence", "n", "reliance", "reliance_low", "reliance_high", "flips", "p_adjusted"),
    *("verdict", "reason", "layer_effect", "visible"),
]
INVISIBLE = "The watched layers cannot tell it from its absence. Give more examples of it, or watch earlier layers."
CONTRADICTED = "The output barely moves, but a layer responds strongly: other cues may be covering for it."
_WITH_LABEL = "It goes with the label, and adds little beyond it. An `edit` would tell cause from company."
DOUBTS = (CONTRADICTED, INVISIBLE, _WITH_LABEL)
_OBSTACLES = {
    status.NO_VARIATION: "It never varies within a class, so it cannot be told from the class. Add examples that "
    "break the pattern, or give an `edit`.",
    status.TOO_FEW: "There are too few distinct examples of it. Give 30 or more.",
    "": "It could not be measured: no class has enough examples, or an output was not finite.",
}


def judged(measured: pd.DataFrame) -> pd.DataFrame:
    """Add `verdict` and `reason`.

    Args:
        measured: The other `COLUMNS`; `obstacle`, the status that left a row unmeasured; and `across_labels`, the
            most that a regression's output may differ if the label is not held fixed.
    """
    size, is_examples = measured["reliance"].abs(), measured["evidence"] == "examples"
    # A narrow interval across the threshold shows a small reliance, but not on which side of it.
    is_borderline = (2 * size - reach(measured) < THRESHOLD) & (reach(measured) < _CLEARLY_MORE)
    matters = (measured["p_adjusted"] <= LEVEL) & (size >= THRESHOLD) & ~is_borderline
    is_small = reach(measured) <= THRESHOLD
    is_contradicted = measured["layer_effect"].abs() >= CONTRADICTING_EFFECT
    # Examples can only show what the layers see in them. An edit or a column is measured without the layers.
    is_hidden = ~measured["visible"] & measured["evidence"].isin(["examples", "labelled"])
    doubts = {CONTRADICTED: is_contradicted, INVISIBLE: is_hidden, _WITH_LABEL: measured["across_labels"] > THRESHOLD}
    doubt = np.select(list(doubts.values()), list(doubts), "")
    responds = is_examples & (matters | (measured["layer_effect"].abs() >= ASSOCIATED_EFFECT))
    verdict = np.select([responds, matters, is_small & (doubt == "")], [ASSOCIATED, RELIES, IGNORES], UNCLEAR)
    is_doubted = is_small | ((doubt == INVISIBLE) & size.notna())
    reason = np.where((verdict == UNCLEAR) & is_doubted, doubt, "").astype(object)
    for row in np.flatnonzero((verdict == UNCLEAR) & ~is_doubted).tolist():
        reason[row] = _what_would_settle(*(measured[name].iat[row] for name in _NEEDED))
    return measured.assign(verdict=verdict, reason=reason)[COLUMNS]


def reach(rows: pd.DataFrame) -> pd.Series:
    """How far from zero each interval goes. NaN where there is none."""
    return np.maximum(rows["reliance_low"].abs(), rows["reliance_high"].abs())


_NEEDED = ("reliance", "reliance_high", "n", "evidence", "obstacle")


def _what_would_settle(reliance: float, high: float, count: int, evidence: str, obstacle: str) -> str:
    if math.isnan(reliance):
        return _OBSTACLES.get(obstacle, f"It could not be measured: {obstacle}.")
    # An interval narrows with the root of the count. Past the threshold it must clear zero, with room to adjust.
    room = THRESHOLD - abs(reliance) if abs(reliance) < THRESHOLD else abs(reliance) / 1.5
    factor = ((high - reliance) / max(room, 1e-9)) ** 2
    if abs(reliance) + high - reliance < _CLEARLY_MORE and (factor > 20 or abs(reliance) >= THRESHOLD):
        return "It is small in any case, but too near the threshold to tell."
    examples = "examples of it" if evidence in ("examples", "labelled") else "validation examples"
    more = count * (min(max(factor, 1.2), 20) - 1)
    scale = 10 ** int(math.log10(max(more, 1)))  # One digit is as much as this estimate is good for.
    return f"{'About' if factor <= 20 else 'Over'} {math.ceil(more / scale) * scale:,} more {examples} would settle it."
