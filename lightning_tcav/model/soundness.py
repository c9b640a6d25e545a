"""Start-up checks that the gradients mean what the scores take them to mean."""

import torch
from torch import Tensor

from lightning_tcav.data.fields import Batch
from lightning_tcav.errors import TCAVError
from lightning_tcav.model.hooks import data_of
from lightning_tcav.model.probe import Probe, Trace

# Moves, as shares of the activations' size. A small one may drown in rounding. A large one meets too many bends:
# at 0.01, a trained ResNet's sound gradients already miss by a tenth.
_STEPS = (0.01, 0.002, 0.0005, 0.04)
_TOLERANCE = 0.15
_TRIES_PER_STEP = 6


def mixing_layers(probe: Probe, batch: Batch) -> list[str]:
    """The layers after which one example's output depends on another. One backward pass cannot serve a batch there."""
    with probe.trace(batch) as trace:
        weights = torch.zeros_like(trace.outputs)
        weights[0, 0] = 1
        gradients = probe.gradients(trace, weights)
    return [name for name, rows in gradients.items() if rows[1:].norm() > 1e-3 * rows[0].norm()]


def check_gradients(probe: Probe, batch: Batch, is_collective: bool) -> None:
    """Hold the gradients against a finite difference, which sees every path from the layers to the output.

    Autograd does not: it silently leaves out a branch that is quantised, detached or computed outside torch.

    Args:
        is_collective: Whether other ranks make these passes too. Then all must be made, whatever the first show.
    """
    generator = torch.Generator().manual_seed(0)
    with probe.trace(batch) as start:
        weights = torch.randn(start.outputs.shape, generator=generator).to(start.outputs.device)
        slopes = probe.gradients(start, weights)
    errors: list[list[float]] = [[] for _ in _STEPS]
    for attempt in range(_TRIES_PER_STEP):
        for step, found in zip(_STEPS, errors, strict=True):
            found += _errors(probe, batch, start, slopes, weights, step, generator)
            # One close match could be luck, and so the first try must match for every example.
            if not attempt and max(found) <= _TOLERANCE / 3 and not is_collective:
                return
    if min(torch.tensor(found).mean() for found in errors) > _TOLERANCE:
        raise TCAVError(
            f"The gradients at {', '.join(map(repr, probe.layers))} do not match how the output really changes. Part "
            "of the model after them passes no gradient, as a quantised or detached block does. Score the model "
            "before quantisation, or watch layers that come after that part."
        )


def _errors(
    probe: Probe,
    batch: Batch,
    start: Trace,
    slopes: dict[str, Tensor],
    weights: Tensor,
    step: float,
    generator: torch.Generator,
) -> list[float]:
    """For each example, how far the trapezoid rule misses the change that a random move makes, as a share of it."""
    size, moves, steps = len(start.outputs), {}, {}
    for name, vectors in probe.pool(start).items():
        noise = torch.randn(start.geometry.size, vectors.shape[1], generator=generator).to(vectors)
        steps[name] = noise * step * vectors.square().mean().sqrt()
        moves[name] = probe.layers[name].spread(steps[name], start.values[name], start.geometry)
    with probe.trace(batch, moves=moves) as end:
        ends = probe.gradients(end, weights)
    terms = [((slopes[name] + ends[name]) / 2 * steps[name][:size]).cpu().double() for name in steps]
    before, after = ((trace.outputs.detach().float() * weights).cpu().double() for trace in (start, end))
    change, expected = (after - before).sum(1), torch.cat(terms, dim=1)
    formats = [start.outputs.dtype, *(data_of(value).dtype for value in start.values.values())]
    # Accelerators may multiply single-precision numbers with as few digits as fp16 has.
    precision = max(torch.finfo(dtype).eps for dtype in formats + [torch.float16] * (weights.device.type != "cpu"))
    rounding = 8 * precision * (before.norm(dim=1) + expected.norm(dim=1) / step)
    usual = torch.maximum(change.abs(), expected.norm(dim=1))  # A move may happen to change almost nothing.
    return (((change - expected.sum(1)).abs() - rounding).clamp(min=0) / usual).nan_to_num(0).tolist()
