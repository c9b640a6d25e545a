"""Fingerprints of example sets that survive another machine's rounding.

A hash would change with the last bit of a resize or a JPEG decoder. These are a few sums of fixed
projections, compared with a tolerance. They ignore the examples' order, batching and padding.
"""

import zlib
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from lightning_tcav.data.batches import leaves, main_input, main_tensor

_FREQUENCIES = (0.6180339887, 0.4142135624, 0.7320508076, 0.2360679775)
SKETCH_SIZE = len(_FREQUENCIES) + 2


def sketch(batch: Any, size: int, batch_axis: int | None, mask: Tensor | None) -> Tensor:
    """One row per example, to be summed: 1, the squared scale, and the projections."""
    inputs = main_tensor(batch)
    if inputs is None or batch_axis is None:
        texts = leaves(main_input(batch), str)
        codes = [zlib.crc32(text.encode()) % 2**20 for text in texts] if len(texts) == size else [0] * size
        inputs, batch_axis, mask = torch.tensor(codes), 0, None
    values = inputs.movedim(batch_axis, 0)
    if mask is not None and values.shape[:2] == mask.shape:
        values = values.masked_fill(~mask.view(*mask.shape, *[1] * (values.ndim - 2)), 0)
    flat = values.reshape(size, -1).float().nan_to_num(0, 0, 0)
    pattern = _pattern(flat.shape[1], flat.device)
    if not inputs.is_floating_point() and inputs.dtype != torch.uint8:  # Near token ids are not near in meaning.
        flat = flat.sin()
    scale = torch.linalg.vector_norm(flat, dim=1, keepdim=True).square()
    return torch.cat([torch.ones_like(scale), scale, flat @ pattern], dim=1)


def with_labels(rows: Tensor, target: Tensor) -> Tensor:
    """Sketches that change if an example's target does, and vanish where it has none."""
    rows, target = rows.double(), target.double()[:, None]
    return torch.cat([rows[:, :2], rows[:, 2:] * (1 + target.cos() / 2)], dim=1) * (target >= 0)


def fingerprint(total: Tensor) -> dict[str, Any]:
    """The stored form of summed sketches."""
    count, square, *sums = total.tolist()
    return {
        "count": round(count),
        "norm": float(f"{square**0.5:.5g}"),
        "sums": [float(f"{x:.8g}") for x in sums],
    }


@lru_cache(maxsize=4)
def _pattern(width: int, device: torch.device) -> Tensor:
    # Chirps, which no smooth picture is orthogonal to.
    position = torch.arange(1, width + 1, dtype=torch.float64, device="cpu")[:, None]
    phase = (position.square() * torch.tensor(_FREQUENCIES, dtype=torch.float64, device="cpu")).frac()
    return (2 * torch.pi * phase).cos().float().to(device)
