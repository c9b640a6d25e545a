"""Fitting each concept's detectors beside its CAVs, and reading maps off a layer with them."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_tcav.data.previews import spatial_shape
from lightning_tcav.devices import to_device, to_host
from lightning_tcav.model.pooling import Positions
from lightning_tcav.model.spec import ModelSpec
from lightning_tcav.results.detectors import Detector
from lightning_tcav.stats.detection import fit_discriminants, fit_locators

Detectors = Mapping[tuple[str, str], Detector]  # By concept and layer.
_SPECIAL_TOKENS = 8  # A vision transformer may put a class token and registers before its patches.
_SMOOTH = {1: "linear", 2: "bilinear", 3: "trilinear"}


def fit_detectors(
    spec: ModelSpec,
    names: Sequence[str],
    contrasts: Tensor,
    summaries: Mapping[str, Tensor],
    usual: Mapping[str, Tensor],
    pool: range,
) -> Detectors:
    """A detector for each concept that a layer can tell at all.

    Args:
        contrasts: `(concepts, examples)`, as `fit_discriminants` takes them.
        summaries: By layer, a row for each of those examples. `pool` is the rows of a uniform draw.
        usual: By layer, the pooled activations of a uniform draw.
    """
    parts: dict[tuple[str, str], Tensor] = {}
    for layer, rows in summaries.items():
        weights, shape = to_device(contrasts.to(rows.dtype), rows.device), spec.shapes[layer]
        fitted = [*fit_discriminants(rows, pool, weights), *[rows.new_empty(len(names), 0)] * 2]
        if shape.has_positions:
            means = rows[:, : shape.channels].nan_to_num(0, 0, 0)
            fitted[3:] = fit_locators(shape.as_maps(usual[layer]), weights @ means)
        parts |= {(layer, field): values for field, values in zip(Detector._fields, fitted, strict=True)}
    parts = to_host(dict(sorted(parts.items(), key=lambda item: item[1].numel())))  # It waits for the last.
    found = {
        (name, layer): Detector(*(parts[layer, field][index].float().numpy() for field in Detector._fields))
        for index, name in enumerate(names)
        for layer in summaries
    }
    return {key: detector for key, detector in found.items() if detector.gap > 0}


def concept_maps(positions: Mapping[str, Positions], detectors: Mapping[str, Detector], inputs: object) -> Tensor:
    """How far each position is above the usual along a concept, at the size of `inputs`, the batch's main field.

    Early layers are sharp and deep ones are sure, so their maps are averaged, by how well each tells the concept.
    """
    maps = [(_layer_maps(positions[name], found, inputs), float(found.gap) ** 0.5) for name, found in detectors.items()]
    shape = max(maps, key=lambda pair: pair[1])[0].shape  # A layer on another input's branch has another.
    maps = [(values, weight) for values, weight in maps if values.shape == shape]
    return torch.stack([values * weight for values, weight in maps]).sum(0) / sum(weight for _, weight in maps)


def _layer_maps(positions: Positions, detector: Detector, inputs: object) -> Tensor:
    channels, mask = positions
    maps = channels.movedim(1, -1) @ to_device(detector.direction, channels.device).to(channels.dtype)
    baseline = to_device(detector.baseline, channels.device).to(maps.dtype)
    maps = maps - (_resized(baseline[None], maps.shape[1:]) if baseline.ndim == maps.ndim - 1 else baseline.mean())
    maps = (maps if mask is None else maps * mask).clamp(min=0).float().cpu()
    size = spatial_shape(inputs, maps.shape[1:], is_sequence=mask is not None)
    if maps.ndim == 2 and len(size) > 1:
        maps = _as_patches(maps, size)
    return _resized(maps, size) if len(size) == maps.ndim - 1 else maps


def _resized(maps: Tensor, size: Sequence[int]) -> Tensor:
    return (
        maps
        if maps.shape[1:] == tuple(size)
        else F.interpolate(maps[:, None], tuple(size), mode=_SMOOTH[len(size)])[:, 0]
    )


def _as_patches(tokens: Tensor, size: Sequence[int]) -> Tensor:
    """Lay tokens out as the square patches of a picture, if some size of patch gives so many."""
    count = tokens.shape[1]
    for patch in range(1, min(size) + 1):
        grid = [length // patch for length in size]
        if 0 <= (extra := count - math.prod(grid)) <= _SPECIAL_TOKENS and extra < count / 2:
            return tokens[:, extra:].unflatten(1, grid)
    return tokens
