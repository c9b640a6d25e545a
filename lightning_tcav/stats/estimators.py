"""Linear CAV estimators, batched over concepts and draws.

A *fit* is a row of signed weights over a set of examples: positive for the concept's, negative for its
negatives, zero for those left out, with each side summing to one half. With `w = |weights|` and
`y = sign(weights)`, the estimators other than `mean` minimise

    sum_i w_i loss(y_i (v . a_i + b))  +  PENALTY * spread / 2 * |v|^2

where `spread` is the examples' weighted variance, summed over features, so that no result depends on the
activations' scale. The solution is `v = sum_i c_i a_i`, and only the coefficients `c` are computed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

PENALTY = 0.01

# Minus the slope of each loss as a function of the margin m, and the loss's greatest curvature.
_LOSSES: dict[str, tuple[Callable[[Tensor], Tensor], float]] = {
    "ridge": (lambda m: 1 - m, 1.0),  # (1 - m)^2 / 2
    "logistic": (lambda m: torch.sigmoid(-m), 0.25),  # log(1 + exp(-m))
    "svm": (lambda m: (1 - m).clamp_(min=0), 1.0),  # max(0, 1 - m)^2 / 2
}


@dataclass(frozen=True)
class Kernel:
    """The examples' inner products: a Gram matrix or, for a narrow layer, the activations themselves."""

    matrix: Tensor  # (..., examples, examples) or (..., examples, features)
    is_gram: bool

    def apply(self, coefficients: Tensor) -> Tensor:
        """`v . a_i` for every example, given the coefficients of each `v`."""
        product = coefficients.to(self.matrix.dtype) @ self.matrix
        return (product if self.is_gram else product @ self.matrix.mT).to(coefficients.dtype)

    def diagonal(self) -> Tensor:
        if self.is_gram:
            return self.matrix.diagonal(dim1=-2, dim2=-1)
        return torch.linalg.vector_norm(self.matrix, dim=-1).square()


def fit(estimator: str, kernel: Kernel, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Solve the fits `weights`, of shape `(..., fits, examples)`.

    Returns the coefficients, in that shape, and each decision function's value at the fit's centre. The
    coefficients sum to zero, and `v` points to the concept's side.
    """
    if estimator == "mean":
        return 2 * weights, weights.new_zeros((*weights.shape[:-1], 1))
    # The penalty bounds the condition number by 101, so single precision is ample for the iteration.
    coefficients, bias = _descend(estimator, Kernel(kernel.matrix.float(), kernel.is_gram), weights.float())
    coefficients = coefficients.to(weights.dtype)
    return coefficients - weights.abs() * coefficients.sum(-1, keepdim=True), bias.to(weights.dtype)


def decide(products: Tensor, bias: Tensor, weights: Tensor) -> Tensor:
    """The decision function at every example, from `products = kernel.apply(coefficients)`."""
    return products + (bias - (weights.abs() * products).sum(-1, keepdim=True))


def balanced_accuracy(decisions: Tensor, held_out: Tensor) -> Tensor:
    """Accuracy over all folds, given signed weights on the held-out examples whose sizes sum to one."""
    return 0.5 + (held_out * decisions.sign()).sum() / 2


def _descend(estimator: str, kernel: Kernel, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Nesterov's method. The condition number is known, so the step count is too: no waiting on the host."""
    pull, curvature = _LOSSES[estimator]
    size, sign = weights.abs(), weights.sign()
    spread = (size * (kernel.diagonal()[..., None, :] - kernel.apply(size))).sum(-1, keepdim=True)
    step = 1 / (curvature + PENALTY)
    gain = torch.where(spread > 0, step / spread, 0)
    root = math.sqrt(1 / (step * PENALTY))
    momentum = (root - 1) / (root + 1)
    coefficients = ahead = torch.zeros_like(weights)
    bias = bias_ahead = torch.zeros_like(spread)
    for _ in range(math.ceil(7 * root)):
        products = kernel.apply(ahead)
        products += bias_ahead - torch.linalg.vecdot(size, products)[..., None]
        force = pull(products.mul_(sign)).mul_(weights)
        net = force.sum(-1, keepdim=True)
        moved = force.addcmul_(size, net, value=-1).mul_(gain).add_(ahead, alpha=1 - step * PENALTY)
        bias_moved = bias_ahead + step * net
        ahead, bias_ahead = moved.lerp(coefficients, -momentum), bias_moved.lerp(bias, -momentum)
        coefficients, bias = moved, bias_moved
    return coefficients, bias
