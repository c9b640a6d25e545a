"""The three kinds of model pass: activations, gradients, and outputs after a change."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from lightning_tcav.compat.torch import without_reentrant_checkpointing
from lightning_tcav.data.fields import Batch, copy_of, map_tensors, plain
from lightning_tcav.data.layout import BatchLayout, Geometry
from lightning_tcav.devices import users_default_device
from lightning_tcav.errors import ADAPTER_HINT, TCAVError
from lightning_tcav.model.hooks import Site, Value, data_of, hooked, with_data
from lightning_tcav.model.isolation import CloneInferenceTensors, Reset
from lightning_tcav.model.pooling import Layer, Positions
from lightning_tcav.model.readers import Reader

# fp16 holds about 6e-5 to 6e4, so gradients are scaled by powers of two until their peak is finite and this high.
_FP16_PEAK, _FP16_SCALE, _FP16_TRIES = 2.0**-4, 256.0, 6
Precision = Callable[[], AbstractContextManager[object]]
Visitor = Callable[[str, Value], Value | None]
T = TypeVar("T")


class Pass(NamedTuple):
    outputs: Tensor
    geometry: Geometry


class Activations(NamedTuple):
    pooled: dict[str, Tensor]  # By layer.
    summaries: dict[str, Tensor]
    outputs: Tensor


@dataclass(frozen=True)
class Trace:
    """A forward pass that can be differentiated at the hooked sites."""

    outputs: Tensor
    geometry: Geometry
    offsets: dict[str, Tensor]
    values: dict[str, Value]
    uses_fp16: bool


@dataclass(frozen=True)
class Probe:
    """Access to a model's layers, for batches that are on its device. It lives within one `isolated` block."""

    reader: Reader
    layout: BatchLayout
    precision: Precision
    reset: Reset
    layers: Mapping[str, Layer]
    fixed_size: int | None = None  # The one batch size that the model takes. Smaller batches are filled up.
    masked_modules: tuple[nn.Module, ...] = ()  # Those that take an `attention_mask`, if the batch has none.
    channels_last: bool = False

    @property
    def sites(self) -> list[Site]:
        return [layer.site for layer in self.layers.values()]

    def run(self, batch: Batch) -> Pass:
        return self.visit(batch, (), lambda *_: None)

    def labels(self, batch: Batch) -> Tensor:
        """For labels that only a run of the user's code gives."""
        self.reset()
        filled = self._filled(batch)
        with users_default_device(), self.precision():
            labels = self.reader.labels(copy_of(filled))
        return self.reader.reading.as_labels(labels, self.layout.size_of(filled))[: self.layout.size_of(batch)]

    def visit(self, batch: Batch, sites: Sequence[Site], visit: Visitor) -> Pass:
        """One pass, calling `visit(name, value)` at each site."""

        def attempt() -> Pass:
            self.reset()
            with hooked(sites, visit):
                return self.call(batch)

        return _despite_inference_tensors(attempt)

    def activations(self, batch: Batch) -> Activations:
        def both(layer: Layer, value: Value, geometry: Geometry) -> tuple[Tensor, Tensor]:
            return layer.activations(value, geometry), layer.positions(value, geometry).summary

        found, outputs = self._at_layers(batch, both)
        pooled, summaries = ({name: pair[i][: len(outputs)] for name, pair in found.items()} for i in (0, 1))
        return Activations(pooled, summaries, outputs)

    def summaries(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        """Each layer's `Positions.summary`, and the outputs."""
        found, outputs = self._at_layers(batch, lambda layer, *where: layer.positions(*where).summary)
        return {name: rows[: len(outputs)] for name, rows in found.items()}, outputs

    def positions(self, batch: Batch) -> dict[str, Positions]:
        def copied(layer: Layer, value: Value, geometry: Geometry) -> Positions:
            channels, mask = layer.positions(value, geometry)
            return Positions(channels.clone(), mask)

        return self._at_layers(batch, copied)[0]

    def pool(self, trace: Trace) -> dict[str, Tensor]:
        size = len(trace.outputs)
        return {
            name: layer.activations(trace.values[name], trace.geometry)[:size] for name, layer in self.layers.items()
        }

    @contextmanager
    def trace(
        self, batch: Batch, sites: Sequence[Site] | None = None, moves: Mapping[str, Tensor] | None = None
    ) -> Iterator[Trace]:
        """Add a zero, or a move, at each site to differentiate by. That is right even if an in-place step follows."""
        sites = self.sites if sites is None else sites
        offsets: dict[str, Tensor] = {}
        values: dict[str, Value] = {}
        calls: list[str] = []
        dtypes: set[torch.dtype] = set()
        modes = ExitStack()

        def tap(name: str, value: Value) -> Value:
            # The step, or a frozen backbone, may run under its own `inference_mode` or `no_grad`.
            if torch.is_inference_mode_enabled():
                modes.enter_context(torch.inference_mode(False))
            torch.set_grad_enabled(True)
            data = data_of(value)
            calls.append(name)
            dtypes.update([data.dtype, _autocast_dtype(data)])
            if name not in offsets:
                zero = torch.zeros((), dtype=data.dtype, device=data.device).expand(data.shape)
                offsets[name] = (moves[name].clone() if moves else zero).requires_grad_()
                values[name] = with_data(value, data.detach())
            return with_data(value, data + offsets[name])

        def attempt() -> Pass:
            for record in (offsets, values, calls):
                record.clear()
            self.reset()
            # The outermost guard turns gradients on and, on the way out, puts back whatever `tap` changed.
            with torch.inference_mode(False), modes, hooked(sites, tap), without_reentrant_checkpointing():
                return self.call(batch)

        outputs, geometry = _despite_inference_tensors(attempt)
        _check_once(sites, calls)
        with hooked(sites, tap):  # Activation checkpointing repeats parts of the pass during backward.
            yield Trace(outputs, geometry, offsets, values, torch.float16 in dtypes)

    def gradients(self, trace: Trace, weights: Tensor, *, again: bool = False) -> dict[str, Tensor]:
        """Pooled gradients of `(weights * outputs).sum()`, in which each example has its own row."""
        weights = weights.to(trace.outputs.device, non_blocking=True)
        # A ReLU passes finite gradients back through NaN, which would then count like any other.
        is_sound = trace.outputs.detach().where(weights != 0, 0).sum(1, keepdim=True).isfinite()
        found = (
            self._scaled_gradients(trace, weights, is_sound) if trace.uses_fp16 else self._pooled(trace, weights, again)
        )
        return {name: rows.where(is_sound.to(rows.device), torch.nan) for name, rows in found.items()}

    def outputs_after(self, batch: Batch, name: str, step: Tensor, geometry: Geometry) -> Tensor:
        """The model's outputs once each example's pooled activations at `name` have moved by `step`."""
        layer, step = self.layers[name], nn.functional.pad(step, (0, 0, 0, geometry.size - len(step)))

        def move(_name: str, value: Value) -> Value:
            return with_data(value, data_of(value) + layer.spread(step, value, geometry))

        return self.visit(batch, [layer.site], move).outputs.detach()

    def call(self, batch: Batch, watch: Callable[[Batch], AbstractContextManager[object]] | None = None) -> Pass:
        """Run the model once, with no reset. `watch` is given the very batch that the user's code gets."""
        size, filled = self.layout.size_of(batch), self._filled(batch)
        own = copy_of(filled)  # The step or the model may change it in place.
        own = map_tensors(own, _channels_last) if self.channels_last else own
        masks: list[object] = []
        with ExitStack() as stack:
            for module in self.masked_modules:
                note = lambda _module, _args, kwargs: masks.append(kwargs.get("attention_mask"))  # noqa: E731
                stack.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
            for context in (users_default_device(), self.precision(), *([watch(own)] if watch else [])):
                stack.enter_context(context)
            outputs, mask = self.reader.outputs(own)
        geometry = self.layout.geometry(filled)
        mask = next((m.bool() for m in (mask, *masks) if isinstance(m, Tensor) and m.ndim == 2), geometry.mask)
        outputs = plain(outputs)
        if self.layers and len(outputs) != geometry.size:  # Without layers, we are still finding out how to call it.
            raise TCAVError(f"For {geometry.size} examples the model gave {len(outputs)} rows. {ADAPTER_HINT}")
        return Pass(outputs[:size] if len(outputs) == geometry.size else outputs, geometry._replace(mask=mask))

    def _at_layers(self, batch: Batch, take: Callable[[Layer, Value, Geometry], T]) -> tuple[dict[str, T], Tensor]:
        """What `take` makes of each layer's output, which must not be a view of it, and the model's outputs."""
        waiting: dict[str, Value] = {}
        found: dict[str, T] = {}
        geometry = self.layout.geometry(self._filled(batch))

        def keep(name: str, value: Value) -> None:
            value, layer = with_data(value, data_of(value).detach()), self.layers[name]
            if layer.frames or layer.method == "first_token":
                waiting[name] = with_data(value, data_of(value).clone())  # An in-place ReLU may follow.
            else:  # It needs no mask from the pass, so the large map need not be kept.
                found[name] = take(layer, value, geometry)

        outputs, whole = self.visit(batch, self.sites, keep)
        _check_once(self.sites, [*waiting, *found])
        found |= {name: take(self.layers[name], value, whole) for name, value in waiting.items()}
        return {name: found[name] for name in self.layers}, outputs.detach()

    def _filled(self, batch: Batch) -> Batch:
        return batch if self.fixed_size is None else self.layout.filled(batch, self.fixed_size)

    def _pooled(self, trace: Trace, weights: Tensor, again: bool) -> dict[str, Tensor]:
        outputs, offsets = trace.outputs, [trace.offsets[name] for name in self.layers]
        found: Sequence[Tensor | None] = [None] * len(offsets)
        if outputs.requires_grad:
            found = torch.autograd.grad(
                outputs, offsets, weights.to(outputs.dtype), retain_graph=again, allow_unused=True
            )
        pooled = {}
        for (name, layer), gradient in zip(self.layers.items(), found, strict=True):
            if gradient is None:
                raise TCAVError(
                    f"No gradient flows from the output to {name!r}. Choose a layer after any `detach()`, `no_grad` or "
                    f"quantised block. If the model uses another tensor that it returns, name that, as in '{name}:1'."
                )
            pooled[name] = layer.gradients(with_data(trace.values[name], gradient), trace.geometry)[: len(outputs)]
        return pooled

    def _scaled_gradients(self, trace: Trace, weights: Tensor, is_sound: Tensor) -> dict[str, Tensor]:
        """Try again with a lower scale after an overflow, and with a higher one after an underflow."""
        scale, best, has_overflowed = _FP16_SCALE, None, False
        for _ in range(_FP16_TRIES):
            found = self._pooled(trace, weights * scale, again=True)
            peaks = [
                rows.where(is_sound.to(rows.device), 0).abs().amax().to(is_sound.device) for rows in found.values()
            ]
            peak = np.array(torch.stack(peaks).tolist())
            found = {name: rows / scale for name, rows in found.items()}
            if not np.isfinite(peak).all():
                scale, has_overflowed = scale / 64, True
                if best:
                    break
            elif has_overflowed or peak.min() >= _FP16_PEAK or not weights.any():
                return found
            else:
                scale, best = scale * 64, found
        return best or found


def _autocast_dtype(data: Tensor) -> torch.dtype:
    kind = data.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else data.dtype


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
            f"Name the block that contains it, or one call, as in '{name}#0'."
        )
    return TCAVError(
        f"The layer {name!r} is never called on the way to the output, or returns no such tensor. "
        "Name the block that uses it, or one member if it is a list of blocks."
    )
