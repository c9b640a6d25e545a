"""Following tensors through one run of a step, to see which reach a loss and where they came from."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_tcav.compat.torch import eager, plain_name
from lightning_tcav.data.fields import Batch, FieldPath, fields_of, tensors_of
from lightning_tcav.model.hooks import hookable
from lightning_tcav.model.task import has_row_per_example

# Each of torch's losses, with what it takes the outputs for.
LOSSES = {
    **dict.fromkeys(("cross_entropy", "nll_loss", "kl_div", "multi_margin_loss"), "softmax"),
    **dict.fromkeys(
        ("binary_cross_entropy", "binary_cross_entropy_with_logits", "multilabel_soft_margin_loss"), "sigmoid"
    ),
    **dict.fromkeys(
        ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "gaussian_nll_loss"), "regression"
    ),
}
_LINKS = {"softmax": "softmax", "log_softmax": "softmax", "sigmoid": "sigmoid", "log_sigmoid": "sigmoid"}
# Trails leave these out, so our own passes stop before them: they want every row, on the device, with its gradient.
TRANSPARENT = {
    *("to", "type", "type_as", "long", "int", "float", "double", "half", "bfloat16", "cpu", "cuda"),
    *("clone", "detach", "contiguous", "as_tensor", "select_rows"),
}
_KEEPS_VALUES = TRANSPARENT | {"view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "squeeze", "unsqueeze"}
_KEEPS_ORDER = _KEEPS_VALUES | {"log", "exp", "clamp", "clamp_min", "clamp_max", "clip", "add"}
_PRODUCTS = {"linear", "matmul", "mm", "addmm", "einsum", "cdist", "cosine_similarity"}
# With these, a loss or metric of the user's own picks each example's class out of the outputs or predictions.
_PICKS_CLASS = {"gather", "take_along_dim", "getitem", "eq", "ne"}


class StopStep(BaseException):
    """Ends one of our passes early. Not an `Exception`, so that no handler in the user's code swallows it."""


@dataclass(frozen=True)
class Trail:
    """How to find a tensor again: one of a module's outputs, and the operations that follow."""

    module: str
    position: int = 0
    steps: tuple[str, ...] = ()
    occurrence: int = 0  # Among the tensors made by the same steps, such as two slices of one output.
    is_first_call: bool = True


class Output(NamedTuple):
    """A tensor that the model has made."""

    tensor: Tensor
    trail: Trail
    layer: str  # The last layer with weights before it.
    link: str | None = None  # "softmax" or "sigmoid", if one of those turned it into probabilities.


@dataclass(frozen=True)
class Origin:
    """What is known of a tensor. It is the model's if it has a `trail`, and otherwise only data."""

    fields: frozenset[FieldPath] = frozenset()  # The batch's fields that it depends on.
    copy_of: FieldPath | None = None  # The field whose very values it holds.
    classes: Tensor | None = None  # The indices that it is a one-hot coding of.
    trail: Trail | None = None
    layer: str = ""  # The last layer with weights before it.
    layers: frozenset[str] = frozenset()  # All those that it depends on.
    age: int = 0  # How many modules had returned when its trail began.
    logits: Output | None = None  # Set if it is their softmax or sigmoid, or a rising function of that.
    scores: Output | None = None  # What it derives from that looks most like the model's last word.


class Meeting(NamedTuple):
    """An operation on one of the model's tensors and one from the batch: perhaps a loss and its labels."""

    operation: str
    output: Output
    output_origin: Origin
    labels: Tensor
    label_origin: Origin
    ignore_index: int | None

    @property
    def picks_class(self) -> bool:
        is_index = self.operation in _PICKS_CLASS and not self.labels.is_floating_point()
        return self.label_origin.classes is not None or (is_index and self.labels.dtype != torch.bool)


