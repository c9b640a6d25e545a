"""Two general metrics, for whatever an evaluation accumulates over batches and ranks.

An evaluation calls their `sync` at a moment that all ranks agree on, so `compute` does not sync again.
"""

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from lightning_tcav.devices import to_device, to_host


class Records(Metric):
    """Named columns with a row for each example, which are concatenated.

    Args:
        device: Where the state is kept.
        empty: Each column with no rows. A rank that sees no example still needs its shape and type.
    """

    full_state_update = False

    def __init__(self, device: torch.device, /, **empty: Tensor) -> None:
        super().__init__(compute_with_cache=False, sync_on_compute=False)
        for name in empty:
            self.add_state(name, [], dist_reduce_fx="cat")
        self.to(device, non_blocking=True)
        self._empty = empty
        self.update(**empty)

    def update(self, **columns: Tensor) -> None:
        for name, values in columns.items():
            getattr(self, name).append(to_device(values, self.device))

    def compute(self) -> dict[str, Tensor]:
        return self.columns()

    def columns(self) -> dict[str, Tensor]:
        """On the host. torchmetrics wraps `compute` so that a column with one value loses its shape."""
        return to_host(self._joined())

    def drain(self) -> dict[str, Tensor]:
        """Hand over the columns, on their device, and start again with no rows."""
        columns = self._joined()
        for name in columns:
            setattr(self, name, [])  # A merge leaves tensors here, which `reset` cannot clear.
        self.reset()
        self.update(**self._empty)
        return columns

    def _joined(self) -> dict[str, Tensor]:
        return {name: dim_zero_cat(state) for name, state in self.metric_state.items()}


class Totals(Metric):
    """An array of sums."""

    full_state_update = False
    sums: Tensor

    def __init__(self, device: torch.device, *shape: int) -> None:
        super().__init__(compute_with_cache=False, sync_on_compute=False)
        self.add_state("sums", torch.zeros(shape, dtype=torch.float64), dist_reduce_fx="sum")
        self.to(device, non_blocking=True)

    def update(self, part: tuple[int, ...], rows: Tensor, values: Tensor) -> None:
        """Add each of `values` to its row of `sums[part]`."""
        self.sums[part].index_add_(0, rows.to(self.device), values.to(self.device).double())

    def compute(self) -> Tensor:
        return self.sums.cpu()
