"""Solving the fits of many concepts and layers, in as few batches as pays."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_tcav.stats import estimators
from lightning_tcav.stats.activations import ActivationMatrix, Erasure
from lightning_tcav.stats.estimators import Kernel
from lightning_tcav.stats.external import Classifier
from lightning_tcav.stats.resampling import Fits

GRAM_EXAMPLES = 1000
BATCH_VALUES = 2**23


class Job(NamedTuple):
    matrix: ActivationMatrix
    fits: Fits  # On the matrix's device.
    erasure: Erasure | None


@dataclass(frozen=True)
class Fitted:
    """Unit CAVs: coefficients on the examples at `rows` or, if that is `None`, the vectors themselves."""

    cavs: Tensor
    rows: Tensor | None
    main: Tensor
    exists: Tensor  # False where the two sides do not differ, and the CAV is zero.
    accuracy: Tensor


def solve(estimator: str | Classifier, jobs: Sequence[Job]) -> list[Fitted]:
    if not isinstance(estimator, str):
        return [_fit_one_by_one(estimator, job) for job in jobs]
    if estimator == "mean":
        return [_mean(job) for job in jobs]
    fitted = {}
    for batch in _batches(jobs):
        kernels, weights = [_kernel(jobs[index]) for index in batch], [jobs[index].fits.weights for index in batch]
        stacked = Kernel(_stack([kernel.matrix for kernel in kernels]), kernels[0].is_gram)
        solutions = estimators.fit(estimator, stacked, _stack(weights))
        for index, kernel, own, coefficients, bias in zip(batch, kernels, weights, *solutions, strict=True):
            fitted[index] = _normalise(jobs[index], kernel, coefficients[: len(own), : own.shape[1]], bias[: len(own)])
    return [fitted[index] for index in range(len(jobs))]


def _mean(job: Job) -> Fitted:
    # The mean needs a few products with each fit, which for many examples is less work than their Gram matrix.
    kernel = _kernel(job, avoid_gram=not job.erasure and len(job.fits.rows) > GRAM_EXAMPLES)
    return _normalise(job, kernel, *estimators.fit("mean", kernel, job.fits.weights))


def _kernel(job: Job, *, avoid_gram: bool = False) -> Kernel:
    kernel = job.matrix.kernel(job.fits.sets, avoid_gram=avoid_gram)
    return job.erasure.on_kernel(kernel, job.fits.rows) if job.erasure else kernel


def _batches(jobs: Sequence[Job]) -> Iterator[list[int]]:
    """A CPU is fastest when an iteration stays in cache. An accelerator is when launches are few, even if padded."""
    on_cpu, alike = jobs[0].fits.weights.device.type == "cpu", defaultdict(list)
    for index, (matrix, fits, _) in enumerate(jobs):
        alike[matrix.has_gram(fits.sets), (id(matrix), fits.weights.shape) if on_cpu else None].append(index)
    for indices in alike.values():
        count, size = (max(jobs[index].fits.weights.shape[axis] for index in indices) for axis in (0, 1))
        step = max(1, (BATCH_VALUES // 8 if on_cpu else BATCH_VALUES) // (size * (size + count)))
        yield from (indices[start : start + step] for start in range(0, len(indices), step))


def _normalise(job: Job, kernel: Kernel, coefficients: Tensor, bias: Tensor) -> Fitted:
    matrix, fits, erasure = job
    count, products = fits.cav_count, kernel.apply(coefficients)
    decisions = estimators.decide(products[count:], bias[count:], fits.weights[count:])
    coefficients = coefficients[:count]
    squares = torch.linalg.vecdot(coefficients, products[:count])
    exists = squares > 1e-6 * (coefficients.square() @ kernel.diagonal().double())  # More than rounding would give.
    coefficients = coefficients * torch.where(exists, squares.rsqrt(), 0)[:, None]
    sets, rows = fits.sets, fits.rows
    if erasure:
        coefficients = erasure.on_coefficients(coefficients, rows)
        sets, rows = sets + erasure.contrast.fits.sets, torch.cat([rows, erasure.contrast.fits.rows])
    accuracy = _accuracy(decisions, fits)
    if matrix.is_narrow:
        vectors = matrix.combine(sets, coefficients)
        return Fitted(vectors, None, vectors[0], exists, accuracy)
    main = matrix.combine(sets, coefficients[0])
    return Fitted(coefficients.to(main.dtype), rows, main, exists, accuracy)


def _fit_one_by_one(classifier: Classifier, job: Job) -> Fitted:
    matrix, fits, erasure = job
    activations = matrix.activations[fits.rows]
    if erasure:
        activations -= (erasure.products[fits.rows] / erasure.square).outer(erasure.direction)
    vectors = activations.new_zeros(len(fits.weights), activations.shape[1])
    activations += matrix.centre  # A classifier without an intercept depends on the origin.
    if matrix.broken.isdisjoint(fits.sets):
        for vector, weights in zip(vectors, fits.weights, strict=True):
            if weights.max() > 0 > weights.min():
                vector.copy_(classifier(activations, weights))
    count = fits.cav_count
    # Captum's classifiers expose no intercept, so the boundary is put midway between the two sides.
    products = (vectors[count:] @ activations.T).double()
    decisions = estimators.decide(products, products.new_zeros(()), fits.weights[count:])
    vectors = torch.nn.functional.normalize(vectors[:count].nan_to_num(0, 0, 0), dim=1, eps=1e-30)
    return Fitted(vectors, None, vectors[0], vectors.any(1), _accuracy(decisions, fits))


def _stack(matrices: list[Tensor]) -> Tensor:
    """Padded with zeros, which as weights leave an example or a fit out."""
    rows, columns = (max(matrix.shape[axis] for matrix in matrices) for axis in (0, 1))
    return torch.stack([torch.nn.functional.pad(m, (0, columns - m.shape[1], 0, rows - len(m))) for m in matrices])


def _accuracy(decisions: Tensor, fits: Fits) -> Tensor:
    """Each stratum gets a threshold of its own: the CAV need only order the examples within it."""
    if fits.strata is not None:
        weights = fits.weights[0].abs()
        sums = torch.zeros_like(decisions).index_add_(1, fits.strata, decisions * weights)
        totals = torch.zeros_like(weights).index_add_(0, fits.strata, weights)
        decisions = decisions - (sums / totals.clamp(min=1e-300))[:, fits.strata]
    return estimators.balanced_accuracy(decisions, fits.held_out)
