"""Telling a real change of reliance from the noise of retraining. Importing this does not import torch."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from lightning_tcav.errors import TCAVError
from lightning_tcav.results import display, verdicts
from lightning_tcav.results.comparability import differences
from lightning_tcav.results.result import FROM_FIRST_RELEASE, Stored, TCAVResult, as_result
from lightning_tcav.results.storage import Json

# Retraining moves a reliance by this much, and further by these shares of what both models have in common: of the
# concept's largest reliance, and of the row's own.
NOISE, CONCEPT_SHARE, ROW_SHARE = 0.08, 0.1, 0.25
EXAMPLES_NOISE = 0.06
_INDEPENDENT = 0.7  # The two results rest on the same examples, so about half of their variance is shared.
FAILING = ("gained", "lost", "reversed", "broke expectation", "missing", "unmeasured")
_KEYS = ["concept", "target"]
_FOUND = (verdicts.RELIES, verdicts.ASSOCIATED)


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The verdict on each row of a baseline's reliance table."""

    baseline: TCAVResult
    candidate: TCAVResult
    _table: pd.DataFrame

    @property
    def regressed(self) -> bool:
        """Whether any row gained, lost or reversed a reliance, broke an expectation, or is no longer measured."""
        return bool(self._table["regressed"].any())

    def to_frame(self) -> pd.DataFrame:
        """A row per concept and target, with both reliances, the `change`, what was `allowed`, and the `verdict`."""
        return self._table.copy()

    def readable(self, limit: int) -> pd.DataFrame:
        """As text: the offending rows or, if there are none, those that moved most."""
        table = self._table[self._table["regressed"]] if self.regressed else self._table
        table = table.sort_values("change", key=np.abs, ascending=False, kind="stable").head(limit)
        return pd.DataFrame(
            {
                **{key: str(row[key]) for key in _KEYS},
                "baseline": display.number(row["reliance_baseline"], "+.2f"),
                "candidate": display.number(row["reliance_candidate"], "+.2f"),
                "change": display.number(row["change"], "+.2f"),
                "allowed": display.number(row["allowed"]),
                "verdict": row["verdict"],
                "note": row["note"],
            }
            for row in table.to_dict("records")
        )

    @property
    def summary(self) -> str:
        if not self.regressed:
            return f"No regression in {len(self._table):,} rows. These reliances moved most:"
        counts = self._table["verdict"][self._table["regressed"]].value_counts()
        kinds = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        return f"Regression in {counts.sum():,} of {len(self._table):,} rows ({kinds}). The largest:"

    def __repr__(self) -> str:
        return f"{self.summary}\n{display.text(self.readable(12 if self.regressed else 5))}"


