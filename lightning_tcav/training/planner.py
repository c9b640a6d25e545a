"""Keeping one Trainer session's plan: making it as early as possible, and again when the data changes."""

from contextlib import suppress

import numpy as np
from pytorch_lightning import Trainer
from pytorch_lightning.utilities import rank_zero_info
from torch.nn.parameter import is_lazy

from lightning_tcav.data import loaders
from lightning_tcav.data.fields import Batch
from lightning_tcav.data.validation import ValidationData
from lightning_tcav.engine.collector import ValidationSample
from lightning_tcav.engine.options import Options
from lightning_tcav.engine.plan import EvaluationPlan
from lightning_tcav.engine.planning import build_plan, check_step, replan
from lightning_tcav.errors import CallFailedError, TCAVError
from lightning_tcav.model.lineage import StepRecorder
from lightning_tcav.training import trainer as lightning


class Planner:
    """Its methods are collectives. `plan` is `None` until the first of them has succeeded."""

    def __init__(self, trainer: Trainer, options: Options, dataloader_idx: int) -> None:
        self.trainer, self.options, self.dataloader_idx = trainer, options, dataloader_idx
        self.plan: EvaluationPlan | None = None
        self._has_checked_step = False

    def data(self) -> ValidationData:
        return lightning.validation_data(lightning.loaders_of(self.trainer), self.dataloader_idx)

    def plan_before_training(self) -> None:
        """Without a sanity check, this is the last chance to fail before an epoch has been spent."""
        if self._may_look_ahead():
            # If the call fails, the step needs what only a real validation sets up, so wait for the first.
            with lightning.as_if_validating(self.trainer), suppress(CallFailedError):
                if loaders.is_indexed(self.data().loader):  # Reading a stream ahead of time might use it up.
                    self.plan_from(None, None)

    def check_step_once(self, training_batch: Batch) -> None:
        """Where no plan could be made before training, a training batch stands in for a validation batch."""
        if self._has_checked_step or not self._may_look_ahead():
            return
        self._has_checked_step, trainer = True, self.trainer
        self.plan_before_training()  # Lazy modules have weights by now.
        if self.plan or trainer.ckpt_path:  # A resumed run may skip the sanity check that it has passed before.
            return
        with lightning.as_if_validating(trainer):
            runtime = lightning.runtime_of(trainer, lightning.loaders_of(trainer), self.dataloader_idx)
            try:
                check_step(trainer.lightning_module, self.options, runtime, training_batch)
            except TCAVError as error:
                raise TCAVError(
                    f"{error} The validation step was tried on a training batch. If validation batches differ "
                    "from those, set num_sanity_val_steps=1 to have it tried on one of them."
                ) from error

    def plan_from(self, batch: Batch | None, record: StepRecorder | None) -> EvaluationPlan:
        """The plan, made from a validation's first batch and the recording of its step if there is none yet."""
        if self.plan is None:
            trainer, offered = self.trainer, lightning.loaders_of(self.trainer)
            data = lightning.validation_data(offered, self.dataloader_idx)
            runtime = lightning.runtime_of(trainer, offered, self.dataloader_idx)
            self.plan = plan = build_plan(trainer.lightning_module, self.options, runtime, data, batch, record)
            layers = ", ".join(f"{name} ({layer.pooling})" for name, layer in plan.spec.layers.items())
            rank_zero_info(
                f"TCAV watches {layers} on loader {self.dataloader_idx}. "
                f"It reads {plan.reading.description}: a {plan.task.name} task."
            )
        return self.plan

    def plan_for(self, plan: EvaluationPlan, sample: ValidationSample) -> EvaluationPlan:
        """`plan`, or a new one if none of the examples that it was made on is among those just validated."""
        known = plan.sample_hashes[plan.sample_hashes != 0]  # A blank input has the hash 0 at any size.
        if np.isin(known, sample.lines.hashes.numpy()).any():
            return plan
        self.plan = replan(plan, sample.data, next((chunk.batch for chunk in sample.store), None))
        return self.plan

    def _may_look_ahead(self) -> bool:
        if self.plan or not self.trainer.limit_val_batches:
            return False
        model = self.trainer.lightning_module  # Our pass would initialise lazy modules, and from our seed.
        return not any(map(is_lazy, (*model.parameters(), *model.buffers())))
