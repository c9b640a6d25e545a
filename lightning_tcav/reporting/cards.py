"""Small figures that are legible at their own size in a dashboard's card, or on a phone."""

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from lightning_tcav.errors import TCAVError, suggest
from lightning_tcav.reporting.canvas import CARD, blank, class_styles, label, labels, plain, tidy
from lightning_tcav.results import findings, names, verdicts
from lightning_tcav.results.result import History, as_history, history_frame
from lightning_tcav.results.storage import Json

VERDICT_COLOURS = {
    verdicts.RELIES: "#d55e00",
    verdicts.ASSOCIATED: "#e69f00",
    verdicts.UNCLEAR: "#8a949e",
    verdicts.IGNORES: "#009e73",
}
HIGHLIGHTS = 3
EFFECT_RANGE = 3.0
_LINE, _CARD_COLUMNS = 0.135, 46  # A line's height in inches, and how many characters fit across.
Styles = dict[int | str, tuple[str, str]]


def plot_findings(history: History) -> Figure:
    """The findings of a result, or of the last result of a history, strongest first and as many as fit a card."""
    results = as_history(history)
    found, figure = findings.findings(results, name_width=30), blank(CARD)
    when = findings.moment(results[-1].provenance)
    card_title(figure, f"Findings at {when}" if when else "Findings")
    top = CARD[1] - 0.23
    for place, finding in enumerate(found):
        lines = names.wrapped(finding.statement, _CARD_COLUMNS)
        if place and top - _LINE * (len(lines) + 2 * (place < len(found) - 1)) < 0.07:
            _paragraph(figure, names.wrapped(findings.remainder(found[place:]), _CARD_COLUMNS), top, "white")
            break
        top = _paragraph(figure, lines, top, VERDICT_COLOURS[finding.verdict])
    return figure


def plot_reliance(history: History, concept: str) -> Figure:
    """One concept's reliance over training, with its 95% interval. Its three strongest classes are in colour."""
    frame = history_frame(history, "reliance")
    check_known(frame, "concept", concept)
    return reliance_card(frame, concept, as_history(history)[frame["position"].iat[-1]].provenance)


def reliance_card(frame: pd.DataFrame, concept: str, provenance: Json) -> Figure:
    """`plot_reliance`, from the `history_frame` that several cards share."""
    rows, figure = frame[frame["concept"] == concept], blank(CARD)
    now = latest(rows)
    _, scale = findings.scale(provenance)
    ax = figure.add_axes((0.17, 0, 0.8, 1))
    card_title(figure, f"Reliance on {label(concept, 24)}")
    leading = findings.by_importance(now, provenance)["target"].head(HIGHLIGHTS).tolist()
    curves(ax, rows, "reliance", leading, class_styles(now["target"].tolist(), provenance), scale)
    ax.axhspan(-scale * verdicts.THRESHOLD, scale * verdicts.THRESHOLD, color="0.93", lw=0, zorder=-1)
    low, high = ax.get_ylim()
    reach = math.inf if findings.is_regression(provenance) else 105
    # Zoomed in, noise would look large.
    ax.set_ylim(max(min(low, -0.15 * scale), -reach), min(max(high, 0.3 * scale), reach))
    ax.set(ylabel="points" if scale == 100 else "std. deviations")
    _finish(figure, frame.attrs["time"])
    return figure


def plot_trend(history: History, concept: str, layer: str) -> Figure:
    """One concept's TCAV score and effect at one layer, over training."""
    frame = history_frame(history)
    for key, name in (("concept", concept), ("layer", layer)):
        check_known(frame, key, name)
    rows, figure = frame[(frame["concept"] == concept) & (frame["layer"] == layer)], blank(CARD)
    styles = class_styles(latest(rows)["target"].tolist(), as_history(history)[rows["position"].iat[-1]].provenance)
    card_title(figure, f"{label(concept, 20)} at {label(layer, 14)}")
    for left, measure in ((0.16, "score"), (0.67, "effect")):
        ax = figure.add_axes((left, 0, 0.31, 1))
        score_curves(ax, rows, measure, strongest(latest(rows), "target", HIGHLIGHTS), styles)
        ax.set_ylabel(measure, labelpad=1)
    _finish(figure, frame.attrs["time"])
    return figure


