"""Start-up checks that the gradients mean what the scores take them to mean."""

from dataclasses import replace

import torch
from torch import Tensor

from lightning_tcav.data.fields import Batch
from lightning_tcav.errors import TCAVError
from lightning_tcav.model.hooks import data_of
from lightning_tcav.model.probe import Probe, Trace

# Moves, as shares of the activations' size. A small one may drown in rounding. A large one meets too many bends:
# at 0.01, a trained ResNet's sound gradients already miss by a tenth.
_STEPS = (0.01, 0.002, 0.0005, 0.04)
# Real activations sit right on bends: a maximum ties between repeated words, or between a ReLU's zeros.
_AWAY_FROM_TIES = 0.1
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
        origin = _random_steps(probe, start, _AWAY_FROM_TIES, generator)
        moves = _moves(probe, start, origin)
    with probe.trace(batch, moves=moves) as start:
        weights = torch.randn(start.outputs.shape, generator=generator).to(start.outputs.device)
        slopes = probe.gradients(start, weights)
    start, moves = replace(start, outputs=start.outputs.detach(), offsets={}), {}  # Frees a copy of each layer.
    errors: list[list[float]] = [[] for _ in _STEPS]
    for attempt in range(_TRIES_PER_STEP):
        for step, found in zip(_STEPS, errors, strict=True):
            found += _errors(probe, batch, start, origin, slopes, weights, step, generator)
            # A smaller move may stay within a quantised block's rounding by luck, so one try of that is not enough.
            is_enough = step == _STEPS[0] or attempt >= 2
            if is_enough and max(found) <= _TOLERANCE / 3 and not is_collective:
                return
    if min(torch.tensor(found).mean() for found in errors) > _TOLERANCE:
        raise TCAVError(
            f"The gradients at {', '.join(map(repr, probe.layers))} do not match how the output really changes. Part "
            "of the model after them passes no gradient, as a quantised or detached block does. Score the model "
            "before quantisation, or watch layers that come after that part."
        )


def _random_steps(probe: Probe, trace: Trace, share: float, generator: torch.Generator) -> dict[str, Tensor]:
    steps = {}
    for name, vectors in probe.pool(trace).items():
        noise = torch.randn(trace.geometry.size, vectors.shape[1], generator=generator).to(vectors)
        steps[name] = noise * share * vectors.square().mean().sqrt()
    return steps


def _moves(probe: Probe, trace: Trace, steps: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: probe.layers[name].spread(step, trace.values[name], trace.geometry) for name, step in steps.items()}


def _errors(
    probe: Probe,
    batch: Batch,
    start: Trace,
    origin: dict[str, Tensor],
    slopes: dict[str, Tensor],
    weights: Tensor,
    step: float,
    generator: torch.Generator,
) -> list[float]:
    """For each example, how far the trapezoid rule misses the change that a random move makes, as a share of it."""
    size, steps = len(start.outputs), _random_steps(probe, start, step, generator)
    moves = _moves(probe, start, {name: origin[name] + steps[name] for name in steps})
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
