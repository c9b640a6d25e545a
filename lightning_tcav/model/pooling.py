"""How a layer's output, and the gradient there, become one vector per example."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from lightning_tcav.data.fields import plain
from lightning_tcav.data.layout import Geometry
from lightning_tcav.model.hooks import Site, Value, data_of, with_data

_MOST_FEATURES = 4096


class Frames(NamedTuple):
    """How a layer's positions follow from the input's: `n` real inputs give `gain * ((n + shift) // stride)`."""

    axis: int  # Of the layer's output, with the examples first.
    stride: int = 1
    shift: int = 0
    gain: int = 1

    def mask(self, inputs: Tensor, positions: int) -> Tensor:
        """The layer's real positions, from the input's."""
        if self[1:] == (1, 0, 1) and inputs.shape[1] == positions:
            return inputs
        counts = self.gain * ((inputs.sum(1, keepdim=True) + self.shift) // self.stride)
        steps = torch.arange(positions, device=inputs.device)
        return torch.where(inputs[:, :1], steps < counts, steps >= positions - counts)  # Padding may be on the left.


class Positions(NamedTuple):
    channels: Tensor  # (examples, channels, *positions)
    mask: Tensor | None  # (examples, positions), true at real ones.

    @property
    def summary(self) -> Tensor:
        """Each channel's mean and then its maximum. A small mark that can lie anywhere shows only in the maximum."""
        channels, mask = self
        if channels.ndim == 2:
            return channels[:, :: _stride(channels.shape[1])].clone()
        if mask is None:
            axes = tuple(range(2, channels.ndim))
            return torch.cat([channels.mean(axes), channels.amax(axes)], dim=1)
        total, count = _over_positions(channels.mT, mask)
        highest = channels.masked_fill(~mask[:, None], -torch.inf).amax(2)
        return torch.cat([total / count, highest.where(mask.any(1, keepdim=True), 0)], dim=1)


class PooledShape(NamedTuple):
    """How a pooled vector divides into channels and cells."""

    shape: tuple[int, ...]
    feature_axis: int  # With the examples first.
    has_positions: bool  # Before pooling.

    @property
    def channels(self) -> int:
        return (0, *self.shape)[self.feature_axis]

    @property
    def summary_width(self) -> int:
        return 2 * self.channels if self.has_positions else len(range(0, self.channels, _stride(self.channels)))

    def as_maps(self, vectors: Tensor) -> Tensor:
        return vectors.unflatten(1, self.shape).movedim(self.feature_axis, 1)


