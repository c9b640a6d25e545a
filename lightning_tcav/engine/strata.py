"""Which examples are alike in their label, and so may be compared with each other."""

import numpy as np
from torch import Tensor

from lightning_tcav.data.layout import Rows
from lightning_tcav.model.task import IGNORED, Task

_PER_BIN, _MAX_BINS = 25, 40


def strata_of(task: Task, labels: Tensor, output: int | None = None) -> Rows:
    """A number for each example, or -1 where its label is unknown.

    Args:
        output: With a label for each output, the one to go by. By default, all of them.
    """
    if task.has_one_class_each:
        return task.class_of(labels).numpy()
    values = labels.numpy() if output is None or labels.shape[1] != task.width else labels[:, [output]].numpy()
    if not values.shape[1]:
        return np.zeros(len(values), dtype=np.int64)
    if task.kind == "multilabel":
        is_known = (values >= 0).any(1)
        return np.where(is_known, np.unique(values > 0.5, axis=0, return_inverse=True)[1].ravel(), -1)
    # A regression has no classes, so narrow bins of its label stand in for them.
    label = values[:, 0]
    is_known = np.isfinite(label) & (label != IGNORED)
    if not is_known.any():
        return np.full(len(label), -1)
    bins = min(max(int(is_known.sum()) // _PER_BIN, 1), _MAX_BINS)
    edges = np.quantile(label[is_known], np.arange(1, bins) / bins)
    # Both sides, so that a value that many examples share gets a bin to itself.
    return np.where(is_known, np.searchsorted(edges, label) + np.searchsorted(edges, label, "right"), -1)
