"""Drawing a CAV's plane."""

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from lightning_tcav.engine.plane import Plane
from lightning_tcav.reporting.canvas import COLOURS, grid, label


def draw_plane(plane: Plane, concept: str) -> Figure:
    x, y, z, own, others = plane.x, plane.y, plane.margins, plane.concept, plane.negatives
    figure, ((ax,),) = grid(1, 1, f"{label(concept)} at layer {label(plane.layer)}", size=(4.6, 3.6), right=2.6)
    reach = float(np.abs(z).max()) or 1.0
    shading = ax.contourf(x, y, z, levels=np.linspace(-reach, reach, 17), cmap="RdBu_r", alpha=0.45)
    bar = figure.colorbar(shading, cax=ax.inset_axes((1.06, 0, 0.04, 0.5)), ticks=[-reach, 0, reach], format="%.1f")
    bar.ax.tick_params(labelsize=8)
    bar.set_label(f"margin for class {label(plane.target)}", size=8)
    handles: list[Artist] = [
        ax.scatter(*others.T, s=7, color="0.35", lw=0, label="negatives"),
        ax.scatter(*own.T, s=16, color=COLOURS[4], edgecolor="black", lw=0.4, label=f" {label(concept)}"),
        ax.axvline((own[:, 0].mean() + others[:, 0].mean()) / 2, color="black", ls="--", label="concept boundary"),
    ]
    if plane.has_decisions and z.min() < 0 < z.max():
        ax.contour(x, y, z, levels=[0], colors="black")
        handles.append(Line2D([], [], color="black", label="decision boundary"))
    elif plane.has_decisions:
        handles.append(Line2D([], [], ls="", label="one decision throughout"))
    ax.set(xlabel="along the CAV", ylabel="greatest variance orthogonal to it")
    ax.legend(handles=handles, loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False, fontsize=8)
    return figure
