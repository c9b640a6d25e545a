"""The three ways to get outputs and labels from a batch: the user's step, `forward`, or the `forward=` option."""

import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from lightning_tcav.compat.torch import uncompiled
from lightning_tcav.data.fields import Batch, FieldPath, describe, fields_of, node_at
from lightning_tcav.data.roles import INPUT_KEYS, LABEL_KEYS, Roles, customary_label_path, has_positions
from lightning_tcav.errors import ADAPTER_HINT, CallFailedError, TCAVError
from lightning_tcav.model.hooks import torchscript_error
from lightning_tcav.model.isolation import CloneInferenceTensors
from lightning_tcav.model.lineage import StepRecorder, StopStep, Trail
from lightning_tcav.model.replay import run_to
from lightning_tcav.model.route import Route, Sighting, find_route, settles_the_route
from lightning_tcav.model.segmentation import Segmentation
from lightning_tcav.model.task import IGNORED, could_be_labels, has_row_per_example

Step = Callable[[Batch], object]
Adapter = Callable[..., object]  # forward(model, batch)


class ModelOutput(NamedTuple):
    outputs: Tensor  # (examples, outputs)
    mask: Tensor | None = None  # Only where the adapter returned one.


class Reading(NamedTuple):
    """What a reader has learnt about the batches, and how the start-up line puts it."""

    description: str
    roles: Roles
    label_path: FieldPath | None  # The field that holds the labels as they are, if any does.
    labels_need_a_pass: bool = False
    family: str | None = None
    ignore_index: int | None = None
    segmentation: Segmentation | None = None
    upstream: frozenset[str] = frozenset()  # The layers with weights that the output depends on, if known.

    def held_labels(self, batch: Batch) -> Tensor | None:
        """A copy of the masks that `as_rows` will need, made before the step can change them."""
        if self.segmentation is None or self.label_path is None:
            return None
        return torch.as_tensor(node_at(batch, self.label_path)).clone()

    def as_rows(self, outputs: Tensor, masks: object) -> Tensor:
        if self.segmentation and isinstance(masks, Tensor):
            return self.segmentation.summarise(outputs, masks)
        return as_rows(outputs)

    def as_labels(self, labels: object, size: int) -> Tensor:
        """`(examples, values)` in single precision on the CPU. Where there are no labels, it has no values."""
        if self.segmentation:
            labels = self.segmentation.presence(torch.as_tensor(labels))
        try:
            values = torch.empty(size, 0) if labels is None else torch.as_tensor(labels).detach().reshape(size, -1)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TCAVError(f"The labels are not numbers of one shape per example ({error}). {ADAPTER_HINT}") from error
        values = values.to("cpu", torch.float32, copy=True).as_subclass(Tensor)
        return (
            values
            if self.ignore_index is None or self.segmentation
            else values.masked_fill(values == self.ignore_index, IGNORED)
        )


class Reader(Protocol):
    """Batches are on the model's device, and may be changed. Call the methods in `isolated`."""

    @property
    def reading(self) -> Reading: ...

    def outputs(self, batch: Batch) -> ModelOutput: ...

    def labels(self, batch: Batch) -> object:
        """For when `reading.labels_need_a_pass`."""


@dataclass(frozen=True)
class StepReader:
    """Runs the user's `validation_step` again, and stops it at the output."""

    model: nn.Module
    step: Step
    route: Route
    head: str | None

    @property
    def reading(self) -> Reading:
        route = self.route
        path = None if route.labels_are_recoded else next(iter(route.label_fields), None)
        roles = Roles(route.inputs, route.label_fields)
        return Reading(
            route.describe(),
            roles,
            path,
            route.labels_are_recoded,
            route.family,
            route.ignore_index,
            route.segmentation,
            route.upstream,
        )

    def outputs(self, batch: Batch) -> ModelOutput:
        if self.route.segmentation and self.route.labels_are_recoded:  # Only the loss gets to see the regions.
            _, outputs, masks = self._rehearsed(batch)
        else:
            masks = self.reading.held_labels(batch)
            outputs = run_to(self.route.trail, self.model, partial(self.step, batch))
        return ModelOutput(self.as_logits(outputs, masks))

    def labels(self, batch: Batch) -> object:
        return self._rehearsed(batch).labels

    def as_logits(self, outputs: Tensor, masks: Tensor | None = None) -> Tensor:
        return self.reading.as_rows(outputs.float().logit(1e-7) if self.route.gives_probabilities else outputs, masks)

    def _rehearsed(self, batch: Batch) -> Sighting:
        sighting = rehearse(self.model, self.step, batch, self.head, self.route)
        if sighting is None:
            raise TCAVError(f"On this batch the step did not run the model, as it did before. {ADAPTER_HINT}")
        return sighting


