"""Deciding from a recorded step which tensor is the model's output, and which its labels."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from lightning_tcav.data.fields import FieldPath, describe
from lightning_tcav.data.roles import LABEL_KEYS
from lightning_tcav.errors import ADAPTER_HINT, TCAVError, suggest
from lightning_tcav.model import task
from lightning_tcav.model.lineage import LOSSES, Meeting, Origin, Output, StepRecorder, Trail
from lightning_tcav.model.segmentation import Segmentation
from lightning_tcav.model.task import has_row_per_example


@dataclass(frozen=True)
class Route:
    """Where a step's output and labels turn up. It holds only names, so that ranks can share it."""

    trail: Trail
    layer: str
    inputs: frozenset[FieldPath]
    label_fields: frozenset[FieldPath] = frozenset()  # What the labels are made from.
    labels_are_recoded: bool = False  # If not, they are the one field as it is, or there are none.
    loss: str | None = None
    family: str | None = None  # "softmax", "sigmoid" or "regression", where the step says so.
    link: str | None = None  # The softmax or sigmoid that the model ends in.
    ignore_index: int | None = None
    segmentation: Segmentation | None = None
    upstream: frozenset[str] = frozenset()  # The layers with weights that the output depends on.

    def ends_at(self, meeting: Meeting) -> bool:
        """Whether a later run of the step has shown its labels by this operation."""
        is_the_loss = meeting.operation == self.loss if self.loss else meeting.picks_class
        return is_the_loss and meeting.label_origin.fields == self.label_fields and meeting.output.layer == self.layer

    @property
    def gives_probabilities(self) -> bool:
        """Whether the loss takes probabilities, and no sigmoid was found to look behind."""
        return self.loss == "binary_cross_entropy" and self.link is None

    def describe(self) -> str:
        output = f"the output of {self.layer!r}" + (f" before its {self.link}" if self.link else "")
        output += ", averaged over each class's region," if self.segmentation else ""
        source = " and ".join(sorted(map(describe, self.label_fields))) or "the batch"
        if self.labels_are_recoded:
            labels = f"the labels that the step makes from {source}"
        else:
            labels = f"the labels in {source}" if self.label_fields else "no labels"
        return f"{output} and {labels}" + (f", as `{self.loss}` gets them" if self.loss else "")


class Sighting(NamedTuple):
    """A route, with what it led to on the recorded batch."""

    route: Route
    outputs: Tensor
    labels: Tensor | None


def find_route(record: StepRecorder, head: str | None) -> Sighting | None:
    """The output and labels of the step, or `None` if it ran no model.

    The evidence, best first: a loss of torch's; the operation where a loss or metric of the user's own brings
    output and labels together; the last layer with weights, beside the field that it does not read.
    """
    if record.failure:
        raise RuntimeError(f"Could not follow the step. {ADAPTER_HINT}") from record.failure
    if not record.ends:
        return None
    meetings = [meeting for meeting in record.meetings if is_in_head(meeting.output.layer, head)]
    ends = [(end.scores, end) for layer, end in record.ends.items() if end.scores and is_in_head(layer, head)]
    if not meetings and not ends:
        raise TCAVError(f"No output of the step comes from `head` {head!r}. {suggest(head, record.ends)}")
    sighting = _by_known_loss(record, meetings) or _by_own_loss(record, meetings) or _by_last_layer(record, ends)
    route = sighting.route
    # Only a loss can show that the first of several calls is the one that counts, and not one window of many.
    if not route.trail.is_first_call or (route.loss is None and record.calls[route.trail.module] > 1):
        raise TCAVError(
            f"The step calls {route.layer!r} several times, as sliding windows and test-time augmentation do, and "
            f"scores a later call or all of them. TCAV needs one pass to differentiate. {ADAPTER_HINT}"
        )
    segmentation = Segmentation.of(sighting.outputs, sighting.labels, route.family, route.ignore_index)
    upstream = record.layers_before.get(route.layer, frozenset())
    return sighting._replace(route=replace(route, segmentation=segmentation, upstream=upstream))


def settles_the_route(meeting: Meeting, head: str | None) -> bool:
    """Whether `find_route` would choose this loss over any that comes later."""
    is_classification = LOSSES.get(meeting.operation, "regression") != "regression"
    return is_classification and is_in_head(meeting.output.layer, head) and has_row_per_example(meeting.output.tensor)


def is_in_head(layer: str, head: str | None) -> bool:
    return head is None or f"{layer}.".startswith(f"{head}.")


