"""Finding the parts of a batch or an item: `(x, y, ...)`, a dict, or a bare input."""

import math
from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from numpy.typing import NDArray
from torch import Tensor

LABEL_KEYS = ("labels", "label", "targets", "target", "y")
INPUT_KEYS = (
    *("input_ids", "pixel_values", "input_values", "image", "images", "img"),
    *("x", "input", "inputs", "features", "text", "sentence"),
)


def has_positions(value: Any) -> bool:
    """Whether `value` is `(x, y, ...)`, as opposed to a bare list of numbers or words."""
    return isinstance(value, tuple) or (isinstance(value, list) and not isinstance(value[0], Number | str))


def inputs_of(batch: Any) -> Any:
    inputs = batch[0] if has_positions(batch) else batch
    if isinstance(inputs, Mapping):
        return {key: value for key, value in inputs.items() if key not in LABEL_KEYS}
    return inputs


def labels_of(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return next((batch[key] for key in LABEL_KEYS if key in batch), None)
    return batch[1] if has_positions(batch) and len(batch) > 1 else None


def main_key(fields: Mapping[Any, Any]) -> Any:
    """The key of a dict's chief input: a customary name, or else its largest field."""
    known = [key for key in INPUT_KEYS if key in fields]
    return known[0] if known else max(inputs_of(fields), key=lambda key: extent(fields[key]))


def main_input(batch: Any) -> Any:
    inputs = inputs_of(batch)
    return inputs[main_key(inputs)] if isinstance(inputs, Mapping) else inputs


def main_tensor(batch: Any) -> Tensor | None:
    return next(iter(leaves(main_input(batch), Tensor)), None)


def leaves(value: Any, kind: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    apply_to_collection(value, kind, note, allow_frozen=True)
    return found


def map_tensors(batch: Any, function: Callable[[Tensor], Any]) -> Any:
    """A copy of the containers, with `function` applied to each tensor."""
    return apply_to_collection(batch, Tensor, function, allow_frozen=True)


def take_rows(batch: Any, rows: NDArray[np.int64]) -> Any:
    """Some examples of a batch whose tensors are all batch-first."""
    return map_tensors(batch, lambda tensor: tensor[torch.from_numpy(rows).to(tensor.device, non_blocking=True)])


def rows_of(batch: Any) -> list[Any]:
    """The items of a batch-first batch."""
    if isinstance(batch, Mapping):
        return [dict(zip(batch, row, strict=True)) for row in zip(*map(rows_of, batch.values()), strict=True)]
    if has_positions(batch) and not isinstance(batch[0], str):
        return list(zip(*map(rows_of, batch), strict=True))
    return list(batch)


def extent(value: Any) -> int:
    """How many values an array, list or text holds."""
    return math.prod(value.shape) if hasattr(value, "shape") else len(value) if hasattr(value, "__len__") else 0
