"""What the outputs mean: which are the targets, and which examples count for each."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from lightning_tcav.devices import to_device
from lightning_tcav.errors import ADAPTER_HINT, TCAVError, plain_text, suggest

Target = int | str
Targets = Sequence[Target] | Mapping[str, Target]
IGNORED = -100  # torch's own mark for a label that does not count.
# So few distinct labels among so many examples are classes in some coding, and not measurements.
_FEW_VALUES, _MANY_EXAMPLES = 4, 20


@dataclass(frozen=True)
class Task:
    """One of four readings of outputs and labels. Labels are always `(examples, values)`, in floating point.

    | `kind` | Outputs | Labels | A target's examples |
    | --- | --- | --- | --- |
    | multiclass | K logits | an index, or K probabilities | those of its class |
    | binary | 1 logit; class 0 is its negative | 0 or 1 | those of its class |
    | multilabel | K logits | K of 0 or 1 | those with a 1 |
    | regression | K values | measurements, or none | all |
    """

    kind: str
    width: int
    label_width: int
    family: str | None  # What the loss takes the outputs for, if that is known.
    names: tuple[Target, ...]  # Of the targets.
    classes: tuple[int, ...]  # The class or output of each target.
    explicit: bool  # Whether the user chose them.
    is_segmentation: bool = False  # Multi-label, with the three blocks of outputs of `Segmentation.summarise`.

    @classmethod
    def infer(
        cls,
        width: int,
        labels: Tensor,
        family: str | None,
        class_names: Sequence[object] | None,
        targets: Targets | None,
    ) -> "Task":
        kind = _infer_kind(width, labels, family)
        count = 2 if kind == "binary" else width
        names: list[Target] = list(range(count))
        if class_names is not None and len(class_names) == count:
            texts = [plain_text(name) for name in class_names]
            uses = Counter(texts)
            names = [text if uses[text] == 1 else f"{text} ({index})" for index, text in enumerate(texts)]
        chosen: dict[Target, int]
        if isinstance(targets, Mapping):
            chosen = {plain_text(name): _index(target, names) for name, target in targets.items()}
        else:
            indices = range(count) if targets is None else [_index(target, names) for target in targets]
            chosen = {names[index]: index for index in indices}
        if len(set(chosen.values())) < len(chosen):
            raise TCAVError("`targets` gives one class two names. Keep one of them.")
        return cls(kind, width, labels.shape[1], family, tuple(chosen), tuple(chosen.values()), targets is not None)

    @property
    def name(self) -> str:
        return "segmentation" if self.is_segmentation else self.kind

    @property
    def output_width(self) -> int:
        return self.width * (3 if self.is_segmentation else 1)

    def decisive(self, outputs: Tensor) -> Tensor:
        """The outputs that predictions follow from."""
        return outputs[:, self.width : 2 * self.width] if self.is_segmentation else outputs

    @property
    def has_one_class_each(self) -> bool:
        return self.kind in ("multiclass", "binary")

    def settled(self, labels: Tensor) -> "Task":
        """The task given all the labels. It refuses any that do not fit this reading, which came from a sample."""
        if (kind := _infer_kind(self.width, labels, self.family)) != self.kind:
            raise TCAVError(f"The first labels looked like {self.kind}, but all of them like {kind}. {ADAPTER_HINT}")
        # No sample can tell one-hot classes from several labels that seldom come together. Both pick the same examples.
        is_one_hot = kind == "multilabel" and self.family is None and bool((labels.clamp(min=0).sum(1) == 1).all())
        return replace(self, kind="multiclass") if is_one_hot else self

    def check_range(self, labels: Tensor) -> None:
        highest = {"multiclass": self.width - 1 if labels.shape[1] == 1 else 1, "regression": torch.inf}.get(
            self.kind, 1
        )
        if labels.numel() and labels.nan_to_num(0).max() > highest:
            raise TCAVError(f"One is {labels.nan_to_num(0).max():g}, but the highest class is {highest}.")

    def class_of(self, labels: Tensor) -> Tensor:
        """Each example's class, or -1 if it has none. Only for tasks with one class each."""
        if labels.shape[1] > 1:
            highest, index = labels.nan_to_num(0).max(1)
            return index.where(highest > 0, -1)
        values = labels[:, 0].nan_to_num(-1, -1, -1)
        return (values if self.kind == "multiclass" else values > 0.5).long().where(values >= 0, -1)

    def has_label(self, labels: Tensor) -> Tensor:
        if self.kind == "regression":
            return torch.ones(len(labels), dtype=torch.bool)
        return self.class_of(labels) >= 0 if self.has_one_class_each else (labels >= 0).any(1)

    def members(self, labels: Tensor) -> Tensor:
        """`(examples, targets)`: whether each example counts for each target."""
        classes = torch.tensor(self.classes, device=labels.device)
        if self.has_one_class_each:
            return self.class_of(labels)[:, None] == classes
        if self.kind == "multilabel":
            return labels[:, classes] > 0.5
        return torch.ones(len(labels), len(classes), dtype=torch.bool, device=labels.device)

    def memberships(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """`members` as pairs of an example and a target, which stay small with many classes."""
        if not self.has_one_class_each:
            examples, targets = self.members(labels).nonzero().T
            return examples, targets
        class_count = max(self.width, 2)
        target_of = torch.full((class_count + 1,), -1)  # The last entry serves labels that are out of range.
        target_of[list(self.classes)] = torch.arange(len(self.classes))
        targets = target_of[self.class_of(labels).clamp(max=class_count)]
        return (targets >= 0).nonzero()[:, 0], targets[targets >= 0]

    def rounds(self, members: Tensor, fixed: bool) -> list[Tensor]:
        """For each backward pass, the target that each example is differentiated for, or -1.

        With `fixed`, the number of passes does not depend on the batch.
        """
        if self.has_one_class_each:
            present, target = members.max(1)
            return [target.where(present, -1)]
        count = len(self.names) if fixed else int(members.sum(1).max())
        present, target = members.byte().sort(dim=1, descending=True, stable=True)
        return list(target.where(present.bool(), -1)[:, :count].unbind(1))

    def weights(self, target: Tensor) -> Tensor:
        """`(examples, outputs)`: the weights that pick each example's target out of the outputs."""
        classes, counted = to_device(np.array(self.classes), target.device)[target][:, None], (target >= 0)[:, None]
        if self.kind == "binary":
            return (2.0 * classes - 1) * counted
        return ((classes == torch.arange(self.output_width, device=target.device)) & counted).float()

    def margin_weights(self, outputs: Tensor, target: Tensor) -> Tensor:
        """Weights whose sum with the outputs has the gradient of the target's log-odds against all other classes.

        Unlike a logit's, that gradient does not change when one term is added to all the logits.
        """
        own = self.weights(target).to(outputs.device)
        if self.is_segmentation:
            return own.roll(self.width, 1)
        rivals = outputs.detach().float().masked_fill(own != 0, -torch.inf).softmax(1).nan_to_num(0)
        return own - rivals * own.sum(1, keepdim=True)

    def probabilities(self, outputs: Tensor) -> Tensor:
        """`(examples, targets)`. For a regression, the outputs themselves."""
        outputs = self.decisive(outputs.detach()).to(torch.promote_types(outputs.dtype, torch.float32))
        if self.kind == "binary":
            outputs = torch.cat([-outputs, outputs], dim=1)
        if self.kind != "regression":
            outputs = outputs.softmax(1) if self.kind == "multiclass" else outputs.sigmoid()
        return outputs[:, list(self.classes)]

    def unlabelled_probabilities(self, outputs: Tensor) -> Tensor:
        """For examples that have no labels, and so no regions if the task is a segmentation."""
        return self.probabilities(outputs.roll(-self.width, 1) if self.is_segmentation else outputs)

    def per_unit(self, probabilities: Tensor) -> np.ndarray | float:
        """What to multiply a change by to get a reliance. A regression's is in standard deviations of its output."""
        return (1 / probabilities.double().std(0)).numpy() if self.kind == "regression" else 1.0

    def halves(self, labels: Tensor) -> Tensor:
        """`(examples, 2, targets)`: whether each example is of the target's class, and whether surely of another."""
        own = self.members(labels)
        if self.kind == "regression":
            return torch.stack([own, ~own], dim=1)
        is_known = self.class_of(labels)[:, None] >= 0 if self.has_one_class_each else labels[:, self.classes] >= 0
        return torch.stack([own, is_known & ~own], dim=1)

    def flips(self, before: Tensor, after: Tensor) -> Tensor:
        """`(examples, targets)`: 1 where the prediction changes. NaN for a regression."""
        if self.kind == "multiclass":
            differs = (before.argmax(1) != after.argmax(1))[:, None]
        else:
            differs = ((self.decisive(before) > 0) != (self.decisive(after) > 0))[
                :, list(self.classes) if self.width > 1 else [0]
            ]
        flips = differs.float().expand(-1, len(self.classes))
        return flips * torch.nan if self.kind == "regression" else flips

    def predicted(self, outputs: Tensor, weights: Tensor) -> Tensor:
        """1 where the model predicts the target that `weights` picks, 0 where not, NaN for regression."""
        if self.kind == "multiclass":
            return weights.gather(1, outputs.argmax(1, keepdim=True))[:, 0]
        positive = ((self.decisive(outputs) * weights[:, : self.width]).sum(1) > 0).float()
        return positive * torch.nan if self.kind == "regression" else positive


def has_row_per_example(outputs: Tensor) -> bool:
    """Whether `outputs` could be one number per example and class, as opposed to a map or a sequence."""
    return 0 < outputs.ndim <= 2 or (outputs.ndim > 2 and outputs.shape[2:].numel() == 1)


def could_be_labels(outputs: Tensor, labels: Tensor, family: str | None = None) -> bool:
    """Whether some task has these outputs and labels."""
    if not outputs.ndim or not labels.ndim or len(labels) != len(outputs):
        return False
    try:
        _infer_kind(outputs[0].numel(), labels.reshape(len(labels), -1).cpu().float(), family)
    except TCAVError:
        return False
    return True


def _infer_kind(width: int, labels: Tensor, family: str | None) -> str:
    if family == "regression" or not labels.shape[1]:
        return "regression"
    values = labels[labels.isfinite() & (labels != IGNORED)].unique()
    signs_only = values.tolist()[:3] == [-1, 1] and family is None
    if signs_only and labels.shape[1] == 1:
        raise TCAVError(f"The labels are -1 and 1, but classes are numbered from 0. {ADAPTER_HINT}")
    if labels.shape[1] == 1 < width and bool((values == values.round()).all()):
        if bool((values >= width).any()):
            raise TCAVError(
                f"A validation label is {int(values.max())}, but the model has {width} outputs. Labels must "
                f"index the outputs, from 0; negative ones are ignored. {ADAPTER_HINT}"
            )
        return "multiclass"
    if labels.shape[1] != width:
        raise TCAVError(
            f"Cannot match labels of {labels.shape[1]} values to {width} outputs per example. {ADAPTER_HINT} "
            "With 'labels': None, every example counts for every output."
        )
    return _kind_for_label_per_output(labels, values[values != -1], family)  # -1 is the usual "unknown".


def _kind_for_label_per_output(labels: Tensor, values: Tensor, family: str | None) -> str:
    width, are_shares = labels.shape[1], bool(((values >= 0) & (values <= 1)).all())
    are_hard = bool(((values == 0) | (values == 1)).all())
    are_soft_classes = not are_hard and bool(((labels.sum(1) - 1).abs() < 1e-2).all())
    if width > 1 and are_shares and (family == "softmax" or (family is None and are_soft_classes)):
        return "multiclass"
    if are_hard or (are_shares and family == "sigmoid"):
        return "binary" if width == 1 else "multilabel"
    if family is not None or (len(values) <= _FEW_VALUES and len(labels) >= _MANY_EXAMPLES):
        shown = ", ".join(f"{value:g}" for value in values[:6].tolist())
        raise TCAVError(
            f"The labels take the values {shown}, but a logit's classes are 0 and 1, with -1 for unknown. "
            f"{ADAPTER_HINT} Recode them there or, for a regression, return 'labels': None."
        )
    return "regression"


def _index(target: Target, names: list[Target]) -> int:
    if isinstance(target, Integral):
        if not 0 <= int(target) < len(names):
            raise TCAVError(f"There is no target {target}: the model's classes run from 0 to {len(names) - 1}.")
        return int(target)
    if target not in names:
        raise TCAVError(f"Unknown target {target!r}. {suggest(target, names)} Or pass targets={{name: index}}.")
    return names.index(target)
