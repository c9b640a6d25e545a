"""The report's tables, whole, as data for its script. Each column comes with what it means."""

from typing import NamedTuple

import pandas as pd

from lightning_tcav.results import findings, storage, tables
from lightning_tcav.results.comparison import Comparison
from lightning_tcav.results.result import TCAVResult
from lightning_tcav.results.storage import Json


class Column(NamedTuple):
    key: str
    heading: str
    meaning: str = ""
    digits: int | None = None  # `None` for text.
    scale: float = 1
    least: float | None = None  # Smaller values are shown as "<" this, where a zero would mislead.


_CONCEPT, _LAYER, _CLASS = Column("concept", "concept"), Column("layer", "layer"), Column("target", "class")
_COUNT = Column("n", "examples", "How many examples the row rests on.", 0)
_P = Column("p_adjusted", "p", "How often chance would give so strong a row anywhere in the table.", 3, least=0.001)
_SCORES = (
    Column("score", "score", "The share of the class's examples whose output rises along the concept's direction.", 2),
    Column("score_low", "from", "The score's 95% interval.", 2),
    Column("score_high", "to", digits=2),
    Column("random_score", "random", "The score of random sets of examples.", 2),
    Column("effect", "effect", "How far the concept moves the output through this layer, in standard deviations.", 2),
    _P,
    Column("significant", "significant", "Whether p is 0.05 or less."),
    Column("cav_accuracy", "CAV accuracy", "How well this layer tells the concept's examples from others.", 2),
    _COUNT,
    Column("status", "status", "Why a figure is missing or doubtful, if one is."),
)
_MOVES = {
    "output": "The change in the class's output.",
    "others": "The mean change in the other outputs.",
    "predicted": "The change in the share predicted as the class.",
    "flipped": "The share of predictions that change.",
}
_VERDICT = (
    "relies: the reliance is significant, and 5 points or more. ignores: its whole interval is within 5 points of "
    "zero. associated: the model responds to the examples, but perhaps only to their class. unclear: anything else."
)
_EVIDENCE = (
    "edit: inputs were edited to add the concept. column: examples with and without it were compared within each "
    "class. labelled: its examples were compared with others of their class. examples: examples alone."
)


def of_result(result: TCAVResult) -> dict[str, Json]:
    frames, made = result.tables, {}
    if "reliance" in frames:
        made["reliance"] = table(findings.ranked(frames["reliance"]), *_reliance_columns(result.provenance))
    for name, keys in (("scores", ()), ("subgroups", (Column("subgroup", "subgroup"),))):
        if name in frames:
            rows = tables.strongest_scores(frames[name], len(frames[name]))
            made[name] = table(rows, _CONCEPT, _LAYER, _CLASS, *keys, *_SCORES)
    if len(frames["cosines"]):
        rows = frames["cosines"].sort_values("cosine", key=abs, ascending=False)
        cosine = Column("cosine", "cosine", "1 or -1 if the two directions are the same, and 0 if unrelated.", 2)
        made["cosines"] = table(rows, _CONCEPT, Column("other", "other concept"), _LAYER, cosine)
    if "interventions" in frames:
        columns = [Column("predicted", "predicted", "The share predicted as the class beforehand.", 2)]
        for move in ("step", "removal"):
            for what, meaning in _MOVES.items():
                columns.append(Column(f"{move}_{what}", f"{move}: {what}", meaning, 2))
                columns.append(Column(f"{move}_{what}_random", "at random", digits=2))
        made["interventions"] = table(frames["interventions"], _CONCEPT, _LAYER, _CLASS, _COUNT, *columns)
    return made


def of_comparison(comparison: Comparison) -> Json:
    rows, provenance = comparison.to_frame(), comparison.baseline.provenance
    order = rows.assign(size=rows["change"].abs()).sort_values(["regressed", "size"], ascending=False).index
    return table(
        rows.loc[order],
        _CONCEPT,
        _CLASS,
        Column("verdict", "outcome", "Only unchanged, improved and new pass."),
        _reliance("reliance_baseline", "baseline", f"Its reliance, in {findings.unit(provenance)}.", provenance),
        _reliance("reliance_candidate", "candidate", "Likewise.", provenance),
        _reliance("change", "change", "", provenance),
        _reliance("allowed", "allowed", "How far retraining alone may move this reliance.", provenance),
        Column("verdict_baseline", "baseline's verdict", _VERDICT),
        Column("verdict_candidate", "candidate's verdict"),
        Column("note", "note"),
    )


def of_spread(spread: pd.DataFrame) -> Json:
    return table(spread.reset_index(), _CLASS, *(Column(name, name, digits=0, scale=100) for name in spread))


def table(frame: pd.DataFrame, *columns: Column) -> Json:
    def cells(column: Column) -> pd.Series:
        values = frame[column.key]
        if column.digits is not None:
            return (values.astype(float) * column.scale).round(column.digits + 1)
        return values.map({True: "yes", False: "no"}) if values.dtype == bool else values.fillna("").astype(str)

    rows = storage.records(pd.DataFrame({column.key: cells(column) for column in columns}))
    return {"columns": [column._asdict() for column in columns], "rows": [list(row.values()) for row in rows]}


def _reliance_columns(provenance: Json) -> list[Column]:
    return [
        _CONCEPT,
        _CLASS,
        Column("verdict", "verdict", _VERDICT),
        _reliance("reliance", "reliance", tables.reliance_legend(provenance), provenance),
        _reliance("reliance_low", "from", "The reliance's 95% interval.", provenance),
        _reliance("reliance_high", "to", "", provenance),
        Column("flips", "flips, %", "The share of predictions that the concept changes.", 0, 100),
        _P,
        Column("evidence", "evidence", _EVIDENCE),
        _COUNT,
        Column("reason", "why unclear"),
    ]


def _reliance(key: str, heading: str, meaning: str, provenance: Json) -> Column:
    return Column(key, heading, meaning, *findings.scale(provenance))
