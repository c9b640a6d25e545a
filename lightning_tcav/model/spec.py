"""Learning from a few tiny passes how a model must be handled, and refusing what would give wrong scores."""

import inspect
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_tcav.data.fields import Batch, extent, fields_of
from lightning_tcav.errors import ADAPTER_HINT, CallFailedError, TCAVError
from lightning_tcav.model import defaults, shapes, soundness
from lightning_tcav.model.hooks import Site, Value, data_of, find_sites, hookable
from lightning_tcav.model.isolation import Reset, sharded_parts
from lightning_tcav.model.pooling import Layer, PooledShape
from lightning_tcav.model.probe import Pass, Probe, call_count_error

Seen = Mapping[str, list[Value]]  # What each site returned, each time that it ran.


class Variation(NamedTuple):
    """Two batches that differ only in fields that a concept lacks, and which no watched layer may read."""

    batches: tuple[Batch, Batch]
    complaint: str


class Request(NamedTuple):
    """What the options and the data ask of the layers."""

    layer_names: Sequence[str] | None
    pooling: str
    sizes_vary: bool
    variations: Sequence[Variation]
    is_collective: bool  # Whether other ranks are making the same passes.


@dataclass(frozen=True)
class ModelSpec:
    """What an evaluation needs to know about a model. It holds for any weights."""

    template: Probe
    shapes: Mapping[str, PooledShape]  # Of each layer's pooled activations.
    dtype: torch.dtype
    output_width: int
    largest_values: int  # In one example's input, or its output at any watched layer.
    graph_bytes: int  # What one example holds for the backward pass.
    is_sharded: bool
    deepest: str  # The layer that runs last.

    @property
    def layers(self) -> Mapping[str, Layer]:
        return self.template.layers

    @cached_property
    def widths(self) -> Mapping[str, int]:
        return {name: math.prod(pooled.shape) for name, pooled in self.shapes.items()}

    def probe(self, reset: Reset) -> Probe:
        """A probe for the `isolated` block that gave `reset`."""
        return replace(self.template, reset=reset)

    def check_widths(self, vectors: Mapping[str, Tensor], owner: str) -> None:
        for name, rows in vectors.items():
            if rows.shape[1] != self.widths[name]:
                raise TCAVError(
                    f"{owner} gives {rows.shape[1]:,} values per example at {name!r}, where other inputs gave "
                    f"{self.widths[name]:,}. Make the inputs one size, or pass pooling='token_mean' or "
                    "'spatial_mean'. Padding is skipped given an attention_mask or an Embedding's padding_idx."
                )


