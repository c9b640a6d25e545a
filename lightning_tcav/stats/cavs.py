"""All the CAVs of one layer, and the sensitivities along them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, zip_longest

import torch
from torch import Tensor

from lightning_tcav.devices import to_device, to_host
from lightning_tcav.stats.activations import ActivationMatrix, Erasure
from lightning_tcav.stats.external import Classifier
from lightning_tcav.stats.resampling import Contrast, Fits, on_device
from lightning_tcav.stats.solving import Fitted, Job, solve


@dataclass(frozen=True, eq=False)
class ConceptDesign:
    """What one concept's rows of the table measure."""

    name: str
    contrast: Contrast
    baseline: Fits
    nuisance: Contrast | None = None
    source: str = ""  # The name of the user's concept that the rows come from.
    evidence: str = "examples"


def fit_layers(
    matrices: Mapping[str, ActivationMatrix], designs: Sequence[ConceptDesign], estimator: str | Classifier
) -> dict[str, "LayerCAVs"]:
    device = next(iter(matrices.values())).activations.device
    all_fits = [on_device(fits, device) for fits in (*(d.contrast.fits for d in designs), *_baselines(designs))]
    nuisances = {design.nuisance: on_device(design.nuisance, device) for design in designs if design.nuisance}
    jobs = {}
    for name, matrix in matrices.items():
        erasures = {nuisance: Erasure.of(matrix, placed) for nuisance, placed in nuisances.items()}
        wanted = [erasures[design.nuisance] if design.nuisance else None for design in designs]
        jobs[name] = [Job(matrix, fits, erasure) for fits, erasure in zip_longest(all_fits, wanted)]
    fitted = iter(solve(estimator, [job for layer in jobs.values() for job in layer]))
    for matrix in matrices.values():
        matrix.forget_products()
    return {name: LayerCAVs(designs, own, list(islice(fitted, len(own)))) for name, own in jobs.items()}


def _baselines(designs: Sequence[ConceptDesign]) -> list[Fits]:
    return list(dict.fromkeys(design.baseline for design in designs))


class LayerCAVs:
    """Every design's CAVs and its random concepts'.

    Sensitivities have a column per CAV: each design's main CAV, draws and bootstraps from `starts[i]` on,
    and its random concepts from `baseline_starts[i]` on.
    """

    def __init__(self, designs: Sequence[ConceptDesign], jobs: Sequence[Job], fitted: Sequence[Fitted]) -> None:
        self.matrix, self.designs, self._fitted = jobs[0].matrix, designs, fitted
        self.erasures = [job.erasure for job in jobs[: len(designs)]]
        baselines, device = _baselines(designs), self.matrix.activations.device
        starts = list(accumulate((job.fits.cav_count for job in jobs), initial=0))
        self.count = starts[-1]
        self.starts = starts[: len(designs)]
        self._baselines = [len(designs) + baselines.index(design.baseline) for design in designs]
        self.baseline_starts = [starts[index] for index in self._baselines]
        asked = self._fitted[: len(designs)]
        self.main = torch.stack([fitted.main for fitted in asked])
        self.main_columns = to_device(torch.tensor(self.starts), device)
        accuracy, exists = (
            torch.stack([fitted.accuracy for fitted in asked]),
            torch.cat([f.exists for f in self._fitted]),
        )
        self.main_on_host, self.accuracy, self.exists = to_host({0: self.main, 1: accuracy, 2: exists}).values()
        self._vectors = torch.cat([fitted.cavs for fitted in self._fitted]) if asked[0].rows is None else None

    @property
    def coordinate_count(self) -> int:
        return min(self.matrix.activations.shape)

    def project(self, gradients: Tensor) -> tuple[Tensor, Tensor]:
        """The sensitivities, and the shortest description of each gradient that `values` can use."""
        gradients = gradients.to(self.main.dtype)
        coordinates = gradients if self.matrix.is_narrow else self.matrix.along(gradients)
        if self._vectors is not None:
            return gradients @ self._vectors.T, coordinates
        return torch.cat([coordinates[:, fitted.rows] @ fitted.cavs.T for fitted in self._fitted], 1), coordinates

    def values(self, coordinates: Tensor) -> Tensor:
        """`g . a` at every reference example, for each gradient `g` given by its coordinates."""
        return self.matrix.along(coordinates).double() if self.matrix.is_narrow else coordinates

    def random_directions(self, index: int, count: int) -> Tensor:
        fitted = self._fitted[self._baselines[index]]
        cavs = fitted.cavs[:count]
        return cavs if fitted.rows is None else self.matrix.combine(self.designs[index].baseline.sets, cavs)

    def nuisance_share(self, index: int) -> float:
        """How many times its nuisance's mean difference lies in a concept's own."""
        fits, erasure = self.designs[index].contrast.fits, self.erasures[index]
        return float(2 * fits.weights[0] @ (erasure.products / erasure.square).cpu()[fits.rows]) if erasure else 0.0

    def is_broken(self, index: int) -> bool:
        """Whether any activations that the design rests on were not finite."""
        design = self.designs[index]
        sets = design.contrast.fits.sets + design.baseline.sets
        return not self.matrix.broken.isdisjoint(sets + (design.nuisance.fits.sets if design.nuisance else ()))

    def usable(self) -> list[bool]:
        """For each design, whether it has a main CAV."""
        return [exists and not self.is_broken(i) for i, exists in enumerate(self.exists[self.starts].tolist())]
