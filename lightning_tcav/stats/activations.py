"""One layer's reference activations, in whose span every built-in CAV lies."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_tcav.stats.estimators import Kernel
from lightning_tcav.stats.resampling import Contrast

_ROUNDING = 1e-5  # Activations that differ by less than this share of their size are all the same.


class ActivationMatrix:
    """Takes over `activations`, an `(examples, features)` matrix, and centres it in place on the pool."""

    def __init__(self, activations: Tensor, sets: Sequence[range], pool: range) -> None:
        self.activations = activations
        lengths = torch.linalg.vector_norm(activations, dim=1).square().cpu()
        self.broken = {rows for rows in sets if not lengths[rows.start : rows.stop].isfinite().all()}
        for rows in self.broken:  # So that one concept's NaN does not spread to the others.
            self._block(rows).zero_()
        self.centre = self._block(pool).mean(0)
        activations -= self.centre
        activations *= (torch.linalg.vector_norm(activations, dim=1) > _ROUNDING * self.centre.norm())[:, None]
        self.is_narrow = activations.shape[1] <= len(activations)
        self._products: dict[tuple[range, range], Tensor] = {}

    def has_gram(self, sets: Sequence[range]) -> bool:
        return 2 * self.activations.shape[1] >= sum(map(len, sets))

    def kernel(self, sets: Sequence[range], *, avoid_gram: bool = False) -> Kernel:
        """Inner products among `sets`. Blocks are shared, and those between concepts are never formed."""
        if avoid_gram or not self.has_gram(sets):
            examples = torch.cat([self._block(rows) for rows in sets])
            return Kernel(examples if avoid_gram else examples.double(), is_gram=False)
        return Kernel(torch.cat([torch.cat([self._product(a, b) for b in sets], 1) for a in sets]).double(), True)

    def combine(self, sets: Sequence[range], coefficients: Tensor) -> Tensor:
        """The vectors with these coefficients on the examples of `sets`."""
        parts = coefficients.to(self.activations.dtype).split([len(rows) for rows in sets], dim=-1)
        vectors = parts[0] @ self._block(sets[0])
        for part, rows in zip(parts[1:], sets[1:], strict=True):
            vectors += part @ self._block(rows)
        return vectors

    def along(self, vectors: Tensor) -> Tensor:
        """Each vector's inner product with each example."""
        return vectors.to(self.activations.dtype) @ self.activations.T

    def forget_products(self) -> None:
        self._products.clear()

    def _block(self, rows: range) -> Tensor:
        return self.activations[rows.start : rows.stop]

    def _product(self, a: range, b: range) -> Tensor:
        if a.start > b.start:
            return self._product(b, a).T
        if (a, b) not in self._products:
            if a == b and len(a) > 256:  # Halving lets the matrix's symmetry save work.
                halves = (a[: len(a) // 2], a[len(a) // 2 :])
                blocks = [torch.cat([self._product(x, y) for y in halves], 1) for x in halves]
                self._products[a, b] = torch.cat(blocks)
            else:
                self._products[a, b] = self._block(a) @ self._block(b).T
        return self._products[a, b]


@dataclass(frozen=True)
class Erasure:
    """Removes a nuisance concept's mean difference `d` from the activations: `a - d (d . a) / q`.

    Sampling noise lengthens `d`, so with `q = |d|^2` a part of the nuisance would stay behind, enough to
    be significant. `q` is the unbiased estimate of the squared length.
    """

    contrast: Contrast
    direction: Tensor
    products: Tensor  # d . a, for every example.
    square: Tensor  # q

    @classmethod
    def of(cls, matrix: ActivationMatrix, contrast: Contrast) -> "Erasure":
        fits = contrast.fits
        coefficients = 2 * fits.weights[0]
        direction = matrix.combine(fits.sets, coefficients).double()
        length = direction.square().sum()
        # Where `d` is mostly noise, the correction would only magnify that.
        square = torch.maximum(length - _noise(matrix.kernel(fits.sets), contrast), length / 2).clamp(min=1e-300)
        return cls(contrast, direction, matrix.along(direction).double(), square)

    def on_kernel(self, kernel: Kernel, rows: Tensor) -> Kernel:
        shares = self.products[rows] / self.square
        if not kernel.is_gram:
            return Kernel(kernel.matrix - shares.outer(self.direction), is_gram=False)
        return Kernel(kernel.matrix - (2 * self.square - self.direction.square().sum()) * shares.outer(shares), True)

    def on_coefficients(self, coefficients: Tensor, rows: Tensor) -> Tensor:
        """The further coefficients, on the nuisance's examples, of vectors that combine erased activations."""
        shares = coefficients @ self.products[rows] / self.square
        return torch.cat([coefficients, -shares.outer(2 * self.contrast.fits.weights[0])], dim=1)

    def slope(self, values: Tensor) -> Tensor:
        """`g . d / q`, from the values `g . a` at every example."""
        fits = self.contrast.fits
        return values[:, fits.rows] @ (2 * fits.weights[0]) / self.square

    def on_values(self, values: Tensor) -> Tensor:
        return values - self.slope(values).outer(self.products)


def _noise(kernel: Kernel, contrast: Contrast) -> Tensor:
    """The expected squared length of the sampling error in a contrast's mean difference."""
    shares, count = 2 * contrast.fits.weights[0].abs(), len(contrast.unit_sizes)

    def by_unit(matrix: Tensor) -> Tensor:
        return matrix.new_zeros(count, matrix.shape[1]).index_add_(0, contrast.unit_of, matrix * shares[:, None])

    matrix = by_unit(kernel.matrix)
    units = Kernel(by_unit(matrix.T) if kernel.is_gram else matrix, kernel.is_gram)
    share = by_unit(shares.new_ones(len(shares), 1))[:, 0]
    is_concept = torch.arange(count, device=shares.device) < contrast.concept_units
    sides = torch.stack([is_concept, ~is_concept]).to(shares.dtype)
    with_mean = units.apply(sides)
    residuals = units.diagonal() - 2 * share * with_mean + share.square() * (with_mean * sides).sum(1, keepdim=True)
    sizes = sides.sum(1)
    return ((residuals * sides).sum(1) * sizes / (sizes - 1).clamp(min=1)).sum()
