"""Making concept items look like validation items, or saying why they cannot."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_tcav.data.fields import FieldPath, Item, fields_of, map_fields, node_at, plain
from lightning_tcav.data.roles import Roles, has_positions
from lightning_tcav.errors import TCAVError

# 0-255 against normalised images is a factor of about 100, and real concepts seldom pass 3.
_SCALE_FACTOR = 12
_FEW_ITEMS = 8  # So few validation items say nothing sure about the others' size or range.


class Completed(NamedTuple):
    item: Item
    borrowed: frozenset[FieldPath]  # The fields, other than labels, that the given item lacked.


@dataclass(frozen=True)
class Template:
    """A validation item. Collation, transfer hooks and steps expect all its fields, even of a concept's items."""

    like: Item
    main: FieldPath
    labels: frozenset[FieldPath]

    @classmethod
    def of(cls, like: Item, roles: Roles) -> "Template":
        main = roles.main_path(like)
        return cls(like, main, roles.label_paths(like) - {main})

    @property
    def main_input(self) -> object:
        return node_at(self.like, self.main)

    def complete(self, item: Item, owner: str) -> Completed:
        """`item` with the template's structure and dtypes. Absent fields and all labels are the template's."""
        wanted, given = fields_of(self.like), self.align(item)
        borrowed = frozenset(wanted.keys() - given.keys() - self.labels)
        for path in borrowed:
            if path == self.main or path[-1] in ("attention_mask", "token_type_ids"):
                raise TCAVError(f"{owner} has no {path[-1]!r}, which validation items have. Add it to each item.")
        own = {path: _cast(given[path], wanted[path], owner) for path in wanted.keys() & given.keys() - self.labels}
        return Completed(map_fields(self.like, lambda path, field: own.get(path, field)), borrowed)

    def align(self, item: Item) -> dict[FieldPath, object]:
        """The fields of `item` under the template's paths. It may be whole, its inputs alone, or one bare input."""
        given, wanted = fields_of(item), fields_of(self.like)
        if self.main in given and (isinstance(item, Mapping) or given.keys() == wanted.keys()):
            return given
        inputs_only = [path for path in wanted if path not in self.labels]
        if isinstance(item, tuple) and len(given) == len(inputs_only) > 1 and all(map(_has_values, given.values())):
            return dict(zip(inputs_only, given.values(), strict=True))
        is_bare = not isinstance(item, tuple | list) or not has_positions(item) or _is_nested_list(item)
        for inputs in (item,) if is_bare else (node_at(item, (0,)), item):
            for depth in range(len(self.main)):
                mounted = {(*self.main[:depth], *path): field for path, field in fields_of(inputs).items()}
                if self.main in mounted and (depth or inputs is not item or isinstance(item, Mapping)):
                    return mounted
        inputs = item if is_bare else node_at(item, (0,))
        if isinstance(inputs, Mapping):
            is_dict_too = bool(self.main) and isinstance(self.main[-1], str)
            return {} if is_dict_too else {self.main: node_at(inputs, Roles().main_path(inputs))}
        return {self.main: inputs}


def _has_values(field: object) -> bool:
    """Whether `field` is an array, and so no label of a concept's own."""
    return isinstance(field, Tensor | np.ndarray) and field.ndim > 0


def _is_nested_list(item: Item) -> bool:
    return isinstance(item, list) and all(isinstance(part, list) for part in item)


def _cast(value: object, like: object, owner: str) -> object:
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


@dataclass(frozen=True)
class InputProfile:
    """The shape and range of validation inputs, to hold concept inputs against."""

    shapes: frozenset[tuple[int, ...]]
    ranges: NDArray[np.float64]  # The least and greatest value of each. Empty for tokens, or if there are too few.

    @classmethod
    def of(cls, inputs: list[object]) -> "InputProfile":
        arrays = _arrays(inputs)
        is_numeric = len(arrays) >= _FEW_ITEMS and (arrays[0].is_floating_point() or arrays[0].dtype == torch.uint8)
        return cls(frozenset(tuple(array.shape) for array in arrays), _ranges(arrays if is_numeric else []))

    def check(self, inputs: list[object], owner: str, *, size: bool, scale: bool) -> None:
        arrays = _arrays(inputs)
        if not arrays or not self.shapes:
            return
        expected = next(iter(self.shapes))
        # Token sequences, and inputs whose size varies in validation too, may have any size.
        is_fixed = size and len(self.ranges) > 0 and len(self.shapes) == 1
        for index, array in enumerate(arrays):
            if array.ndim != len(expected) or (is_fixed and tuple(array.shape) != expected):
                raise TCAVError(
                    f"{owner}: example {index} has shape {tuple(array.shape)}, but validation inputs have "
                    f"{expected}. Preprocess it as they are, with examples along the first axis."
                )
        if scale and len(self.ranges):
            self._check_scale(_ranges(arrays), owner)

    def _check_scale(self, ranges: NDArray[np.float64], owner: str) -> None:
        if not len(ranges):
            return
        peaks, usual = np.abs(ranges).max(1), np.abs(self.ranges).max(1)
        too_large = np.median(peaks) > _SCALE_FACTOR * usual.max() > 0
        too_small = 0 < _SCALE_FACTOR * peaks.max() < np.quantile(usual, 0.05)
        # Pictures left in 0-1 while nearly every validation picture reaches well below zero.
        unnormalised = (
            len(next(iter(self.shapes))) >= 3
            and 0 <= ranges.min() < ranges.max() <= 1
            and np.quantile(self.ranges[:, 0], 0.9) < -0.25
        )
        if too_large or too_small or unnormalised:
            raise TCAVError(
                f"{owner} ranges from {ranges.min():.3g} to {ranges.max():.3g}, but validation inputs from "
                f"{self.ranges.min():.3g} to {self.ranges.max():.3g}. Scale and normalise it as they are, "
                "or pass Concept(..., check_scale=False) if the difference is real."
            )


def _arrays(inputs: list[object]) -> list[Tensor]:
    return [
        value if isinstance(value, Tensor) else torch.tensor(np.ascontiguousarray(value))
        for value in inputs
        if isinstance(value, Tensor | np.ndarray)
    ]


def _ranges(inputs: list[Tensor]) -> NDArray[np.float64]:
    # NumPy, since torch would wake all its threads for each example, which can take far longer than the work.
    arrays = (plain(array).detach().cpu().float().numpy() for array in inputs if array.numel())
    ranges = np.array([[array.min(), array.max()] for array in arrays], dtype=np.float64).reshape(-1, 2)
    return ranges[np.isfinite(ranges).all(1)]
