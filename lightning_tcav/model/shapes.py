"""Working out what each axis of a layer's output means, and from that how to pool it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from lightning_tcav.data.layout import Geometry
from lightning_tcav.errors import TCAVError
from lightning_tcav.model.hooks import Site, Value
from lightning_tcav.model.pooling import Frames, Layer

MAX_FLAT_WIDTH = 2**15  # `pooling="auto"` averages a larger map onto a grid. This bounds memory at any resolution.
_FEATURES_LAST = (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Embedding, nn.MultiheadAttention, nn.RNNBase)
_COUNT_NAMES = (
    *("out_channels", "out_features", "num_features", "num_channels"),
    *("embedding_dim", "embed_dim", "hidden_size"),
)
# The shape of a site's output when the inputs are so many positions longer, or `None` if the model refuses those.
ShapeAt = Callable[[int], tuple[int, ...] | None]


def find_rows(site: Site, values: tuple[Value, Value], geometries: tuple[Geometry, Geometry]) -> Layer | None:
    """Find the axis that runs over examples, by comparing two batches of different sizes that are padded alike.

    If the model takes only one size, it is the first axis that fits.
    """
    if isinstance(values[0], PackedSequence) or isinstance(values[1], PackedSequence):
        return Layer(site, 0)
    small, large = geometries
    lengths = list(zip(values[0].shape, values[1].shape, strict=False))
    exact = [axis for axis, pair in enumerate(lengths) if pair == (small.size, large.size)]
    if len(exact) == 1 or (exact and small.size == large.size):
        return Layer(site, exact[0])
    if exact or not lengths:
        return None
    if small.owners is not None and large.owners is not None and lengths[0] == (len(small.owners), len(large.owners)):
        return Layer(site, 0, "nodes")
    fewer, more = lengths[0]
    is_folded = fewer % small.size == 0 and more == fewer // small.size * large.size
    return Layer(site, 0, "clip by clip") if is_folded else None


@dataclass(frozen=True)
class PoolingChoice:
    """What decides the pooling of every layer of one model."""

    wanted: str  # The user's option.
    geometry: Geometry
    sizes_vary: bool  # Whether the validation inputs differ in size, with no mask to say so.
    mask_fits_main_input: bool

    def pooled(self, layer: Layer, value: Value, maker: nn.Module | None, shape_at: ShapeAt) -> Layer:
        """`maker` is the last module with `feature_counts` that ran before the layer's end."""
        x, _, packed_mask = layer.by_example(value, self.geometry)
        if x.ndim <= 2:
            return layer
        known_axis = _feature_axis(x.shape, maker)
        if self.wanted == "flatten":
            return replace(layer, feature_axis=known_axis or 1)
        method = "first_token" if self.wanted == "first_token" else "mean"
        if packed_mask is not None:
            return replace(layer, method=method, feature_axis=-1)
        if frames := self._frames(layer, x, known_axis, shape_at):
            return replace(layer, method=method, feature_axis=-1 if frames.axis == 1 else 1, frames=frames)
        usual = -1 if self.wanted in ("token_mean", "first_token") else 1
        axis = -1 if self.wanted == "first_token" else known_axis or usual
        if self.wanted != "auto" or self.sizes_vary:
            return replace(layer, method=method, feature_axis=axis)
        return _within_limit(replace(layer, feature_axis=axis), x.movedim(axis, 1).shape)

    def _frames(self, layer: Layer, x: Tensor, feature_axis: int | None, shape_at: ShapeAt) -> Frames | None:
        mask = self.geometry.mask
        if mask is None:
            return None
        if x.ndim == 3 and mask.shape[1] in x.shape[1:]:
            if x.shape[1] != x.shape[2]:
                return Frames(1 if x.shape[1] == mask.shape[1] else 2)
            if feature_axis or shape_at(-1) is None:  # As many features as positions. Otherwise a shorter input tells.
                return Frames(2 if feature_axis == 1 else 1)
        for change in (-(mask.shape[1] // 2), mask.shape[1]):
            if change and (other := shape_at(change)) is not None:
                return _measure_frames(mask.shape[1], change, other, shape_at, layer.batch_axis)
        if not self.mask_fits_main_input:  # Such as a caption's mask, beside a layer that sees the picture.
            return None
        raise TCAVError(
            f"The output of {layer.site.name!r}, {tuple(x.shape)}, does not line up with the mask {tuple(mask.shape)}, "
            "and the model takes no other length to work it out from, so padding would be scored. Choose another "
            "layer, or pass `forward=` and return the layer's own 'mask' from it."
        )


def _measure_frames(
    length: int, change: int, changed: tuple[int, ...], shape_at: ShapeAt, batch_axis: int
) -> Frames | None:
    """Find the two nearest input lengths at which the layer gains or loses positions. Their gap is its stride."""
    shape, sign = shape_at(0) or (), 1 if change > 0 else -1
    axes = [axis for axis, sizes in enumerate(zip(shape, changed, strict=False)) if sizes[0] != sizes[1]]
    if not axes:
        return None  # The layer does not run along the masked input.

    @cache
    def positions(distance: int) -> int | None:
        found = shape_at(sign * distance)
        return found[axes[0]] if found else None

    def next_step(start: int) -> int:
        near, far = start, start + 1
        while positions(far) == positions(start):
            near, far = far, start + 2 * (far - start)
        while far - near > 1:
            middle = (near + far) // 2
            near, far = (middle, far) if positions(middle) == positions(start) else (near, middle)
        return far

    first = next_step(0)
    stride, gain = next_step(first) - first, abs((positions(first) or 0) - shape[axes[0]])
    shortest = length + first - stride if sign > 0 else length - first + 1  # That gives as many positions as now.
    axis = axes[0] + (axes[0] < batch_axis)
    frames = Frames(axis, stride, shape[axes[0]] // gain * stride - shortest, gain)
    if len(axes) > 1 or gain * ((length + change + frames.shift) // stride) != changed[axes[0]]:
        raise TCAVError(
            f"A layer's output of shape {shape} does not grow evenly with its input, so its padding is unknown. "
            "Choose another layer, or pass `forward=` and return the layer's own 'mask' from it."
        )
    return frames


def feature_counts(module: nn.Module | None) -> list[int]:
    """How many features a module says that it gives. One of the user's own, such as a layer scale, may not say."""
    counts = [getattr(module, name, None) for name in _COUNT_NAMES] + list(getattr(module, "normalized_shape", ()))[-1:]
    return [count for count in counts if isinstance(count, int)]


def _feature_axis(shape: torch.Size, maker: nn.Module | None) -> int | None:
    """1 if the channels come first, -1 if last as in a Swin transformer, and `None` if nothing tells."""
    fitting = [axis for axis in (1, -1) if shape[axis] in feature_counts(maker)]
    if len(fitting) == 2:
        return -1 if isinstance(maker, _FEATURES_LAST) else 1
    if fitting:
        return fitting[0]
    return -1 if len(shape) == 4 and shape[1] == shape[2] != shape[3] and isinstance(maker, _FEATURES_LAST) else None


def _within_limit(layer: Layer, shape: torch.Size) -> Layer:
    """Flatten if that is narrow enough, or else use the finest grid that is."""
    features, positions = shape[1], shape[2:]

    def width(cells: int) -> int:
        return features * math.prod(min(cells, length) for length in positions)

    fitting = [cells for cells in range(1, max(positions) + 1) if width(cells) <= MAX_FLAT_WIDTH] or [1]
    if fitting[-1] == max(positions):
        return layer
    even = [cells for cells in fitting if all(length % min(cells, length) == 0 for length in positions)]
    cells = even[-1] if 4 * width(even[-1]) >= width(fitting[-1]) else fitting[-1]  # Equal cells are faster.
    return replace(layer, method="grid", cells=cells) if cells > 1 else replace(layer, method="mean")
