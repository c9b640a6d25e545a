"""What the outputs mean: which are the targets, and which examples count for each."""

from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from lightning_tcav.errors import TCAVError, suggest
from lightning_tcav.model.calling import ADAPTER_HINT


class Task:
    """One of four readings of outputs and labels.

    | `kind` | Outputs | Labels | A target's examples |
    | --- | --- | --- | --- |
    | multiclass | K logits | an index | those of its class |
    | binary | 1 logit; class 0 is its negative | 0 or 1 | those of its class |
    | multilabel | K logits | K of 0 or 1 | those with a 1 |
    | regression | K values | anything else, or none | all |
    """

    def __init__(self, outputs: Tensor, labels: Tensor | None, class_names: Sequence[Any] | None, targets: Any) -> None:
        self.width = outputs.shape[1]
        self.kind = _infer_kind(self.width, labels)
        count = 2 if self.kind == "binary" else self.width
        names: list[Any] = list(range(count))
        if class_names is not None and len(class_names) == count:
            uses = Counter(map(str, class_names))
            names = [str(name) if uses[str(name)] == 1 else f"{name} ({i})" for i, name in enumerate(class_names)]
        if isinstance(targets, Mapping):
            chosen = {str(name): _index(target, names) for name, target in targets.items()}
        else:
            indices = range(count) if targets is None else [_index(target, names) for target in targets]
            chosen = {names[index]: index for index in indices}
        if len(set(chosen.values())) < len(chosen):
            raise TCAVError("`targets` gives one class two names. Keep one of them.")
        self.names = list(chosen)
        self.explicit = targets is not None
        self._classes = torch.tensor(list(chosen.values()), device=outputs.device)
        self.classes: list[int] = list(chosen.values())

    def members(self, labels: Any, size: int) -> Tensor:
        """`(examples, targets)`: whether each example counts for each target."""
        if self.kind == "regression":
            return torch.ones(size, len(self.names), dtype=torch.bool, device=self._classes.device)
        labels = torch.as_tensor(labels, device=self._classes.device).reshape(size, -1)
        return labels[:, self._classes] == 1 if self.kind == "multilabel" else labels == self._classes

    def rounds(self, members: Tensor, fixed: bool) -> list[Tensor]:
        """For each backward pass, the target that each example is differentiated for, or -1.

        With `fixed`, the number of passes does not depend on the batch.
        """
        single = self.kind in ("multiclass", "binary")
        if single:
            present, target = members.max(1)
            return [target.where(present, -1)]
        count = len(self.names) if fixed or self.kind == "regression" else int(members.sum(1).max())
        present, target = members.byte().sort(dim=1, descending=True, stable=True)
        return list(target.where(present.bool(), -1)[:, :count].unbind(1))

    def weights(self, target: Tensor) -> Tensor:
        """`(examples, outputs)`: the weights that pick each example's target out of the outputs."""
        classes, counted = self._classes[target][:, None], (target >= 0)[:, None]
        if self.kind == "binary":
            return (2.0 * classes - 1) * counted
        return ((classes == torch.arange(self.width, device=target.device)) & counted).float()

    def predicted(self, outputs: Tensor, weights: Tensor) -> Tensor:
        """1 where the model predicts the target that `weights` picks, 0 where not, NaN for regression."""
        if self.kind == "multiclass":
            return weights.gather(1, outputs.argmax(1, keepdim=True))[:, 0]
        positive = ((outputs * weights).sum(1) > 0).float()
        return positive * torch.nan if self.kind == "regression" else positive


def _infer_kind(width: int, labels: Tensor | None) -> str:
    if labels is None:
        return "regression"
    labels = labels.reshape(len(labels), -1).cpu().double()
    values = labels[labels.isfinite() & (labels != -100)]  # -100 is torch's "ignore this label".
    if labels.shape[1] == width:
        if width == 1 and set(values.tolist()) == {-1, 1}:
            raise TCAVError(f"The labels are -1 and 1, but a single logit's classes are 0 and 1. {ADAPTER_HINT}")
        if not set(values.tolist()) <= ({0, 1} if width == 1 else {-1, 0, 1}):
            return "regression"
        return "binary" if width == 1 else "multilabel"
    if labels.shape[1] == 1 and bool((values == values.round()).all()):
        if bool((values >= width).any()):
            raise TCAVError(
                f"A validation label is {int(values.max())}, but the model has {width} outputs. Labels must "
                f"index the outputs, from 0; negative ones are ignored. {ADAPTER_HINT}"
            )
        return "multiclass"
    raise TCAVError(
        f"Cannot match labels of {labels.shape[1]} values to {width} outputs per example. {ADAPTER_HINT} "
        "With 'labels': None, every example counts for every output."
    )


def _index(target: Any, names: list[Any]) -> int:
    if isinstance(target, Integral):
        if not 0 <= int(target) < len(names):
            raise TCAVError(f"There is no target {target}: the model's classes run from 0 to {len(names) - 1}.")
        return int(target)
    if target not in names:
        raise TCAVError(f"Unknown target {target!r}. {suggest(target, names)} Or pass targets={{name: index}}.")
    return names.index(target)
