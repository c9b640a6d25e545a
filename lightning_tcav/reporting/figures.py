"""Matplotlib figures of a result or a history. They use no pyplot state, so any thread may draw them."""

import base64
import io
from itertools import product

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from lightning_tcav.errors import TCAVError, suggest
from lightning_tcav.reporting.canvas import COLOURS, grid, label, legend
from lightning_tcav.results.result import History, TCAVResult, history_frame

MAX_CONCEPTS, MAX_LAYERS, MAX_TARGETS = 6, 4, 20
_HIGHLIGHTS = 3
_EFFECT_RANGE = 3.0


def plot_scores(history: History) -> Figure:
    """Score curves with their 95% intervals and the random baseline, for each concept and layer.

    Each concept's three targets with the largest effects are in colour.
    """
    frame = history_frame(history)
    latest = _latest(frame)
    concepts, layers = _strongest(latest, "concept", MAX_CONCEPTS), list(latest["layer"].unique())[:MAX_LAYERS]
    title = _title("Score, 95% interval and random baseline (dashed)", latest)
    figure, axes = grid(len(concepts), len(layers), title)
    for concept, row in zip(concepts, axes, strict=True):
        own = frame[frame["concept"] == concept]
        for layer, ax in zip(layers, row, strict=True):
            _curves(ax, own, layer, "score")
            _name_panel(ax, concept, layer)
        row[0].set_ylabel("score")
        legend(row[-1], row)
    for ax in axes[-1]:
        ax.set_xlabel("step")
    return figure


def plot_trend(history: History, concept: str, layer: str) -> Figure:
    """One concept's score and effect at one layer, small enough to read in a dashboard's card."""
    frame = history_frame(history)
    for key, name in (("concept", concept), ("layer", layer)):
        _check_known(frame, key, name)
    return _trend(frame, concept, layer)


def trend_cards(history: list[TCAVResult]) -> dict[tuple[str, str], Figure]:
    """`plot_trend` for a dashboard: the first few concepts and layers, so that they are the same at every step."""
    frame, latest = history_frame(history), history[-1].provenance
    concepts, layers = list(latest["concepts"])[:MAX_CONCEPTS], latest["layers"][:MAX_LAYERS]
    return {(concept, layer): _trend(frame, concept, layer) for concept in concepts for layer in layers}


def plot_heatmap(result: TCAVResult, layer: str | None = None) -> Figure:
    """Concepts by classes, coloured by effect and labelled with the score. A star marks significance.

    Args:
        layer: Show only this layer, in place of a panel for each.
    """
    frame = history_frame(result)
    layers = list(frame["layer"].unique())
    if layer is not None:
        _check_known(frame, "layer", layer)
    layers = layers[:MAX_LAYERS] if layer is None else [layer]
    frame = frame[frame["layer"].isin(layers)]
    concepts, targets = _strongest(frame, "concept", MAX_TARGETS), _strongest(frame, "target", MAX_TARGETS)
    shown = f" ({len(targets)} strongest classes)" * (frame["target"].nunique() > len(targets))
    slanted = max(len(str(target)) for target in targets) > 5
    figure, axes = grid(
        len(layers),
        1,
        f"Scores, coloured by effect; * significant{shown}",
        size=(max(0.32 * len(targets), 2.6), max(0.36 * len(concepts), 0.7)),
        left=0.25 + 0.06 * max(len(label(concept)) for concept in concepts),
        right=0.4 + 0.02 * len(targets),
        gap=1.3 if slanted else 0.6,
    )
    for name, (ax,) in zip(layers, axes, strict=True):
        rows = frame[(frame["layer"] == name) & frame["concept"].isin(concepts) & frame["target"].isin(targets)]
        effects = np.full((len(concepts), len(targets)), np.nan)
        for row in rows.itertuples():
            y, x = concepts.index(row.concept), targets.index(row.target)
            effects[y, x] = row.effect
            text = ("n/a" if np.isnan(row.score) else f"{row.score:.2f}".removeprefix("0")[:3]) + "*" * row.significant
            colour, weight = (
                "white" if abs(row.effect) > 1.8 else "black",
                "bold" if row.significant else "normal",
            )
            ax.text(x, y, text, ha="center", va="center", size=8, color=colour, weight=weight)
        image = ax.imshow(effects, cmap="RdBu_r", vmin=-_EFFECT_RANGE, vmax=_EFFECT_RANGE, aspect="auto")
        angle, side = (35, "right") if slanted else (0, "center")
        ax.set_xticks(range(len(targets)), [label(target) for target in targets], rotation=angle, ha=side)
        ax.set_yticks(range(len(concepts)), [label(concept) for concept in concepts])
        ax.set_title(label(name, limit=50), size=9, y=1)
        bar = ax.inset_axes((1.03, 0, 0.03, 1))
        figure.colorbar(image, cax=bar, ticks=[-_EFFECT_RANGE, 0, _EFFECT_RANGE])
        bar.tick_params(labelsize=8)
    return figure


