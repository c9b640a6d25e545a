"""Where the examples lie in a batch, so that rows can be picked out of batches and joined into new ones."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_tcav.data.fields import SCALARS, Batch, FieldPath, Item, fields_of, map_fields, node_at
from lightning_tcav.data.roles import Roles, has_positions
from lightning_tcav.devices import to_device
from lightning_tcav.errors import TCAVError

Rows = NDArray[np.int64]


class Geometry(NamedTuple):
    """Which parts of a layer's output belong to which example."""

    size: int
    mask: Tensor | None  # (examples, positions), true at real tokens.
    owners: Tensor | None  # In a batch of graphs, the example of each node.


@dataclass(frozen=True)
class BatchLayout:
    """The form that all the batches of one loader share."""

    axes: Mapping[FieldPath, int]  # The axis that runs over examples, in each field that has one.
    counter: tuple[FieldPath, int]  # A field or container, and its axis, that tells a batch's size.
    main: FieldPath
    inputs: tuple[FieldPath, ...]
    is_divisible: bool  # False for graphs and the like, which must stay whole.
    padding_id: int | None

    @classmethod
    def of(cls, pair: Batch, triple: Batch, roles: Roles, padding_id: int | None) -> "BatchLayout":
        """Compare batches of two and three examples that are padded alike: the axis from 2 to 3 is theirs."""
        before, after = fields_of(pair), fields_of(triple)
        found = {path: batch_axis(before[path], field) for path, field in after.items() if path in before}
        axes = {path: axis for path, axis in found.items() if axis is not None}
        is_divisible = all(
            path in axes or (path in before and isinstance(field, SCALARS) and field == before[path])
            for path, field in after.items()
        )
        main = roles.main_path(pair)
        containers = [main[:depth] for depth in reversed(range(len(main)))]
        counters = [(path, batch_axis(node_at(pair, path), node_at(triple, path))) for path in (main, *containers)]
        counter = next(((path, axis) for path, axis in (*counters, *axes.items()) if axis is not None), None)
        if counter is None:
            raise TCAVError("Cannot tell how many examples a batch holds. Give a field with one row for each.")
        return cls(axes, counter, main, tuple(roles.input_fields(pair)), is_divisible, padding_id)

    def size_of(self, batch: Batch) -> int:
        path, axis = self.counter
        return _shape(node_at(batch, path))[axis]

    def take(self, batch: Batch, rows: Rows) -> Batch:
        """A copy of some examples, in a batch of their own."""

        def pick(path: FieldPath, field: object) -> object:
            if path not in self.axes:
                return field
            if isinstance(field, Tensor):
                return _like(field, field.index_select(self.axes[path], to_device(rows, field.device)))
            if isinstance(field, np.ndarray):
                return field.take(rows, self.axes[path])
            picked = [cast(Sequence[object], field)[row] for row in rows]
            return tuple(picked) if isinstance(field, tuple) else picked

        return map_fields(batch, pick)

    def filled(self, batch: Batch, size: int) -> Batch:
        """`batch` with `size` examples, by repeating its last or by leaving some out."""
        count = self.size_of(batch)
        return (
            batch if count == size or not self.is_divisible else self.take(batch, np.arange(size).clip(max=count - 1))
        )

    def resized(self, batch: Batch, change: int) -> Batch:
        """`batch` with its sequences cut, or lengthened by repeating their last position."""
        mask = self.mask(batch)
        if mask is None:
            raise ValueError("The batch has no mask of its own.")
        length = mask.shape[1]

        def resize(path: FieldPath, field: object) -> object:
            if not isinstance(field, Tensor):
                return field
            axes = [axis for axis, size in enumerate(field.shape) if size == length and axis != self.axes.get(path)]
            positions = torch.arange(length + change, device=field.device).clamp(max=length - 1)
            return field.index_select(axes[0], positions) if axes else field

        return map_fields(batch, resize)

    def geometry(self, batch: Batch) -> Geometry:
        owners = None if self.is_divisible else fields_of(batch).get((*self.main[:-1], "batch"))  # PyG's name.
        return Geometry(self.size_of(batch), self.mask(batch), owners if isinstance(owners, Tensor) else None)

    def form_of(self, batch: Batch) -> Hashable:
        """Equal for batches that can be joined."""

        def form(path: FieldPath, field: object) -> Hashable:
            if path not in self.axes:
                return repr(field)
            shape, axis = _shape(field), self.axes[path]
            return getattr(field, "dtype", None), shape[:axis], shape[axis + 1 :]

        return tuple((path, form(path, field)) for path, field in fields_of(batch).items())

    def join(self, batches: Sequence[Batch]) -> Batch:
        """One batch with the examples of several that have the same form."""
        all_fields = [fields_of(batch) for batch in batches]

        def concatenate(path: FieldPath, first: object) -> object:
            parts = [fields[path] for fields in all_fields]
            if path not in self.axes:
                return first
            if isinstance(first, Tensor):
                return _like(first, torch.cat(cast(list[Tensor], parts), self.axes[path]))
            if isinstance(first, np.ndarray):
                return np.concatenate(cast(list[NDArray[np.generic]], parts), self.axes[path])
            values = list(chain.from_iterable(cast(list[Sequence[object]], parts)))
            return tuple(values) if isinstance(first, tuple) else values

        return batches[0] if len(batches) == 1 else map_fields(batches[0], concatenate)

    def mask(self, batch: Batch) -> Tensor | None:
        """`(examples, positions)`, true at real tokens, if the batch says where its padding is."""
        fields = fields_of(batch)
        path = next((path for path in fields if path[-1:] == ("attention_mask",)), self.main)
        field = fields.get(path)
        if not isinstance(field, Tensor) or field.ndim != 2:
            return None
        if path != self.main:
            return field.bool().movedim(self.axes.get(path, 0), 0)
        if self.padding_id is None or field.dtype not in (torch.int32, torch.int64):
            return None
        return (field != self.padding_id).movedim(self.axes.get(path, 0), 0)