def rehearse(
    model: nn.Module, step: Step, batch: Batch, head: str | None, known: Route | None = None
) -> Sighting | None:
    """Record a run of the step that is ours and not the user's, as far as its loss. Call it in `isolated`."""
    record = StepRecorder(
        model,
        batch,
        stop_at=known.ends_at if known else partial(settles_the_route, head=head),
        keeps_graph=bool(known and known.segmentation),
    )
    try:
        with suppress(StopStep), CloneInferenceTensors(), record.recording():
            step(batch)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        # What follows the loss, such as plotting, may well fail outside a validation, and is not needed.
        if not any(meeting.output.layer in record.ends for meeting in record.meetings):
            raise CallFailedError(
                f"Running the validation step failed with {type(error).__name__}: {error}. {ADAPTER_HINT}"
            ) from error
    return find_route(record, head)


@dataclass(frozen=True)
class ForwardReader:
    """Calls `forward` as is customary: with the first field of `(x, y, ...)`, or with a dict's fields by name."""

    model: nn.Module
    call: Step
    logits: Trail | None  # Where to stop, if `forward` ends in a softmax or sigmoid.
    reading: Reading

    @classmethod
    def of(cls, model: nn.Module, batch: Batch, ignored_keys: Collection[object]) -> "ForwardReader":
        """Try the call on `batch`. `ignored_keys` name fields that are there for us and not for the model."""
        parameters = _forward_parameters(model)
        call, path = partial(_call_forward, model, parameters, ignored_keys), customary_label_path(batch)
        with StepRecorder(model, batch).recording() as record:
            outputs = _find_logits(call(batch))
        if path is None and as_rows(outputs).shape[1] > 1:
            raise _no_labels()
        _check_no_side_input(parameters, batch, outputs)
        logits = record.origin(outputs).logits
        output = "the output of `forward`" + (f" before its {logits.link}" if logits else "")
        family = "softmax" if logits and logits.link == "softmax" else None
        reading = Reading(_describe(output, path), Roles(record.origin(outputs).fields), path, family=family)
        reading = reading._replace(
            segmentation=Segmentation.of(outputs, node_at(batch, path) if path else None, family),
            upstream=record.origin(outputs).layers,
        )
        return cls(model, call, logits.trail if logits else None, reading)

    def outputs(self, batch: Batch) -> ModelOutput:
        masks, call = self.reading.held_labels(batch), partial(self.call, batch)
        outputs = run_to(self.logits, self.model, call) if self.logits else _find_logits(call())
        return ModelOutput(self.reading.as_rows(outputs, masks))

    def labels(self, batch: Batch) -> object:
        return None


@dataclass(frozen=True)
class AdapterReader:
    """Calls the user's `forward(model, batch)`, and takes what it returns as it is."""

    model: nn.Module
    adapter: Adapter
    reading: Reading

    @classmethod
    def of(cls, model: nn.Module, adapter: Adapter, batch: Batch) -> "AdapterReader":
        with StepRecorder(model, batch).recording() as record:
            result = adapter(model, batch)
        logits, path, need_a_pass = _find_logits(result), customary_label_path(batch), False
        labels = node_at(batch, path) if path else None
        if isinstance(result, Mapping) and "labels" in result:
            labels = result["labels"]
            path = record.origin(labels).copy_of if isinstance(labels, Tensor) else None
            need_a_pass = labels is not None and path is None
        elif isinstance(batch, tuple | list) and has_positions(batch) and len(batch) > 2:
            raise TCAVError("A batch has over two fields, so `forward` must return {'logits': ..., 'labels': ...}.")
        elif path is None and as_rows(logits).shape[1] > 1:
            raise _no_labels()
        output = "what `forward=` returns"
        roles = Roles(record.origin(logits).fields, frozenset([path] if path else []))
        reading = Reading(output if need_a_pass else _describe(output, path), roles, path, need_a_pass)
        segmentation = Segmentation.of(logits, labels, None)
        return cls(model, adapter, reading._replace(segmentation=segmentation, upstream=record.origin(logits).layers))

    def outputs(self, batch: Batch) -> ModelOutput:
        held, result = self.reading.held_labels(batch), self.adapter(self.model, batch)
        extras = result if isinstance(result, Mapping) else {}
        outputs, mask = self.reading.as_rows(_find_logits(result), extras.get("labels", held)), extras.get("mask")
        return ModelOutput(outputs, None if mask is None else mask.bool())

    def labels(self, batch: Batch) -> object:
        return node_at(self.adapter(self.model, batch), ("labels",))


