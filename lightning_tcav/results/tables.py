"""A result's tables as text: the chief columns, rounded, under plain headings."""

from collections.abc import Sequence

import pandas as pd

from lightning_tcav.results import findings, names
from lightning_tcav.results.findings import Finding
from lightning_tcav.results.storage import Json, Measured
from lightning_tcav.stats import status

SCORE_LEGEND = (
    "A TCAV score is the share of a class's examples whose output rises along the concept's direction at a layer. "
    "It counts signs, so it is neither a size nor proof of cause. The effect is the size, in standard deviations. "
    "A star means significant at 0.05, adjusted over the table."
)
_NAMES = ("concept", "layer", "target", "subgroup")
_WORDS = (*_NAMES, "note", "verdict", "evidence")


def number(value: float, form: str = ".2f") -> str:
    return "-" if value != value else format(value, form)


def reliance_legend(provenance: Json) -> str:
    what = "output" if findings.is_regression(provenance) else "prediction"
    return f"Reliance is how far the concept moves the {what}, in {findings.unit(provenance)}."


def reliance(rows: pd.DataFrame, provenance: Json) -> pd.DataFrame:
    def interval(row: Json) -> str:
        low, high = (findings.figure(row[f"reliance_{end}"], provenance) for end in ("low", "high"))
        return f"{low} to {high}" if row["reliance"] == row["reliance"] else ""

    return pd.DataFrame(
        {
            **{key: str(row[key]) for key in ("concept", "target", "evidence")},
            "reliance": findings.figure(row["reliance"], provenance, signed=True),
            "95% interval": interval(row),
            "verdict": row["verdict"],
        }
        for row in rows.to_dict("records")
    )


def evidence(result: Measured, shown: Sequence[Finding]) -> pd.DataFrame:
    """The row behind each finding, with its TCAV score at the layer where the effect is largest."""
    keys = [(finding.concept, finding.target) for finding in shown]
    rows = result.tables["reliance"].set_index(["concept", "target"]).loc[keys].reset_index()
    scored = result.tables["scores"].dropna(subset="score").sort_values("effect", key=abs, ascending=False)
    best = scored.drop_duplicates(["concept", "target"]).set_index(["concept", "target"])["score"].reindex(keys)
    return reliance(rows, result.provenance).assign(TCAV=[number(score) for score in best])


def scores(rows: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {
            **{key: str(row[key]) for key in ("concept", "layer", "target")},
            "score": number(row["score"]),
            "effect": number(row["effect"], "+.2f") + (" *" if row["significant"] else "  "),
            "note": "" if row["status"] == status.OK else row["status"],
        }
        for row in rows.to_dict("records")
    )


def strongest_scores(rows: pd.DataFrame, limit: int) -> pd.DataFrame:
    """The significant rows first, and the largest effects first."""
    order = rows.assign(size=rows["effect"].abs()).sort_values(["significant", "size"], ascending=False).index
    return rows.loc[order[:limit]]


def fitted_text(frame: pd.DataFrame, columns: int) -> str:
    """Like `text`, with the names as long as there is room for in so many columns."""
    for name_width in range(32, 11, -2):
        table = text(frame, name_width)
        if max(map(names.width, table.split("\n"))) <= columns:
            break
    return table


def text(frame: pd.DataFrame, name_width: int = 24) -> str:
    """A frame of strings in aligned columns."""
    columns = []
    for heading in frame.columns:
        labels = names.shortened(frame[heading], name_width if heading in _NAMES else None)
        cells = [heading, *(labels[cell] for cell in frame[heading])]
        if any(cells[1:]):
            widest = max(map(names.width, cells))
            gaps = [" " * (widest - names.width(cell)) for cell in cells]
            pairs = zip(cells, gaps, strict=True)
            columns.append([cell + gap if heading in _WORDS else gap + cell for cell, gap in pairs])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))
