"""Unlearning a column: telling the loss what the column already says about the class, so that the model need not.

With `log P(value | class)` added to the logits in training, the best model is the one that would be best if the
column were unrelated to the class (logit adjustment; Menon et al., 2021).
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_tcav.data.columns import MAX_CATEGORIES
from lightning_tcav.errors import TCAVError
from lightning_tcav.model.task import Task

# A model that has learnt a shortcut gives it up slowly, since few examples contradict it. So the offsets are pushed
# on, by this much per example, for as long as its predictions still differ with the column within classes.
_GAIN, _LARGEST_PUSH, _LEAST_VARIANCE = 2.5e-4, 3.0, 0.02


@dataclass
class ColumnOffsets:
    """One column's running state. The first values seen are its *cells*, and later numbers join the nearest."""

    values: Tensor  # Of the cells, as `columns.encode` codes them.
    counts: Tensor  # (cells, 2, targets): the examples of each target's class, and those of other classes.
    pushes: Tensor  # (cells, targets)

    @classmethod
    def empty(cls, targets: int) -> "ColumnOffsets":
        return cls(torch.empty(0, dtype=torch.float64), torch.empty(0, 2, targets), torch.empty(0, targets))

    def cells_of(self, codes: np.ndarray, has_text: bool, owner: str) -> Tensor:
        """Each example's cell, or -1 where its value is missing."""
        known = np.isfinite(codes)
        new = [code for code in dict.fromkeys(codes[known].tolist()) if code not in self.values]
        if has_text and len(self.values) + len(new) > MAX_CATEGORIES:
            raise TCAVError(
                f"{owner} has over {MAX_CATEGORIES} categories. Merge the rare ones, or give plain numbers."
            )
        if new := new[: MAX_CATEGORIES - len(self.values)]:
            self.values = torch.cat([self.values, torch.tensor(new, dtype=torch.float64)])
            self.counts = torch.cat([self.counts, torch.zeros(len(new), *self.counts.shape[1:])])
            self.pushes = torch.cat([self.pushes, torch.zeros(len(new), self.pushes.shape[1])])
        cells = torch.full((len(codes),), -1)
        if known.any():
            cells[known] = (torch.tensor(codes[known])[:, None] - self.values).abs().argmin(1)
        return cells

    def offsets(self, cells: Tensor, task: Task) -> Tensor:
        """`(examples, outputs)`: what to add to the logits."""
        own, others = self._chances().log().unbind(1)
        table = own - others if task.kind == "multilabel" else own + self.pushes
        if task.kind == "binary":
            table = table[:, 1:] - table[:, :1]
        elif task.kind == "multiclass":
            table = table - table.mean(1, keepdim=True)
        return torch.cat([table, table.new_zeros(1, task.width)])[cells]

    def update(self, cells: Tensor, labels: Tensor, logits: Tensor, task: Task) -> None:
        """`logits` are the model's own, without the offsets."""
        known = (cells >= 0) & task.has_label(labels)
        cells, halves = cells[known], task.halves(labels[known]).float()
        self.counts.index_add_(0, cells, halves)
        if task.has_one_class_each and len(cells):
            chances, own, sizes = self._chances()[:, 0], halves[:, 0], self.counts[:, 0].sum(0)
            surprises = torch.eye(len(chances))[cells] - own @ chances.T  # (examples, cells)
            variances = (chances * (1 - chances)) @ sizes / sizes.sum()
            errors = (task.probabilities(logits[known]) - own).nan_to_num(0)  # Half precision may overflow.
            self.pushes += _GAIN * surprises.T @ errors / variances.clamp(min=_LEAST_VARIANCE)[:, None]
            self.pushes.clamp_(-_LARGEST_PUSH, _LARGEST_PUSH)

    def _chances(self) -> Tensor:
        """`P(cell | half)`. With few examples it stays near the cell's share of all of them, which offsets nothing."""
        sizes = self.counts.sum((1, 2), keepdim=True) / self.counts.shape[2] + 1
        smoothed = self.counts + len(sizes) * sizes / sizes.sum()
        return smoothed / smoothed.sum(0)
