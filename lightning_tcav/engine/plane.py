"""Measuring the plane of one CAV: where the examples lie in it, and what the model says at each point."""

from dataclasses import dataclass

import numpy as np
import torch

from lightning_tcav.devices import host_by_default
from lightning_tcav.engine.fitting import fit_cavs
from lightning_tcav.engine.offline import Prepared
from lightning_tcav.errors import TCAVError, suggest
from lightning_tcav.model.task import Target
from lightning_tcav.stats.resampling import on_device

_STEPS = 48


@dataclass(frozen=True)
class Plane:
    layer: str
    target: Target
    has_decisions: bool
    concept: np.ndarray  # (examples, 2)
    negatives: np.ndarray
    x: np.ndarray  # The grid, and the target's margin on it.
    y: np.ndarray
    margins: np.ndarray


@host_by_default()
def measure_plane(prepared: Prepared, concept: str) -> Plane:
    """The plan must have one layer."""
    plan, task = prepared.plan, prepared.sample.task
    target = 1 if task.kind == "binary" and not task.explicit else 0
    with plan.probing() as probe:
        fitted = fit_cavs(plan, probe, prepared.sample, lambda _: None)
        if concept not in fitted.names:
            raise TCAVError(f"There is no concept {concept!r}. {suggest(concept, fitted.names)}")
        ((layer, cavs),), index = fitted.layers.items(), fitted.names.index(concept)
        if not cavs.usable()[index]:
            raise TCAVError(f"{concept!r} has no CAV at {layer!r}. The `status` in `tcav`'s result says why.")
        cav = cavs.main[index]
        fits = on_device(fitted.designs[index].contrast.fits, cav.device)
        examples = cavs.matrix.activations[fits.rows]
        rest = examples - (examples @ cav).outer(cav)
        basis = torch.stack([cav, torch.pca_lowrank(rest, q=min(6, *rest.shape), niter=6)[2][:, 0]])
        points = (examples @ basis.T).cpu().numpy()
        border = 0.08 * np.ptp(points, axis=0) + 1e-6
        x, y = np.meshgrid(*np.linspace(points.min(0) - border, points.max(0) + border, _STEPS).T)
        margins = []
        size = plan.budget.gradient_batch_size(0) if plan.layout.is_divisible else plan.layout.size_of(plan.filler)
        for chunk in torch.tensor(np.stack([x.ravel(), y.ravel()], 1)).to(basis.dtype).to(basis.device).split(size):
            # Any example serves as a carrier: its activations are moved onto the plane.
            batch = plan.runtime.place(plan.layout.filled(plan.filler, len(chunk)))
            with probe.trace(batch) as trace:
                start = probe.pool(trace)[layer]
            step = (cavs.matrix.centre + chunk @ basis).to(start) - start
            outputs = probe.outputs_after(batch, layer, step, trace.geometry)
            weights = task.weights(torch.full((len(chunk),), target, device=outputs.device))
            rival = outputs.masked_fill(weights != 0, -torch.inf).amax(1) if task.kind == "multiclass" else 0
            margins.append(((outputs * weights).sum(1) - rival).float().cpu())
    side, grid = fits.weights[0].cpu().numpy(), torch.cat(margins).view(_STEPS, _STEPS).numpy()
    return Plane(layer, task.names[target], task.kind != "regression", points[side > 0], points[side < 0], x, y, grid)
