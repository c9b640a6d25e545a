"""Filling matrices that every rank needs whole, from the rows that each rank computes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_tcav.data.layout import Rows
from lightning_tcav.engine.ranks import Ranks
from lightning_tcav.stats.states import Records

# torchmetrics holds a few copies of a state while it merges, so rows are merged once they amount to this much.
_MERGE_BYTES = 2**23


class SharedMatrices:
    """Matrices of several `widths`, with a row for each of the same `size` examples."""

    def __init__(
        self, ranks: Ranks, size: int, widths: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> None:
        self._ranks, self._widths = ranks, list(widths)
        # The spare last row takes the examples that only fill up a batch.
        self._matrices = [torch.zeros(size + 1, width, dtype=dtype, device=device) for width in widths]
        self._row_bytes = sum(widths) * dtype.itemsize
        # The matrices' rows lie side by side in one state, since each state takes three collectives to merge.
        no_vectors = torch.empty(0, sum(widths), dtype=dtype)
        self._unmerged = Records(device, row=torch.empty(0, dtype=torch.int64), vectors=no_vectors)
        self._unmerged_rows = 0

    def add(self, rows: Rows, vectors: Sequence[Tensor]) -> None:
        """Take each matrix's vectors for `rows`, except where that is -1."""
        parts = [part.to(like.device).to(like.dtype) for part, like in zip(vectors, self._matrices, strict=True)]
        self._unmerged.update(row=torch.tensor(rows), vectors=torch.cat(parts, dim=1))

    def merge_if_due(self, new_rows: int) -> None:
        """A collective. `new_rows` is what all ranks have added since the last call, and must be the same on each."""
        self._unmerged_rows += new_rows
        if self._unmerged_rows * self._row_bytes >= _MERGE_BYTES:
            self._merge()

    def finish(self) -> list[Tensor]:
        """A collective."""
        self._merge()
        return [matrix[:-1] for matrix in self._matrices]

    def _merge(self) -> None:
        self._ranks.merge(self._unmerged)
        with self._ranks.together():
            merged, self._unmerged_rows = self._unmerged.drain(), 0
            for matrix, vectors in zip(self._matrices, merged["vectors"].split(self._widths, dim=1), strict=True):
                matrix.index_copy_(0, merged["row"] % len(matrix), vectors)
