"""Two general metrics, for whatever an evaluation accumulates over batches and ranks.

An evaluation calls their `sync` once, at a moment that all ranks agree on, so `compute` does not sync again.
"""

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat


class Records(Metric):
    """Named columns with a row for each example, which are concatenated.

    Args:
        empty: Each column with no rows. A rank that sees no example still needs its shape and type.
    """

    full_state_update = False

    def __init__(self, **empty: Tensor) -> None:
        super().__init__(compute_with_cache=False, sync_on_compute=False)
        for name in empty:
            self.add_state(name, [], dist_reduce_fx="cat")
        self.update(**empty)

    def update(self, **columns: Tensor) -> None:
        for name, values in columns.items():
            getattr(self, name).append(values)

    def compute(self) -> dict[str, Tensor]:
        return {name: dim_zero_cat(state).cpu() for name, state in self.metric_state.items()}


class Totals(Metric):
    """An array of sums."""

    full_state_update = False
    sums: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__(compute_with_cache=False, sync_on_compute=False)
        self.add_state("sums", torch.zeros(shape, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, part: tuple[int, ...], rows: Tensor, values: Tensor) -> None:
        """Add each of `values` to its row of `sums[part]`."""
        self.sums[part].index_add_(0, rows.to(self.device), values.to(self.sums))

    def compute(self) -> Tensor:
        return self.sums.cpu()
