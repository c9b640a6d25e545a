"""All the CAVs of one layer, and the sensitivities along them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_tcav.stats import estimators
from lightning_tcav.stats.activations import ActivationMatrix, Erasure
from lightning_tcav.stats.estimators import Kernel
from lightning_tcav.stats.external import Classifier
from lightning_tcav.stats.resampling import Contrast, Fits

_BATCH_VALUES = 2**24


@dataclass(frozen=True, eq=False)
class ConceptDesign:
    """What one concept's rows of the table measure."""

    name: str
    contrast: Contrast
    baseline: Fits
    nuisance: Contrast | None = None
    source: str = ""  # The name of the user's concept that the rows come from.
    evidence: str = "examples"


@dataclass
class _Fitted:
    """Unit CAVs: coefficients on the examples at `rows` or, if that is `None`, the vectors themselves."""

    cavs: Tensor
    rows: Tensor | None
    main: Tensor
    exists: Tensor  # False where the two sides do not differ, and the CAV is zero.
    accuracy: Tensor


class LayerCAVs:
    """Fits every design's CAVs and its random concepts'.

    Sensitivities have a column per CAV: each design's main CAV, draws and bootstraps from `starts[i]` on,
    and its random concepts from `baseline_starts[i]` on.
    """

    def __init__(self, matrix: ActivationMatrix, designs: Sequence[ConceptDesign], estimator: str | Classifier) -> None:
        self.matrix, self.designs = matrix, designs
        erasures = {c: Erasure.of(matrix, c) for c in {design.nuisance for design in designs} if c}
        self.erasures = [erasures[q.nuisance] if q.nuisance else None for q in designs]
        baselines = list(dict.fromkeys(design.baseline for design in designs))
        jobs = list(zip([q.contrast.fits for q in designs], self.erasures, strict=True))
        jobs += [(fits, None) for fits in baselines]
        if isinstance(estimator, str):
            by_index = dict(self._fit_in_batches(estimator, jobs))
            self._fitted = [by_index[index] for index in range(len(jobs))]
        else:
            self._fitted = [self._fit_one_by_one(estimator, *job) for job in jobs]
        matrix.forget_products()

        starts = [0]
        for fits, _ in jobs:
            starts.append(starts[-1] + fits.cav_count)
        self.count = starts[-1]
        self.starts = starts[: len(designs)]
        self._baselines = [len(designs) + baselines.index(design.baseline) for design in designs]
        self.baseline_starts = [starts[index] for index in self._baselines]
        asked = self._fitted[: len(designs)]
        self.main = torch.stack([fitted.main for fitted in asked])
        self.accuracy = torch.stack([fitted.accuracy for fitted in asked])
        self.exists = torch.cat([fitted.exists for fitted in self._fitted])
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
        return float(2 * fits.weights[0] @ erasure.products[fits.rows] / erasure.square) if erasure else 0.0

    def is_broken(self, index: int) -> bool:
        """Whether any activations that the design rests on were not finite."""
        design = self.designs[index]
        sets = design.contrast.fits.sets + design.baseline.sets
        return not self.matrix.broken.isdisjoint(sets + (design.nuisance.fits.sets if design.nuisance else ()))

    def usable(self) -> list[bool]:
        """For each design, whether it has a main CAV."""
        return [exists and not self.is_broken(i) for i, exists in enumerate(self.exists[self.starts].tolist())]

    def _fit_in_batches(self, estimator: str, jobs: list[tuple[Fits, Erasure | None]]) -> Iterator[tuple[int, _Fitted]]:
        alike = defaultdict(list)
        for index, (fits, _) in enumerate(jobs):
            alike[fits.weights.shape].append(index)
        for (count, size), indices in alike.items():
            # A CPU is fastest when the iteration stays in cache, an accelerator when launches are few.
            room = _BATCH_VALUES if self.matrix.activations.device.type != "cpu" else _BATCH_VALUES // 16
            step = max(1, room // (size * (size + count)))
            for batch in (indices[start : start + step] for start in range(0, len(indices), step)):
                kernels = []
                for fits, erasure in (jobs[index] for index in batch):
                    kernel = self.matrix.kernel(fits.sets)
                    kernels.append(erasure.on_kernel(kernel, fits.rows) if erasure else kernel)
                stacked = Kernel(torch.stack([kernel.matrix for kernel in kernels]), kernels[0].is_gram)
                weights = torch.stack([jobs[index][0].weights for index in batch])
                solutions = zip(batch, kernels, *estimators.fit(estimator, stacked, weights), strict=True)
                for index, kernel, coefficients, bias in solutions:
                    yield index, self._normalise(*jobs[index], kernel, coefficients, bias)

    def _normalise(
        self, fits: Fits, erasure: Erasure | None, kernel: Kernel, coefficients: Tensor, bias: Tensor
    ) -> _Fitted:
        count, products = fits.cav_count, kernel.apply(coefficients)
        decisions = estimators.decide(products[count:], bias[count:], fits.weights[count:])
        coefficients = coefficients[:count]
        squares = torch.linalg.vecdot(coefficients, products[:count])
        exists = squares > 1e-6 * (coefficients.square() @ kernel.diagonal())  # More than rounding would give.
        coefficients = coefficients * torch.where(exists, squares.rsqrt(), 0)[:, None]
        sets, rows = fits.sets, fits.rows
        if erasure:
            coefficients = erasure.on_coefficients(coefficients, rows)
            sets, rows = sets + erasure.contrast.fits.sets, torch.cat([rows, erasure.contrast.fits.rows])
        accuracy = _accuracy(decisions, fits)
        if self.matrix.is_narrow:
            vectors = self.matrix.combine(sets, coefficients)
            return _Fitted(vectors, None, vectors[0], exists, accuracy)
        main = self.matrix.combine(sets, coefficients[0])
        return _Fitted(coefficients.to(main.dtype), rows, main, exists, accuracy)

    def _fit_one_by_one(self, classifier: Classifier, fits: Fits, erasure: Erasure | None) -> _Fitted:
        activations = self.matrix.activations[fits.rows]
        if erasure:
            activations -= (erasure.products[fits.rows] / erasure.square).outer(erasure.direction)
        vectors = activations.new_zeros(len(fits.weights), activations.shape[1])
        activations += self.matrix.centre  # A classifier without an intercept depends on the origin.
        if self.matrix.broken.isdisjoint(fits.sets):
            for vector, weights in zip(vectors, fits.weights, strict=True):
                if weights.max() > 0 > weights.min():
                    vector.copy_(classifier(activations, weights))
        count = fits.cav_count
        # Captum's classifiers expose no intercept, so the boundary is put midway between the two sides.
        products = (vectors[count:] @ activations.T).double()
        decisions = estimators.decide(products, products.new_zeros(()), fits.weights[count:])
        vectors = torch.nn.functional.normalize(vectors[:count].nan_to_num(0, 0, 0), dim=1, eps=1e-30)
        return _Fitted(vectors, None, vectors[0], vectors.any(1), _accuracy(decisions, fits))


def _accuracy(decisions: Tensor, fits: Fits) -> Tensor:
    """Each stratum gets a threshold of its own: the CAV need only order the examples within it."""
    if fits.strata is not None:
        weights = fits.weights[0].abs()
        sums = torch.zeros_like(decisions).index_add_(1, fits.strata, decisions * weights)
        totals = torch.zeros_like(weights).index_add_(0, fits.strata, weights)
        decisions = decisions - (sums / totals.clamp(min=1e-300))[:, fits.strata]
    return estimators.balanced_accuracy(decisions, fits.held_out)
