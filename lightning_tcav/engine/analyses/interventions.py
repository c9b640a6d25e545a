"""The audit of finite moves along each CAV."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_tcav.engine import frames
from lightning_tcav.engine.analyses.protocol import Context, ScoredBatch, own_output
from lightning_tcav.engine.ranks import Ranks
from lightning_tcav.stats.cavs import LayerCAVs
from lightning_tcav.stats.resampling import on_device
from lightning_tcav.stats.states import Totals

RANDOM_DIRECTIONS = 4
_MEASURES = ("output", "others", "predicted", "flipped")
_MOVES = ("step", "removal")


class InterventionAudit:
    """What finite moves along each main CAV do to the outputs, beside equally long moves in random directions.

    A *step* adds the distance from the negatives' mean to the concept's. A *removal* sets each example's
    component to the negatives' mean. The random directions are random concepts' CAVs, which unlike
    isotropic noise are directions that the data really varies in.
    """

    def __init__(self, context: Context) -> None:
        self._context, layers = context, context.cavs.layers
        self.examples, self.objective = context.sample.scored, own_output
        self._directions = 1 + min(RANDOM_DIRECTIONS, context.plan.options.draws)
        shape = len(context.cavs.designs), len(layers), len(context.task.names)
        figures = 2 + len(_MOVES) * self._directions * len(_MEASURES)
        self._totals = Totals(context.plan.runtime.work_device, *shape, figures)
        self._plans = {(index, name): self._plan(layers[name], index) for name in layers for index in range(shape[0])}

    @staticmethod
    def _plan(layer: LayerCAVs, index: int) -> tuple[Tensor, Tensor, Tensor]:
        cav = layer.main[index]
        contrast = on_device(layer.designs[index].contrast, cav.device)
        positions = layer.matrix.along(cav)[contrast.fits.rows] + layer.matrix.centre @ cav
        weights = 2 * contrast.fits.weights[0].to(positions)
        level = -weights.clamp(max=0) @ positions
        directions = torch.cat([cav[None], layer.random_directions(index, RANDOM_DIRECTIONS)])
        return directions, level, weights @ positions

    def update(self, scored: ScoredBatch) -> None:
        probe, task, batch, trace = scored.probe, self._context.task, scored.batch, scored.trace
        before = trace.outputs.detach().float()
        for (index, name), (directions, level, distance) in self._plans.items():
            vectors = scored.activations[name]
            directions, level, distance = (part.to(vectors) for part in (directions, level, distance))
            moves = (distance.expand(len(vectors)), level - vectors @ directions[0])
            after = [
                [probe.outputs_after(batch, name, lengths.outer(v), trace.geometry).float() for v in directions]
                for lengths in moves
            ]
            for target in (target.to(before.device) for target in scored.rounds):
                weights = task.weights(target)
                columns = [torch.ones_like(before[:, 0]), task.predicted(before, weights)]
                columns += [c for outputs in after for moved in outputs for c in self._changes(before, moved, weights)]
                values = torch.stack(columns, dim=1).where(target[:, None] >= 0, 0)
                layer = list(self._context.cavs.layers).index(name)
                self._totals.update((index, layer), target.clamp(min=0), values)

    def merge(self, ranks: Ranks) -> None:
        ranks.merge(self._totals)

    def _changes(self, before: Tensor, after: Tensor, weights: Tensor) -> Tensor:
        task, change = self._context.task, after - before
        output = (change * weights).sum(1)
        others = -output if task.kind == "binary" else (change[:, : task.width].sum(1) - output) / (task.width - 1)
        predicted = task.predicted(after, weights) - task.predicted(before, weights)
        flipped = (after.argmax(1) != before.argmax(1)).float() if task.kind == "multiclass" else predicted.abs()
        return torch.stack([output, others, predicted, flipped])

    def tables(self) -> dict[str, pd.DataFrame]:
        cavs, sums = self._context.cavs, self._totals.compute().numpy()
        with np.errstate(all="ignore"):
            means = np.moveaxis(sums[..., 1:] / sums[..., :1], -1, 0)
        means[1:, ~frames.usable(cavs)] = np.nan
        columns = {"predicted": means[0]}
        by_move = means[1:].reshape(len(_MOVES), self._directions, len(_MEASURES), *means.shape[1:])
        for move, changes in zip(_MOVES, by_move, strict=True):
            # A random direction's sign is arbitrary, so those report their typical size.
            for kind, values in (("", changes[0]), ("_random", np.abs(changes[1:]).mean(0))):
                columns |= {f"{move}_{what}{kind}": column for what, column in zip(_MEASURES, values, strict=True)}
        columns = {"n": sums[..., 0].astype(np.int64), **columns}
        return {"interventions": frames.keyed(cavs, self._context.task, columns)}
