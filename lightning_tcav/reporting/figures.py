"""Matplotlib figures of the TCAV scores. They use no pyplot state, so any thread may draw them."""

from itertools import product
from typing import Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lightning_tcav.errors import TCAVError, suggest
from lightning_tcav.reporting.canvas import CARD, COLOURS, blank, class_styles, grid, label, labels, legend
from lightning_tcav.reporting.cards import (
    EFFECT_RANGE,
    HIGHLIGHTS,
    card_title,
    check_known,
    latest,
    score_curves,
    strongest,
)
from lightning_tcav.results import names
from lightning_tcav.results.result import History, TCAVResult, as_history, history_frame

MAX_CONCEPTS, MAX_LAYERS, MAX_TARGETS = 6, 4, 20
_SCALES = {"effect": (-EFFECT_RANGE, 0, EFFECT_RANGE), "score": (0, 0.5, 1)}
Shown = dict[str, list[int | str]]  # The concepts, layers and targets that a figure has room for.


def plot_scores(history: History) -> Figure:
    """Score curves with their 95% intervals and the random baseline, for each concept and layer.

    Each concept's three classes with the largest effects are in colour.
    """
    frame = history_frame(history)
    now = latest(frame)
    shown = _choose(now, concept=MAX_CONCEPTS, layer=MAX_LAYERS)
    styles = class_styles(now["target"].tolist(), as_history(history)[now["position"].iat[0]].provenance)
    title = _title("TCAV score, with its 95% interval", now, shown)
    figure, axes = grid(len(shown["concept"]), len(shown["layer"]), title, right=3)
    for concept, row in zip(shown["concept"], axes, strict=True):
        own = frame[frame["concept"] == concept]
        for layer, ax in zip(shown["layer"], row, strict=True):
            score_curves(ax, own[own["layer"] == layer], "score", strongest(latest(own), "target", HIGHLIGHTS), styles)
            _name_panel(ax, concept, layer, shown)
        row[0].set_ylabel("score")
        legend(row[-1], row)
    for ax in axes[-1]:
        ax.set_xlabel(frame.attrs["time"])
    return figure


def plot_heatmap(
    result: TCAVResult, layer: str | None = None, measure: Literal["effect", "score"] = "effect"
) -> Figure:
    """Concepts by classes. A cell's number and colour show the same figure, and a star marks significance.

    Args:
        layer: Show only this layer, in place of a panel for each.
        measure: `"effect"`, which is a size, or the TCAV `"score"`.
    """
    if measure not in _SCALES:
        raise TCAVError(f"Unknown `measure` {measure!r}. {suggest(measure, _SCALES)}")
    frame = history_frame(result)
    if layer is not None:
        check_known(frame, "layer", layer)
        frame = frame[frame["layer"] == layer]
    shown = _choose(frame, concept=MAX_TARGETS, layer=MAX_LAYERS, target=MAX_TARGETS)
    concepts, targets = labels(shown["concept"]), labels(shown["target"])
    longest = max(map(names.width, targets.values()))
    figure, axes = grid(
        len(shown["layer"]),
        1,
        _title(f"TCAV {measure}, * significant", frame, shown),
        size=(max(0.42 * len(targets), 2.6), max(0.3 * len(concepts), 0.9)),
        left=max(0.45 + 0.07 * max(map(names.width, concepts.values())), 0.055 * longest),
        right=0.9 + 0.02 * len(targets),
        gap=0.85 + 0.042 * longest * (longest > 5),
    )
    for name, (ax,) in zip(shown["layer"], axes, strict=True):
        _heat(ax, frame[frame["layer"] == name], concepts, targets, measure)
        ax.set_title(labels(shown["layer"], 50)[name], size=9, y=1)
        ax.set(xlabel="class", ylabel="concept")
    return figure


def heat_card(result: TCAVResult, layer: str) -> Figure:
    """The strongest corner of one layer's heat map, at the size of a dashboard's card."""
    frame = history_frame(result).query("layer == @layer")
    shown, figure = _choose(frame, concept=5, target=4), blank(CARD)
    card_title(figure, f"TCAV effect at {label(layer, 20)}")
    figure.text(0.02, 0.85, _title("* significant", frame, shown).replace("the strongest ", ""), size=7.5)
    ax = figure.add_axes((0.34, 0.36, 0.48, 0.45))
    _heat(ax, frame, labels(shown["concept"], 12), labels(shown["target"], 10), "effect")
    figure.supxlabel("class", size=8, x=0.58)
    figure.supylabel("concept", size=8, x=0.005, y=0.58)
    return figure