class StepRecorder(TorchFunctionMode):
    """Records one run of a step, without changing what the step computes.

    ```python
    with StepRecorder(module, batch).recording() as record:
        module.validation_step(batch, 0)
    ```

    Args:
        keeps_graph: Whether outputs stay differentiable, at the price of holding every activation.
        stop_at: Ends the step, by raising `StopStep`, before a loss for which this is true.
    """

    def __init__(
        self,
        model: nn.Module,
        batch: Batch,
        stop_at: Callable[[Meeting], bool] | None = None,
        keeps_graph: bool = False,
    ) -> None:
        super().__init__()
        self.meetings: list[Meeting] = []
        self.consumed: set[FieldPath] = set()  # The fields that reached a layer with weights.
        self.ends: dict[str, Origin] = {}  # The layers that no later one reads, with what they gave.
        self.fields = {path: field for path, field in fields_of(batch).items() if isinstance(field, Tensor)}
        self.calls = Counter[str]()  # Of each module.
        self.layers_before: dict[str, frozenset[str]] = {}  # What each layer's block gave, by `Origin.layers`.
        self.failure: Exception | None = None
        self._model, self._stop_at, self._keeps_graph = model, stop_at, keeps_graph
        self._is_noting = False
        self._trails = Counter[Trail]()
        self._origins = WeakIdKeyDictionary()
        for path, field in self.fields.items():
            self._origins[field] = Origin(frozenset([path]), path)

    @contextmanager
    def recording(self) -> Iterator["StepRecorder"]:
        with ExitStack() as stack:
            stack.enter_context(eager())
            for name, module in hookable(self._model).items():
                hook = partial(self._safely, self._module_returned, name)
                stack.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            stack.enter_context(self)
            yield self

    def origin(self, tensor: Tensor) -> Origin:
        origin: Origin = self._origins.get(tensor) or Origin()
        return origin

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name, kwargs = operation_name(func, args), kwargs or {}
        operands = tensors_of([args, kwargs])
        if len(operands) > 1:
            self._safely(self._note_meeting, name, operands, kwargs)
        result = func(*args, **kwargs)
        self._safely(self._note_result, name, operands, args[0] if name == "setitem" else result)
        return result

    def _safely(self, note: Callable[..., None], *args: object) -> None:
        """The step may be the user's real one, which no mistake of ours may interrupt."""
        if self._is_noting:  # The operation is our own.
            return
        self._is_noting = True
        try:
            note(*args)
        except Exception as error:
            self.failure = self.failure or error
        finally:
            self._is_noting = False

    def _stand_in(self, tensor: Tensor) -> Tensor:
        """A tensor's origin must not hold the tensor itself, or none of the step's activations would ever be freed."""
        return tensor if self._keeps_graph else tensor.detach()

    def _note_meeting(self, name: str, operands: list[Tensor], kwargs: Mapping[str, object]) -> None:
        origins = [(tensor, self.origin(tensor)) for tensor in operands]
        if name in LOSSES:  # Labels made from text or through NumPy have no known origin, but have their place.
            outputs, labels = origins[:1], origins[1:2]
        else:
            outputs, labels = (
                origins,
                [pair for pair in origins if pair[1].fields - self.consumed and name not in _KEEPS_VALUES],
            )
        output = next((Output(t, o.trail, o.layer) for t, o in outputs if o.trail), None)
        ignored = kwargs.get("ignore_index")
        for tensor, origin in labels:
            if output and not origin.trail:
                index = ignored if isinstance(ignored, int) else None
                self.meetings.append(Meeting(name, output, self.origin(output.tensor), tensor, origin, index))
                if self._stop_at and self._stop_at(self.meetings[-1]):
                    raise StopStep

    def _note_result(self, name: str, operands: list[Tensor], result: object) -> None:
        results = tensors_of([result])
        if not results or not any(tensor in self._origins for tensor in operands):
            return
        first = self.origin(operands[0])
        sources = [first] if name in _KEEPS_VALUES else [self.origin(tensor) for tensor in operands]
        fields = frozenset().union(*(source.fields for source in sources))
        latest = max(sources, key=lambda source: source.age)
        if latest.trail is None:
            keeps = name in _KEEPS_VALUES
            inherited = next((source.classes for source in sources if source.classes is not None), None)
            classes = {"one_hot": operands[0], "scatter": operands[min(1, len(operands) - 1)]}.get(name, inherited)
            origin = Origin(fields, first.copy_of if keeps else None, classes)
            for tensor in results:
                self._origins[tensor] = origin
            return
        logits = first.logits if name in _KEEPS_ORDER and len(sources) == 1 else None
        if name in _LINKS and first.trail:
            logits = first.logits or Output(operands[0], first.trail, first.layer, _LINKS[name])
        layers = latest.layers.union(*(source.layers for source in sources))
        for tensor in results:
            trail = latest.trail
            if name not in TRANSPARENT:
                trail = replace(trail, steps=(*trail.steps, name), occurrence=0)
                self._trails[trail] += 1
                trail = replace(trail, occurrence=self._trails[trail] - 1)
            origin = replace(latest, fields=fields, trail=trail, layers=layers, logits=logits)
            if latest.scores and _makes_scores(name, latest.scores.tensor, tensor):
                origin = replace(origin, scores=Output(self._stand_in(tensor), trail, latest.layer))
                self._move_end(origin)
            self._origins[tensor] = origin

    def _module_returned(self, name: str, module: nn.Module, args: object, kwargs: object, output: object) -> None:
        self.calls[name] += 1
        is_first_call = self.calls[name] == 1
        has_weights = next(module.parameters(recurse=False), None) is not None and module is not self._model
        inputs = [self.origin(tensor) for tensor in tensors_of([args, kwargs])]
        outputs = tensors_of([output])
        # A layer ends nothing once another reads it, or once a block hands it on only as part of a sum.
        upstream = frozenset().union(*(origin.layers for origin in inputs)) if has_weights else frozenset()
        returned = [self.origin(tensor) for tensor in outputs]
        merged = frozenset().union(*(origin.layers for origin in returned)) - {origin.layer for origin in returned}
        for layer in upstream | merged:
            self.ends.pop(layer, None)
        if has_weights:
            self.consumed.update(*(origin.fields for origin in inputs))
        for position, tensor in enumerate(outputs):
            origin = self.origin(tensor)
            if not tensor.is_floating_point() or not (has_weights or (origin.trail and is_first_call)):
                continue
            # An operation that torch does not show us, such as a C++ extension's, leaves the origin unknown.
            fields = origin.fields or frozenset().union(*(source.fields for source in inputs))
            layer = plain_name(name) if has_weights else origin.layer
            trail = Trail(name, position, is_first_call=is_first_call)
            scores = origin.logits or Output(self._stand_in(tensor), trail, layer)
            layers = origin.layers | upstream | {layer}
            origin = Origin(fields, None, None, trail, layer, layers, self.calls.total(), origin.logits, scores)
            self._origins[tensor], self.layers_before[layer] = origin, layers
            if has_weights:
                self.ends.setdefault(layer, origin)
            else:
                self._move_end(origin)

    def _move_end(self, origin: Origin) -> None:
        """Follow an end on through later operations, up to where it meets the labels."""
        if origin.layer in self.ends and origin.fields <= self.ends[origin.layer].fields:
            self.ends[origin.layer] = origin


