"""Unlearning an edit: penalising any difference between the predictions for an input with it and without it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_tcav.data.fields import Batch
from lightning_tcav.data.layout import BatchLayout

# Weighting each example's difference more would only flatten the predictions, so their common part is weighted apart.
_COMMON_WEIGHT = 10.0


class Pairs(NamedTuple):
    """Two batches with the same examples, each of which is edited in just one of them."""

    trained: Batch  # For the user's step.
    twin: Batch
    is_edited: Tensor  # In `trained`.


def paired(batch: Batch, edited: Batch, layout: BatchLayout) -> Pairs:
    """Half of each batch is edited where their forms allow. BatchNorm would cancel a change made to a whole batch."""
    size = layout.size_of(batch)
    if not layout.is_divisible or layout.form_of(batch) != layout.form_of(edited):
        is_edited = torch.rand(1).expand(size) < 0.5
        return Pairs(edited, batch, is_edited) if is_edited[0] else Pairs(batch, edited, is_edited)
    is_edited = (torch.arange(size) + torch.randint(2, ())) % 2 == 1
    both, rows = layout.join([batch, edited]), np.arange(size)
    trained, twin = (layout.take(both, rows + size * side.numpy()) for side in (is_edited, ~is_edited))
    return Pairs(trained, twin, is_edited)


def penalty(trained: Tensor, twin: Tensor, is_edited: Tensor, family: str) -> Tensor:
    """For classes, the symmetric Kullback-Leibler divergence, plus the square of the edit's mean effect.

    Args:
        trained, twin: The logits of the two batches.
        family: `"softmax"`, `"sigmoid"` or `"regression"`.
    """
    first, second = (logits.float().reshape(len(logits), -1, logits.shape[2:].numel()) for logits in (trained, twin))
    link = {"softmax": lambda logits: logits.softmax(1), "sigmoid": torch.sigmoid}.get(family, lambda values: values)
    change = link(first) - link(second)
    effect = (change * (2 * is_edited.to(change) - 1)[:, None, None]).mean((0, 2))
    # A masked class has a logit of minus infinity on both sides.
    each = (change * (first.nan_to_num(neginf=0) - second.nan_to_num(neginf=0))).mean((0, 2))
    by_output = each + _COMMON_WEIGHT * effect.square()
    return by_output.sum() if family == "softmax" else by_output.mean()
