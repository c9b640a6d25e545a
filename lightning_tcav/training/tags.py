"""Which figures are logged, and under what names."""

import re
from collections.abc import Collection, Mapping, Sequence
from urllib.parse import quote

import pandas as pd

from lightning_tcav.data.columns import category_name
from lightning_tcav.errors import TCAVError, suggest
from lightning_tcav.results.result import TCAVResult

MAX_ROWS = 500
MAX_TARGETS = 20
_ROW_AXES = ("concept", "layer", "target")
_RELIANCE_COLUMNS = ("reliance", "reliance_low", "reliance_high")
_ROW_COLUMNS = (
    *("n", "score_low", "score_high", "random_score", "sensitivity"),
    *("effect", "p_value", "p_adjusted", "significant"),
)
_LAYER_COLUMNS = ("cav_accuracy", "cav_rotation", "significant_count", "largest_effect")
# What the loggers can be sent. The first two always are, and users ask for the others with `tags=`.
KINDS = (
    *("score", *_RELIANCE_COLUMNS, "largest_reliance", *_ROW_COLUMNS, *_LAYER_COLUMNS),
    *("missing", "sensitivities", "heat_maps", "trends"),
)


def kinds_to_log(wanted: str | Sequence[str]) -> frozenset[str]:
    listed = KINDS if wanted == "all" else [wanted] if isinstance(wanted, str) else list(wanted or ())
    for kind in listed:
        if kind not in KINDS:
            raise TCAVError(f"`tags` has no kind {kind!r}. {suggest(kind, ['all', *KINDS])}")
    return frozenset([*KINDS[:2], *listed])


def for_loggers(
    values: Mapping[str, float], prefix: str, kinds: Collection[str], monitored: Collection[str]
) -> dict[str, float]:
    """The tags of `kinds`, those that are monitored, and a failure. Unmeasured ones are left out."""
    heads = {prefix if kind == "score" else f"{prefix}_{kind}" for kind in kinds}
    always = {*monitored, f"{prefix}_missing"} if values.get(f"{prefix}_missing") else monitored
    return {
        tag: value
        for tag, value in values.items()
        if value == value and (tag.partition("/")[0] in heads or tag in always)
    }


def escape(name: object) -> str:
    """Percent-encode what a logger might split on or drop. Different names stay different."""
    text = re.sub(r"[^\w .:-]", lambda match: quote(match[0], safe="").replace("~", "%7E"), str(name))
    return text.replace(".", "%2E") if not text.strip(".") else text


def stage_prefix(prefix: str, stage: str) -> str:
    """Keeps `validate` and `test` out of the training curves."""
    return prefix if stage == "fit" else f"{prefix}_{stage}"


def path(*names: object) -> str:
    return "/".join(map(escape, names))


