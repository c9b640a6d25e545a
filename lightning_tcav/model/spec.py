"""Learning from a few tiny passes how a model must be handled, and refusing what would give wrong scores."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_tcav.data.fields import Batch, fields_of
from lightning_tcav.data.layout import batch_axis
from lightning_tcav.errors import ADAPTER_HINT, TCAVError
from lightning_tcav.model import defaults
from lightning_tcav.model.hooks import Site, Value, data_of, find_sites, with_data
from lightning_tcav.model.isolation import Reset, sharded_parts
from lightning_tcav.model.pooling import Layer, batch_first, choose_pooling
from lightning_tcav.model.probe import Probe, call_count_error
from lightning_tcav.model.readers import ModelOutput

# On the CPU, passes are fastest while a batch's largest tensor stays near this many values, in cache.
_CPU_VALUES = 2**21
Seen = Mapping[str, list[Value]]  # What each site returned, each time that it ran.


class Variation(NamedTuple):
    """Two batches that differ only in fields that a concept lacks, and which no watched layer may read."""

    batches: tuple[Batch, Batch]
    complaint: str


@dataclass(frozen=True)
class ModelSpec:
    """What an evaluation needs to know about a model. It holds for any weights."""

    template: Probe
    widths: Mapping[str, int]  # Of each layer's pooled activations.
    dtype: torch.dtype
    output_width: int
    cpu_batch_size: int
    is_sharded: bool
    deepest: str  # The layer that runs last.

    @property
    def layers(self) -> Mapping[str, Layer]:
        return self.template.layers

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


def inspect_model(
    model: nn.Module,
    probe: Probe,
    batches: tuple[Batch, Batch],
    layer_names: Sequence[str] | None,
    pooling: str,
    variations: Sequence[Variation],
) -> ModelSpec:
    """Choose and check the layers.

    Args:
        probe: One without layers.
        batches: Two examples and three, padded alike. An axis that grows from 2 to 3 is the batch axis, wherever
            the model puts it.
    """
    pair, triple = batches
    sites = defaults.blocks(model) if layer_names is None else find_sites(model, layer_names)
    before, (output, after) = _visit(probe, pair, sites)[1], _visit(probe, triple, sites)
    if len(output.outputs) != 3:
        shape = tuple(output.outputs.shape)
        raise TCAVError(f"For 3 examples the model's output has shape {shape}, not a row each. {ADAPTER_HINT}")
    axes = {name: _batch_axis(before[name][0], values[0]) for name, values in after.items() if before[name]}
    complaints = _reached_by(variations, probe, sites)
    if layer_names is None:
        sites = _default_sites(probe, pair, sites, after, axes, complaints)
    mask = probe.mask(triple, output)
    layers = {site.name: _layer(site, after[site.name], axes.get(site.name), pooling, mask) for site in sites}
    for name in layers.keys() & complaints.keys():
        raise TCAVError(complaints[name])

    is_sharded, inputs = bool(sharded_parts(model)), fields_of(triple).get(probe.layout.main)
    probe = replace(probe, layers=layers)
    if not is_sharded and isinstance(inputs, Tensor) and inputs.device.type == "cpu" and inputs.ndim == 4:
        probe = _with_fastest_memory_layout(probe, pair)
    else:
        _check_independence(probe, pair)
    pooled = probe.pool({name: after[name][0] for name in layers}, mask)
    largest = max(data_of(after[name][0]).numel() for name in layers)
    largest = max(largest, inputs.numel() if isinstance(inputs, Tensor) else 0)
    return ModelSpec(
        template=replace(probe, reset=_outside_isolation),
        widths={name: vectors.shape[1] for name, vectors in pooled.items()},
        dtype=next(iter(pooled.values())).dtype,
        output_width=output.outputs.shape[1],
        cpu_batch_size=min(max(3 * _CPU_VALUES // largest, 8), 1024 if mask is None else 32),
        is_sharded=is_sharded,
        deepest=[name for name in after if name in layers][-1],
    )


@contextmanager
def explaining_failure() -> Iterator[None]:
    """For the first calls of a model, where a failure means that we do not know how to call it."""
    try:
        yield
    except (TCAVError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise TCAVError(
            f"Calling the model on a validation batch failed with {type(error).__name__}: {error}. {ADAPTER_HINT}"
        ) from error


def _outside_isolation() -> None:
    raise RuntimeError("Model passes belong in an `isolated` block. Get a probe from `ModelSpec.probe`.")


def _visit(probe: Probe, batch: Batch, sites: Sequence[Site]) -> tuple[ModelOutput, Seen]:
    seen: dict[str, list[Value]] = defaultdict(list)

    def reset() -> None:
        seen.clear()  # The pass may be tried twice.
        probe.reset()

    with explaining_failure():
        output = replace(probe, reset=reset).visit(
            batch, sites, lambda name, value: seen[name].append(with_data(value, data_of(value).detach().clone()))
        )
    return output, seen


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


def _default_sites(
    probe: Probe,
    batch: Batch,
    sites: Sequence[Site],
    seen: Seen,
    axes: Mapping[str, int | None],
    complaints: Mapping[str, str],
) -> list[Site]:
    by_name = {site.name: site for site in sites}
    ran = [
        by_name[name]
        for name, values in seen.items()
        if len(values) == 1 and axes.get(name) is not None and data_of(values[0]).is_floating_point()
    ]
    with probe.trace(batch, ran) as trace:
        usable = defaults.behind_a_bend(trace.outputs, trace.offsets)
    chosen = defaults.spread_over_depth(ran, usable - complaints.keys()) or defaults.spread_over_depth(ran, usable)
    if not chosen:
        raise TCAVError(
            "Found no layer with a non-linear step between it and the output, so there is no default. "
            "Name some with `layers=[...]`."
        )
    return chosen


def _layer(site: Site, values: list[Value], axis: int | None, pooling: str, mask: Tensor | None) -> Layer:
    if len(values) != 1:
        raise call_count_error(site.name, len(values))
    data = data_of(values[0])
    if axis is None or not data.is_floating_point():
        raise TCAVError(
            f"The layer {site.name!r} returns {data.dtype} of shape {tuple(data.shape)} for 3 examples, which is "
            "not a float tensor with a batch axis. Name the block that contains it."
        )
    return Layer(site, axis, choose_pooling(pooling, site.name, values[0], axis, mask))


def _with_fastest_memory_layout(probe: Probe, batch: Batch) -> Probe:
    """Convolutions on a CPU are faster with channels last, but a model that calls `view` needs the plain layout."""
    try:
        _check_independence(fast := replace(probe, channels_last=True), batch)
    except RuntimeError:
        _check_independence(probe, batch)
        return probe
    return fast


def _check_independence(probe: Probe, batch: Batch) -> None:
    """One backward pass serves a whole batch only if no example's output depends on another."""
    with probe.trace(batch) as trace:
        weights = torch.zeros_like(trace.outputs)
        weights[0, 0] = 1
        gradients = probe.gradients(trace, weights)
    for name, gradient in gradients.items():
        if gradient[1:].norm() > 1e-3 * gradient[0].norm():
            raise TCAVError(
                f"After {name!r} the model mixes the examples of a batch, so scores would depend on batching. "
                "Check `batch_first`, and that BatchNorm has track_running_stats=True."
            )


def _batch_axis(pair: Value, triple: Value) -> int | None:
    return batch_axis(
        *(value if isinstance(value, Tensor) else batch_first(value, 0, None)[0] for value in (pair, triple))
    )
