"""Calling a model on a batch, and reading outputs, labels and the padding mask from it."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_tcav.data.batches import INPUT_KEYS, has_positions, inputs_of, labels_of, main_key, main_tensor
from lightning_tcav.errors import TCAVError

ADAPTER_HINT = "Pass `forward=lambda model, batch: ...`, returning the outputs or {'logits': ..., 'labels': ...}."


class Answer(NamedTuple):
    outputs: Tensor  # (examples, outputs)
    labels: Any
    labels_are_explicit: bool
    mask: Tensor | None  # Only where the adapter returned one.


def check_callable(model: nn.Module, adapter: Callable[..., Any] | None) -> None:
    forward = getattr(model, "_orig_mod", model).forward
    if adapter is None and getattr(forward, "__qualname__", "") in (
        "_forward_unimplemented",
        "LightningModule.forward",
    ):
        raise TCAVError(f"{type(model).__name__} has no `forward` method. Define one. Or: {ADAPTER_HINT}")


class Caller:
    """Calls the model by the user's adapter, or else by the usual conventions."""

    def __init__(self, model: nn.Module, adapter: Callable[..., Any] | None, subgroup_field: Any) -> None:
        check_callable(model, adapter)
        self._model, self._adapter, self._subgroup_field = model, adapter, subgroup_field
        forward = getattr(model, "_orig_mod", model).forward
        parameters = [] if adapter else list(inspect.signature(forward).parameters.values())
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._names = {p.name for p in named}
        self._required = [p.name for p in named if p.default is p.empty]
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        paddings = {m.padding_idx for m in model.modules() if isinstance(m, nn.Embedding)} - {None}
        self._padding = paddings.pop() if len(paddings) == 1 else None

    def __call__(self, batch: Any) -> Answer:
        result = self._adapter(self._model, batch) if self._adapter else self._call(batch)
        extras = result if self._adapter and isinstance(result, Mapping) else {}
        outputs = result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", result)
        if isinstance(outputs, tuple | list) and sum(isinstance(part, Tensor) for part in outputs) == 1:
            outputs = next(part for part in outputs if isinstance(part, Tensor))
        if not isinstance(outputs, Tensor):
            raise TCAVError(f"The model returned a {type(result).__name__} with no clear logits. {ADAPTER_HINT}")
        if outputs.ndim > 2 and outputs.shape[2:].numel() == 1:
            outputs = outputs.flatten(1)
        if outputs.ndim > 2 or not outputs.is_floating_point():
            raise TCAVError(
                f"The model's output is {outputs.dtype} of shape {tuple(outputs.shape)}, but TCAV needs one "
                f"differentiable number per example and class, such as a region's mean logit. {ADAPTER_HINT}"
            )
        mask = extras.get("mask")
        return Answer(
            outputs if outputs.ndim == 2 else outputs.reshape(-1, 1),
            extras["labels"] if "labels" in extras else labels_of(batch),
            "labels" in extras,
            None if mask is None else mask.bool(),
        )

    def mask(self, batch: Any, batch_axis: int | None) -> Tensor | None:
        """`(examples, positions)`, true at real tokens, if the batch says where its padding is."""
        inputs, tokens = inputs_of(batch), main_tensor(batch)
        if isinstance(inputs, Mapping) and isinstance(inputs.get("attention_mask"), Tensor):
            mask = inputs["attention_mask"].bool()
        elif self._padding is not None and tokens is not None and tokens.dtype in (torch.int32, torch.int64):
            mask = tokens != self._padding
        else:
            return None
        return mask.movedim(batch_axis or 0, 0) if mask.ndim == 2 else None

    def _call(self, batch: Any) -> Any:
        inputs = inputs_of(batch)
        if self._required == ["batch"] and (has_positions(batch) or isinstance(batch, Mapping)):
            return self._model(batch)
        if not isinstance(inputs, Mapping):
            return self._model(inputs)
        tensors = {k: v for k, v in inputs.items() if isinstance(v, Tensor) and k != self._subgroup_field}
        arguments = {k: v for k, v in inputs.items() if k in self._names or (self._takes_any and k in tensors)}
        if arguments and arguments.keys() >= set(self._required):
            return self._model(**arguments)
        key = main_key(inputs)
        alone = len(tensors) == 1 or (key in INPUT_KEYS and "attention_mask" not in inputs)
        return self._model(inputs[key] if alone else inputs)
