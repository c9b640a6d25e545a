"""Making concept items look like validation items, or saying why they cannot."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_tcav.data.batches import LABEL_KEYS, has_positions, main_input, main_key
from lightning_tcav.errors import TCAVError

# 0-255 against normalised images is a factor of about 100, and real concepts seldom pass 3.
_SCALE_FACTOR = 12


def complete(item: Any, like: Any, owner: str, borrowed: set[Any]) -> Any:
    """`item` with the structure and dtype of the validation item `like`.

    Collation and transfer hooks expect whole items, so absent fields and all labels are taken from `like`.
    The fields other than labels that this happens to are added to `borrowed`.
    """
    if isinstance(like, Mapping):
        item = item[0] if has_positions(item) else item
        key = main_key(like)
        given = dict(item) if isinstance(item, Mapping) else {key: item}
        for name in like.keys() - given.keys() - set(LABEL_KEYS):
            if name in (key, "attention_mask", "token_type_ids"):
                raise TCAVError(f"{owner} has no {name!r}, which validation items have. Add it to each item.")
            borrowed.add(name)
        return {
            name: _cast(given[name], value, owner) if name in given and name not in LABEL_KEYS else value
            for name, value in like.items()
        }
    if has_positions(like):
        given_fields = list(item) if has_positions(item) else [item]
        first = complete(given_fields[0], like[0], owner, borrowed)
        if len(like) > 2 and len(given_fields) == len(like):
            fields = [first, *given_fields[1:]]
        else:
            fields = [first, *like[1:]]
            borrowed.update(range(1, len(like)))
        return type(like)(*fields) if hasattr(like, "_fields") else type(like)(fields)
    return _cast(item[0] if isinstance(item, tuple) else main_input(item), like, owner)


def _cast(value: Any, like: Any, owner: str) -> Any:
    if not isinstance(like, Tensor | np.ndarray) or like.ndim == 0:
        return value
    if not isinstance(value, Tensor | np.ndarray | list):
        raise TCAVError(
            f"{owner} holds a {type(value).__name__} where validation items hold an array. "
            "Preprocess its examples as the validation set's are; a name in `negatives` must be a concept's."
        )
    tensor = value.detach().cpu() if isinstance(value, Tensor) else torch.tensor(np.ascontiguousarray(value))
    dtype = like.dtype if isinstance(like, Tensor) else torch.from_numpy(np.empty(0, like.dtype)).dtype
    if tensor.is_floating_point() and not dtype.is_floating_point:
        raise TCAVError(f"{owner} is {tensor.dtype}, but validation inputs are {dtype}. Prepare both alike.")
    return tensor.to(dtype) if isinstance(like, Tensor) else tensor.to(dtype).numpy()


class InputProfile:
    """The shape and range of validation inputs, to hold concept inputs against."""

    def __init__(self, items: list[Any]) -> None:
        inputs = _arrays(items)
        self._shapes = {tuple(array.shape) for array in inputs}
        self._numeric = bool(inputs) and (inputs[0].is_floating_point() or inputs[0].dtype == torch.uint8)
        self._ranges = _ranges(inputs) if self._numeric else np.empty((0, 2))

    def check(self, items: list[Any], owner: str, check_scale: bool) -> None:
        inputs = _arrays(items)
        if not inputs or not self._shapes:
            return
        expected = next(iter(self._shapes))
        # Token sequences, and inputs whose size varies in validation too, may have any size.
        fixed = self._numeric and len(self._shapes) == 1
        for index, array in enumerate(inputs):
            if array.ndim != len(expected) or (fixed and tuple(array.shape) != expected):
                raise TCAVError(
                    f"{owner}: example {index} has shape {tuple(array.shape)}, but validation inputs have "
                    f"{expected}. Preprocess it as they are, with examples along the first axis."
                )
        if self._numeric and check_scale:
            self._check_scale(_ranges(inputs), owner)

    def _check_scale(self, ranges: np.ndarray, owner: str) -> None:
        if not len(ranges) or not len(self._ranges):
            return
        peaks, usual = np.abs(ranges).max(1), np.abs(self._ranges).max(1)
        too_large = np.median(peaks) > _SCALE_FACTOR * usual.max() > 0
        too_small = 0 < _SCALE_FACTOR * peaks.max() < np.quantile(usual, 0.05)
        # Pictures left in 0-1 while nearly every validation picture reaches well below zero.
        unnormalised = (
            len(next(iter(self._shapes))) >= 3
            and 0 <= ranges.min() < ranges.max() <= 1
            and np.quantile(self._ranges[:, 0], 0.9) < -0.25
        )
        if too_large or too_small or unnormalised:
            raise TCAVError(
                f"{owner} ranges from {ranges.min():.3g} to {ranges.max():.3g}, but validation inputs from "
                f"{self._ranges.min():.3g} to {self._ranges.max():.3g}. Scale and normalise it as they are, "
                "or pass Concept(..., check_scale=False) if the difference is real."
            )


def _arrays(items: list[Any]) -> list[Tensor]:
    inputs = [main_input(item) for item in items]
    return [
        value if isinstance(value, Tensor) else torch.tensor(np.ascontiguousarray(value))
        for value in inputs
        if isinstance(value, Tensor | np.ndarray)
    ]


def _ranges(inputs: list[Tensor]) -> np.ndarray:
    ranges = np.array([[float(end) for end in array.aminmax()] for array in inputs if array.numel()]).reshape(-1, 2)
    return ranges[np.isfinite(ranges).all(1)]