def _by_known_loss(record: StepRecorder, meetings: list[Meeting]) -> Sighting | None:
    def drawbacks(meeting: Meeting) -> tuple[bool, bool, bool]:
        is_regression = LOSSES[meeting.operation] == "regression"
        reconstructs = is_regression and not meeting.label_origin.fields.isdisjoint(record.consumed)
        return not has_row_per_example(meeting.output.tensor), reconstructs, is_regression

    meeting = min((meeting for meeting in meetings if meeting.operation in LOSSES), key=drawbacks, default=None)
    if meeting is None:
        return None
    output = meeting.output_origin.logits or meeting.output
    family: str | None = LOSSES[meeting.operation]
    if output.link:  # A squared error of probabilities does not say what the labels are.
        family = "softmax" if "softmax" in (family, output.link) else None if family == "regression" else family
    origin = meeting.label_origin
    route = Route(
        output.trail,
        output.layer,
        meeting.output_origin.fields,
        origin.fields,
        labels_are_recoded=origin.copy_of is None,
        loss=meeting.operation,
        family=family,
        link=output.link,
        ignore_index=meeting.ignore_index,
    )
    return Sighting(route, output.tensor, meeting.labels)


def _by_own_loss(record: StepRecorder, meetings: list[Meeting]) -> Sighting | None:
    meetings = [m for m in meetings if m.output.layer in record.ends and m.label_origin.fields - record.consumed]
    if not meetings:
        return None
    meetings = [meeting for meeting in meetings if meeting.output.layer == meetings[0].output.layer]
    first = meetings[0].output_origin
    output, inputs = first.logits or first.scores or meetings[0].output, first.fields & record.consumed
    for meeting in meetings:
        labels = meeting.labels if meeting.label_origin.classes is None else meeting.label_origin.classes
        if meeting.picks_class and _could_be_labels(output.tensor, labels):
            origin = record.origin(labels)
            return _sighting(output, inputs, origin.fields, labels, recoded=origin.copy_of is None)

    fields = dict.fromkeys(path for meeting in meetings for path in meeting.label_origin.fields - record.consumed)
    subtracts = meetings[0].operation == "sub" and meetings[0].labels.is_floating_point() and not output.link
    family = "regression" if subtracts else None
    path = _only_label_field(record, output, fields, family)
    if path is None:
        return None
    uses = [meeting for meeting in meetings if path in meeting.label_origin.fields]
    if not any(_rises_with(use.labels, record.fields[path]) for use in uses):
        raise TCAVError(
            f"The step recodes {describe(path)} for a loss of its own, so the labels are unclear. {ADAPTER_HINT}"
        )
    return _sighting(output, inputs, {path}, record.fields[path], family=family)


def _by_last_layer(record: StepRecorder, ends: list[tuple[Output, Origin]]) -> Sighting:
    if not ends:
        raise TCAVError(f"Found no labels for that `head` in the step. {ADAPTER_HINT}")
    *others, (output, origin) = ends
    # A wider output that nothing reads is an embedding, such as BERT's pooled one.
    rivals = [other.layer for other, _ in others if other.tensor.numel() <= output.tensor.numel()]
    if rivals:
        raise TCAVError(
            f"The step computes no loss, and the model has several outputs: {[*rivals, output.layer]}. "
            "Name the one to score with `head=`."
        )
    unread = [path for path in record.fields if path not in record.consumed]
    customary = [path for path in unread if path == (1,) or (len(path) == 1 and path[0] in LABEL_KEYS)]
    path = _only_label_field(record, output, customary) or _only_label_field(record, output, unread)
    path = path or next(iter(customary), None)  # These cannot be its labels, and the task will say why.
    return _sighting(output, origin.fields, {path} if path else set(), record.fields[path] if path else None)


def _sighting(
    output: Output,
    inputs: frozenset[FieldPath],
    label_fields: Iterable[FieldPath],
    labels: Tensor | None,
    *,
    recoded: bool = False,
    family: str | None = None,
) -> Sighting:
    family = family or ("softmax" if output.link == "softmax" else None)
    route = Route(output.trail, output.layer, inputs, frozenset(label_fields), recoded, None, family, output.link)
    return Sighting(route, output.tensor, labels)


def _only_label_field(
    record: StepRecorder, output: Output, paths: Iterable[FieldPath], family: str | None = None
) -> FieldPath | None:
    possible = [path for path in paths if _could_be_labels(output.tensor, record.fields[path], family)]
    possible = [path for path in possible if path and path[-1] in LABEL_KEYS] or possible
    if len(possible) > 1:
        raise TCAVError(f"Any of {', '.join(map(describe, possible))} could be the labels. {ADAPTER_HINT}")
    return possible[0] if possible else None


def _could_be_labels(outputs: Tensor, labels: Tensor, family: str | None = None) -> bool:
    if has_row_per_example(outputs):
        return task.could_be_labels(outputs, labels, family)
    return Segmentation.of(outputs, labels, family) is not None


def _rises_with(recoded: Tensor, field: Tensor) -> bool:
    """Whether `recoded` orders the examples as `field` does, as `2 * y - 1` does and `1 - y` does not."""
    if recoded.numel() != field.numel():
        return False
    steps = recoded.flatten().double()[field.flatten().double().argsort()].diff()
    return not bool((steps < 0).any())
