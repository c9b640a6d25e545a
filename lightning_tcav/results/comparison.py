"""Telling a real change of reliance from the noise of retraining. Importing this does not import torch."""

import os
from dataclasses import dataclass

import numpy as np
import pandas as pd

from lightning_tcav.errors import TCAVError
from lightning_tcav.results import display, findings, names, tables, verdicts
from lightning_tcav.results.comparability import differences
from lightning_tcav.results.result import FROM_FIRST_RELEASE, Stored, TCAVResult, as_result
from lightning_tcav.results.storage import Json

# Retraining moves a reliance by this much, and further by these shares of what both models have in common: of the
# concept's largest reliance, and of the row's own.
NOISE, CONCEPT_SHARE, ROW_SHARE = 0.08, 0.1, 0.25
# Which classes pay for a concept's gain changes from one training to the next, far more than the gain does.
PAYING_SHARE = 0.4
EXAMPLES_NOISE = 0.075
# The two results rest on the same examples, so only this share of their intervals is independent. For examples alone
# an interval is mostly the luck of their classes, which is the same in both.
_INDEPENDENT, _EXAMPLES_INDEPENDENT = 0.7, 0.3
FAILING = ("gained", "lost", "reversed", "broke expectation", "missing", "unmeasured")
_KEYS = ["concept", "target"]
_SIDES = ("baseline", "candidate")
_SHOWN_CONCEPTS = 8
_FOUND = (verdicts.RELIES, verdicts.ASSOCIATED)


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The verdict on each row of a baseline's reliance table.

    Attributes:
        baseline: The earlier result.
        candidate: The result that was held against it.
        sources: Where each of the two came from, in words: its file, checkpoint, epoch and step, where known.
    """

    baseline: TCAVResult
    candidate: TCAVResult
    sources: tuple[str, str]
    _table: pd.DataFrame

    @property
    def regressed(self) -> bool:
        """Whether any row gained, lost or reversed a reliance, broke an expectation, or is no longer measured."""
        return bool(self._table["regressed"].any())

    def to_frame(self) -> pd.DataFrame:
        """A row per concept and target, with both reliances, the `change`, what was `allowed`, and the `verdict`."""
        return self._table.copy()

    @property
    def leading_rows(self) -> pd.DataFrame:
        """The weightiest row of each concept: regressions first, then improvements, then the largest changes."""
        table = self._table
        ranks = table[["regressed"]].assign(
            improved=table["verdict"] == "improved",
            change=table["change"].abs().round(3),
            level=table["reliance_baseline"].fillna(0) + table["reliance_candidate"].fillna(0),
        )
        return table.loc[ranks.sort_values(list(ranks), ascending=False).index].drop_duplicates("concept")

    @property
    def summary(self) -> str:
        """Whether the candidate passes, in a sentence."""
        if self.candidate.missing:
            return f"The candidate fails, since it could not be measured: {self.candidate.provenance['error']}"
        if not self.regressed:
            return f"The candidate passes. No regression in {len(self._table):,} rows."
        counts = self._table["verdict"][self._table["regressed"]].value_counts()
        kinds = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        return f"The candidate fails. Regression in {counts.sum():,} of {len(self._table):,} rows ({kinds})."

    def __repr__(self) -> str:
        leads, provenance = self.leading_rows, self.baseline.provenance
        shown = leads.head(_SHOWN_CONCEPTS).to_dict("records")
        table = pd.DataFrame(
            {
                **{key: str(row[key]) for key in _KEYS},
                **{side: findings.figure(row[f"reliance_{side}"], provenance, True) for side in _SIDES},
                "allowed change": findings.figure(row["allowed"], provenance),
                "verdict": row["verdict"],
            }
            for row in shown
        )
        news = [findings.change_statement(row, provenance) for row in shown[:3] if row["verdict"] != "unchanged"]
        closing = (
            f"In {findings.unit(provenance)}: the weightiest row of {len(shown)} of {len(leads):,} concepts. "
            f"to_frame() has all. Baseline: {self.sources[0]}. Candidate: {self.sources[1]}."
        )
        opening = [line for text in (self.summary, *news) for line in names.wrapped(text, display.COLUMNS)]
        return "\n".join(
            [*opening, "", tables.fitted_text(table, display.COLUMNS), *names.wrapped(closing, display.COLUMNS)]
        )


def compare(baseline: Stored, candidate: Stored, *, max_change: float | None = None) -> Comparison:
    """Say which reliances moved between two results, which way and how far.

    A row regresses if its reliance changes by more than is allowed and more than the two intervals explain, and
    one of the two models relies on the concept for some class. A move towards its `expect` never does.

    Args:
        baseline: A result, or the path of a saved one.
        candidate: Likewise.
        max_change: How much change in probability is allowed. By default 0.08, plus a share of any reliance
            that both models have, since retraining moves a large reliance further than a small one.

    Raises:
        TCAVError: If the two measured different things.
    """
    given, baseline, candidate = (baseline, candidate), as_result(baseline), as_result(candidate)
    _check_comparable(baseline, candidate, max_change)
    old, new = (
        result.tables["reliance"].astype({"target": object}).set_index(_KEYS) for result in (baseline, candidate)
    )
    keys = old.index.append(new.index[~new.index.isin(old.index)])
    old, new = old.reindex(keys), new.reindex(keys)
    before, after = old["reliance"].astype(float), new["reliance"].astype(float)
    change = after - before

    is_examples, compete = old["evidence"] == "examples", baseline.provenance["output"]["task"] == "multiclass"
    allowed = _usual_change(before, after, is_examples, compete) if max_change is None else pd.Series(max_change, keys)
    margins = ((rows["reliance_high"] - rows["reliance"]).astype(float) for rows in (old, new))
    noise = np.where(is_examples, _EXAMPLES_INDEPENDENT, _INDEPENDENT) * np.hypot(*margins)
    had, has = old["verdict"].isin(_FOUND), new["verdict"].isin(_FOUND)
    moved = (change.abs() > np.maximum(allowed, noise)) & (had | has).groupby(level="concept").transform("any")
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
    sources = _source(given[0], baseline.provenance), _source(given[1], candidate.provenance)
    return Comparison(baseline, candidate, sources, table.reset_index())


def _source(given: Stored, provenance: Json) -> str:
    parts = [] if isinstance(given, TCAVResult) else [os.path.basename(given)]
    parts += [f"{key} {provenance[key]}" for key in ("checkpoint", "epoch", "step") if provenance.get(key) is not None]
    return ", ".join(parts) or "a result in memory"


def _usual_change(before: pd.Series, after: pd.Series, is_examples: pd.Series, compete: bool) -> pd.Series:
    """`compete` says that one class's gain is the others' loss."""

    def shared(old: pd.Series, new: pd.Series) -> pd.Series:
        return np.minimum(*(side.groupby(level="concept").transform("max") for side in (old, new)))

    of_row = np.minimum(before.abs(), after.abs()).where(before * after > 0, 0)
    # The figure for examples alone is mostly the class that they come from, which retraining hardly moves.
    usual = (NOISE + CONCEPT_SHARE * shared(before.abs(), after.abs()) + ROW_SHARE * of_row).mask(
        is_examples, EXAMPLES_NOISE
    )
    pays = compete & (np.maximum(before, after) < verdicts.THRESHOLD)
    return usual.mask(pays, np.maximum(usual, NOISE + PAYING_SHARE * shared(before, after)))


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
