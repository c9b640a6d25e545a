"""Tables for people to read, in a terminal or a notebook."""

import html
from collections.abc import Iterator

import pandas as pd

from lightning_tcav.results import verdicts
from lightning_tcav.results.storage import Json, Tables
from lightning_tcav.stats import status

MAX_ROWS, MAX_VERDICTS = 40, 16
LEGEND = "* significant at 0.05, adjusted over the table. The effect gives the size."
CAUTION = (
    "A score is the share of a class's examples whose output rises along the concept's direction. It counts "
    "signs: it is not a size, and not proof of cause. The effect is the size, in standard deviations of the pool."
)


def number(value: float, form: str = ".2f") -> str:
    return "-" if value != value else format(value, form)


def interval(low: float, high: float) -> str:
    return "" if low != low else f"[{low:.2f}, {high:.2f}]"


def readable(scores: pd.DataFrame) -> pd.DataFrame:
    """The chief columns of a scores table, as text."""
    keys = [key for key in ("concept", "layer", "target", "subgroup", "n") if key in scores]
    rows = [
        {
            **{key: str(row[key]) for key in keys},
            "score": number(row["score"]),
            "95% interval": interval(row["score_low"], row["score_high"]),
            "random": number(row["random_score"]),
            "effect": number(row["effect"], "+.2f"),
            "accuracy": number(row["cav_accuracy"]),
            "p adjusted": number(row["p_adjusted"], ".3f") + (" *" if row["significant"] else "  "),
            "note": _note(row),
        }
        for row in scores.to_dict("records")
    ]
    return pd.DataFrame(rows)


def strongest(scores: pd.DataFrame, limit: int) -> pd.DataFrame:
    """At most `limit` rows in their own order, keeping the significant ones and the largest effects."""
    ranked = scores.assign(size=scores["effect"].abs()).sort_values(["significant", "size"], ascending=False)
    return scores.loc[ranked.index[:limit].sort_values()]


def text(frame: pd.DataFrame) -> str:
    """A frame of strings in aligned columns, with control characters made visible."""
    names = ("concept", "layer", "target", "subgroup", "note", "verdict", "evidence", "checkpoint")
    columns = []
    for name in frame.columns:
        cells = [name, *(cell if cell.isprintable() else repr(cell) for cell in map(str, frame[name]))]
        width = max(map(len, cells))
        if any(cells[1:]):
            columns.append([cell.ljust(width) if name in names else cell.rjust(width) for cell in cells])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def heading(provenance: Json) -> str:
    stage, step = provenance.get("stage"), provenance.get("step")
    where = "" if step is None else f" at step {step}"
    if stage in ("validate", "test"):  # A Trainer that has not trained is at step 0, whatever the weights.
        where = f" in {stage}(){where if step else ''}"
    if "weights" in provenance:
        where += f" of {provenance['weights']!r}"
    if "error" in provenance:
        return f"TCAV result{where} is missing: {provenance['error']}"
    return (
        f"TCAV{where}: {provenance['output']['task']} output, {provenance['estimator']} CAVs, "
        f"{provenance['draws']} draws, {provenance['test']}{' test' * (provenance['test'] == 'permutation')}"
    )


def facts(provenance: Json) -> dict[str, str]:
    """What was measured, in words."""

    def concept(name: str, record: Json) -> str:
        if "examples" not in record:
            return f"{name} ({record['evidence']})"
        against = sum(part["count"] for part in record.get("negatives", ()))
        return f"{name} ({record['examples']['count']} examples{f', against {against} of its own' * bool(against)})"

    scored = provenance.get("scored", provenance["validation"]["count"])
    return {
        "Concepts": "; ".join(concept(*item) for item in provenance["concepts"].items()),
        "Layers": "; ".join(f"{layer} ({pooling})" for layer, pooling in provenance["pooling"].items()),
        "Output": f"{provenance['output']['task']}, {provenance['output']['outputs']} wide",
        "Read": provenance.get("read", "the output of `forward`"),
        "Examples": f"{scored:,} scored, {provenance['pool']['count']:,} in the pool",
        "CAVs": f"{provenance['estimator']}, {provenance['draws']} draws, seed {provenance['seed']}",
        "Test": f"{provenance['test']}, at 0.05, adjusted over the table",
        "Versions": ", ".join(f"{name} {version}" for name, version in provenance["versions"].items()),
    }


def readable_reliance(rows: pd.DataFrame) -> pd.DataFrame:
    """The chief columns of a reliance table, as text."""
    return pd.DataFrame(
        {
            **{key: str(row[key]) for key in ("concept", "target", "evidence", "n")},
            "reliance": number(row["reliance"], "+.2f"),
            "95% interval": interval(row["reliance_low"], row["reliance_high"]),
            "flips": number(row["flips"], ".0%"),
            "verdict": row["verdict"],
            "note": row["reason"],
        }
        for row in rows.to_dict("records")
    )


def leading(reliance: pd.DataFrame, limit: int) -> pd.DataFrame:
    """At most `limit` rows: every concept's weightiest, then the next weightiest, in the order of the concepts."""
    weight = reliance["verdict"].map({verdicts.RELIES: 3, verdicts.ASSOCIATED: 2, verdicts.UNCLEAR: 1}).fillna(0)
    ranked = reliance.assign(weight=weight, size=reliance["reliance"].abs())
    ranked = ranked.sort_values(["weight", "size"], ascending=False)
    kept = ranked.loc[ranked.groupby("concept").cumcount().sort_values(kind="stable").index[:limit]]
    order = {name: place for place, name in enumerate(reliance["concept"].unique())}
    return reliance.loc[kept.sort_values("concept", key=lambda names: names.map(order), kind="stable").index]


def reliance_legend(provenance: Json) -> str:
    is_regression = provenance["output"]["task"] == "regression"
    what = "output, in its standard deviations," if is_regression else "predicted probability of the target"
    return f"Reliance is the change in the {what} when the concept is present."


def result_text(tables: Tables, provenance: Json) -> str:
    parts = [f"{text(table)}\n{footer}" for table, footer in _sections(tables, provenance)]
    return "\n".join([heading(provenance), "\n\n".join(parts)]).rstrip()


def result_html(tables: Tables, provenance: Json) -> str:
    parts = [
        f"{table.to_html(index=False, border=0)}<p>{html.escape(footer)}</p>"
        for table, footer in _sections(tables, provenance)
    ]
    body = f"<p>{html.escape(heading(provenance))}</p>{''.join(parts)}"
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'  # Or a notebook typesets `$x$`.


def _sections(tables: Tables, provenance: Json) -> Iterator[tuple[pd.DataFrame, str]]:
    scores, reliance = tables["scores"], tables.get("reliance")
    if reliance is not None and len(reliance):
        shown = leading(reliance, MAX_VERDICTS)
        cut = f"The {len(shown)} weightiest of {len(reliance):,} rows; `to_frame('reliance')` has all.\n"
        yield readable_reliance(shown), cut * (len(shown) < len(reliance)) + reliance_legend(provenance)
    if len(scores):
        yield readable(strongest(scores, MAX_ROWS)), _footer(scores)


def _footer(scores: pd.DataFrame) -> str:
    cut = f"The {MAX_ROWS} strongest of {len(scores):,} rows; `to_frame()` has all.\n"
    return cut * (len(scores) > MAX_ROWS) + LEGEND


def _note(row: Json) -> str:
    notes = [] if row["status"] == status.OK else [row["status"]]
    if row["status"] in (status.CONFLICT, status.CONSTANT_GRADIENT) and not row["learnable"]:
        notes.append(status.NOT_LEARNABLE)
    return ", ".join(notes)
