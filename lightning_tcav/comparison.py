"""Telling a real change of reliance from the noise of retraining. Importing this does not import torch."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lightning_tcav import display
from lightning_tcav.errors import TCAVError
from lightning_tcav.result import KEYS, Stored, TCAVResult, as_result

TOLERANCE = 1.0
FAILING = ("gained", "lost", "reversed", "missing", "unmeasured")
_SETTINGS = ("output", "estimator", "draws", "test", "seed", "max_per_class")
_CARRIED = ["score", "effect", "effect_low", "effect_high", "significant", "status"]


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The verdict on each row of a baseline."""

    baseline: TCAVResult
    candidate: TCAVResult
    _table: pd.DataFrame

    @property
    def regressed(self) -> bool:
        """Whether any row gained, lost or reversed a reliance, is missing, or could not be measured."""
        return bool(self._table["regressed"].any())

    def to_frame(self) -> pd.DataFrame:
        """A row per concept, layer and target, with both scores and effects, the `change` and the `verdict`."""
        return self._table.copy()

    def readable(self, limit: int) -> pd.DataFrame:
        """As text: the offending rows or, if there are none, those that moved most."""
        table = self._table[self._table["regressed"]] if self.regressed else self._table
        table = table.sort_values("change", key=np.abs, ascending=False, kind="stable").head(limit)

        def move(row: Mapping[str, Any], name: str, form: str) -> str:
            return " -> ".join(display.number(row[f"{name}_{side}"], form) for side in ("baseline", "candidate"))

        return pd.DataFrame(
            {key: str(row[key]) for key in KEYS}
            | {"score": move(row, "score", ".2f"), "effect": move(row, "effect", "+.2f")}
            | {
                "change": display.number(row["change"], "+.2f"),
                "verdict": row["verdict"],
                "note": row["note"],
            }
            for row in table.to_dict("records")
        )

    @property
    def summary(self) -> str:
        if not self.regressed:
            return f"No regression in {len(self._table):,} rows. These moved most:"
        counts = self._table["verdict"][self._table["regressed"]].value_counts()
        kinds = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        return f"Regression in {counts.sum():,} of {len(self._table):,} rows ({kinds}). The largest:"

    def __repr__(self) -> str:
        return f"{self.summary}\n{display.text(self.readable(12 if self.regressed else 5))}"


def compare(baseline: Stored, candidate: Stored, *, tolerance: float = TOLERANCE) -> Comparison:
    """Say which rows moved between two results, which way and how far.

    A row's `change` is the difference in `asinh(effect)`: additive near zero, and a log ratio for large
    effects, which vary in proportion to their size from one training to the next. The row regresses if the
    change exceeds `tolerance`, the effect is significant in at least one result, and the two effects' 95%
    intervals do not overlap.

    Args:
        baseline: A result, or the path of a saved one.
        candidate: Likewise.
        tolerance: How much change is noise. The default lets an effect go from 0 to 1.2, or from 2 to 5.7.

    Raises:
        TCAVError: If the two measured different things.
    """
    baseline, candidate = as_result(baseline), as_result(candidate)
    if not tolerance >= 0:
        raise TCAVError(f"`tolerance` must be zero or more, not {tolerance!r}.")
    if baseline.missing:
        raise TCAVError(f"The baseline has no rows, since its evaluation failed: {baseline.provenance['error']}")
    old, new = (result.tables["scores"][KEYS + _CARRIED].astype({"target": object}) for result in (baseline, candidate))
    if not candidate.missing and (differences := list(_differences(baseline.provenance, candidate.provenance))):
        raise TCAVError(
            "These results measured different things:\n- " + "\n- ".join(differences) + "\nMeasure both alike, or "
            "store a new baseline if the change is meant."
        )
    old, new = (pd.DataFrame(f[_CARRIED]).set_axis(pd.MultiIndex.from_frame(f[KEYS])) for f in (old, new))
    keys = old.index.append(new.index[~new.index.isin(old.index)])
    old, new = old.reindex(keys), new.reindex(keys)

    before, after = old["effect"].astype(float), new["effect"].astype(float)
    change = np.arcsinh(after) - np.arcsinh(before)
    was, is_now = old["significant"].eq(True), new["significant"].eq(True)
    apart = (new["effect_low"] > old["effect_high"]) | (new["effect_high"] < old["effect_low"])
    moved = (change.abs() > tolerance) & (was | is_now) & apart
    verdicts = {
        "missing": new["status"].isna(),
        "unmeasured": after.isna() | (before.isna() & old["status"].notna()),
        "new": old["status"].isna(),
        "reversed": moved & was & is_now & (before * after < 0),
        "gained": moved & (after.abs() > before.abs()),
        "lost": moved,
    }
    verdict = np.select(list(verdicts.values()), list(verdicts), "unchanged")
    reason = new["status"].where(after.isna(), "baseline: " + old["status"].astype(str))
    table = pd.DataFrame(
        {
            **{
                f"{name}_{side}": frame[name].astype(float)
                for name in ("score", "effect")
                for side, frame in (("baseline", old), ("candidate", new))
            },
            "change": change.round(6),
            "verdict": verdict,
            "regressed": np.isin(verdict, FAILING),
            "note": reason.where(verdict == "unmeasured", candidate.provenance.get("error", "")),
        }
    )
    return Comparison(baseline, candidate, table.reset_index())


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    settings = [(name, old[name], new[name]) for name in _SETTINGS]
    settings += [("layers", sorted(old["layers"]), sorted(new["layers"]))]
    settings += [(f"pooling at {name!r}", how, new["pooling"].get(name, how)) for name, how in old["pooling"].items()]
    old_targets, new_targets = old["targets"] or {}, new["targets"] or {}
    settings += [(f"target {name!r}", index, new_targets.get(name, index)) for name, index in old_targets.items()]
    sets = [("pool", old["pool"], new["pool"])]
    if old["targets"] == new["targets"] or not old_targets.keys() - new_targets.keys():
        sets += [("validation examples", old["validation"], new["validation"])]
    for name, before in old["concepts"].items():
        after = new["concepts"].get(name, before)  # If it has gone, its rows are missing.
        negatives = [record.get("negatives", []) for record in (before, after)]
        settings += [(f"sets of negatives of {name!r}", *map(len, negatives))]
        sets += [(f"examples of {name!r}", before["examples"], after["examples"])]
        sets += [(f"negatives of {name!r}", *pair) for pair in zip(*negatives, strict=False)]
    yield from (f"{name}: {before!r}, then {after!r}" for name, before, after in settings if before != after)
    for name, before, after in sets:
        # Rounding and decoders move each sum by far less than this; replacing one example moves it by more.
        slack = 2e-3 * max(before["norm"], after["norm"])
        if before["count"] != after["count"]:
            yield f"{name}: {before['count']:,}, then {after['count']:,} of them"
        elif math.dist([before["norm"], *before["sums"]], [after["norm"], *after["sums"]]) > slack:
            yield f"{name}: other contents, labels or preprocessing"
        elif before.get("groups") != after.get("groups"):
            yield f"{name}: other groups"
