"""Applying a concept's `edit` to batches on the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_tcav.data.fields import Batch, copy_of, map_fields, node_at
from lightning_tcav.data.fingerprint import hashes
from lightning_tcav.data.layout import BatchLayout
from lightning_tcav.errors import TCAVError

Edit = Callable[..., object]
Seeder = Callable[[int], None]


class Edited(NamedTuple):
    batch: Batch
    changed: NDArray[np.bool_]  # False for an example that had the concept already.


@dataclass(frozen=True)
class Editor:
    owner: str
    edit: Edit
    layout: BatchLayout
    seed_with: Seeder
    one_by_one: bool

    @classmethod
    def of(cls, owner: str, edit: Edit, layout: BatchLayout, seed_with: Seeder, batches: Sequence[Batch]) -> "Editor":
        """Try the edit on some validation batches.

        A random edit is applied to one example at a time. torchvision's transforms draw once for each call, so a
        whole batch would get its mark in the same place, and the outcome would depend on the batching.
        """
        whole, single = cls(owner, edit, layout, seed_with, False), cls(owner, edit, layout, seed_with, True)
        keys = np.arange(layout.size_of(batches[0]), dtype=np.uint64)
        outcomes = {tuple(hashes(whole(batches[0], keys + seed).batch, layout).tolist()) for seed in range(4)}
        # An edit that shuffles a feature among the examples does nothing to one alone.
        is_random = len(outcomes) > 1 and layout.is_divisible and bool(single(batches[0], keys).changed.any())
        editor = single if is_random else whole
        if not any(editor(batch, np.arange(layout.size_of(batch), dtype=np.uint64)).changed.any() for batch in batches):
            raise editor.changes_nothing()
        return editor

    def __call__(self, batch: Batch, keys: NDArray[np.uint64]) -> Edited:
        """`keys` seed the edit, so that an example gets the same one in every epoch and on every rank."""
        layout = self.layout
        if self.one_by_one:
            parts = [self.apply(layout.take(batch, np.array([row])), key) for row, key in enumerate(keys.tolist())]
            if len(set(map(layout.form_of, parts))) > 1:
                raise TCAVError(f"The `edit` of {self.owner} gives inputs of several sizes. Pad or crop them to one.")
            edited = layout.join(parts)
        else:
            edited = self.apply(batch, int(keys[0]))
        return Edited(edited, (hashes(edited, layout) != hashes(batch, layout)).numpy())

    def changes_nothing(self) -> TCAVError:
        return TCAVError(
            f"The `edit` of {self.owner} changes none of the validation inputs. "
            "It must return its batch of inputs with the concept added, or removed."
        )

    def apply(self, batch: Batch, key: int) -> Batch:
        before = node_at(batch, self.layout.main)
        self.seed_with(key % 2**32)
        try:
            after = self.edit(copy_of(before))
        except Exception as error:
            raise TCAVError(
                f"The `edit` of {self.owner} failed with {type(error).__name__}: {error}. It gets a batch of the "
                f"model's main input as the loader gives it, here {_kind_of(before)}, and returns it changed."
            ) from error
        after = self._like(after, before)
        return map_fields(batch, lambda path, field: after if path == self.layout.main else field)

    def _like(self, after: object, before: object) -> object:
        if isinstance(before, Tensor) and isinstance(after, Tensor | np.ndarray):
            tensor, axis = torch.as_tensor(after), self.layout.axes.get(self.layout.main, 0)
            # Tokens may be added, unless a mask beside them would then be too short.
            may_grow = (
                not before.is_floating_point() and before.ndim == tensor.ndim == 2 and len(self.layout.inputs) == 1
            )
            fits = tensor.shape == before.shape or (may_grow and tensor.shape[axis] == before.shape[axis])
            if fits and (before.is_floating_point() or not tensor.is_floating_point()):
                return tensor.detach().to(before)
        elif isinstance(before, list | tuple):
            if isinstance(after, list | tuple | np.ndarray) and len(after) == len(before):
                return type(before)(after.tolist() if isinstance(after, np.ndarray) else after)
        elif type(after) is type(before) and getattr(after, "shape", None) == getattr(before, "shape", None):
            return after
        raise TCAVError(
            f"The `edit` of {self.owner} got {_kind_of(before)} and returned {_kind_of(after)}. "
            "It must return the changed inputs in the same form."
        )


def _kind_of(value: object) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}" + (f" of {len(value)}" if isinstance(value, list | tuple) else "")
