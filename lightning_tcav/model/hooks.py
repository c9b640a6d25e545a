"""Naming the tensors inside a model, and hooking them for the length of a `with` block."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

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

    def hook(site: Site, _module: nn.Module, _inputs: object, output: object) -> object:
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
