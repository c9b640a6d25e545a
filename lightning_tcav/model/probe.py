"""The three kinds of model pass: activations, gradients, and outputs after a change. Run them in `Isolation`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_tcav.data.batches import map_tensors
from lightning_tcav.errors import TCAVError
from lightning_tcav.model.calling import Answer, Caller
from lightning_tcav.model.hooks import Site, Value, data_of, hooked, with_data
from lightning_tcav.model.isolation import CloneInferenceTensors
from lightning_tcav.model.pooling import Layer

# Lifts fp16 gradients clear of underflow. A power of two changes no bit in other formats.
_GRADIENT_SCALE = 256.0


class _DeepEnough(BaseException):
    """Ends a forward pass early. Not an `Exception`, so that no handler in a model swallows it."""


@dataclass
class Trace:
    """A forward pass that can be differentiated at the hooked sites."""

    answer: Answer
    mask: Tensor | None
    offsets: dict[str, Tensor]
    values: dict[str, Value]


@dataclass
class Probe:
    """Access to a model's layers. `survey` fills in how this model must be handled."""

    caller: Caller
    precision: Callable[[], AbstractContextManager[Any]]
    layers: dict[str, Layer] = field(default_factory=dict)
    batch_axis: int | None = 0
    stops_early: bool = False
    channels_last: bool = False
    has_inference_caches: bool = False

    @property
    def sites(self) -> list[Site]:
        return [layer.site for layer in self.layers.values()]

    def run(self, batch: Any) -> Answer:
        def fresh(tensor: Tensor) -> Tensor:  # A copy, since a model may change its input in place.
            is_picture = self.channels_last and tensor.ndim == 4 and tensor.is_floating_point()
            return tensor.clone(memory_format=torch.channels_last if is_picture else torch.preserve_format)

        with self.precision():
            return self.caller(map_tensors(batch, fresh))

    def mask(self, batch: Any, answer: Answer | None) -> Tensor | None:
        if answer is not None and answer.mask is not None:
            return answer.mask
        return self.caller.mask(batch, self.batch_axis)

    def activations(self, batch: Any) -> dict[str, Tensor]:
        values: dict[str, Value] = {}

        def keep(name: str, value: Value) -> None:
            if self.stops_early and len(values) + 1 == len(self.layers):
                values[name] = value
                raise _DeepEnough
            values[name] = with_data(value, data_of(value).clone())  # An in-place ReLU may follow.

        answer = None
        with hooked(self.sites, keep), suppress(_DeepEnough):
            answer = self.run(batch)
        _check_once(self.sites, list(values))
        return self.pool(values, self.mask(batch, answer))

    def pool(self, values: dict[str, Value], mask: Tensor | None) -> dict[str, Tensor]:
        return {name: layer.activations(values[name], mask) for name, layer in self.layers.items()}

    @contextmanager
    def trace(self, batch: Any, sites: Sequence[Site] | None = None) -> Iterator[Trace]:
        """Add a zero at each site to differentiate by, which is right even if an in-place step follows."""
        sites = self.sites if sites is None else sites
        offsets: dict[str, Tensor] = {}
        values: dict[str, Value] = {}
        calls: list[str] = []

        def tap(name: str, value: Value) -> Value:
            torch.set_grad_enabled(True)  # A frozen backbone may run under the model's own `no_grad`.
            data = data_of(value)
            calls.append(name)
            if name not in offsets:
                offsets[name] = data.new_zeros(()).expand_as(data).requires_grad_()
                values[name] = with_data(value, data.detach())
            return with_data(value, data + offsets[name])

        def forward() -> Answer:
            for record in (offsets, values, calls):
                record.clear()
            with torch.enable_grad(), CloneInferenceTensors() if self.has_inference_caches else nullcontext():
                return self.run(batch)

        # The hooks outlast the forward pass, because activation checkpointing repeats it during backward.
        with hooked(sites, tap):
            try:
                answer = forward()
            except RuntimeError as error:
                if self.has_inference_caches or "inference tensor" not in str(error).lower():
                    raise
                self.has_inference_caches = True
                answer = forward()
            _check_once(sites, calls)
            yield Trace(answer, self.mask(batch, answer), offsets, values)

    def gradients(self, trace: Trace, weights: Tensor, *, again: bool = False) -> dict[str, Tensor]:
        """Pooled gradients of `(weights * outputs).sum()`, in which each example has its own row."""
        outputs = trace.answer.outputs
        offsets = [trace.offsets[name] for name in self.layers]
        found: Sequence[Tensor | None] = [None] * len(offsets)
        if outputs.requires_grad:
            scaled = (weights * _GRADIENT_SCALE).to(outputs.dtype)
            found = torch.autograd.grad(outputs, offsets, scaled, retain_graph=again, allow_unused=True)
        # A ReLU passes finite gradients back through NaN, which would then count like any other.
        chosen = outputs.detach().where(weights != 0, 0).sum(1, keepdim=True)
        scale, pooled = torch.where(chosen.isfinite(), _GRADIENT_SCALE, torch.nan), {}
        for (name, layer), gradient in zip(self.layers.items(), found, strict=True):
            if gradient is None:
                raise TCAVError(
                    f"No gradient flows from the output to {name!r}. Choose a layer after any `detach()` or "
                    f"`no_grad` block. If the model uses another tensor that it returns, name that, as in '{name}:1'."
                )
            pooled[name] = layer.gradients(with_data(trace.values[name], gradient), trace.mask) / scale
        return pooled

    def outputs_after(self, batch: Any, name: str, step: Tensor, mask: Tensor | None) -> Tensor:
        """The model's outputs once each example's pooled activations at `name` have moved by `step`."""
        layer = self.layers[name]

        def move(_name: str, value: Value) -> Value:
            return with_data(value, data_of(value) + layer.spread(step, value, mask))

        with hooked([layer.site], move):
            return self.run(batch).outputs


def _check_once(sites: Sequence[Site], calls: list[str]) -> None:
    for site in sites:
        if (count := calls.count(site.name)) != 1:
            raise call_count_error(site.name, count)


def call_count_error(name: str, count: int) -> TCAVError:
    if count:
        return TCAVError(
            f"The layer {name!r} runs {count} times in one forward pass, so its activations are ambiguous. "
            "Name the block that contains it."
        )
    return TCAVError(
        f"The layer {name!r} is never called in the forward pass, or returns no such tensor. "
        "Name the block that uses it, or one member if it is a list of blocks."
    )
