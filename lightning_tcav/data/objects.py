"""Walking the Python objects that a user's module or dataset holds, to save or copy their state."""

import copy
import inspect
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import TypeVar

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset

# Longer containers are data, such as a vocabulary or a list of files. Their entries are not looked into.
_MAX_ENTRIES = 256
# Objects of these packages belong to the run, not to the model, and other threads may be using them.
_FOREIGN = {
    *("torch", "numpy", "pandas", "matplotlib", "PIL", "lightning_tcav"),
    *("lightning", "lightning_fabric", "pytorch_lightning"),
    *("tensorboard", "tensorboardX", "wandb", "mlflow", "comet_ml", "neptune", "clearml", "tqdm", "rich"),
    *(sys.stdlib_module_names - {"__main__", "types", "argparse"}),
}
_INSTALLED = ("<frozen", sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_ATOMS = (str, bytes, int, float, type(None), ModuleType)
T = TypeVar("T")


def reachable(roots: Iterable[object], stop_at: tuple[type, ...] = ()) -> Iterator[object]:
    """`roots`, and once each what they hold: containers, attribute dicts, tensors, generators and so on.

    Instances of `stop_at` are listed but not looked into.
    """
    seen: dict[int, object] = {}  # Holding each object keeps its id from being reused.
    waiting = list(roots)
    while waiting:
        thing = waiting.pop()
        if not isinstance(thing, _ATOMS) and id(thing) not in seen:
            seen[id(thing)] = thing
            yield thing
            if not isinstance(thing, stop_at):
                waiting.extend(_held_by(thing))


def independent_copy(thing: T, shared: Iterable[object] = ()) -> T:
    """A deep copy that shares only `shared` with the original, and tensors and arrays, which are only read."""
    arrays = [part for part in reachable([thing]) if isinstance(part, Tensor | np.ndarray)]
    return copy.deepcopy(thing, {id(part): part for part in (*arrays, *shared)})


def is_in_project(source_file: str | None) -> bool:
    """Whether code is the user's own, and not Python's or an installed package's."""
    return source_file is not None and not source_file.startswith(_INSTALLED)


def _held_by(thing: object) -> Iterable[object]:
    if isinstance(thing, dict | list | tuple | deque) and len(thing) > _MAX_ENTRIES:
        return ()
    if isinstance(thing, dict):  # torch files hooks by number. They are meant to see every pass, ours included.
        return [value for key, value in dict.items(thing) if not (isinstance(key, int) and callable(value))]
    if isinstance(thing, list | tuple | deque):
        return thing
    if isinstance(thing, nn.Module):
        return (vars(thing), *vars(thing).values(), *thing.children())
    if isinstance(thing, MethodType):
        return (thing.__self__, thing.__func__)
    if isinstance(thing, partial):
        return (thing.func, thing.args, thing.keywords)
    if isinstance(thing, FunctionType):
        return _used_by(thing) if _is_users(thing) else ()
    if isinstance(thing, type):
        bases = [base for base in thing.__mro__ if _is_users(base)]
        return [*bases, *(value for base in bases for value in vars(base).values())]
    is_open = _is_users(type(thing)) or isinstance(thing, Dataset)
    return (vars(thing),) if is_open and hasattr(thing, "__dict__") and not isinstance(thing, Tensor) else ()


def _used_by(function: FunctionType) -> list[object]:
    """What a function can change besides its arguments: the objects in its closure, and globals that it names.

    The functions that it calls are followed only within the user's own project.
    """
    names = function.__code__.co_names
    used = [function.__globals__.get(name) for name in names]
    modules = [vars(value) for value in used if isinstance(value, ModuleType)]
    used += [space.get(name) for space in modules if is_in_project(space.get("__file__")) for name in names]
    used = [
        value
        for value in used
        if not (inspect.isclass(value) or inspect.isroutine(value))
        or (isinstance(value, FunctionType) and is_in_project(value.__code__.co_filename))
    ]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            used.append(cell.cell_contents)
    return used


def _is_users(definition: type | FunctionType) -> bool:
    return str(definition.__module__).partition(".")[0] not in _FOREIGN
