"""The audits that cost extra, and run only on request: per-example values and interventions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_tcav.data.previews import previews
from lightning_tcav.engine.frames import frame_of, keyed
from lightning_tcav.engine.plan import Study
from lightning_tcav.model.probe import Trace
from lightning_tcav.stats.cavs import LayerCAVs

EXTREMES = 6
RANDOM_DIRECTIONS = 4
_MEASURES = ("output", "others", "predicted", "flipped")
_MOVES = ("step", "removal")


class ExampleLog:
    """Each scored example's sensitivity along, and alignment with, each main CAV."""

    def __init__(self, study: Study, cavs: Mapping[str, LayerCAVs]) -> None:
        self._study, self._cavs = study, cavs
        self.records: list[tuple[NDArray[Any], ...]] = []

    def add(
        self,
        activations: Mapping[str, Tensor],
        rounds: Sequence[Tensor],
        gradients: Sequence[Mapping[str, Tensor]],
        indices: NDArray[np.int64],
    ) -> None:
        def along(vectors: Mapping[str, Tensor]) -> NDArray[Any]:
            products = [vectors[name].to(cavs.main) @ cavs.main.T for name, cavs in self._cavs.items()]
            return torch.stack(products, dim=2).cpu().numpy()

        centred = {name: activations[name].to(cavs.main) - cavs.matrix.centre for name, cavs in self._cavs.items()}
        alignment = along({name: torch.nn.functional.normalize(vectors) for name, vectors in centred.items()})
        for target, by_layer in zip((target.cpu().numpy() for target in rounds), gradients, strict=True):
            scored = target >= 0
            self.records.append((indices[scored], target[scored], along(by_layer)[scored], alignment[scored]))

    def tables(self, records: Sequence[tuple[NDArray[Any], ...]]) -> dict[str, pd.DataFrame]:
        index, target, sensitivity, alignment = map(np.concatenate, zip(*records, strict=True))
        for values in (sensitivity, alignment):
            values[:, ~_usable(self._cavs)] = np.nan
        order = np.lexsort((target, index))
        concept, layer, example = (axis.ravel() for axis in np.indices((*alignment.shape[1:], len(order))))
        example = order[example]
        examples = frame_of(
            concept=np.array([design.name for design in self._study.designs], dtype=object)[concept],
            layer=np.array(list(self._cavs), dtype=object)[layer],
            target=np.array(self._study.task.names)[target[example]],
            index=index[example],
            sensitivity=sensitivity[example, concept, layer],
            alignment=alignment[example, concept, layer],
        )
        ends = []
        for _, rows in examples.dropna().groupby(["concept", "layer"], sort=False):
            rows = rows.drop_duplicates("index").sort_values("alignment", ascending=False, kind="stable")
            ends += [rows.head(EXTREMES).assign(end="most"), rows.tail(EXTREMES)[::-1].assign(end="least")]
        if not ends:
            return {"examples": examples}
        extremes = pd.concat(ends, ignore_index=True)
        shown = previews(self._study.data, set(extremes["index"]))
        return {
            "examples": examples,
            "extremes": extremes.join(pd.DataFrame([shown[i] for i in extremes["index"]])),
        }


class Interventions:
    """What finite moves along each main CAV do to the outputs, beside equally long moves in random directions.

    A *step* adds the distance from the negatives' mean to the concept's. A *removal* sets each example's
    component to the negatives' mean. The random directions are random concepts' CAVs, which unlike
    isotropic noise are directions that the data really varies in.
    """

    def __init__(self, study: Study, cavs: Mapping[str, LayerCAVs]) -> None:
        self._study, self._cavs = study, cavs
        self._directions = 1 + min(RANDOM_DIRECTIONS, study.options.draws)
        shape = (
            len(study.designs),
            len(cavs),
            len(study.task.names),
            2 + len(_MOVES) * self._directions * len(_MEASURES),
        )
        self.sums = torch.zeros(shape, dtype=torch.float64, device=study.runtime.work_device)
        self._plans = {
            (index, name): self._plan(layer, index) for name, layer in cavs.items() for index in range(len(layer.main))
        }

    @staticmethod
    def _plan(layer: LayerCAVs, index: int) -> tuple[Tensor, Tensor, Tensor]:
        contrast, cav = layer.designs[index].contrast, layer.main[index]
        positions = layer.matrix.along(cav)[contrast.fits.rows] + layer.matrix.centre @ cav
        level = positions[contrast.size :].mean()
        directions = torch.cat([cav[None], layer.random_directions(index, RANDOM_DIRECTIONS)])
        return directions, level, positions[: contrast.size].mean() - level

    def add(self, batch: Any, trace: Trace, activations: Mapping[str, Tensor], rounds: Sequence[Tensor]) -> None:
        probe, task = self._study.probe, self._study.task
        before = trace.answer.outputs.detach().float()
        for (index, name), (directions, level, distance) in self._plans.items():
            vectors = activations[name]
            directions, level, distance = (part.to(vectors) for part in (directions, level, distance))
            moves = (distance.expand(len(vectors)), level - vectors @ directions[0])
            after = [
                [probe.outputs_after(batch, name, lengths.outer(v), trace.mask).float() for v in directions]
                for lengths in moves
            ]
            for target in rounds:
                weights = task.weights(target)
                columns = [torch.ones_like(before[:, 0]), task.predicted(before, weights)]
                columns += [c for outputs in after for moved in outputs for c in self._changes(before, moved, weights)]
                values = torch.stack(columns, dim=1).where(target[:, None] >= 0, 0).to(self.sums)
                layer = list(self._cavs).index(name)
                self.sums[index, layer].index_add_(0, target.clamp(min=0).to(self.sums.device), values)

    def _changes(self, before: Tensor, after: Tensor, weights: Tensor) -> Tensor:
        task, change = self._study.task, after - before
        output = (change * weights).sum(1)
        others = -output if task.kind == "binary" else (change.sum(1) - output) / (task.width - 1)
        predicted = task.predicted(after, weights) - task.predicted(before, weights)
        flipped = (after.argmax(1) != before.argmax(1)).float() if task.kind == "multiclass" else predicted.abs()
        return torch.stack([output, others, predicted, flipped])

    def table(self) -> pd.DataFrame:
        sums = self.sums.cpu().numpy()
        with np.errstate(all="ignore"):
            means = np.moveaxis(sums[..., 1:] / sums[..., :1], -1, 0)
        means[1:, ~_usable(self._cavs)] = np.nan
        columns = {"predicted": means[0]}
        by_move = means[1:].reshape(len(_MOVES), self._directions, len(_MEASURES), *means.shape[1:])
        for move, changes in zip(_MOVES, by_move, strict=True):
            # A random direction's sign is arbitrary, so those report their typical size.
            for kind, values in (("", changes[0]), ("_random", np.abs(changes[1:]).mean(0))):
                columns |= {f"{move}_{what}{kind}": column for what, column in zip(_MEASURES, values, strict=True)}
        return keyed(self._study, list(self._cavs), {"n": sums[..., 0].astype(np.int64), **columns})


def _usable(cavs: Mapping[str, LayerCAVs]) -> NDArray[np.bool_]:
    """`(designs, layers)`: where there is a CAV to audit."""
    return np.array([layer.usable() for layer in cavs.values()]).T
