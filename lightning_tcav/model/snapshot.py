"""Saving the state that a module's code can change, and putting it back."""

import dis
import random
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from operator import is_
from types import CodeType, FunctionType
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from lightning_tcav.data.objects import is_in_project, reachable

Undo = Callable[[], object]
MAX_COPIED_BYTES = 2**28
# Counters and running statistics are smaller than this. Weights and datasets are larger, and are only read.
_SMALL_BYTES = 2**15


@contextmanager
def preserved(model: nn.Module, others: Sequence[object] = (), skip: Collection[int] = ()) -> Iterator[Undo]:
    """Undo, on leaving the block, whatever it did to `model` and `others`. Yields a function to do so earlier.

    That covers attributes, global variables, the contents of containers, random generators, and tensors changed in
    place, in these objects and in the user's own objects that they or the model's methods refer to.

    Args:
        skip: The ids of containers and tensors to leave alone.
    """
    own = list(reachable([model, type(model)], stop_at=(Dataset,)))
    things = {id(thing): thing for thing in (*own, *reachable([*others, *(t for t in own if isinstance(t, Dataset))]))}
    guarded = [thing for key, thing in things.items() if key not in skip]
    undos = [undo for thing in guarded if (undo := _undo_for(thing))]
    originals = [(thing, thing.data) for thing in guarded if _is_plain_tensor(thing)]
    copied = _worth_copying(model, own, [tensor for tensor, _ in originals])
    working = [(tensor, data, data.clone() if id(tensor) in copied else data) for tensor, data in originals]

    def reset() -> None:
        for undo in undos:
            undo()
        for tensor, original, copy in working:
            tensor.data = copy
            if copy is not original and copy.nbytes <= _SMALL_BYTES:
                copy.copy_(original)

    try:
        # The block works on copies, so that not even another view of the same memory sees a change.
        reset()
        yield reset
    finally:
        for undo in undos:
            undo()
        for tensor, original in originals:
            tensor.data = original


def _is_plain_tensor(thing: object) -> TypeGuard[Tensor]:
    """Inference tensors need no guard, since they cannot be changed outside inference mode."""
    return (
        isinstance(thing, Tensor)
        and type(thing) in (Tensor, nn.Parameter)
        and thing.layout == torch.strided
        and not (thing.is_inference() or thing.is_nested or thing.is_quantized)
    )


def _worth_copying(model: nn.Module, own: Iterable[object], tensors: list[Tensor]) -> set[int]:
    """The small tensors and, within a budget, the model's larger ones that a forward pass may write to."""
    writable = {id(thing) for thing in own if type(thing) is Tensor}
    writable |= {id(getattr(part, "weight", None)) for part in model.modules() if getattr(part, "max_norm", None)}
    chosen, total = set(), 0
    for tensor in sorted(tensors, key=lambda tensor: tensor.nbytes):
        if tensor.nbytes <= _SMALL_BYTES or id(tensor) in writable:
            total += tensor.nbytes
            if total <= MAX_COPIED_BYTES:
                chosen.add(id(tensor))
    return chosen


def _undo_for(thing: object) -> Undo | None:
    if isinstance(thing, dict):
        # What it stores, since a subclass may make something else of an entry when that is looked up.
        return partial(_refill_dict, thing, dict(dict.items(thing)))
    if isinstance(thing, list | deque | set):
        return partial(_refill, thing, list(thing))
    if isinstance(thing, np.ndarray) and thing.flags.writeable and thing.nbytes <= _SMALL_BYTES:
        return partial(np.copyto, thing, thing.copy())
    if isinstance(thing, torch.Generator):
        return partial(thing.set_state, thing.get_state())
    if isinstance(thing, np.random.Generator):
        return partial(setattr, thing.bit_generator, "state", thing.bit_generator.state)
    if isinstance(thing, np.random.RandomState):
        return partial(thing.set_state, thing.get_state(legacy=False))
    if type(thing) is random.Random:
        return partial(thing.setstate, thing.getstate())
    if isinstance(thing, FunctionType) and is_in_project(thing.__code__.co_filename):
        return _undo_for_variables(thing)
    if isinstance(thing, type) and is_in_project(getattr(sys.modules.get(thing.__module__), "__file__", "")):
        return partial(_reset_attributes, thing, dict(vars(thing)))
    return None


def _undo_for_variables(function: FunctionType) -> Undo | None:
    """For those that it assigns to with `global` or `nonlocal`."""
    assigned, space = _assigned_variables(function.__code__), function.__globals__
    saved_globals = {name: space[name] for name in assigned["STORE_GLOBAL"] & space.keys()}
    saved_cells = []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name in assigned["STORE_DEREF"]:
            with suppress(ValueError):  # The variable has no value yet.
                saved_cells.append((cell, cell.cell_contents))

    def undo() -> None:
        space.update(saved_globals)
        for cell, value in saved_cells:
            cell.cell_contents = value

    return undo if saved_globals or saved_cells else None


@cache
def _assigned_variables(code: CodeType) -> dict[str, set[str]]:
    steps = list(dis.get_instructions(code))
    return {kind: {step.argval for step in steps if step.opname == kind} for kind in ("STORE_GLOBAL", "STORE_DEREF")}


def _reset_attributes(owner: type, saved: dict[str, object]) -> None:
    for name in vars(owner).keys() - saved.keys():
        delattr(owner, name)
    for name, value in saved.items():
        if vars(owner).get(name) is not value:
            setattr(owner, name, value)


def _refill_dict(container: dict[object, object], saved: dict[object, object]) -> None:
    if len(container) != len(saved) or not all(map(is_, dict.values(container), saved.values())):
        # Key by key, since a Counter's `update` adds and some dicts forbid `clear`.
        for key in container.keys() - saved.keys():
            del container[key]
        for key, value in saved.items():
            container[key] = value


def _refill(container: list[object] | deque[object] | set[object], saved: list[object]) -> None:
    if len(container) != len(saved) or not all(map(is_, container, saved)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)
