"""Finding features that some examples of a class have and others lack, with no examples of them to go by.

Each is a mixture: `features = the class's own mean + present * shift + noise`, where the chance of `present` differs
from class to class. The class means are not part of it, since plain clusters would only restate the label.
"""

import torch
from torch import Tensor

from lightning_tcav.stats.detection import standardised

_COMPONENTS, _ROUNDS, _SHRINKAGE = 64, 20, 0.3
_SEEDS = 16  # Of each kind.
_ALIKE = 0.7  # Mixtures that correlate this much within classes are one.
_FEWEST = 5


def find_mixtures(layers: list[Tensor], outputs: Tensor, strata: Tensor, count: int) -> Tensor:
    """The `count` mixtures that split most cleanly and go most closely with the outputs, best first.

    Args:
        layers: `(examples, features)` for each layer.
        strata: Each example's class, numbered from 0.

    Returns:
        `(examples, mixtures)`: strengths, which are about 0 without the feature and 1 with it.
    """
    features = torch.cat([standardised(layer)[0] / layer.shape[1] ** 0.5 for layer in layers], dim=1)
    class_means = _means(features, strata)
    features -= class_means[strata]
    axes, lengths, _ = torch.svd_lowrank(features, min(_COMPONENTS, *features.shape), niter=4)
    is_real = lengths > 1e-3 * lengths[0]
    components, variances = axes[:, is_real] * len(features) ** 0.5, lengths[is_real].square()
    residuals = outputs - _means(outputs, strata)[strata]

    # A shortcut shows in the largest components, in a class's mistakes, or in what sets a class's mean apart.
    seeds = [components[:, : _SEEDS // 2], _largest(residuals), features @ _largest(class_means.T)]
    start = torch.cat(seeds, dim=1)
    start = start / start.std(0).clamp(min=1e-12)
    damping = 1 + _SHRINKAGE * variances.mean() / variances
    strengths, present, gains = _fitted(components, damping, strata, (3 * torch.cat([start, -start], 1) - 2).sigmoid())

    centred = _unit(present - _means(present, strata)[strata])
    ties = (centred.T @ _unit(residuals)).abs().amax(1)
    # Which side "has" the feature cannot be told from the activations. The rarer is the better guess.
    strengths = strengths.where(present.mean(0) <= 0.5, 1 - strengths)
    merits = (gains.clamp(min=0).sqrt() * ties).nan_to_num(0) * ((strengths > 0.5).sum(0) >= _FEWEST)
    chosen = _distinct(_unit(strengths - _means(strengths, strata)[strata]), merits, count)
    return strengths[:, chosen]


def _fitted(components: Tensor, damping: Tensor, strata: Tensor, present: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Expectation-maximisation from each column of `present`. Also how much likelier each is than no mixture."""
    sizes = torch.bincount(strata)[:, None]
    for _ in range(_ROUNDS):
        means = _means(present, strata)
        chances = ((means * sizes + 0.5) / (sizes + 1))[strata]
        variance = (chances * (1 - chances)).mean(0)
        shifts = components.T @ (present - means[strata]) / len(present) / variance
        weights = shifts / damping[:, None]
        deviations = components @ weights / (weights * shifts).sum(0)
        total = deviations.square().mean(0)
        noise, strengths = (total - variance).clamp(min=1e-3), deviations + chances
        present = (chances.logit() + (strengths - 0.5) / noise).sigmoid()
    with_it = chances.log() - (strengths - 1).square() / (2 * noise)
    without = (1 - chances).log() - strengths.square() / (2 * noise)
    return strengths, present, torch.logaddexp(with_it, without).mean(0) + (1 + (total / noise).log()) / 2


def _distinct(columns: Tensor, merits: Tensor, count: int) -> list[int]:
    likeness, chosen = (columns.T @ columns).abs(), list[int]()
    for index in merits.argsort(descending=True, stable=True).tolist():
        if merits[index] > 0 and len(chosen) < count and (likeness[index, chosen] < _ALIKE).all():
            chosen.append(index)
    return chosen


def _means(values: Tensor, strata: Tensor) -> Tensor:
    sizes = torch.bincount(strata)
    return values.new_zeros(len(sizes), values.shape[1]).index_add_(0, strata, values) / sizes[:, None]


def _largest(columns: Tensor) -> Tensor:
    return columns[:, columns.norm(dim=0).argsort(descending=True)[:_SEEDS]]


def _unit(columns: Tensor) -> Tensor:
    return torch.nn.functional.normalize(columns, dim=0)