def compare(baseline: Stored, candidate: Stored, *, max_change: float | None = None) -> Comparison:
    """Say which reliances moved between two results, which way and how far.

    A row regresses if its reliance changes by more than is allowed and more than the two intervals explain, and
    one of the two models relies on the concept. A move towards what a concept's `expect` asks for never does.

    Args:
        baseline: A result, or the path of a saved one.
        candidate: Likewise.
        max_change: How much change in probability is allowed. By default 0.08, plus up to 35% of a reliance
            that both models have, since retraining moves a large reliance further than a small one.

    Raises:
        TCAVError: If the two measured different things.
    """
    baseline, candidate = as_result(baseline), as_result(candidate)
    _check_comparable(baseline, candidate, max_change)
    old, new = (
        result.tables["reliance"].astype({"target": object}).set_index(_KEYS) for result in (baseline, candidate)
    )
    keys = old.index.append(new.index[~new.index.isin(old.index)])
    old, new = old.reindex(keys), new.reindex(keys)
    before, after = old["reliance"].astype(float), new["reliance"].astype(float)
    change = after - before

    allowed = _usual_change(before, after, new["evidence"]) if max_change is None else pd.Series(max_change, keys)
    noise = _INDEPENDENT * np.hypot(*((rows["reliance_high"] - rows["reliance"]).astype(float) for rows in (old, new)))
    had, has = old["verdict"].isin(_FOUND), new["verdict"].isin(_FOUND)
    moved = (change.abs() > np.maximum(allowed, noise)) & (had | has)
    grew, is_reversed = after.abs() > before.abs(), had & has & (before * after < 0)

    expect = pd.Series([_expectation(name, baseline.provenance, candidate.provenance) for name, _ in keys], keys)
    towards = ((expect == verdicts.IGNORES) & ~grew) | ((expect == verdicts.RELIES) & grew & ~is_reversed)
    outcomes = {
        "missing": new["verdict"].isna(),
        "new": old["verdict"].isna(),
        "unmeasured": after.isna() & before.notna(),
        "improved": moved & towards,
        "reversed": moved & is_reversed,
        "gained": moved & grew,
        "lost": moved,
        "broke expectation": _breaks(expect, old, new),
    }
    verdict = np.select(list(outcomes.values()), list(outcomes), "unchanged")
    table = pd.DataFrame(
        {
            "evidence": new["evidence"].fillna(old["evidence"]),
            "reliance_baseline": before,
            "reliance_candidate": after,
            "change": change.round(6),
            "allowed": allowed.round(6),
            "verdict_baseline": old["verdict"],
            "verdict_candidate": new["verdict"],
            "verdict": verdict,
            "regressed": np.isin(verdict, FAILING),
            "note": new["reason"].where(after.isna(), "").fillna(candidate.provenance.get("error", "")),
        }
    )
    return Comparison(baseline, candidate, table.reset_index())


def _usual_change(before: pd.Series, after: pd.Series, evidence: pd.Series) -> pd.Series:
    of_concept = np.minimum(*(side.abs().groupby(level="concept").transform("max") for side in (before, after)))
    of_row = np.minimum(before.abs(), after.abs()).where(before * after > 0, 0)
    # The figure for examples alone is mostly the class that they come from, which retraining moves less.
    return (NOISE + ROW_SHARE * of_row).where(evidence != "examples", EXAMPLES_NOISE) + CONCEPT_SHARE * of_concept


def _check_comparable(baseline: TCAVResult, candidate: TCAVResult, max_change: float | None) -> None:
    if max_change is not None and not max_change >= 0:
        raise TCAVError(f"`max_change` must be zero or more, not {max_change!r}.")
    if baseline.missing:
        raise TCAVError(f"The baseline has no rows, since its evaluation failed: {baseline.provenance['error']}")
    if "reliance" not in baseline.tables:
        raise TCAVError(
            f"The baseline {FROM_FIRST_RELEASE} Store a new baseline: measure its model again and save the result, "
            "or run pytest with --force-regen."
        )
    if "reliance" not in candidate.tables:
        raise TCAVError(f"The candidate {FROM_FIRST_RELEASE} Measure its model again.")
    if not candidate.missing and (found := list(differences(baseline.provenance, candidate.provenance))):
        raise TCAVError(
            "These results measured different things:\n- " + "\n- ".join(found) + "\nMeasure both alike, or "
            "store a new baseline if the change is meant."
        )


def _expectation(concept: str, old: Json, new: Json) -> str | None:
    """The candidate's, since it is the user's current word."""
    record = new.get("concepts", {}).get(concept) or old["concepts"][concept]
    return str(record["expect"]) if record.get("expect") else None


def _breaks(expect: pd.Series, old: pd.DataFrame, new: pd.DataFrame) -> pd.Series:
    """The rows by which a concept that met its expectation has stopped doing so, however small the change."""

    def anywhere(rows: pd.Series) -> pd.Series:
        return rows.groupby(level="concept").transform("any")

    had, has = old["verdict"].isin(_FOUND), new["verdict"].isin(_FOUND)
    began = (expect == verdicts.IGNORES) & (new["verdict"] == verdicts.RELIES) & ~anywhere(had)
    ended = (expect == verdicts.RELIES) & had & ~anywhere(has)
    return (began & (new["reliance"].abs() > old["reliance"].abs())) | (
        ended & (new["reliance"].abs() < old["reliance"].abs())
    )
