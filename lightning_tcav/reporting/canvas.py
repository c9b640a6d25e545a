"""What all figures share: layout, colours and safe labels."""

import io
import warnings
from collections.abc import Iterable, Sequence
from functools import cache

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from numpy.typing import NDArray

from lightning_tcav.results import names
from lightning_tcav.results.storage import Json

# Okabe and Ito's colours, which colour-blind readers can tell apart, and three more.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#6f3fb0", "#8c5a2b", "#8a9a00")
_MARKERS = "os^Dv<>PX*"
_TOP = 0.55
# In inches of 100 pixels. TensorBoard's cards hold 303 by 215, and drop pixels from more, which garbles digits.
CARD = (3.0, 2.151)


def class_styles(targets: Iterable[int | str], provenance: Json) -> dict[int | str, tuple[str, str]]:
    """Each class's colour and marker. They follow from its index alone, so they are the same in every figure."""
    chosen = provenance["targets"] or {}
    indices = {t: t if isinstance(t, int) else chosen.get(t, place) for place, t in enumerate(dict.fromkeys(targets))}
    return {target: (COLOURS[index % 10], _MARKERS[index // 10 % 10]) for target, index in indices.items()}


def plain(text: str) -> str:
    """A user's text, kept from being read as mathematics."""
    return text.replace("$", r"\$")


def labels(texts: Iterable[names.Name], limit: int = 28) -> dict[names.Name, str]:
    return {text: plain(short) for text, short in names.shortened(texts, limit).items()}


def label(text: object, limit: int = 28) -> str:
    return labels([text], limit)[text]


def pixels(figure: Figure) -> NDArray[np.uint8]:
    """The figure as an RGB array. A character that no installed font has is spelt out, so that names stay distinct."""
    for text in figure.findobj(Text):
        if not text.get_text().isascii():
            text.set_text("".join(c if c == "\n" or _font_with(c) else ascii(c)[1:-1] for c in text.get_text()))
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]


def svg(figure: Figure) -> bytes:
    """The figure with its text as text, which the reader's browser draws with its own fonts."""
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(
            buffer := io.BytesIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return buffer.getvalue()


def blank(size: tuple[float, float]) -> Figure:
    """It is opaque, so that it reads the same on a dark page."""
    return _Figure(figsize=size, dpi=100, facecolor="white")


def grid(
    rows: int,
    columns: int,
    title: str,
    *,
    size: tuple[float, float] = (2.6, 1.6),
    left: float = 0.75,
    right: float = 2.3,
    gap: float = 0.65,
    across: float = 0.6,
) -> tuple[Figure, np.ndarray]:
    """Panels of `size` inches. Margins are fixed, since a layout engine would double the drawing time."""
    width = left + columns * (size[0] + across) - across + right
    height = _TOP + rows * (size[1] + gap) - 0.1
    figure = blank((max(width, 0.4 + 0.085 * names.width(title)), height))
    full = figure.get_figwidth()
    spacing = {"left": left / full, "right": (width - right) / full, "wspace": across / size[0]}
    spacing |= {"top": 1 - _TOP / height, "bottom": (gap - 0.1) / height, "hspace": gap / size[1]}
    axes = figure.subplots(rows, columns, squeeze=False, gridspec_kw=spacing)
    figure.text(0.15 / full, 1 - 0.2 / height, title, size=10, weight="bold")
    for ax in axes.flat:
        tidy(ax)
    return figure, axes


def tidy(ax: Axes) -> None:
    ax.tick_params(labelsize=8)
    ax.spines[["top", "right"]].set_visible(False)
    ax.xaxis.label.set_fontsize(8)
    ax.yaxis.label.set_fontsize(8)


def legend(ax: Axes, sources: Sequence[Axes] | np.ndarray) -> None:
    entries = {text: line for source in sources for line, text in zip(*source.get_legend_handles_labels(), strict=True)}
    style = {"frameon": False, "fontsize": 8, "handlelength": 1, "borderaxespad": 0.2}
    ax.legend(entries.values(), entries, loc="center left", bbox_to_anchor=(1, 0.5), **style)


class _Figure(Figure):
    def draw(self, renderer: RendererBase) -> None:
        """Lend each text the installed fonts that have the characters which its own font lacks."""
        for text in self.findobj(Text):
            if not text.get_text().isascii():
                lent = filter(None, map(_font_with, text.get_text()))
                text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *lent])))
        super().draw(renderer)

    def _repr_png_(self) -> bytes:  # Notebooks show a figure only if pyplot is active, or it does this.
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


@cache
def _font_with(character: str) -> str | None:
    return next((name for name, characters in _fonts() if ord(character) in characters), None)


@cache
def _fonts() -> list[tuple[str, frozenset[int]]]:
    """Each family that draws real glyphs, with its characters. Sans-serif ones come first."""
    files = {font.name: font.fname for font in font_manager.fontManager.ttflist if font.style == "normal"}
    usable = [name for name in files if not any(word in name for word in ("Last Resort", "Emoji", "STIX", "cm"))]
    usable.sort(key=lambda name: (name != "DejaVu Sans", "Sans" not in name, "Mono" in name, name))
    return [(name, frozenset(font_manager.get_font(files[name]).get_charmap())) for name in usable]