def plot_sensitivities(result: TCAVResult) -> Figure:
    """The per-example sensitivities of each class: median, quartiles, and 5th to 95th percentile."""
    frame = history_frame(result)
    targets = _strongest(frame, "target", 10)
    concepts, layers = _strongest(frame, "concept", MAX_CONCEPTS), list(frame["layer"].unique())[:MAX_LAYERS]
    title, size = _title("Sensitivities: median, quartiles and 5-95%", frame), (2.6, 0.5 + 0.16 * len(targets))
    figure, axes = grid(len(concepts), len(layers), title, size=size, left=0.9, right=0.4, across=0.85)
    for (concept, layer), ax in zip(product(concepts, layers), axes.flat, strict=True):
        _name_panel(ax, concept, layer)
        rows = frame[(frame["concept"] == concept) & (frame["layer"] == layer) & frame["target"].isin(targets)]
        y = [targets.index(target) for target in rows["target"]]
        ax.axvline(0, color="0.4", lw=0.8)
        ax.hlines(y, rows["sensitivity_q05"], rows["sensitivity_q95"], color=COLOURS[0], lw=1)
        ax.hlines(y, rows["sensitivity_q25"], rows["sensitivity_q75"], color=COLOURS[0], lw=5)
        ax.plot(rows["sensitivity_q50"], y, "o", color="black", mfc="white", ms=4)
        ax.set_yticks(range(len(targets)), [label(target, limit=9) for target in targets])
        ax.set_ylim(len(targets) - 0.4, -0.6)
        ax.xaxis.set_major_locator(MaxNLocator(4))
    return figure


def plot_cavs(history: History) -> Figure:
    """Each CAV's cross-validated accuracy, and the angle that it has turned by since the evaluation before."""
    frame = history_frame(history).drop_duplicates(["concept", "layer", "position"])
    turns = {
        (position, concept, layer): degrees
        for position, result in enumerate([history] if isinstance(history, TCAVResult) else history)
        if "rotation" in result.tables
        for concept, layer, degrees in result.tables["rotation"].itertuples(index=False)
    }
    concepts, layers = _strongest(frame, "concept", MAX_CONCEPTS), list(frame["layer"].unique())[:MAX_LAYERS]
    figure, axes = grid(2, len(layers), "CAV accuracy and rotation")
    for layer, (upper, lower) in zip(layers, axes.T, strict=True):
        for concept, colour in zip(concepts, COLOURS, strict=False):
            rows = frame[(frame["concept"] == concept) & (frame["layer"] == layer)]
            upper.plot(rows["step"], rows["cav_accuracy"], "o-", color=colour, ms=2.5, label=label(concept, " "))
            lower.plot(
                rows["step"],
                [turns.get((at, concept, layer), np.nan) for at in rows["position"]],
                "o-",
                color=colour,
                ms=2.5,
            )
        upper.axhline(0.5, color="0.25", ls="--", lw=1)
        upper.set_title(label(layer, limit=36), size=9, y=1)
        upper.set_ylim(0.3, 1.03)
        lower.set(xlabel="step", xlim=upper.get_xlim(), ylim=(0, None))
    axes[0, 0].set_ylabel("accuracy")
    axes[1, 0].set_ylabel("degrees turned")
    legend(axes[0, -1], axes[0])
    return figure


def plot_depth(result: TCAVResult) -> Figure:
    """Each concept's score and effect across the layers. Filled markers are significant."""
    frame = history_frame(result)
    concepts, layers = _strongest(frame, "concept", MAX_CONCEPTS), list(frame["layer"].unique())
    targets = _strongest(frame, "target", _HIGHLIGHTS)
    title = _title("Across depth, with 95% intervals; filled is significant", frame)
    figure, axes = grid(2, len(concepts), title, size=(2.2, 1.6), gap=0.9)
    for concept, column in zip(concepts, axes.T, strict=True):
        for ax, measure, level in zip(column, ("score", "effect"), (0.5, 0), strict=True):
            for offset, target in enumerate(targets):
                rows = frame[(frame["concept"] == concept) & (frame["target"] == target)]
                x = rows["layer"].map(layers.index).to_numpy() + 0.07 * (offset - (len(targets) - 1) / 2)
                colour, starred = COLOURS[offset], rows["significant"].to_numpy()
                ax.vlines(x, rows[f"{measure}_low"], rows[f"{measure}_high"], color=colour, alpha=0.4)
                ax.plot(
                    x,
                    rows[measure],
                    color=colour,
                    marker="o",
                    ms=5,
                    mfc="white",
                    label=label(target, "class "),
                )
                ax.plot(x[starred], rows[measure][starred], "o", color=colour, ms=5)
            ax.axhline(level, color="0.25", ls="--", lw=1)
            ax.set_xticks(range(len(layers)), [label(layer[-14:]) for layer in layers], rotation=25, ha="right")
            ax.set_xlim(-0.4, len(layers) - 0.6)
        column[0].set_ylim(-0.04, 1.04)
        column[0].set_title(label(concept), size=9, y=1)
        column[1].sharey(axes[1, 0])
    axes[1, 0].autoscale(axis="y")
    axes[0, 0].set_ylabel("score")
    axes[1, 0].set_ylabel("effect")
    legend(axes[0, -1], axes[0])
    return figure


