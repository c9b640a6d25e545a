"""Driving evaluations from a Trainer's hooks, so that no failure of ours ends a training run."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_tcav.data.batches import map_tensors
from lightning_tcav.data.validation import ValidationData
from lightning_tcav.engine.evaluation import Evaluation
from lightning_tcav.engine.options import Options
from lightning_tcav.engine.plan import Study
from lightning_tcav.errors import TCAVError
from lightning_tcav.results.result import TCAVResult
from lightning_tcav.stats import status
from lightning_tcav.training import trainer as lightning
from lightning_tcav.training.step_check import StepCheck

log = logging.getLogger("lightning_tcav")


class Watcher:
    """The state of one `fit`, `validate` or `test` call."""

    def __init__(self, trainer: Any, options: Options, dataloader_idx: int) -> None:
        self._trainer, self._options, self._dataloader_idx = trainer, options, dataloader_idx
        self.study: Study | None = None
        self._evaluation: Evaluation | None = None
        self._step_check: StepCheck | None = None
        self._step_is_checked = options.forward is not None
        self._failure: Exception | None = None
        self._batch: Any = None
        self._has_begun = False
        self._announced = False
        self._training_has_begun = False

    def before_training(self) -> None:
        """Without a sanity check, this is the last chance to fail before an epoch has been spent."""
        if self.study is None and self._trainer.limit_val_batches:
            with lightning.as_if_validating(self._trainer):
                self._prepare()
        self._training_has_begun = True

    def before_validation(self) -> None:
        self._failure = None
        with self._guarded():
            self._prepare()
        self._has_begun = self._failure is not None  # That failure was every rank's, so none goes on.

    def before_batch(self, batch: Any) -> None:
        self._batch = batch
        with self._guarded():
            self._batch = map_tensors(batch, Tensor.clone)  # Steps pop labels and normalise in place.
            if self.study and not self._step_is_checked and not lightning.is_compiled(self.study.model):
                self._step_check = StepCheck(self.study)

    def after_batch(self) -> None:
        batch, self._batch = self._batch, None
        if self._step_check:
            with self._guarded(), closing(self._step_check) as check:
                self._step_check = None
                check.verify(batch)
                self._step_is_checked = True
        self._begin()
        # A sharded model's passes are collectives, so a rank that has failed must still make them.
        if self._evaluation and (self._failure is None or self._evaluation.study.sharded):
            with self._guarded():
                self._evaluation.update(batch)

    def finish(self) -> TCAVResult:
        """The result of this validation, or a record that it is missing. The same on every rank."""
        trainer = self._trainer
        context = {
            "step": trainer.global_step,
            "epoch": trainer.current_epoch,
            "stage": trainer.state.fn.value,
        }
        result = None
        self._begin()  # This rank may have had no batch.
        with self._guarded():
            if self._evaluation:
                result = self._evaluation.compute(self._failure, **context)
        self._evaluation = None
        failure, self._failure = self._failure, None
        if result is None:
            return TCAVResult.failed(str(failure), **context)
        states = result.tables["scores"]["status"]
        broken = int(states.isin([status.NON_FINITE_ACTIVATIONS, status.NON_FINITE_GRADIENTS]).sum())
        if broken and trainer.is_global_zero:
            log.error("TCAV met non-finite values at step %d: %d rows have no score.", trainer.global_step, broken)
        return result

    def close(self) -> None:
        if self._step_check:
            self._step_check.close()
        self.study = self._evaluation = self._batch = None

    def _prepare(self) -> None:
        trainer = self._trainer
        model, loader = trainer.lightning_module, lightning.loader_of(trainer, self._dataloader_idx)
        if self.study and self.study.data.loader is loader:
            return
        self.study = None
        if any(map(is_lazy, (*model.parameters(), *model.buffers()))):
            return  # Our pass would initialise them, and from our seed. Wait for the user's first.
        runtime = lightning.runtime_of(trainer, self._dataloader_idx)
        data = ValidationData(loader, runtime.ranks, lightning.batch_limit(trainer))
        self.study = study = Study(model, data, self._options, runtime)
        if not self._announced and trainer.is_global_zero:
            layers = ", ".join(f"{name} ({layer.pooling})" for name, layer in study.probe.layers.items())
            print(f"TCAV watches {layers} on loader {self._dataloader_idx}, reading the output as {study.task.kind}.")
        self._announced = True

    def _begin(self) -> None:
        """Fit the CAVs. Only after the first step are weights (EMA) and buffers (DDP) those being validated."""
        if self._has_begun:
            return
        self._has_begun = True
        with self._guarded():
            if self.study is None:
                self._prepare()
            if self.study and not self._trainer.sanity_checking:
                self._evaluation = Evaluation(self.study)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # With no training at stake, a mistake in the configuration should stop the run.
            if not self._training_has_begun and (self._trainer.sanity_checking or isinstance(error, TCAVError)):
                raise
            if self._failure is None:
                log.exception("TCAV failed at step %d. The run goes on without this result.", self._trainer.global_step)
                self._failure = RuntimeError(f"{type(error).__name__}: {error}")  # A traceback would hold tensors.
