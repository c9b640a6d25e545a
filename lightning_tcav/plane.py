"""A picture of one CAV among the examples, with the model's decision boundary."""

from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from torch import nn

from lightning_tcav.engine.evaluation import Evaluation
from lightning_tcav.engine.options import Options
from lightning_tcav.errors import TCAVError, suggest
from lightning_tcav.functional import prepare
from lightning_tcav.reporting.canvas import COLOURS, grid, label

_STEPS = 48


def plot_plane(model: nn.Module, data: Any, concepts: Any, *, concept: str, layer: str, **options: Any) -> Figure:
    """Draw the plane of a CAV and the direction of greatest variance orthogonal to it.

    The examples are projected onto the plane. The concept's boundary lies midway between the two sides'
    means. The shading is the model's margin for the first target, got by running the rest of the model from
    points of the plane, and the solid line is where its decision changes.

    Args:
        model: As for `tcav`.
        data: As for `tcav`.
        concepts: See `Options`.
        concept: The name of the concept to draw.
        layer: The layer to draw it at.
        options: See `Options`. With a single logit, the target is class 1 by default.
    """
    study = prepare(model, data, Options(concepts=concepts, layers=[layer], **options))
    names = [design.name for design in study.designs]
    if concept not in names:
        raise TCAVError(f"There is no concept {concept!r}. {suggest(concept, names)}")
    ((layer, cavs),), index, task = Evaluation(study).cavs.items(), names.index(concept), study.task
    if not cavs.usable()[index]:
        raise TCAVError(f"{concept!r} has no CAV at {layer!r}. The `status` in `tcav`'s result says why.")
    target = 1 if task.kind == "binary" and not task.explicit else 0
    contrast, cav = study.designs[index].contrast, cavs.main[index]

    with study.isolation()():
        examples = cavs.matrix.activations[contrast.fits.rows]
        rest = examples - (examples @ cav).outer(cav)
        basis = torch.stack([cav, torch.pca_lowrank(rest, q=min(6, *rest.shape), niter=6)[2][:, 0]])
        points = (examples @ basis.T).cpu().numpy()
        margin = 0.08 * np.ptp(points, axis=0) + 1e-6
        axes = np.linspace(points.min(0) - margin, points.max(0) + margin, _STEPS)
        x, y = np.meshgrid(*axes.T)
        margins = []
        for chunk in torch.tensor(np.stack([x.ravel(), y.ravel()], 1)).to(basis).split(study.batch_size):
            # Any example serves as a carrier: its activations are moved onto the plane.
            batch = study.batch_of(study.reference.pool.items[:1] * len(chunk), study.reference.pool)
            start = study.probe.activations(batch)[layer]
            step = (cavs.matrix.centre + chunk @ basis).to(start) - start
            outputs = study.probe.outputs_after(batch, layer, step, study.probe.mask(batch, study.probe.run(batch)))
            weights = task.weights(torch.full((len(chunk),), target, device=outputs.device))
            rival = outputs.masked_fill(weights != 0, -torch.inf).amax(1) if task.kind == "multiclass" else 0
            margins.append(((outputs * weights).sum(1) - rival).float().cpu())
    z = torch.cat(margins).view(_STEPS, _STEPS).numpy()

    figure, ((ax,),) = grid(1, 1, f"{label(concept)} at layer {label(layer)}", size=(4.6, 3.6), right=2.6)
    reach = float(np.abs(z).max()) or 1.0
    shading = ax.contourf(x, y, z, levels=np.linspace(-reach, reach, 17), cmap="RdBu_r", alpha=0.45)
    bar = figure.colorbar(shading, cax=ax.inset_axes((1.06, 0, 0.04, 0.5)), ticks=[-reach, 0, reach], format="%.1f")
    bar.ax.tick_params(labelsize=8)
    bar.set_label(label(task.names[target], "margin for class "), size=8)
    own, others = points[: contrast.size], points[contrast.size :]
    handles: list[Any] = [
        ax.scatter(*others.T, s=7, color="0.35", lw=0, label="negatives"),
        ax.scatter(*own.T, s=16, color=COLOURS[4], edgecolor="black", lw=0.4, label=label(concept, " ")),
        ax.axvline((own[:, 0].mean() + others[:, 0].mean()) / 2, color="black", ls="--", label="concept boundary"),
    ]
    if task.kind != "regression" and z.min() < 0 < z.max():
        ax.contour(x, y, z, levels=[0], colors="black")
        handles.append(Line2D([], [], color="black", label="decision boundary"))
    elif task.kind != "regression":
        handles.append(Line2D([], [], ls="", label="one decision throughout"))
    ax.set(xlabel="along the CAV", ylabel="greatest variance orthogonal to it")
    ax.legend(handles=handles, loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False, fontsize=8)
    return figure
