"""Figures of the examples that are most and least like a concept."""

import base64
import io

from matplotlib.figure import Figure
from PIL import Image

from lightning_tcav.errors import TCAVError, suggest
from lightning_tcav.reporting.canvas import grid, label
from lightning_tcav.results.result import TCAVResult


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
                ax.imshow(picture(example["image"]), cmap="gray")
                ax.set_title(f"#{example['index']}  {example['alignment']:+.2f}", size=8, y=1)
            else:
                line = f"{example['alignment']:+.2f}  {label(example['text'], limit=95)}"
                ax.text(0.01, 1 - (position + 0.5) / count, line, size=8, va="center")
    return figure


def picture(encoded: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(encoded)))
