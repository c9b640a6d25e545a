"""What all figures share: layout, colours and safe labels."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.typing import NDArray

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_TOP = 0.55


def pixels(figure: Figure) -> NDArray[np.uint8]:
    """The figure as an RGB array."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]


def label(name: object, lead: str = "", limit: int = 28) -> str:
    """A user's text, shortened, and kept from being read as mathematics."""
    text = " ".join(str(name).split())
    return lead + (text if len(text) <= limit else text[: limit - 1] + "…").replace("$", r"\$")


class _Figure(Figure):
    def _repr_png_(self) -> bytes:  # Notebooks show a figure only if pyplot is active, or it does this.
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def grid(
    rows: int,
    columns: int,
    title: str,
    *,
    size: tuple[float, float] = (2.6, 1.6),
    left: float = 0.75,
    right: float = 1.9,
    gap: float = 0.65,
    across: float = 0.6,
) -> tuple[Figure, np.ndarray]:
    """Panels of `size` inches. Margins are fixed, since a layout engine would double the drawing time."""
    width = left + columns * (size[0] + across) - across + right
    height = _TOP + rows * (size[1] + gap) - 0.1
    figure = _Figure(figsize=(max(width, 0.4 + 0.085 * len(title)), height), dpi=100)
    full = figure.get_figwidth()
    spacing = {"left": left / full, "right": (width - right) / full, "wspace": across / size[0]}
    spacing |= {"top": 1 - _TOP / height, "bottom": (gap - 0.1) / height, "hspace": gap / size[1]}
    axes = figure.subplots(rows, columns, squeeze=False, gridspec_kw=spacing)
    figure.text(0.15 / full, 1 - 0.2 / height, title, size=10, weight="bold")
    for ax in axes.flat:
        ax.tick_params(labelsize=8)
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def legend(ax: Axes, sources: Sequence[Axes] | np.ndarray) -> None:
    entries = {text: line for source in sources for line, text in zip(*source.get_legend_handles_labels(), strict=True)}
    ax.legend(
        entries.values(),
        entries,
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        frameon=False,
        fontsize=8,
        handlelength=1,
        borderaxespad=0.2,
    )