def logged_rows(result: TCAVResult) -> pd.DataFrame:
    """The rows that get curves: the first targets, so that the set is the same at every validation."""
    scores = result.tables["scores"]
    targets = scores["target"].unique()
    limit = max(MAX_ROWS * len(targets) // max(len(scores), 1), 1)
    if result.provenance.get("targets") is None:
        limit = min(limit, MAX_TARGETS)
    return scores if len(targets) <= limit else scores[scores["target"].isin(targets[:limit])]


def scalars(result: TCAVResult, prefix: str, monitored: Collection[str]) -> dict[str, float]:
    """Every tag's value. A monitored tag is there even if its row gets no curves. NaN means unmeasured."""
    values = {f"{prefix}_missing": float(result.missing)}
    if result.missing:
        return values
    scores, shown = result.tables["scores"], logged_rows(result)
    values |= _reliance_scalars(result, prefix, monitored) | _row_scalars(shown, prefix)
    if wanted := {tag.rpartition("/")[2] for tag in monitored if tag not in values}:
        extra = _row_scalars(scores[scores["target"].map(escape).isin(wanted)], prefix)
        values |= {tag: extra[tag] for tag in monitored if tag in extra}
    summaries: dict[tuple[str, str], list[list[float]]] = {}
    for concept, layer, *figures in zip(
        *(scores[name].tolist() for name in ("concept", "layer", "cav_accuracy", "significant", "effect")),
        strict=True,
    ):
        summaries.setdefault((concept, layer), []).append(figures)
    for key, rows in summaries.items():
        where, (accuracy, significant, effects) = path(*key), zip(*rows, strict=True)
        sizes = [abs(effect) for effect in effects if effect == effect]
        values[f"{prefix}_cav_accuracy/{where}"] = accuracy[0]
        values[f"{prefix}_significant_count/{where}"] = float(sum(significant)) if sizes else float("nan")
        values[f"{prefix}_largest_effect/{where}"] = max(sizes, default=float("nan"))
    if "rotation" in result.tables:
        for concept, layer, degrees in result.tables["rotation"].itertuples(index=False):
            values[f"{prefix}_cav_rotation/{path(concept, layer)}"] = degrees
    return values


def axes_by_head(prefix: str) -> dict[str, tuple[str, ...]]:
    """Each first part of our tags, and the parts that follow it."""
    heads: dict[str, tuple[str, ...]] = {prefix: _ROW_AXES, f"{prefix}_missing": ()}
    heads |= {f"{prefix}_{name}": _ROW_AXES for name in _ROW_COLUMNS}
    heads |= {f"{prefix}_{name}": ("concept", "layer") for name in _LAYER_COLUMNS}
    heads |= {f"{prefix}_{name}": ("concept", "target") for name in _RELIANCE_COLUMNS}
    return heads | {f"{prefix}_largest_reliance": ("concept",)}


def check_monitored(
    monitored: Collection[str], prefix: str, known: Mapping[str, Collection[object]], columns: Collection[str]
) -> None:
    """Refuse a monitored tag that will never have a value.

    Args:
        known: The concepts, layers and targets.
        columns: The concepts that may turn out to have categories, which only a whole validation shows.
    """
    categories = tuple(escape(category_name(name, "")) for name in columns)
    for tag in sorted(monitored):
        head, *parts = tag.split("/")
        if len(parts) != len(axes := axes_by_head(prefix)[head]):
            form = "/".join([head, *(f"{{{axis}}}" for axis in axes)])
            raise TCAVError(f"The monitored {tag!r} is never logged. Such tags have the form {form!r}.")
        for part, axis in zip(parts, axes, strict=True):
            choices = [escape(name) for name in known[axis]]
            if part not in choices and not (axis == "concept" and part.startswith(categories)):
                raise TCAVError(f"The monitored {tag!r} is never logged: no {part!r}. {suggest(part, choices)}")


def _reliance_scalars(result: TCAVResult, prefix: str, monitored: Collection[str]) -> dict[str, float]:
    table = result.tables["reliance"]
    largest = table["reliance"].abs().groupby(table["concept"], sort=False).max()
    values = {f"{prefix}_largest_reliance/{escape(concept)}": value for concept, value in largest.items()}
    wanted = {tag.rpartition("/")[2] for tag in monitored}
    has_curves = table["target"].isin(logged_rows(result)["target"])
    rows = table[has_curves | table["target"].map(escape).isin(wanted)] if wanted else table[has_curves]
    for concept, target, *figures in rows[["concept", "target", *_RELIANCE_COLUMNS]].itertuples(index=False):
        for name, value in zip(_RELIANCE_COLUMNS, figures, strict=True):
            values[f"{prefix}_{name}/{path(concept, target)}"] = value
    return values


def row_paths(rows: pd.DataFrame) -> list[str]:
    return [path(*key) for key in zip(*(rows[name].tolist() for name in ("concept", "layer", "target")), strict=True)]


def _row_scalars(rows: pd.DataFrame, prefix: str) -> dict[str, float]:
    paths = row_paths(rows)
    columns = {name: rows[name].to_numpy(dtype=float, copy=True) for name in ("score", *_ROW_COLUMNS)}
    columns["significant"][pd.isna(columns["p_adjusted"])] = float("nan")
    return {
        f"{prefix}{'' if name == 'score' else '_' + name}/{where}": value
        for name, column in columns.items()
        for where, value in zip(paths, column.tolist(), strict=True)
    }
