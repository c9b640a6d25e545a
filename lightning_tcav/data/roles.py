"""Which fields of a batch or an item are the model's inputs, and which the labels."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from lightning_tcav.data.fields import FieldPath, extent, fields_of

LABEL_KEYS = ("labels", "label", "targets", "target", "y")
INPUT_KEYS = (
    *("input_ids", "pixel_values", "input_values", "image", "images", "img"),
    *("x", "input", "inputs", "features", "text", "sentence"),
)


@dataclass(frozen=True)
class Roles:
    """What a recorded step did with each field. Where that is unknown, the customs for `(x, y)` and dicts apply.

    The same paths are tried on items and on batches, since collation and transfer hooks seldom move a field.
    """

    inputs: frozenset[FieldPath] = frozenset()
    labels: frozenset[FieldPath] = frozenset()

    def input_fields(self, tree: object) -> dict[FieldPath, object]:
        fields = fields_of(tree)
        if self.inputs and self.inputs <= fields.keys():
            chosen = {path: field for path, field in fields.items() if path in self.inputs or _is_mask(path)}
        else:
            labels = self.label_paths(tree)
            chosen = {path: field for path, field in fields.items() if path not in labels}
            chosen = {
                path: field for path, field in chosen.items() if not has_positions(tree) or path[0] == 0
            } or chosen
        # A lone number is never the input. The collate_fn of (label, text) items has swapped the two.
        return chosen if any(map(extent, chosen.values())) else fields

    def label_paths(self, tree: object) -> frozenset[FieldPath]:
        paths = fields_of(tree).keys()
        if self.labels and self.labels <= paths:
            return self.labels
        customary = customary_label_path(tree)
        return frozenset(path for path in paths if customary and path[:1] == customary and path not in self.inputs)

    def main_path(self, tree: object) -> FieldPath:
        """The chief input: one with a customary name, or else the largest."""
        fields = self.input_fields(tree)
        named = [path for key in INPUT_KEYS for path in fields if path[-1:] == (key,)]
        return named[0] if named else max(fields, key=lambda path: (is_array(fields[path]), extent(fields[path])))


def _is_mask(path: FieldPath) -> bool:
    """A model may skip a mask of all ones, so a recording does not always see it read."""
    return path[-1:] == ("attention_mask",)


def customary_label_path(tree: object) -> FieldPath | None:
    if isinstance(tree, Mapping):
        return next(((key,) for key in LABEL_KEYS if key in tree), None)
    return (1,) if isinstance(tree, tuple | list) and has_positions(tree) and len(tree) > 1 else None


def has_positions(tree: object) -> bool:
    """Whether `tree` is `(x, y, ...)`, as opposed to a bare list of numbers or words."""
    return isinstance(tree, tuple | list) and () not in fields_of(tree)


def is_array(field: object) -> bool:
    return isinstance(field, Tensor | np.ndarray)
