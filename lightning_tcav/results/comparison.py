"""Telling a real change of reliance from the noise of retraining. Importing this does not import torch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from lightning_tcav.errors import TCAVError
from lightning_tcav.results import display
from lightning_tcav.results.result import KEYS, Stored, TCAVResult, as_result
from lightning_tcav.results.storage import Json

TOLERANCE = 0.9
LEADING_SHARE = 0.8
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

        def move(row: Json, name: str, form: str) -> str:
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
    effects. A concept that a model uses has side effects on other classes and layers, which swing with the
    seed. So only *leading* rows can regress: significant ones within 80% of their concept's largest effect.
    One does if, in the other result, its class falls short of it by more than `tolerance` at every layer.
    Other rows that moved that far are marked `shifted`, and pass.

    Args:
        baseline: A result, or the path of a saved one.
        candidate: Likewise.
        tolerance: How much change is noise. The default lets an effect go from 0 to 1.0, or from 2 to 5.1.

    Raises:
        TCAVError: If the two measured different things.
    """
    baseline, candidate = as_result(baseline), as_result(candidate)
    if not tolerance >= 0:
        raise TCAVError(f"`tolerance` must be zero or more, not {tolerance!r}.")
    if baseline.missing:
        raise TCAVError(f"The baseline has no rows, since its evaluation failed: {baseline.provenance['error']}")
    old, new = (result.tables["scores"][KEYS + _CARRIED].astype({"target": object}) for result in (baseline, candidate))
    dropped = candidate.provenance.get("targets") is not None and not old["target"].isin(new["target"]).all()
    if not candidate.missing and (differences := [*_differences(baseline.provenance, candidate.provenance, dropped)]):
        raise TCAVError(
            "These results measured different things:\n- " + "\n- ".join(differences) + "\nMeasure both alike, or "
            "store a new baseline if the change is meant."
        )
    old, new = (pd.DataFrame(f[_CARRIED]).set_axis(pd.MultiIndex.from_frame(f[KEYS])) for f in (old, new))
    keys = old.index.append(new.index[~new.index.isin(old.index)])
    old, new = old.reindex(keys), new.reindex(keys)

    before, after = old["effect"].astype(float), new["effect"].astype(float)
    change = np.arcsinh(after) - np.arcsinh(before)
    apart = (new["effect_low"] > old["effect_high"]) | (new["effect_high"] < old["effect_low"])
    gained, lost = apart & _unmatched(new, after, before, tolerance), apart & _unmatched(old, before, after, tolerance)
    significant = old["significant"].eq(True), new["significant"].eq(True)
    verdicts = {
        "missing": new["status"].isna(),
        "unmeasured": after.isna() | (before.isna() & old["status"].notna()),
        "new": old["status"].isna(),
        "reversed": (gained | lost) & significant[0] & significant[1] & (before * after < 0),
        "gained": gained,
        "lost": lost,
        "shifted": apart & (change.abs() > tolerance) & (significant[0] | significant[1]),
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


def _unmatched(rows: pd.DataFrame, effect: pd.Series, other: pd.Series, tolerance: float) -> pd.Series:
    """The leading rows of one result that the `other` result's effects do not come near."""
    by_concept = effect.groupby(level="concept", sort=False)
    highest, lowest = by_concept.transform("max"), by_concept.transform("min")
    # Evidence for one class is evidence against its rivals, so a concept counts as negative only if clearly so.
    sign = np.where(-lowest > 2 * highest, -1, 1)
    leading = rows["significant"].eq(True) & (sign * effect >= LEADING_SHARE * highest.where(sign > 0, -lowest))
    matched = (sign * other).groupby(level=["concept", "target"], sort=False).transform("max").clip(lower=0)
    return leading & (np.arcsinh(sign * effect) - np.arcsinh(matched) > tolerance)


def _differences(old: Json, new: Json, targets_dropped: bool) -> Iterator[str]:
    settings = [(name, old[name], new[name]) for name in _SETTINGS]
    settings += [("layers", sorted(old["layers"]), sorted(new["layers"]))]
    settings += [(f"pooling at {name!r}", how, new["pooling"].get(name, how)) for name, how in old["pooling"].items()]
    old_targets, new_targets = old["targets"] or {}, new["targets"] or {}
    settings += [(f"target {name!r}", index, new_targets.get(name, index)) for name, index in old_targets.items()]
    sets = [("pool", old["pool"], new["pool"])]
    if not targets_dropped:  # If some were, their rows are missing and so are their examples.
        sets += [("validation examples", old["validation"], new["validation"])]
    for name, before in old["concepts"].items():
        after = new["concepts"].get(name, before)  # If it has gone, its rows are missing.
        negatives = [record.get("negatives", []) for record in (before, after)]
        settings += [(f"sets of negatives of {name!r}", len(negatives[0]), len(negatives[1]))]
        sets += [(f"examples of {name!r}", before["examples"], after["examples"])]
        sets += [(f"negatives of {name!r}", a, b) for a, b in zip(*negatives, strict=False)]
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