def inspect_model(model: nn.Module, probe: Probe, batches: tuple[Batch, Batch], request: Request) -> ModelSpec:
    """Choose and check the layers.

    Args:
        probe: One without layers.
        batches: Two examples and three, padded alike.
    """
    small, large = batches
    if probe.layout.mask(small) is None:  # The step may tokenise, and then only the model is handed a mask.
        probe = replace(probe, masked_modules=tuple(filter(_takes_mask, hookable(model).values())))
    names = request.layer_names
    sites = defaults.blocks(model, probe.reader.reading.upstream) if names is None else find_sites(model, names)
    (first, before), (second, after) = _visit(probe, small, sites), _visit(probe, large, sites)
    if len(second.outputs) != (size := probe.layout.size_of(large)):
        shape = tuple(second.outputs.shape)
        raise CallFailedError(
            f"For {size} examples the model's output has shape {shape}, not a row each. {ADAPTER_HINT}"
        )
    if request.layer_names is None and (calls := defaults.with_each_call(sites, before, after)) != sites:
        sites = calls
        before, after = _visit(probe, small, sites)[1], _visit(probe, large, sites)[1]
    by_name = {site.name: site for site in sites}
    found = {
        name: shapes.find_rows(by_name[name], (before[name][0], values[0]), (first.geometry, second.geometry))
        for name, values in after.items()
        if len(values) == len(before.get(name, ())) == 1 and data_of(values[0]).is_floating_point()
    }
    unpooled = {name: layer for name, layer in found.items() if layer}
    complaints = _reached_by(request.variations, probe, sites)

    with _graph_on_host() as graph:
        if request.layer_names is None:
            sites = defaults.choose(model, probe, small, unpooled, complaints.keys())
        for site in sites:
            _check_usable(site, after.get(site.name, []), site.name in unpooled, complaints)
        probe = replace(
            probe, layers=_pooled(model, probe, small, [unpooled[s.name] for s in sites], before, first, request)
        )
        is_sharded = bool(sharded_parts(model))
        probe = _checked_for_mixing(probe, small, may_reorder=not is_sharded)
        soundness.check_gradients(probe, small, request.is_collective)
        graph.clear()
        with probe.trace(small) as trace:
            pooled, size = probe.pool(trace), trace.geometry.size
    tensors = [*map(data_of, trace.values.values()), fields_of(small).get(probe.layout.main)]
    return ModelSpec(
        template=replace(probe, reset=_outside_isolation),
        shapes={name: layer.pooled_shape(trace.values[name], trace.geometry) for name, layer in probe.layers.items()},
        dtype=next(iter(pooled.values())).dtype,
        output_width=trace.outputs.shape[1],
        largest_values=max(max(map(extent, tensors)) // size, 1),
        graph_bytes=max(sum(graph) // size, 1),
        is_sharded=is_sharded,
        deepest=[name for name in after if name in probe.layers][-1],
    )


@contextmanager
def explaining_failure() -> Iterator[None]:
    """For the first calls of a model, where a failure means that we do not know how to call it."""
    try:
        yield
    except (TCAVError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise CallFailedError(
            f"Calling the model on a validation batch failed with {type(error).__name__}: {error}. {ADAPTER_HINT}"
        ) from error


def _outside_isolation() -> None:
    raise RuntimeError("Model passes belong in an `isolated` block. Get a probe from `ModelSpec.probe`.")


def _takes_mask(module: nn.Module) -> bool:
    return inspect.ismethod(module.forward) and "attention_mask" in inspect.signature(module.forward).parameters


@contextmanager
def _graph_on_host() -> Iterator[list[int]]:
    """Keep what backward needs off the device, where even two examples may not fit. Yields its bytes, by tensor."""
    sizes: list[int] = []

    def pack(tensor: Tensor) -> tuple[Tensor, torch.device]:
        is_weight = isinstance(tensor, nn.Parameter) or tensor.is_leaf
        if is_weight or tensor.layout != torch.strided:
            return tensor, tensor.device
        sizes.append(tensor.nbytes)
        return tensor.detach().cpu(), tensor.device

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[0].to(packed[1])):
        yield sizes


def _visit(probe: Probe, batch: Batch, sites: Sequence[Site]) -> tuple[Pass, Seen]:
    """The values are copied to the host, since there may be one from every block of the model."""
    seen: dict[str, list[Value]] = defaultdict(list)

    def reset() -> None:
        seen.clear()  # The pass may be tried twice.
        probe.reset()

    def keep(name: str, value: Value) -> None:
        seen[name].append(value.cpu() if isinstance(value, tuple) else value.detach().to("cpu", copy=True))

    with explaining_failure():
        return replace(probe, reset=reset).visit(batch, sites, keep), seen


def _reached_by(variations: Sequence[Variation], probe: Probe, sites: Sequence[Site]) -> dict[str, str]:
    """The sites whose values a variation changes, each with its complaint."""
    complaints = {}
    for batches, complaint in variations:
        first, second = (_visit(probe, batch, sites)[1] for batch in batches)
        for name in first.keys() & second.keys():
            a, b = (data_of(seen[name][0]).float() for seen in (first, second))
            if a.shape != b.shape or not torch.allclose(a, b, rtol=1e-3, atol=1e-5, equal_nan=True):
                complaints[name] = complaint
    return complaints


def _check_usable(site: Site, values: list[Value], has_rows: bool, complaints: Mapping[str, str]) -> None:
    if len(values) != 1:
        raise call_count_error(site.name, len(values))
    if not has_rows:
        data = data_of(values[0])
        raise TCAVError(
            f"The layer {site.name!r} returns {data.dtype} of shape {tuple(data.shape)} for a few examples, which is "
            "not a float tensor with a batch axis. Name the block that contains it."
        )
    if site.name in complaints:
        raise TCAVError(complaints[site.name])


def _pooled(
    model: nn.Module, probe: Probe, batch: Batch, layers: Sequence[Layer], seen: Seen, first: Pass, request: Request
) -> dict[str, Layer]:
    sites, main, mask = [layer.site for layer in layers], fields_of(batch).get(probe.layout.main), first.geometry.mask

    @cache
    def shapes_at(change: int) -> dict[str, tuple[int, ...]]:
        found: dict[str, tuple[int, ...]] = {}
        try:
            resized = probe.layout.resized(batch, change)
            probe.visit(resized, sites, lambda name, value: found.update({name: tuple(data_of(value).shape)}))
        except Exception:  # The model has a limit of length, or only one.
            return {}
        return found

    fits_main = isinstance(main, Tensor) and mask is not None and mask.shape[1] in main.shape[1:]
    choice = shapes.PoolingChoice(request.pooling, first.geometry, request.sizes_vary, fits_main)
    needs_makers = any(data_of(seen[site.name][0]).ndim > 2 for site in sites)
    makers = _makers(model, probe, batch, sites) if needs_makers else {}
    return {
        (name := layer.site.name): choice.pooled(
            layer, seen[name][0], makers.get(name), partial(lambda name, change: shapes_at(change).get(name), name)
        )
        for layer in layers
    }


def _makers(model: nn.Module, probe: Probe, batch: Batch, sites: Sequence[Site]) -> dict[str, nn.Module]:
    """For each site, the last module before it that has weights of its own, and says how many features it gives."""
    weighted = [part for part in hookable(model).values() if next(part.parameters(recurse=False), None) is not None]
    ran, makers = [model], {}
    probe.reset()
    with ExitStack() as stack:
        for module in (
            part for part in weighted if next(part.children(), None) is None and shapes.feature_counts(part)
        ):
            stack.enter_context(module.register_forward_hook(lambda module, *_: ran.append(module)))
        replace(probe, reset=lambda: None).visit(batch, sites, lambda name, _: makers.update({name: ran[-1]}))
    return makers


def _checked_for_mixing(probe: Probe, batch: Batch, may_reorder: bool) -> Probe:
    """Convolutions on a CPU are faster with channels last, but a model that calls `view` needs the plain layout."""
    main = fields_of(batch).get(probe.layout.main)
    if may_reorder and isinstance(main, Tensor) and main.device.type == "cpu" and main.ndim == 4:
        try:
            return _checked_for_mixing(replace(probe, channels_last=True), batch, may_reorder=False)
        except RuntimeError:
            pass
    mixing = soundness.mixing_layers(probe, batch)
    if folded := [name for name in mixing if probe.layers[name].rows == "clip by clip"]:
        layers = {name: replace(probe.layers[name], rows="frame by frame") for name in folded}
        return _checked_for_mixing(replace(probe, layers={**probe.layers, **layers}), batch, may_reorder=False)
    if mixing:
        raise TCAVError(
            f"After {mixing[0]!r} the model mixes the examples of a batch, so scores would depend on batching. "
            "Check `batch_first`, and that BatchNorm has track_running_stats=True."
        )
    return probe