def plot_sensitivities(result: TCAVResult) -> Figure:
    """The per-example sensitivities of each class: median, quartiles, and 5th to 95th percentile."""
    frame = history_frame(result)
    shown = _choose(frame, concept=MAX_CONCEPTS, layer=MAX_LAYERS, target=10)
    targets, texts = shown["target"], labels(shown["target"])
    title = _title("Sensitivities: median, quartiles and 5-95%", frame, shown)
    size, left = (2.6, 0.5 + 0.16 * len(targets)), 0.5 + 0.07 * max(map(names.width, texts.values()))
    figure, axes = grid(len(shown["concept"]), len(shown["layer"]), title, size=size, left=left, right=0.4, across=0.3)
    for (concept, layer), ax in zip(product(shown["concept"], shown["layer"]), axes.flat, strict=True):
        _name_panel(ax, concept, layer, shown)
        rows = frame[(frame["concept"] == concept) & (frame["layer"] == layer) & frame["target"].isin(targets)]
        y = [targets.index(target) for target in rows["target"]]
        ax.axvline(0, color="0.4", lw=0.8)
        ax.hlines(y, rows["sensitivity_q05"], rows["sensitivity_q95"], color=COLOURS[0], lw=1)
        ax.hlines(y, rows["sensitivity_q25"], rows["sensitivity_q75"], color=COLOURS[0], lw=5)
        ax.plot(rows["sensitivity_q50"], y, "o", color="black", mfc="white", ms=4)
        ax.set(yticks=[], ylim=(len(targets) - 0.4, -0.6))
        ax.xaxis.set_major_locator(MaxNLocator(4))
    for ax in axes[:, 0]:
        ax.set(yticks=range(len(targets)), yticklabels=list(texts.values()), ylabel="class")
    for ax in axes[-1]:
        ax.set_xlabel("sensitivity")
    return figure


def plot_cavs(history: History) -> Figure:
    """Each CAV's cross-validated accuracy, and the angle that it has turned by since the evaluation before."""
    whole = history_frame(history)
    frame, shown = whole.drop_duplicates(["concept", "layer", "position"]), _choose(whole, concept=6, layer=MAX_LAYERS)
    turns = {
        (position, concept, layer): degrees
        for position, result in enumerate(as_history(history))
        if "rotation" in result.tables
        for concept, layer, degrees in result.tables["rotation"].itertuples(index=False)
    }
    figure, axes = grid(2, len(shown["layer"]), _title("CAV accuracy and rotation", frame, shown))
    for (layer, title), (upper, lower) in zip(labels(shown["layer"], 36).items(), axes.T, strict=True):
        for (concept, text), colour in zip(labels(shown["concept"]).items(), COLOURS, strict=False):
            rows = frame[(frame["concept"] == concept) & (frame["layer"] == layer)]
            upper.plot(rows["time"], rows["cav_accuracy"], "o-", color=colour, ms=2.5, label=f" {text}")
            degrees = [turns.get((position, concept, layer), np.nan) for position in rows["position"]]
            lower.plot(rows["time"], degrees, "o-", color=colour, ms=2.5)
        upper.axhline(0.5, color="0.25", ls="--", lw=1)
        upper.set_title(title, size=9, y=1)
        upper.set_ylim(0.3, 1.03)
        lower.set(xlabel=whole.attrs["time"], xlim=upper.get_xlim(), ylim=(0, None))
    axes[0, 0].set_ylabel("accuracy")
    axes[1, 0].set_ylabel("degrees turned")
    legend(axes[0, -1], axes[0])
    return figure


