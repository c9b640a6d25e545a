"""Learning from a few tiny passes how a model must be handled, and refusing what would give wrong scores."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tcav.data.batches import leaves, main_input, main_tensor
from lightning_tcav.engine.options import Options
from lightning_tcav.errors import TCAVError
from lightning_tcav.model import defaults
from lightning_tcav.model.calling import ADAPTER_HINT, Answer
from lightning_tcav.model.hooks import Site, Value, data_of, find_sites, hooked
from lightning_tcav.model.isolation import is_sharded
from lightning_tcav.model.pooling import Layer, batch_first, choose_pooling
from lightning_tcav.model.probe import Probe, call_count_error

# On the CPU, passes are fastest while a batch's largest tensor stays near this many values, in cache.
_CPU_VALUES = 2**21


class Survey:
    """Sets `probe` up for `model`.

    It compares batches of two and three examples that are padded alike: an axis that grows from 2 to 3 is
    the batch axis, wherever the model puts it.

    Args:
        batch_of: Builds a batch on the model's device from validation items.
    """

    def __init__(
        self,
        model: nn.Module,
        probe: Probe,
        options: Options,
        items: Sequence[Any],
        batch_of: Callable[..., Any],
    ) -> None:
        self._probe = probe
        pair, triple = batch_of([items[0], items[-1]]), batch_of([items[0], items[-1], items[0]])
        inputs = main_tensor(triple)
        probe.batch_axis = None if inputs is None else _batch_axis(main_tensor(pair), inputs)
        parts = [leaves(batch, (Tensor, str, Number)) for batch in (pair, triple)]
        self.can_split = len(parts[0]) == len(parts[1]) > 0 and all(
            isinstance(a, Tensor) and _batch_axis(a, b) == 0 for a, b in zip(*parts, strict=True)
        )

        named = options.layer_names is not None
        sites = find_sites(model, options.layer_names or ()) if named else defaults.blocks(model)
        weighted = [Site(name, part) for name, part in model.named_modules() if defaults.has_weights(part)]
        first: list[str] = []
        with hooked(weighted, lambda name, _: first.append(name)):
            _, before = self._watch(pair, sites)
        self.entrance = model.get_submodule(first[0] if first else "")  # The first weighted layer to run.
        self.answer, after = self._watch(triple, sites)
        if len(self.answer.outputs) != 3:
            shape = tuple(self.answer.outputs.shape)
            raise TCAVError(f"For 3 examples the model's output has shape {shape}, not a row each. {ADAPTER_HINT}")
        axes = {name: _batch_axis(before[name][0], values[0]) for name, values in after.items() if before[name]}
        if not named:
            sites = self._default_sites(pair, sites, after, axes)
        mask = probe.mask(triple, self.answer)
        for site in sites:
            if len(after[site.name]) != 1:
                raise call_count_error(site.name, len(after[site.name]))
            value, axis = after[site.name][0], axes.get(site.name)
            if axis is None or not data_of(value).is_floating_point():
                raise TCAVError(
                    f"The layer {site.name!r} returns {data_of(value).dtype} of shape {tuple(data_of(value).shape)} "
                    "for 3 examples, which is not a float tensor with a batch axis. Name the block that contains it."
                )
            pooling = choose_pooling(options.pooling, site.name, value, axis, mask)
            probe.layers[site.name] = Layer(site, axis, pooling)

        pooled = probe.pool({name: after[name][0] for name in probe.layers}, mask)
        self.widths = {name: vectors.shape[1] for name, vectors in pooled.items()}
        self.dtype = next(iter(pooled.values())).dtype
        largest = max(data_of(after[name][0]).numel() for name in probe.layers)
        largest = max(largest, 0 if inputs is None else inputs.numel())
        self.cpu_batch_size = min(max(3 * _CPU_VALUES // largest, 8), 1024 if mask is None else 32)
        sharded = is_sharded(model)
        probe.stops_early = not sharded and self.answer.mask is None
        probe.channels_last = not sharded and inputs is not None and inputs.device.type == "cpu" and inputs.ndim == 4
        try:
            self._check_independence(pair)
        except RuntimeError:
            if not probe.channels_last:
                raise
            probe.channels_last = False  # The model calls `view`, which needs the plain layout.
            self._check_independence(pair)

    def size_of(self, batch: Any) -> int:
        inputs, axis = main_tensor(batch), self._probe.batch_axis
        return len(main_input(batch)) if inputs is None or axis is None else inputs.shape[axis]

    def _watch(self, batch: Any, sites: Sequence[Site]) -> tuple[Answer, dict[str, list[Value]]]:
        seen: dict[str, list[Value]] = defaultdict(list)
        try:
            with hooked(sites, lambda name, value: seen[name].append(value)):
                return self._probe.run(batch), seen
        except (TCAVError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise TCAVError(
                f"Calling the model on a validation batch failed with {type(error).__name__}: {error}. {ADAPTER_HINT}"
            ) from error

    def _default_sites(
        self, batch: Any, sites: list[Site], seen: dict[str, list[Value]], axes: dict[str, int | None]
    ) -> list[Site]:
        by_name = {site.name: site for site in sites}
        ran = [
            by_name[name]
            for name, values in seen.items()
            if len(values) == 1 and axes.get(name) is not None and data_of(values[0]).is_floating_point()
        ]
        with self._probe.trace(batch, ran) as trace:
            chosen = defaults.spread_over_depth(ran, defaults.behind_a_bend(trace.answer.outputs, trace.offsets))
        if not chosen:
            raise TCAVError(
                "Found no layer with a non-linear step between it and the output, so there is no default. "
                "Name some with `layers=[...]`."
            )
        return chosen

    def _check_independence(self, batch: Any) -> None:
        """One backward pass serves a whole batch only if no example's output depends on another."""
        with self._probe.trace(batch) as trace:
            weights = torch.zeros_like(trace.answer.outputs)
            weights[0, 0] = 1
            gradients = self._probe.gradients(trace, weights)
        for name, gradient in gradients.items():
            if gradient[1:].norm() > 1e-3 * gradient[0].norm():
                raise TCAVError(
                    f"After {name!r} the model mixes the examples of a batch, so scores would depend on batching. "
                    "Check `batch_first`, and that BatchNorm has track_running_stats=True."
                )


def _batch_axis(pair: Any, triple: Value) -> int | None:
    before, after = (v.shape if isinstance(v, Tensor) else batch_first(v, 0, None)[0].shape for v in (pair, triple))
    axes = [axis for axis, sizes in enumerate(zip(before, after, strict=False)) if sizes == (2, 3)]
    return axes[0] if len(axes) == 1 else None