def batch_axis(pair: object, triple: object) -> int | None:
    """The one axis that is 2 long in `pair` and 3 long in `triple`."""
    axes = [axis for axis, sizes in enumerate(zip(_shape(pair), _shape(triple), strict=False)) if sizes == (2, 3)]
    return axes[0] if len(axes) == 1 else None


def rows_of(batch: Batch) -> list[Item]:
    """The items of a batch whose fields all have their examples on the first axis."""
    fields = {path: cast(Sequence[object], field) for path, field in fields_of(batch).items() if _shape(field)}
    sizes = {len(field) for field in fields.values()}
    if len(sizes) != 1:
        raise TCAVError(
            "Cannot take a ready-made batch apart, since its fields differ in length. "
            "Give a DataLoader that builds the batches from single examples."
        )
    if isinstance(batch, list) and has_positions(batch):
        batch = tuple(batch)  # As a list, a row of words and numbers would pass for a single field.
    return [
        map_fields(batch, lambda path, field, row=row: fields[path][row] if path in fields else field)  # type: ignore[misc]
        for row in range(sizes.pop())
    ]


def _like(original: Tensor, result: Tensor) -> Tensor:
    """torchvision's `Image` and `Mask` turn into plain tensors under most operations, but its transforms need them."""
    if type(result) is Tensor and type(original) is not Tensor and not isinstance(original, torch.nn.Parameter):
        result = result.as_subclass(type(original))
        vars(result).update(vars(original))
    return result


def _shape(field: object) -> tuple[int, ...]:
    if isinstance(field, Tensor | np.ndarray):
        return tuple(field.shape)
    return (len(field),) if hasattr(field, "__len__") and not isinstance(field, str | bytes | Mapping) else ()