def _makes_scores(operation: str, before: Tensor, after: Tensor) -> bool:
    """Whether an operation outside a layer turns features into scores, as a product with class prototypes does."""
    if not after.is_floating_point():
        return False
    is_slice = operation in ("getitem", "split", "chunk") and after.ndim == 2
    is_summary = not has_row_per_example(before) and has_row_per_example(after) and operation not in _KEEPS_VALUES
    return operation in _PRODUCTS or is_slice or is_summary


def operation_name(func: Callable[..., object], args: tuple[object, ...]) -> str:
    """One name for `torch.add`, `Tensor.add_` and `+`, and likewise for the others."""
    name = getattr(func, "__name__", "").strip("_")
    if name != "getitem" or not isinstance(source := args[0], Tensor):
        return name
    index = args[1]
    if isinstance(index, Tensor):
        return "select_rows" if index.dtype == torch.bool and index.ndim == 1 else name
    parts = index if isinstance(index, tuple) else (index,)
    only_reshapes = all(part is None or part is ... or _is_whole(part, source) for part in parts)
    return "view" if only_reshapes else name


def _is_whole(index: object, source: Tensor) -> bool:
    """Whether `index` is `:`, or the 0 in `[:, 0]` of a single column."""
    if isinstance(index, slice):
        return index.start is index.stop is index.step is None
    return isinstance(index, int) and source.ndim == 2 and source.shape[1] == 1
