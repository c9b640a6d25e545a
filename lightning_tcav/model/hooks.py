"""Naming the tensors inside a model, and hooking them for the length of a `with` block."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_flatten, tree_unflatten

from lightning_tcav.errors import TCAVError, suggest

Value = Tensor | PackedSequence
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


@dataclass(frozen=True)
class Site:
    """One of the tensors that a module returns."""

    name: str
    module: nn.Module
    position: int = 0


def plain_name(name: str) -> str:
    """A dotted name without the parts that compilation and checkpointing wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def find_sites(model: nn.Module, names: Iterable[str]) -> list[Site]:
    modules = {plain_name(name): module for name, module in model.named_modules(remove_duplicate=False)}
    del modules[""]
    sites = []
    for name in map(plain_name, names):
        path, colon, position = name.rpartition(":")
        if not (colon and position.isdigit()):
            path, position = name, "0"
        if path not in modules:
            nested = [other for other in modules if other.endswith(f".{path}")]
            raise TCAVError(f"{type(model).__name__} has no layer {path!r}. {suggest(path, nested or modules)}")
        sites.append(Site(name, modules[path], int(position)))
    return sites


@contextmanager
def hooked(sites: Iterable[Site], visit: Callable[[str, Value], Value | None]) -> Iterator[None]:
    """Call `visit(name, value)` at each site. What it returns replaces the value."""

    def hook(site: Site, _module: nn.Module, _inputs: Any, output: Any) -> Any:
        parts, structure = tree_flatten(output, is_leaf=lambda part: isinstance(part, PackedSequence))
        slots = [index for index, part in enumerate(parts) if isinstance(part, Value)]
        if site.position >= len(slots) or (new := visit(site.name, parts[slots[site.position]])) is None:
            return None
        parts[slots[site.position]] = new
        return tree_unflatten(parts, structure)

    with ExitStack() as stack:
        for site in sites:
            stack.enter_context(site.module.register_forward_hook(partial(hook, site)))
        yield


def data_of(value: Value) -> Tensor:
    return value.data if isinstance(value, PackedSequence) else value


def with_data(value: Value, data: Tensor) -> Value:
    return value._replace(data=data) if isinstance(value, PackedSequence) else data