def score_curves(ax: Axes, rows: pd.DataFrame, measure: str, leading: list[int | str], styles: Styles) -> None:
    """The `"score"` or `"effect"` of one concept at one layer, with what chance would give."""
    curves(ax, rows, measure, leading, styles)
    if measure == "score":
        ax.plot(rows.groupby("time")["random_score"].mean(), color="0.25", ls="--", lw=1, marker="_", label="random")
        ax.set(ylim=(-0.04, 1.04), yticks=[0, 0.5, 1])
    else:
        ax.axhline(0, color="0.25", ls="--", lw=1)
        reach = 1.1 * np.nanmax(np.abs(rows[["effect_low", "effect_high"]].to_numpy(float)), initial=EFFECT_RANGE)
        ax.set_ylim(-reach, reach)
    if rows[measure].isna().all():
        ax.text(0.5, 0.2, rows["status"].iloc[-1], transform=ax.transAxes, ha="center", color="0.4", size=7)


def curves(
    ax: Axes, rows: pd.DataFrame, measure: str, leading: list[int | str], styles: Styles, scale: float = 1
) -> None:
    """The `leading` classes in colour with their intervals, and the range of all the others in grey."""
    texts = labels(styles, 38)
    for target in leading:
        (colour, marker), own = styles[target], rows[rows["target"] == target]
        value, low, high = scale * own[[measure, f"{measure}_low", f"{measure}_high"]].to_numpy(float).T
        text = " " + names.class_name(target, texts[target])  # Matplotlib hides a label that starts with "_".
        ax.plot(own["time"], value, color=colour, lw=1.3, label=text, marker=marker, ms=3, markevery=1 + len(own) // 25)
        _band(ax, own["time"].to_numpy(), low, high, colour, 0.22)
    if len(others := rows[~rows["target"].isin(leading)]):
        ends = scale * others.groupby("time")[measure].agg(["min", "max"]).astype(float)
        count = others["target"].nunique()
        text = f" {count:,} other class{'es' * (count > 1)}"
        ax.plot(ends["min"], color="0.55", lw=0.7, marker="_", ms=3, zorder=0, label=text)
        ax.plot(ends["max"], color="0.55", lw=0.7, marker="_", ms=3, zorder=0)
        _band(ax, ends.index.to_numpy(), ends["min"].to_numpy(), ends["max"].to_numpy(), "0.55", 0.15)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    ax.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    tidy(ax)


def latest(frame: pd.DataFrame) -> pd.DataFrame:
    return frame[frame["position"] == frame["position"].iloc[-1]]


def check_known(frame: pd.DataFrame, key: str, name: str) -> None:
    if name not in (known := list(frame[key].unique())):
        raise TCAVError(f"There is no {key} {name!r}. {suggest(name, known)}")


def strongest(frame: pd.DataFrame, key: str, limit: int) -> list[int | str]:
    """At most `limit` values of `key`, those with the largest effects, in the table's own order."""
    sizes = frame["effect"].abs().groupby(frame[key], sort=False).max().fillna(-1)
    kept = set(sizes.nlargest(limit).index)
    return [value for value in sizes.index.tolist() if value in kept]


def _band(ax: Axes, times: np.ndarray, low: np.ndarray, high: np.ndarray, colour: str, alpha: float) -> None:
    if len(times) > 1:
        ax.fill_between(times, low, high, color=colour, alpha=alpha, lw=0)
    else:
        ax.vlines(times, low, high, color=colour, alpha=2 * alpha, lw=4)


def card_title(figure: Figure, text: str) -> None:
    figure.text(0.02, 0.92, text, size=8.5, weight="bold")


def _finish(figure: Figure, time: str) -> None:
    """Put the legend at the bottom, where a name has the card's whole width, and give the axes the rest."""
    lines, texts = figure.axes[0].get_legend_handles_labels()
    columns = 2 if max(map(names.width, texts)) <= 18 else 1
    spacing = {"labelspacing": 0.12, "handlelength": 1.2, "handletextpad": 0.2, "borderaxespad": 0, "borderpad": 0.2}
    figure.legend(lines, texts, loc="lower left", ncols=columns, frameon=False, fontsize=8, **spacing)
    bottom = (0.4 + 0.125 * math.ceil(len(texts) / columns)) / CARD[1]
    for ax in figure.axes:
        box = ax.get_position()
        ax.set_position((box.x0, bottom, box.width, 0.87 - bottom))
        ax.set_xlabel(time, labelpad=0)


def _paragraph(figure: Figure, lines: list[str], top: float, colour: str) -> float:
    """Write lines beside a coloured bar, from `top` inches down. Returns where the next may start."""
    height, inches = _LINE * len(lines), figure.dpi_scale_trans
    figure.add_artist(Rectangle((0.05, top - height), 0.05, height, color=colour, lw=0, transform=inches))
    for number, line in enumerate(lines):
        figure.text(0.15, top - _LINE * (number + 0.8), plain(line), size=8, transform=inches)
    return top - height - 0.05