def plot_extremes(result: TCAVResult, concept: str, layer: str) -> Figure:
    """The validation examples most and least aligned with a CAV. Needs `audit="examples"`."""
    table = result.to_frame("extremes")
    rows = table[(table["concept"] == concept) & (table["layer"] == layer)]
    if rows.empty:
        known = dict.fromkeys(zip(table["concept"], table["layer"], strict=True))
        raise TCAVError(f"There are no examples for {concept!r} at {layer!r}. {suggest((concept, layer), known)}")
    title, count = f"Alignment with {label(concept)} at {label(layer)}", len(rows) // 2
    pictures = bool(rows["image"].iloc[0])
    size = (1.1, 1.1) if pictures else (7.0, 0.22 * count)
    figure, axes = grid(2, count if pictures else 1, title, size=size, left=0.5, right=0.2, gap=0.35, across=0.1)
    for row, (end, examples) in zip(axes, rows.groupby("end", sort=False), strict=True):
        row[0].set_ylabel(end)
        for position, example in enumerate(examples.to_dict("records")):
            ax = row[position if pictures else 0]
            ax.set(xticks=[], yticks=[])
            if pictures:
                ax.imshow(Image.open(io.BytesIO(base64.b64decode(example["image"]))), cmap="gray")
                ax.set_title(f"#{example['index']}  {example['alignment']:+.2f}", size=8, y=1)
            else:
                line = f"{example['alignment']:+.2f}  {label(example['text'], limit=95)}"
                ax.text(0.01, 1 - (position + 0.5) / count, line, size=8, va="center")
    return figure


def _trend(frame: pd.DataFrame, concept: str, layer: str) -> Figure:
    title, own = f"{label(concept, limit=22)} at {label(layer[-18:])}", frame[frame["concept"] == concept]
    figure, (row,) = grid(1, 2, title, size=(1.45, 1.3), left=0.35, right=0.85, gap=0.36, across=0.35)
    for ax, measure in zip(row, ("score", "effect"), strict=True):
        _curves(ax, own, layer, measure)
        ax.set_title(measure, size=9, y=1)
    legend(row[-1], row)
    return figure


def _curves(ax: Axes, concept_rows: pd.DataFrame, layer: str, measure: str) -> None:
    latest = _latest(concept_rows)
    bold, faint = _strongest(latest, "target", _HIGHLIGHTS), _strongest(latest, "target", MAX_TARGETS)
    panel = concept_rows[(concept_rows["layer"] == layer) & concept_rows["target"].isin(faint)]
    targets = panel["target"].to_numpy()
    columns = panel[["step", measure, f"{measure}_low", f"{measure}_high"]].to_numpy(dtype=float)
    for target in faint:
        step, value, low, high = columns[targets == target].T
        if target not in bold:
            ax.plot(step, value, color="0.85", lw=0.7, zorder=0)
            continue
        colour = COLOURS[bold.index(target)]
        ax.plot(step, value, color=colour, marker="o", ms=2.5, label=label(target, "class ", limit=12))
        if len(step) > 1:
            ax.fill_between(step, low, high, color=colour, alpha=0.12, lw=0)
        else:
            ax.vlines(step, low, high, color=colour, alpha=0.3, lw=4)
    if measure == "score":
        ax.plot(panel.groupby("step")["random_score"].mean(), color="0.25", ls="--", lw=1, marker="_", label="random")
        ax.set(ylim=(-0.04, 1.04), yticks=[0, 0.5, 1])
    else:
        ax.axhline(0, color="0.25", ls="--", lw=1)
        reach = 1.1 * np.nanmax(np.abs(columns[:, 1:]), initial=_EFFECT_RANGE)  # Zoomed in, noise looks large.
        ax.set_ylim(-reach, reach)
        ax.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    ax.xaxis.set_major_locator(MaxNLocator(3, integer=True, min_n_ticks=1))
    if panel[measure].isna().all():
        ax.text(0.5, 0.5, panel["status"].iloc[-1], transform=ax.transAxes, ha="center", color="0.4", size=8)


def _latest(frame: pd.DataFrame) -> pd.DataFrame:
    return frame[frame["position"] == frame["position"].iloc[-1]]


def _check_known(frame: pd.DataFrame, key: str, name: str) -> None:
    if name not in (known := list(frame[key].unique())):
        raise TCAVError(f"There is no {key} {name!r}. {suggest(name, known)}")


def _name_panel(ax: Axes, concept: str, layer: str) -> None:
    ax.set_title(f"{label(concept)} at {label(layer[-20:])}", size=9, y=1)


def _title(text: str, frame: pd.DataFrame) -> str:
    return text + f"; {MAX_CONCEPTS} strongest concepts" * (frame["concept"].nunique() > MAX_CONCEPTS)


def _strongest(frame: pd.DataFrame, key: str, limit: int) -> list[str]:
    """At most `limit` values of `key`, those with the largest effects, in the table's own order."""
    sizes = frame["effect"].abs().groupby(frame[key], sort=False).max().fillna(-1)
    kept = set(sizes.nlargest(limit).index)
    return [value for value in sizes.index if value in kept]
