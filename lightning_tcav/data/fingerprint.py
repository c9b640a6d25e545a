"""Two ways to recognise examples, both blind to their order, batching and padding.

A *hash* tells one example from another exactly. A *fingerprint* stands for a whole set and survives another
machine's rounding: it is a few sums of fixed projections, compared with a tolerance.
"""

import zlib
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from lightning_tcav.data.fields import Batch, FieldPath, fields_of, node_at, tensors_of
from lightning_tcav.data.layout import BatchLayout

_FREQUENCIES = (0.6180339887, 0.4142135624, 0.7320508076, 0.2360679775)
SKETCH_SIZE = len(_FREQUENCIES) + 2
_NO_DATA = 1e30  # Rasters mark missing pixels with the largest float, which would drown all the others.
_BLOCK_VALUES = 2**17
Fingerprint = dict[str, int | float | str | list[float]]


def hashes(batch: Batch, layout: BatchLayout) -> Tensor:
    """A 64-bit number for each example, from its inputs alone."""
    fields, total = fields_of(batch), torch.zeros(layout.size_of(batch), dtype=torch.int64)
    for number, path in enumerate(path for path in layout.inputs if path in fields):
        # Other text, such as a file name, is no input.
        if path == layout.main or (isinstance(fields[path], Tensor) and path in layout.axes):
            bits = _values(batch, path, layout).view(torch.int32)
            total += torch.cat([(rows * _multipliers(rows.shape[1])).sum(1) for rows in _blocks(bits)]) * (
                2 * number + 1
            )
    return total


def sketches(batch: Batch, layout: BatchLayout) -> Tensor:
    """One row per example, to be summed: 1, the squared scale, and the projections of the main input."""
    main = fields_of(batch)[layout.main]
    are_amounts = isinstance(main, Tensor) and (main.is_floating_point() or main.dtype == torch.uint8)
    return torch.cat([_sketch(rows, are_amounts) for rows in _blocks(_values(batch, layout.main, layout))])


def _sketch(values: Tensor, are_amounts: bool) -> Tensor:
    if values.numel() and not all(abs(end) < _NO_DATA for end in values.aminmax()):
        values = values.where(values.abs() < _NO_DATA, 0)
    values = values.double()  # TF32 leaves double precision alone.
    values = values if are_amounts else values.sin()  # Near token ids are not near in meaning.
    scale = torch.linalg.vector_norm(values, dim=1, keepdim=True).square()
    return torch.cat([torch.ones_like(scale), scale, values @ _chirps(values.shape[1])], dim=1)


def _blocks(values: Tensor) -> tuple[Tensor, ...]:
    """A few rows at a time stay in the cache, which is several times as fast as a whole batch of images."""
    return values.split(max(_BLOCK_VALUES // max(values.shape[1], 1), 1))


def with_labels(rows: Tensor, labels: Tensor) -> Tensor:
    """Sketches that change if an example's labels do."""
    codes = labels.double().nan_to_num(-1, -1, -1) @ torch.arange(1, labels.shape[1] + 1).double()
    return torch.cat([rows[:, :2], rows[:, 2:] * (1 + codes.cos()[:, None] / 2)], dim=1)


def fingerprint(total: Tensor) -> Fingerprint:
    """The stored form of summed sketches."""
    count, square, *sums = total.tolist()
    return {"count": round(count), "norm": float(f"{square**0.5:.5g}"), "sums": [float(f"{x:.8g}") for x in sums]}


def _values(batch: Batch, path: FieldPath, layout: BatchLayout) -> Tensor:
    """A field as `(examples, values)` in single precision on the CPU, with any padding as zeros at the end."""
    field, size = fields_of(batch)[path], layout.size_of(batch)
    if isinstance(field, np.ndarray) and field.dtype.kind in "biuf":
        field = torch.tensor(np.ascontiguousarray(field))
    if isinstance(field, Tensor) and path in layout.axes:
        values = field.detach().cpu().as_subclass(Tensor).movedim(layout.axes[path], 0).float()
        if (mask := layout.mask(batch)) is not None and values.shape == mask.shape:
            mask = mask.cpu()
            values = values.where(mask, 0).gather(1, (~mask).byte().argsort(dim=1, stable=True))
        return values.reshape(size, -1).contiguous()
    if isinstance(field, list | tuple | np.ndarray) and len(field) == size:
        codes = [zlib.crc32(str(text).encode(errors="replace")) for text in field]
        return torch.tensor([divmod(code, 2**16) for code in codes], dtype=torch.float32)
    # Examples that share a field, as graphs do, or that each have their own, are known by sums of their values.
    owners = layout.geometry(batch).owners
    if isinstance(field, Tensor) and owners is not None and len(field) == len(owners):
        nodes = field.detach().cpu().double().reshape(len(field), -1)
        return nodes.new_zeros(size, nodes.shape[1]).index_add_(0, owners.cpu(), nodes).float()
    counted = node_at(batch, layout.counter[0])
    if isinstance(counted, list | tuple):
        return torch.tensor([_moments(example) for example in counted]).float()
    whole = _moments(field.to_dict() if hasattr(field, "to_dict") else getattr(field, "__dict__", None) or [field])
    return torch.tensor([[*whole, place] for place in range(size)]).float()


def _moments(tree: object) -> list[float]:
    parts = [part.detach().double().nan_to_num(0, 0, 0) for part in tensors_of(tree)]
    return [sum(float(part.sum()) for part in parts), sum(float(part.square().sum()) for part in parts)]


@lru_cache(maxsize=4)
def _multipliers(width: int) -> Tensor:
    # A longer sequence starts like a shorter one, so zeros at the end change nothing.
    return torch.from_numpy(np.random.PCG64(0).random_raw(width).view(np.int64) | 1)


@lru_cache(maxsize=4)
def _chirps(width: int) -> Tensor:
    """Patterns that no smooth picture is orthogonal to."""
    position = torch.arange(1, width + 1, dtype=torch.float64, device="cpu")[:, None]
    phase = (position.square() * torch.tensor(_FREQUENCIES, dtype=torch.float64, device="cpu")).frac()
    return (2 * torch.pi * phase).cos()
