"""Holding one result against what is expected of the model. The assertions and the command share these rules."""

from functools import partial
from typing import NamedTuple

import pandas as pd

from lightning_tcav.errors import TCAVError, suggest
from lightning_tcav.results import findings, tables, verdicts
from lightning_tcav.results.result import TCAVResult
from lightning_tcav.results.storage import Json

_SHOWN = 12


class Failure(NamedTuple):
    reason: str
    rows: pd.DataFrame
    provenance: Json

    def __str__(self) -> str:
        shown = findings.ranked(self.rows).head(_SHOWN)
        table = tables.text(tables.reliance(shown, self.provenance))
        more = [f"And {len(self.rows) - _SHOWN:,} more rows."] * (len(self.rows) > _SHOWN)
        doubts = [reason for reason in shown["reason"].head(1) if reason not in self.reason]
        return "\n".join([self.reason, table, *more, *doubts, tables.reliance_legend(self.provenance)])


def lacks_reliance(
    result: TCAVResult, concept: str, target: int | str | None, min_reliance: float, accept_associated: bool
) -> Failure | None:
    rows = _rows(result, concept, target)
    accepted = [verdicts.RELIES, verdicts.ASSOCIATED] if accept_associated else [verdicts.RELIES]
    # A concept that speaks for one class speaks against the others, which is not what naming one of those asks.
    is_signed = target is not None and result.provenance["output"]["task"] != "regression"
    by_layer = (rows["verdict"] == verdicts.ASSOCIATED) & (rows["reliance"].abs() < verdicts.THRESHOLD)
    size = rows["reliance"].where(~by_layer, verdicts.THRESHOLD * rows["layer_effect"] / rows["layer_effect"].abs())
    if (rows["verdict"].isin(accepted) & ((size if is_signed else size.abs()) >= min_reliance)).any():
        return None
    reason = f"No row shows a reliance on {concept!r} of at least {min_reliance}."
    if not accept_associated and (rows["verdict"] == verdicts.ASSOCIATED).any():
        reason += (
            " The output responds to its examples, but perhaps to the class they come from. Give `labels`, a `column` "
            "or an `edit`, or pass accept_associated=True."
        )
    return Failure(reason, rows, result.provenance)


def may_rely(result: TCAVResult, concept: str, target: int | str | None, max_reliance: float) -> Failure | None:
    rows, failure = _rows(result, concept, target), partial(Failure, provenance=result.provenance)
    beyond = ~(verdicts.reach(rows) <= max_reliance)
    responds = rows["verdict"] == verdicts.ASSOCIATED
    # Unless the user allows more than the threshold, a verdict of reliance stands whatever the interval's ends.
    found = (rows["verdict"] == verdicts.RELIES) & (beyond | (max_reliance <= verdicts.THRESHOLD))
    if found.any():
        return failure(f"The model relies on {concept!r}.", rows[found])
    if responds.any():
        return failure(f"The model responds to the examples of {concept!r}.", rows[responds])
    doubted = beyond | rows["reason"].isin(verdicts.DOUBTS)
    if doubted.any():
        return failure(f"Cannot rule out a reliance on {concept!r} beyond {max_reliance}.", rows[doubted])
    if not rows["visible"].all():
        return failure(f"Cannot rule out a reliance on {concept!r}. {verdicts.INVISIBLE}", rows[~rows["visible"]])
    return None


def check(result: TCAVResult) -> dict[str, Failure | None]:
    """For each concept that has an `expect`, how it falls short. Examples alone can show no more than `associated`."""
    result.to_frame("reliance")
    if result.missing:
        raise TCAVError(repr(result))
    expected = {
        record["source"]: record["expect"] for record in result.provenance["concepts"].values() if record["expect"]
    }
    if not expected:
        raise TCAVError("No concept in this result has an expectation. Measure it with Concept(..., expect='ignores').")
    return {
        name: may_rely(result, name, None, verdicts.THRESHOLD)
        if expect == verdicts.IGNORES
        else lacks_reliance(result, name, None, verdicts.THRESHOLD, accept_associated=True)
        for name, expect in expected.items()
    }


def _rows(result: TCAVResult, concept: str, target: int | str | None) -> pd.DataFrame:
    """A column's name stands for all its categories."""
    rows, records = result.to_frame("reliance"), result.provenance["concepts"]
    names = (
        [concept] if concept in records else [name for name, record in records.items() if record["source"] == concept]
    )
    if not names:
        raise TCAVError(f"The result has no concept {concept!r}. {suggest(concept, records)}")
    rows = rows[rows["concept"].isin(names)]
    if target is None:
        return rows
    if not (matches := rows["target"].astype(str) == str(target)).any():
        raise TCAVError(f"The result has no target {target!r}. {suggest(target, rows['target'].unique())}")
    return rows[matches]
