"""Filling matrices that every rank needs whole, from the rows that each rank computes."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_tcav.data.layout import Rows
from lightning_tcav.engine.ranks import Ranks
from lightning_tcav.stats.states import Records

# torchmetrics holds a few copies of a state while it merges, so rows are merged once they amount to this much.
_MERGE_BYTES = 2**23


class SharedMatrices:
    """Matrices with a row for each of the same examples.

    Args:
        size: How many rows each has.
        empty: Each matrix with no rows, for its width and type. The names must be identifiers.
    """

    def __init__(self, ranks: Ranks, device: torch.device, size: int, empty: Mapping[str, Tensor]) -> None:
        self._ranks = ranks
        # The spare last row takes the examples that only fill up a batch.
        self._matrices = {name: like.new_zeros(size + 1, like.shape[1], device=device) for name, like in empty.items()}
        self._row_bytes = sum(matrix[0].nbytes for matrix in self._matrices.values())
        self._unmerged = Records(device, row=torch.empty(0, dtype=torch.int64), **empty)
        self._unmerged_rows = 0

    def add(self, rows: Rows, vectors: Mapping[str, Tensor]) -> None:
        """Take each matrix's vectors for `rows`, except where that is -1."""
        # Copies, since a view such as a first token would keep a whole layer's output alive.
        copies = {name: vectors[name].to(to.device).to(to.dtype, copy=True) for name, to in self._matrices.items()}
        self._unmerged.update(row=torch.tensor(rows), **copies)
        self._unmerged_rows += len(rows)

    def merge_if_due(self) -> None:
        """A collective. The ranks' counts differ where batches cannot be filled up, as with graphs."""
        if sum(self._ranks.gather(self._unmerged_rows)) * self._row_bytes >= _MERGE_BYTES:
            self._merge()

    def finish(self) -> dict[str, Tensor]:
        """A collective."""
        self._merge()
        return {name: matrix[:-1] for name, matrix in self._matrices.items()}

    def _merge(self) -> None:
        self._ranks.merge(self._unmerged)
        with self._ranks.together():
            columns, self._unmerged_rows = self._unmerged.drain(), 0
            for name, matrix in self._matrices.items():
                matrix.index_copy_(0, columns["row"] % len(matrix), columns[name])
