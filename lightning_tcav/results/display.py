"""Tables for people to read, in a terminal or a notebook."""

import html

import pandas as pd

from lightning_tcav.results.storage import Json
from lightning_tcav.stats import status

MAX_ROWS = 60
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
    names = ("concept", "layer", "target", "subgroup", "note", "verdict", "checkpoint")
    columns = []
    for name in frame.columns:
        cells = [name, *(cell if cell.isprintable() else repr(cell) for cell in map(str, frame[name]))]
        width = max(map(len, cells))
        if any(cells[1:]):
            columns.append([cell.ljust(width) if name in names else cell.rjust(width) for cell in cells])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def heading(provenance: Json) -> str:
    where = "" if provenance.get("step") is None else f" at step {provenance['step']}"
    if "error" in provenance:
        return f"TCAV result{where} is missing: {provenance['error']}"
    return (
        f"TCAV{where}: {provenance['output']['task']} output, {provenance['estimator']} CAVs, "
        f"{provenance['draws']} draws, {provenance['test']}{' test' * (provenance['test'] == 'permutation')}"
    )


def facts(provenance: Json) -> dict[str, str]:
    """What was measured, in words."""

    def concept(name: str, record: Json) -> str:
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


def result_text(scores: pd.DataFrame, provenance: Json) -> str:
    if scores.empty:
        return heading(provenance)
    return "\n".join([heading(provenance), text(readable(strongest(scores, MAX_ROWS))), _footer(scores)])


def result_html(scores: pd.DataFrame, provenance: Json) -> str:
    table = "" if scores.empty else readable(strongest(scores, MAX_ROWS)).to_html(index=False, border=0)
    parts = f"<p>{html.escape(heading(provenance))}</p>{table}<p>{html.escape(_footer(scores))}</p>"
    return f'<div class="tex2jax_ignore mathjax_ignore">{parts}</div>'  # Or a notebook typesets `$x$`.


def _footer(scores: pd.DataFrame) -> str:
    cut = f"The {MAX_ROWS} strongest of {len(scores):,} rows; `to_frame()` has all.\n"
    return cut * (len(scores) > MAX_ROWS) + LEGEND


def _note(row: Json) -> str:
    notes = [] if row["status"] == status.OK else [row["status"]]
    if row["status"] in (status.CONFLICT, status.CONSTANT_GRADIENT) and not row["learnable"]:
        notes.append(status.NOT_LEARNABLE)
    return ", ".join(notes)
