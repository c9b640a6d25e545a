"""Figures of the examples that are most and least like a concept."""

import base64
import io
import json

from matplotlib.figure import Figure
from PIL import Image

from lightning_tcav.errors import TCAVError, suggest
from lightning_tcav.reporting.canvas import CARD, COLOURS, blank, grid, label, plain
from lightning_tcav.reporting.cards import card_title
from lightning_tcav.results import storage
from lightning_tcav.results.detectors import mappable
from lightning_tcav.results.result import TCAVResult

_CONTEXT = 14  # The characters that fit a card on each side of a token.


def plot_extremes(result: TCAVResult, concept: str, layer: str) -> Figure:
    """The validation examples most and least aligned with a CAV. Needs `audit="examples"`."""
    table = result.to_frame("extremes")
    rows = table[(table["concept"] == concept) & (table["layer"] == layer)]
    if rows.empty:
        known = dict.fromkeys(zip(table["concept"], table["layer"], strict=True))
        raise TCAVError(f"There are no examples for {concept!r} at {layer!r}. {suggest((concept, layer), known)}")
    title, count = f"Alignment with {label(concept)} at {label(layer)}", len(rows) // 2
    pictures = bool(rows["image"].iloc[0])
    if pictures and (parts := set(rows["text"]) - {""}):
        title += f" ({parts.pop() if len(parts) == 1 else 'a part of each example'})"
    size = (1.1, 1.1) if pictures else (7.0, 0.22 * count)
    figure, axes = grid(2, count if pictures else 1, title, size=size, left=0.5, right=0.2, gap=0.35, across=0.1)
    for row, (end, examples) in zip(axes, rows.groupby("end", sort=False), strict=True):
        row[0].set_ylabel(end)
        for position, example in enumerate(examples.to_dict("records")):
            ax = row[position if pictures else 0]
            ax.set(xticks=[], yticks=[])
            if pictures:
                ax.imshow(picture(example["image"]), cmap="gray")
                ax.set_title(f"#{example['index']}  {example['alignment']:+.2f}", size=8, y=1)
            else:
                line = f"{example['alignment']:+.2f}  {label(example['text'], limit=95)}"
                ax.text(0.01, 1 - (position + 0.5) / count, line, size=8, va="center")
    return figure


def overlay_card(result: TCAVResult, concept: str) -> Figure | None:
    """The examples most like a concept, above their maps, at the size of a dashboard's card. `None` without maps."""
    gaps = {layer: float(found.gap) for layer, found in mappable(result.detectors, concept).items()}
    layer = max(gaps, key=gaps.__getitem__, default=None)
    table = result.tables.get("extremes")
    rows = [] if table is None else storage.records(table[(table["concept"] == concept) & (table["layer"] == layer)])
    pictures, sentences = ([row for row in rows if row[kind]] for kind in ("overlay", "tokens"))
    if not pictures and not sentences:
        return None
    card_title(figure := blank(CARD), f"Where {label(concept, 18)} is, at {label(layer, 12)}")
    for column, row in enumerate(pictures[:3]):
        for bottom, kind in ((0.45, "image"), (0.01, "overlay")):
            ax = figure.add_axes((0.01 + 0.33 * column, bottom, 0.32, 0.43))
            ax.set_axis_off()
            ax.imshow(picture(row[kind] or row["overlay"]), cmap="gray", vmin=0, vmax=255)
    for line, row in enumerate(sentences):
        texts, weights = zip(*json.loads(row["tokens"]) or [("", 0)], strict=True)
        peak, height = weights.index(max(weights)), 0.78 - 0.14 * line
        before, after = " ".join(texts[:peak]), " ".join(texts[peak + 1 :])
        before = before if len(before) <= _CONTEXT else "…" + before[1 - _CONTEXT :]
        after = after if len(after) <= _CONTEXT else after[: _CONTEXT - 1] + "…"
        figure.text(0.36, height, plain(before), size=8, ha="right")
        figure.text(0.5, height, label(texts[peak], 11), size=8, ha="center", color=COLOURS[1], weight="bold")
        figure.text(0.64, height, plain(after), size=8)
    return figure


def picture(encoded: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(encoded)))