@dataclass(frozen=True)
class Layer:
    """A hooked tensor, and the way it is pooled.

    A pooled vector moves by `v` when every position that it averages moves by `v`. So the derivative along
    `v` takes the *sum* of the gradient over those positions, where the activation takes their mean.
    """

    site: Site
    batch_axis: int
    # What runs along that axis: "examples", a graph's "nodes", or a video's frames, "clip by clip" or "frame by frame".
    rows: str = "examples"
    method: str = "flatten"  # Or "mean", "grid" or "first_token".
    feature_axis: int = 1  # 1 or -1, with the examples first.
    frames: Frames | None = None  # Set if there is padding to leave out.
    cells: int = 1  # Along each axis of the grid.

    @property
    def pooling(self) -> str:
        """The name that users know it by."""
        if self.method == "mean":
            return "spatial_mean" if self.feature_axis == 1 else "token_mean"
        return f"grid of {self.cells}" if self.method == "grid" else self.method

    def activations(self, value: Value, geometry: Geometry) -> Tensor:
        total, count = self._sum(value, geometry)
        return (total / count).flatten(1)

    def gradients(self, value: Value, geometry: Geometry) -> Tensor:
        return self._sum(value, geometry)[0].flatten(1)

    def positions(self, value: Value, geometry: Geometry) -> Positions:
        """The layer's output before pooling. It may be a view of `value`."""
        x, rows, mask = self._masked(value, geometry)
        x = x if self.rows == "examples" else x / _by_row(rows, x)
        if mask is not None:
            return Positions(x.movedim(self.frames.axis if self.frames else 1, 1).flatten(2).mT, mask)
        return Positions(x.movedim(self.feature_axis, 1), None)

    def pooled_shape(self, value: Value, geometry: Geometry) -> PooledShape:
        channels, shape = self.positions(value, geometry).channels, tuple(self._sum(value, geometry)[0].shape[1:])
        axes = [
            axis
            for axis in (self.feature_axis if self.method == "flatten" else 1, -1)
            if (0, *shape)[axis] == channels.shape[1]
        ]
        return PooledShape(shape, axes[0], channels.ndim > 2)

    def spread(self, step: Tensor, like: Value, geometry: Geometry) -> Tensor:
        """The change to the layer's output that moves the pooled vector by `step`: the adjoint of the sum."""
        zeros = torch.zeros_like(data_of(like))
        return torch.autograd.functional.vjp(lambda x: self.gradients(with_data(like, x), geometry), zeros, step)[1]

    def by_example(self, value: Value, geometry: Geometry) -> tuple[Tensor, Tensor | int, Tensor | None]:
        """The examples first, summed over their rows; how many rows each has; and a packed sequence's own mask."""
        if isinstance(value, PackedSequence):
            padded, lengths = pad_packed_sequence(value, batch_first=True)
            steps = torch.arange(padded.shape[1], device=lengths.device)
            return _widened(padded), 1, (steps < lengths[:, None]).to(padded.device, non_blocking=True)
        x = _widened(value.movedim(self.batch_axis, 0))
        if self.rows == "examples":
            return (x if x.ndim > 1 else x[:, None]), 1, None
        if self.rows == "nodes":
            assert geometry.owners is not None
            owners, empty = geometry.owners.to(x.device), x.new_zeros(geometry.size, *x.shape[1:])
            counts = x.new_zeros(geometry.size).index_add(0, owners, x.new_ones(len(x)))
            return empty.index_add(0, owners, x), counts.clamp(min=1), None
        if self.rows == "clip by clip":
            return x.unflatten(0, (geometry.size, -1)).sum(1), len(x) // geometry.size, None
        return x.unflatten(0, (-1, geometry.size)).sum(0), len(x) // geometry.size, None

    def _masked(self, value: Value, geometry: Geometry) -> tuple[Tensor, Tensor | int, Tensor | None]:
        x, rows, mask = self.by_example(value, geometry)
        if mask is None and self.frames and geometry.mask is not None:
            mask = self.frames.mask(geometry.mask.to(x.device, non_blocking=True), x.shape[self.frames.axis])
        return x, rows, mask

    def _sum(self, value: Value, geometry: Geometry) -> tuple[Tensor, Tensor | int]:
        x, rows, mask = self._masked(value, geometry)
        count: Tensor | int = 1
        if self.method == "grid":
            x, count = _on_grid(x.movedim(self.feature_axis, 1), self.cells)
        elif self.method != "flatten":
            if mask is None:
                x = x.movedim(self.feature_axis, -1).flatten(1, -2)
            else:
                x = x.movedim(self.frames.axis if self.frames else 1, 1).flatten(2)
            x, count = _first(x, mask) if self.method == "first_token" else _over_positions(x, mask)
        return x, count * _by_row(rows, x)


def _stride(features: int) -> int:
    """A very wide layer without positions is summarised by a sample of its features."""
    return -(-features // _MOST_FEATURES)


def _by_row(counts: Tensor | int, like: Tensor) -> Tensor | int:
    return counts.view(-1, *[1] * (like.ndim - 1)) if isinstance(counts, Tensor) else counts


def _widened(x: Tensor) -> Tensor:
    return plain(x).to(torch.promote_types(x.dtype, torch.float32))


def _over_positions(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | int]:
    if mask is None:
        return x.sum(1), x.shape[1]
    return x.masked_fill(~mask[..., None], 0).sum(1), mask.sum(1, keepdim=True).clamp(min=1)


def _first(x: Tensor, mask: Tensor | None) -> tuple[Tensor, int]:
    """The first real token, since padding may be on the left."""
    return (x[:, 0] if mask is None else x[torch.arange(len(x), device=x.device), mask.byte().argmax(1)]), 1


def _on_grid(x: Tensor, cells: int) -> tuple[Tensor, Tensor | int]:
    """Sum `(examples, features, *positions)` over cells that do not overlap, and count each cell's positions."""
    count: Tensor | int = 1
    for axis in range(2, x.ndim):
        length, parts = x.shape[axis], min(cells, x.shape[axis])
        if length % parts == 0:
            x, count = x.unflatten(axis, (parts, -1)).sum(axis + 1), count * (length // parts)
            continue
        cell = torch.arange(length, device=x.device) * parts // length
        sizes = x.new_zeros(parts).index_add(0, cell, x.new_ones(length))
        x = x.new_zeros(*x.shape[:axis], parts, *x.shape[axis + 1 :]).index_add(axis, cell, x)
        count = count * sizes.view(-1, *[1] * (x.ndim - axis - 1))
    return x, count