def plot_depth(result: TCAVResult) -> Figure:
    """Each concept's score and effect across the layers. Filled markers are significant."""
    frame = history_frame(result)
    shown, layers = _choose(frame, concept=MAX_CONCEPTS, target=HIGHLIGHTS), list(frame["layer"].unique())
    styles, texts = class_styles(frame["target"].tolist(), result.provenance), labels(shown["target"])
    title = _title("Across depth, with 95% intervals; filled is significant", frame, shown)
    figure, axes = grid(2, len(shown["concept"]), title, size=(2.2, 1.6), gap=1)
    for (concept, heading), column in zip(labels(shown["concept"]).items(), axes.T, strict=True):
        for ax, measure, level in zip(column, ("score", "effect"), (0.5, 0), strict=True):
            for offset, (target, text) in enumerate(texts.items()):
                rows = frame[(frame["concept"] == concept) & (frame["target"] == target)]
                x = rows["layer"].map(layers.index).to_numpy() + 0.07 * (offset - (len(texts) - 1) / 2)
                (colour, marker), starred = styles[target], rows["significant"].to_numpy()
                ax.vlines(x, rows[f"{measure}_low"], rows[f"{measure}_high"], color=colour, alpha=0.4)
                name = f" {names.class_name(target, text)}"
                ax.plot(x, rows[measure], color=colour, marker=marker, ms=5, mfc="white", label=name)
                ax.plot(x[starred], rows[measure][starred], marker, color=colour, ms=5)
            ax.axhline(level, color="0.25", ls="--", lw=1)
            ax.set_xticks(range(len(layers)), list(labels(layers, 14).values()), rotation=25, ha="right")
            ax.set_xlim(-0.4, len(layers) - 0.6)
        column[0].set_ylim(-0.04, 1.04)
        column[0].set_title(heading, size=9, y=1)
        column[1].sharey(axes[1, 0])
        column[1].set_xlabel("layer")
    axes[1, 0].autoscale(axis="y")
    axes[0, 0].set_ylabel("score")
    axes[1, 0].set_ylabel("effect")
    legend(axes[0, -1], axes[0])
    return figure


def _heat(
    ax: Axes, rows: pd.DataFrame, concepts: dict[int | str, str], targets: dict[int | str, str], measure: str
) -> None:
    (low, middle, high), cells = _SCALES[measure], np.full((len(concepts), len(targets)), np.nan)
    for row in rows[rows["concept"].isin(concepts) & rows["target"].isin(targets)].to_dict("records"):
        y, x, value = list(concepts).index(row["concept"]), list(targets).index(row["target"]), row[measure]
        text = "n/a" if np.isnan(value) else f"{round(value, 1) + 0:.1f}" if measure == "effect" else f"{value:.2f}"
        colour = "white" if abs(value - middle) > 0.6 * (high - middle) else "black"
        ax.text(x, y, text + "*" * row["significant"], ha="center", va="center", size=8, color=colour)
        cells[y, x] = value
    image = ax.imshow(cells, cmap="RdBu_r", vmin=low, vmax=high, aspect="auto")
    angle, side = (35, "right") if max(map(names.width, targets.values())) > 5 else (0, "center")
    ax.set_xticks(range(len(targets)), list(targets.values()), rotation=angle, ha=side, size=8)
    ax.set_yticks(range(len(concepts)), list(concepts.values()), size=8)
    bar = ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.04, 1)), ticks=[low, middle, high])
    bar.set_label(measure, size=8, labelpad=1)
    bar.ax.tick_params(labelsize=8)


def _choose(frame: pd.DataFrame, **limits: int) -> Shown:
    return {key: strongest(frame, key, limit) for key, limit in limits.items()}


def _title(text: str, frame: pd.DataFrame, shown: Shown) -> str:
    """It says what there was no room for."""
    nouns = {"concept": "concepts", "layer": "layers", "target": "classes"}
    totals = {key: frame[key].nunique() for key in shown}
    cuts = [f"{len(kept)} of {totals[key]:,} {nouns[key]}" for key, kept in shown.items() if len(kept) < totals[key]]
    return text + f"; the strongest {', '.join(cuts)}" * bool(cuts)


def _name_panel(ax: Axes, concept: int | str, layer: int | str, shown: Shown) -> None:
    ax.set_title(f"{labels(shown['concept'], 22)[concept]} at {labels(shown['layer'], 14)[layer]}", size=9, y=1)
