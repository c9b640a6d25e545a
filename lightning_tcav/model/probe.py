"""The three kinds of model pass: activations, gradients, and outputs after a change."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from lightning_tcav.compat.torch import without_reentrant_checkpointing
from lightning_tcav.data.fields import Batch, copy_of, map_tensors
from lightning_tcav.data.layout import BatchLayout
from lightning_tcav.errors import TCAVError
from lightning_tcav.model.hooks import Site, Value, data_of, hooked, with_data
from lightning_tcav.model.isolation import CloneInferenceTensors, Reset
from lightning_tcav.model.pooling import Layer
from lightning_tcav.model.readers import ModelOutput, Reader

# Lifts fp16 gradients clear of underflow. A power of two changes no bit in other formats.
_GRADIENT_SCALE = 256.0
Precision = Callable[[], AbstractContextManager[object]]
T = TypeVar("T")


@dataclass(frozen=True)
class Trace:
    """A forward pass that can be differentiated at the hooked sites."""

    outputs: Tensor
    mask: Tensor | None
    offsets: dict[str, Tensor]
    values: dict[str, Value]


@dataclass(frozen=True)
class Probe:
    """Access to a model's layers, for batches that are on its device. It lives within one `isolated` block."""

    reader: Reader
    layout: BatchLayout
    precision: Precision
    reset: Reset
    layers: Mapping[str, Layer]
    channels_last: bool = False

    @property
    def sites(self) -> list[Site]:
        return [layer.site for layer in self.layers.values()]

    def run(self, batch: Batch) -> ModelOutput:
        return self.visit(batch, (), lambda *_: None)

    def labels(self, batch: Batch) -> object:
        """For labels that only a run of the user's code gives."""
        self.reset()
        with self.precision():
            return self.reader.labels(copy_of(batch))

    def visit(self, batch: Batch, sites: Sequence[Site], visit: Callable[[str, Value], Value | None]) -> ModelOutput:
        """One pass, calling `visit(name, value)` at each site."""

        def attempt() -> ModelOutput:
            self.reset()
            with hooked(sites, visit):
                return self._call(batch)

        return _despite_inference_tensors(attempt)

    def mask(self, batch: Batch, output: ModelOutput) -> Tensor | None:
        return self.layout.mask(batch) if output.mask is None else output.mask

    def activations(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        """Each layer's pooled activations, and the outputs."""
        values: dict[str, Value] = {}

        def keep(name: str, value: Value) -> None:
            values[name] = with_data(value, data_of(value).detach().clone())  # An in-place ReLU may follow.

        output = self.visit(batch, self.sites, keep)
        _check_once(self.sites, list(values))
        return self.pool(values, self.mask(batch, output)), output.outputs.detach()

    def pool(self, values: Mapping[str, Value], mask: Tensor | None) -> dict[str, Tensor]:
        return {name: layer.activations(values[name], mask) for name, layer in self.layers.items()}

    @contextmanager
    def trace(self, batch: Batch, sites: Sequence[Site] | None = None) -> Iterator[Trace]:
        """Add a zero at each site to differentiate by, which is right even if an in-place step follows."""
        sites = self.sites if sites is None else sites
        offsets: dict[str, Tensor] = {}
        values: dict[str, Value] = {}
        calls: list[str] = []
        modes = ExitStack()

        def tap(name: str, value: Value) -> Value:
            # The step, or a frozen backbone, may run under its own `inference_mode` or `no_grad`.
            if torch.is_inference_mode_enabled():
                modes.enter_context(torch.inference_mode(False))
            torch.set_grad_enabled(True)
            data = data_of(value)
            calls.append(name)
            if name not in offsets:
                offsets[name] = data.new_zeros(()).expand_as(data).requires_grad_()
                values[name] = with_data(value, data.detach())
            return with_data(value, data + offsets[name])

        def attempt() -> ModelOutput:
            for record in (offsets, values, calls):
                record.clear()
            self.reset()
            # The outermost guard turns gradients on and, on the way out, puts back whatever `tap` changed.
            with torch.inference_mode(False), modes, hooked(sites, tap), without_reentrant_checkpointing():
                return self._call(batch)

        output = _despite_inference_tensors(attempt)
        _check_once(sites, calls)
        with hooked(sites, tap):  # Activation checkpointing repeats parts of the pass during backward.
            yield Trace(output.outputs, self.mask(batch, output), offsets, values)

    def gradients(self, trace: Trace, weights: Tensor, *, again: bool = False) -> dict[str, Tensor]:
        """Pooled gradients of `(weights * outputs).sum()`, in which each example has its own row."""
        outputs = trace.outputs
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

    def outputs_after(self, batch: Batch, name: str, step: Tensor, mask: Tensor | None) -> Tensor:
        """The model's outputs once each example's pooled activations at `name` have moved by `step`."""
        layer = self.layers[name]

        def move(_name: str, value: Value) -> Value:
            return with_data(value, data_of(value) + layer.spread(step, value, mask))

        return self.visit(batch, [layer.site], move).outputs.detach()

    def _call(self, batch: Batch) -> ModelOutput:
        batch = copy_of(batch)  # The step or the model may change it in place.
        if self.channels_last:
            batch = map_tensors(batch, _channels_last)
        with self.precision():
            return self.reader.outputs(batch)


def _despite_inference_tensors(attempt: Callable[[], T]) -> T:
    try:
        return attempt()
    except RuntimeError as error:
        if "inference tensor" not in str(error).lower():
            raise
    with CloneInferenceTensors():  # It slows every operation, so it is not the first try.
        return attempt()


def _channels_last(tensor: Tensor) -> Tensor:
    is_picture = tensor.ndim == 4 and tensor.is_floating_point()
    return tensor.to(memory_format=torch.channels_last) if is_picture else tensor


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
        f"The layer {name!r} is never called on the way to the output, or returns no such tensor. "
        "Name the block that uses it, or one member if it is a list of blocks."
    )