def as_rows(outputs: Tensor) -> Tensor:
    if not has_row_per_example(outputs) or not outputs.is_floating_point():
        raise TCAVError(
            f"The model's output is {outputs.dtype} of shape {tuple(outputs.shape)}, but TCAV needs one "
            f"differentiable number per example and class, such as a region's mean logit. {ADAPTER_HINT}"
        )
    return outputs.reshape(len(outputs), -1)


def _describe(output: str, label_path: FieldPath | None) -> str:
    return f"{output} and " + ("no labels" if label_path is None else f"the labels in {describe(label_path)}")


def _no_labels() -> TCAVError:
    return TCAVError(
        f"Found no labels in the validation batches, which should be (x, y) or have a 'labels' key. "
        f"{ADAPTER_HINT} With 'labels': None, every example counts for every output."
    )


def _find_logits(result: object) -> Tensor:
    outputs = (
        result.get("logits", result.get("out")) if isinstance(result, Mapping) else getattr(result, "logits", result)
    )
    if isinstance(outputs, tuple | list) and sum(isinstance(part, Tensor) for part in outputs) == 1:
        outputs = next(part for part in outputs if isinstance(part, Tensor))
    if not isinstance(outputs, Tensor):
        raise TCAVError(f"The model returned a {type(result).__name__} with no clear logits. {ADAPTER_HINT}")
    return outputs.reshape(1) if not outputs.ndim else outputs


def _forward_parameters(model: nn.Module) -> list[inspect.Parameter]:
    if isinstance(model, torch.jit.ScriptModule):
        raise torchscript_error()
    forward = uncompiled(model).forward
    if getattr(forward, "__qualname__", "") in (nn.Module.forward.__qualname__, "LightningModule.forward"):
        raise TCAVError(
            f"{type(model).__name__} has no `forward` method, and no validation step that runs the model. "
            f"Define one. Or: {ADAPTER_HINT}"
        )
    return list(inspect.signature(forward).parameters.values())


def _call_forward(
    model: nn.Module, parameters: list[inspect.Parameter], ignored_keys: Collection[object], batch: Batch
) -> object:
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p.name for p in named if p.default is p.empty]
    if required == ["batch"] and (has_positions(batch) or isinstance(batch, Mapping)):
        return model(batch)
    inputs = node_at(batch, (0,)) if has_positions(batch) else batch
    if not isinstance(inputs, Mapping):
        return model(inputs)
    inputs = {key: value for key, value in inputs.items() if key not in LABEL_KEYS}
    tensors = {key for key, value in inputs.items() if isinstance(value, Tensor) and key not in ignored_keys}
    accepted = {p.name for p in named} | (tensors if any(p.kind is p.VAR_KEYWORD for p in parameters) else set())
    arguments = {key: value for key, value in inputs.items() if key in accepted}
    if arguments and arguments.keys() >= set(required):
        return model(**arguments)
    key = Roles().main_path(inputs)[0]
    alone = len(tensors) == 1 or (key in INPUT_KEYS and "attention_mask" not in inputs)
    return model(inputs[key] if alone else inputs)


def _check_no_side_input(parameters: list[inspect.Parameter], batch: Batch, outputs: Tensor) -> None:
    """In `(x, side, y)` the second field is no label, even though `forward(x, side=None)` runs without it."""
    later = [field for path, field in fields_of(batch).items() if has_positions(batch) and path[0] not in (0, 1)]
    takes_more = any(parameter.default is None for parameter in parameters[1:2])
    if takes_more and any(isinstance(field, Tensor) and could_be_labels(outputs, field) for field in later):
        raise TCAVError(
            f"`forward` takes {parameters[1].name!r}, so the batch's second field may be that and not the labels. "
            + ADAPTER_HINT
        )
