"""Catching a `validation_step` that preprocesses its batch, which our own forward pass would not."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_tcav.engine.plan import Study
from lightning_tcav.errors import TCAVError
from lightning_tcav.model.calling import ADAPTER_HINT


class StepCheck:
    """Records what enters the model's first weighted layer, from construction until `close`."""

    def __init__(self, study: Study) -> None:
        self._study, self._seen = study, list[Tensor]()
        self._hook = study.survey.entrance.register_forward_pre_hook(self._record)

    def _record(self, _module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if inputs and isinstance(inputs[0], Tensor):
            self._seen.append(inputs[0].detach().clone().float())

    def verify(self, batch: Any) -> None:
        """Once the user's step has run on `batch`, compare what it fed the model with what we would."""
        theirs, self._seen = self._seen, []
        with self._study.isolation()():
            self._study.probe.run(batch)
        for ours in self._seen[:1]:
            alike = [seen for seen in theirs if seen.shape == ours.shape]
            # Half precision and the memory layout may round differently.
            if alike and all(torch.dist(seen, ours) > 0.02 * ours.norm() for seen in alike):
                raise TCAVError(
                    "The validation step changes the batch before calling the model, so TCAV would score other "
                    f"inputs than it does. Move that into `forward` or `on_after_batch_transfer`. Or: {ADAPTER_HINT}"
                )

    def close(self) -> None:
        self._hook.remove()
