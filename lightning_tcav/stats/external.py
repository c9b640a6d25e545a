"""Fitting CAVs with one of Captum's classifiers in place of our estimators."""

import copy
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

# Takes activations and a row of signed weights; returns a vector that points to the concept's side.
Classifier = Callable[[Tensor, Tensor], Tensor]
_MAX_REPEATS = 16


class CaptumClassifier(Protocol):
    def train_and_eval(self, dataloader: DataLoader[tuple[Tensor, Tensor]]) -> object: ...

    def weights(self) -> Tensor: ...

    def classes(self) -> Sequence[int]: ...


def as_estimator(classifier: str | CaptumClassifier) -> str | Classifier:
    """The `estimator` option in the form that an evaluation fits with."""
    if isinstance(classifier, str):
        return classifier
    if type(classifier).__module__ == "lightning_tcav.captum":  # One of ours, which is faster in batches.
        return str(vars(classifier)["estimator"])

    def fit(activations: Tensor, weights: Tensor) -> Tensor:
        # Classifiers take no weights, so a bootstrap's repeats are spelled out.
        sides = [(sign * weights).clamp(min=0) for sign in (1, -1)]
        units = [side[side > 0].min().clamp(min=side.max() / _MAX_REPEATS) for side in sides]
        counts = [(side / unit).round().long() for side, unit in zip(sides, units, strict=True)]
        rows = torch.cat([torch.repeat_interleave(count) for count in counts])
        examples = TensorDataset(activations[rows], (weights[rows] > 0).long())
        fresh = copy.deepcopy(classifier)  # One that starts from its last solution would leak across draws.
        with torch.enable_grad():
            fresh.train_and_eval(DataLoader([examples.tensors], batch_size=None))  # type: ignore[arg-type]
        vectors, classes = (
            torch.as_tensor(fresh.weights()).detach(),
            [int(label) for label in fresh.classes()],
        )
        if len(vectors) == 1:  # scikit-learn's convention: one row, pointing to the second class.
            return vectors[0] if classes[1] == 1 else -vectors[0]
        return vectors[classes.index(1)]

    return fit
