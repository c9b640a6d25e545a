"""All the CAVs of one layer, and the sensitivities along them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_tcav.stats import estimators
from lightning_tcav.stats.estimators import Kernel
from lightning_tcav.stats.resampling import Contrast, Fits
from lightning_tcav.stats.span import Erasure, Span

# Takes activations and a row of signed weights; returns a vector that points to the concept's side.
Classifier = Callable[[Tensor, Tensor], Tensor]
_BATCH_VALUES = 2**24


@dataclass(frozen=True, eq=False)
class Question:
    """What one concept's rows of the table measure."""

    name: str
    contrast: Contrast
    baseline: Fits
    nuisance: Contrast | None = None


@dataclass
class _Fitted:
    """Unit CAVs: coefficients on the examples at `rows` or, if that is `None`, the vectors themselves."""

    cavs: Tensor
    rows: Tensor | None
    main: Tensor
    exists: Tensor  # False where the two sides do not differ, and the CAV is zero.
    accuracy: Tensor


class LayerCAVs:
    """Fits every question's CAVs and its random concepts'.

    Sensitivities have a column per CAV: each question's main CAV, draws and bootstraps from `starts[i]` on,
    and its random concepts from `baseline_starts[i]` on.
    """

    def __init__(self, span: Span, questions: Sequence[Question], estimator: str | Classifier) -> None:
        self.span, self.questions = span, questions
        erasures = {c: Erasure.of(span, c) for c in {question.nuisance for question in questions} if c}
        self.erasures = [erasures[q.nuisance] if q.nuisance else None for q in questions]
        baselines = list(dict.fromkeys(question.baseline for question in questions))
        jobs = list(zip([q.contrast.fits for q in questions], self.erasures, strict=True))
        jobs += [(fits, None) for fits in baselines]
        if isinstance(estimator, str):
            by_index = dict(self._fit_in_batches(estimator, jobs))
            self._fitted = [by_index[index] for index in range(len(jobs))]
        else:
            self._fitted = [self._fit_one_by_one(estimator, *job) for job in jobs]
        span.forget_products()

        starts = [0]
        for fits, _ in jobs:
            starts.append(starts[-1] + fits.cav_count)
        self.count = starts[-1]
        self.starts = starts[: len(questions)]
        self._baselines = [len(questions) + baselines.index(question.baseline) for question in questions]
        self.baseline_starts = [starts[index] for index in self._baselines]
        asked = self._fitted[: len(questions)]
        self.main = torch.stack([fitted.main for fitted in asked])
        self.accuracy = torch.stack([fitted.accuracy for fitted in asked])
        self.exists = torch.cat([fitted.exists for fitted in self._fitted])
        self._vectors = torch.cat([fitted.cavs for fitted in self._fitted]) if asked[0].rows is None else None

    @property
    def coordinate_count(self) -> int:
        return min(self.span.activations.shape)

    def project(self, gradients: Tensor) -> tuple[Tensor, Tensor]:
        """The sensitivities, and the shortest description of each gradient that `values` can use."""
        gradients = gradients.to(self.main.dtype)
        coordinates = gradients if self.span.is_narrow else self.span.along(gradients)
        if self._vectors is not None:
            return gradients @ self._vectors.T, coordinates
        return torch.cat([coordinates[:, fitted.rows] @ fitted.cavs.T for fitted in self._fitted], 1), coordinates

    def values(self, coordinates: Tensor) -> Tensor:
        """`g . a` at every reference example, for each gradient `g` given by its coordinates."""
        return self.span.along(coordinates).double() if self.span.is_narrow else coordinates

    def random_directions(self, index: int, count: int) -> Tensor:
        fitted = self._fitted[self._baselines[index]]
        cavs = fitted.cavs[:count]
        return cavs if fitted.rows is None else self.span.combine(self.questions[index].baseline.sets, cavs)

    def is_broken(self, index: int) -> bool:
        """Whether any activations that the question rests on were not finite."""
        question = self.questions[index]
        sets = question.contrast.fits.sets + question.baseline.sets
        return not self.span.broken.isdisjoint(sets + (question.nuisance.fits.sets if question.nuisance else ()))

    def usable(self) -> list[bool]:
        """For each question, whether it has a main CAV."""
        return [exists and not self.is_broken(i) for i, exists in enumerate(self.exists[self.starts].tolist())]

    def _fit_in_batches(self, estimator: str, jobs: list[tuple[Fits, Erasure | None]]) -> Iterator[tuple[int, _Fitted]]:
        alike = defaultdict(list)
        for index, (fits, _) in enumerate(jobs):
            alike[fits.weights.shape].append(index)
        for (count, size), indices in alike.items():
            # A CPU is fastest when the iteration stays in cache, an accelerator when launches are few.
            room = _BATCH_VALUES if self.span.activations.device.type != "cpu" else _BATCH_VALUES // 16
            step = max(1, room // (size * (size + count)))
            for batch in (indices[start : start + step] for start in range(0, len(indices), step)):
                kernels = []
                for fits, erasure in (jobs[index] for index in batch):
                    kernel = self.span.kernel(fits.sets)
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
        accuracy = estimators.balanced_accuracy(decisions, fits.held_out)
        if self.span.is_narrow:
            vectors = self.span.combine(sets, coefficients)
            return _Fitted(vectors, None, vectors[0], exists, accuracy)
        main = self.span.combine(sets, coefficients[0])
        return _Fitted(coefficients.to(main.dtype), rows, main, exists, accuracy)

    def _fit_one_by_one(self, classifier: Classifier, fits: Fits, erasure: Erasure | None) -> _Fitted:
        activations = self.span.activations[fits.rows]
        if erasure:
            activations -= (erasure.products[fits.rows] / erasure.square).outer(erasure.direction)
        vectors = activations.new_zeros(len(fits.weights), activations.shape[1])
        activations += self.span.centre  # A classifier without an intercept depends on the origin.
        if self.span.broken.isdisjoint(fits.sets):
            for vector, weights in zip(vectors, fits.weights, strict=True):
                if weights.max() > 0 > weights.min():
                    vector.copy_(classifier(activations, weights))
        count = fits.cav_count
        # Captum's classifiers expose no intercept, so the boundary is put midway between the two sides.
        products = (vectors[count:] @ activations.T).double()
        decisions = estimators.decide(products, products.new_zeros(()), fits.weights[count:])
        vectors = torch.nn.functional.normalize(vectors[:count].nan_to_num(0, 0, 0), dim=1, eps=1e-30)
        return _Fitted(
            vectors, None, vectors[0], vectors.any(1), estimators.balanced_accuracy(decisions, fits.held_out)
        )
