"""Naming the tensors inside a model, and hooking them for the length of a `with` block."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from lightning_tcav.compat.torch import plain_name
from lightning_tcav.data.fields import fields_of, map_fields
from lightning_tcav.errors import TCAVError, suggest

Value = Tensor | PackedSequence


@dataclass(frozen=True)
class Site:
    """One of the tensors that a module returns."""

    name: str
    module: nn.Module
    position: int = 0
    call: int | None = None  # Which of its calls, if it runs several times.


def hookable(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if not isinstance(module, torch.jit.ScriptModule)}


def torchscript_error() -> TCAVError:
    return TCAVError(
        "The model's layers are TorchScript, which takes no hooks. Pass the `nn.Module` that was scripted or traced, "
        "with the same `state_dict()`."
    )


def find_sites(model: nn.Module, names: Iterable[str]) -> list[Site]:
    modules = {plain_name(name): module for name, module in model.named_modules(remove_duplicate=False)}
    del modules[""]
    sites = []
    for name in map(plain_name, names):
        path, call, position = cast(re.Match[str], re.fullmatch(r"(.*?)(?:#(\d+))?(?::(\d+))?", name, re.S)).groups()
        if path not in modules:
            nested = [other for other in modules if other.endswith(f".{path}")]
            raise TCAVError(f"{type(model).__name__} has no layer {path!r}. {suggest(path, nested or modules)}")
        if isinstance(modules[path], torch.jit.ScriptModule):
            raise torchscript_error()
        sites.append(Site(name, modules[path], int(position or 0), None if call is None else int(call)))
    return sites


@contextmanager
def hooked(sites: Iterable[Site], visit: Callable[[str, Value], Value | None]) -> Iterator[None]:
    """Call `visit(name, value)` at each site. What it returns replaces the value."""

    calls = Counter[str]()

    def hook(site: Site, _module: nn.Module, _inputs: object, output: object) -> object:
        calls[site.name] += 1
        if site.call not in (None, calls[site.name] - 1):
            return None
        fields = fields_of(output, whole=(PackedSequence,))
        values = [(path, field) for path, field in fields.items() if isinstance(field, Tensor | PackedSequence)]
        if site.position >= len(values):
            return None
        wanted, value = values[site.position]
        if (new := visit(site.name, value)) is None:
            return None
        return map_fields(output, lambda path, field: new if path == wanted else field, whole=(PackedSequence,))

    with ExitStack() as stack:
        for site in sites:
            stack.enter_context(site.module.register_forward_hook(partial(hook, site)))
        yield


def data_of(value: Value) -> Tensor:
    return value.data if isinstance(value, PackedSequence) else value


def with_data(value: Value, data: Tensor) -> Value:
    return value._replace(data=data) if isinstance(value, PackedSequence) else data
