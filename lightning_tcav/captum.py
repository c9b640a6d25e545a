"""The bridge to Captum, in both directions."""

import torch
from captum.concept import Classifier
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_tcav.devices import work_device
from lightning_tcav.engine.options import ESTIMATORS
from lightning_tcav.errors import TCAVError, suggest
from lightning_tcav.stats import estimators
from lightning_tcav.stats.activations import ActivationMatrix
from lightning_tcav.stats.resampling import FOLDS


class CAVClassifier(Classifier):
    """One of our estimators, for use inside Captum.

    ```python
    captum.concept.TCAV(model, layers, classifier=CAVClassifier("logistic"))
    ```

    It is deterministic, fits on all the examples and returns unit CAVs, so Captum's `magnitude` is our
    `sensitivity`. With more than two concepts in a set, each is fitted against the rest.

    Args:
        estimator: `"mean"`, `"ridge"`, `"logistic"` or `"svm"`.
    """

    def __init__(self, estimator: str = "mean") -> None:
        if estimator not in ESTIMATORS:
            raise TCAVError(f"Unknown estimator {estimator!r}. {suggest(estimator, ESTIMATORS)}")
        self.estimator = estimator

    def train_and_eval(self, dataloader: DataLoader[tuple[Tensor, Tensor]], **kwargs: object) -> dict[str, Tensor]:
        """Fit the CAVs, and return their cross-validated balanced accuracy as `accs`."""
        inputs, labels = (torch.cat(column).detach() for column in zip(*dataloader, strict=True))
        device, inputs = inputs.device, inputs.to(work_device(inputs.device))
        inputs = inputs.flatten(1).to(torch.promote_types(inputs.dtype, torch.float32))
        classes = labels.unique()
        self._classes: list[int] = classes.tolist()
        member = (labels == classes[:, None]).to(inputs.device)
        fold = ((member.cumsum(1) * member).sum(0) - 1) % FOLDS
        used = fold != torch.arange(-1, FOLDS, device=fold.device)[:, None, None]  # All, then each fold left out.
        sides = [(side & used).double() for side in (member, ~member)]
        weights = (sides[0] / sides[0].sum(-1, True).clamp(min=1) - sides[1] / sides[1].sum(-1, True).clamp(min=1)) / 2

        everyone = range(len(inputs))
        matrix = ActivationMatrix(inputs, [everyone], everyone)
        if matrix.broken:
            raise TCAVError("Some activations are not finite, so there is no CAV. Check the model and the examples.")
        kernel = matrix.kernel([everyone])
        coefficients, bias = estimators.fit(self.estimator, kernel, weights)
        self._weights = torch.nn.functional.normalize(matrix.combine([everyone], coefficients[0]), eps=1e-30).to(device)
        decisions = estimators.decide(kernel.apply(coefficients), bias, weights)
        return {"accs": estimators.balanced_accuracy(decisions, weights[0] * ~used / len(classes)).float()}

    def weights(self) -> Tensor:
        """A unit CAV for each of `classes()`."""
        return self._weights

    def classes(self) -> list[int]:
        """The concepts' ids."""
        return self._classes
