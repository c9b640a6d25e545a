"""Watching one validation, so that no failure of ours ends the run."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial

from pytorch_lightning import Callback
from torch import nn

from lightning_tcav.compat.torch import is_compiled
from lightning_tcav.data.fields import Batch, copy_of
from lightning_tcav.engine.collector import Collector, Delivery
from lightning_tcav.engine.evaluation import evaluate
from lightning_tcav.errors import TCAVError, plain_text
from lightning_tcav.model.interception import Method, intercepting
from lightning_tcav.model.lineage import StepRecorder, Trail
from lightning_tcav.model.readers import StepReader
from lightning_tcav.model.replay import Catcher
from lightning_tcav.results.result import TCAVResult
from lightning_tcav.training import trainer as lightning
from lightning_tcav.training.planner import Planner

log = logging.getLogger("lightning_tcav")


@dataclass(frozen=True)
class Unplannable:
    """Planning failed, and on every rank, so no rank has anything more to do in this validation."""

    reason: str


class ValidationWatch:
    """Lives from the start of a validation to its end.

    Its stage is `None` until the first batch has been through the step, since only then are the weights surely those
    being validated. From then on it is a `Collector`, or `Unplannable`.
    """

    def __init__(self, planner: Planner, is_ours: Callable[[Callback], bool]) -> None:
        self._planner, self._trainer = planner, planner.trainer
        self._stage: Collector | Unplannable | None = None
        self._failures: list[str] = []  # Of this rank alone. The others hear of them at the end.
        self._delivery = Delivery()
        self._whole_validation, self._one_step = ExitStack(), ExitStack()
        # The first thing that Lightning does with a batch, and so our one look at it before the transfer hooks.
        self._whole_validation.enter_context(
            intercepting(self._trainer.precision_plugin, "convert_input", self._receive)
        )
        self._whole_validation.enter_context(lightning.called_first(self._trainer, is_ours))

    def before_step(self, batch: Batch) -> None:
        try:
            if lightning.has_transfer_hooks(self._trainer):
                self._delivery.placed = copy_of(batch)  # Steps pop labels and change them in place.
            module, name = self._trainer.lightning_module, lightning.step_name(self._trainer)
            if trail := self._trail_to_catch():
                self._one_step.enter_context(intercepting(module, name, partial(self._catch, trail)))
            if self._needs_recording():
                self._one_step.enter_context(intercepting(module, name, self._record))
        except Exception as error:
            self._note(error)

    def after_step(self) -> None:
        self._one_step.close()
        delivery, self._delivery = self._delivery, Delivery()
        if isinstance(stage := self._begun(delivery), Collector) and not self._trainer.sanity_checking:
            try:
                stage.add(delivery)
            except Exception as error:
                self._note(error)

    def finish(self) -> TCAVResult:
        """The result of this validation, or a record that it is missing. The same on every rank."""
        self.close()
        trainer, stage = self._trainer, self._begun(Delivery())  # This rank may have had no batch.
        stamp = {"step": trainer.global_step, "epoch": trainer.current_epoch, "stage": lightning.stage_of(trainer)}
        if isinstance(stage, Unplannable):
            return TCAVResult.failed(stage.reason, **stamp)
        try:
            if failure := stage.plan.runtime.ranks.first(next(iter(self._failures), None)):
                return TCAVResult.failed(failure, **stamp)
            with stage.plan.runtime.ranks.together():
                sample = stage.finish()
            return evaluate(self._planner.plan_for(stage.plan, sample), sample, stamp)
        except Exception as error:
            return TCAVResult.failed(self._note(error), **stamp)

    def end_sanity_check(self) -> None:
        self.close()
        self._begun(Delivery())

    def close(self) -> None:
        self._one_step.close()
        self._whole_validation.close()

    def _receive(self, convert: Method, batch: Batch) -> Batch:
        try:
            self._delivery = Delivery(copy_of(batch))
        except Exception as error:
            self._note(error)
        return convert(batch)

    def _record(self, step: Method, batch: Batch, *args: object) -> object:
        with StepRecorder(self._trainer.lightning_module, batch).recording() as self._delivery.record:
            return step(batch, *args)

    def _catch(self, trail: Trail, step: Method, *args: object) -> object:
        with (catcher := Catcher(trail, stops=False)).watching(self._trainer.lightning_module):
            result = step(*args)
        self._delivery.outputs = catcher.found
        return result

    def _needs_recording(self) -> bool:
        plan, is_sanity_check = self._planner.plan, self._trainer.sanity_checking
        if self._planner.options.forward or isinstance(self._stage, Unplannable):
            return False
        if plan and (is_sanity_check or not plan.reading.labels_need_a_pass):
            return False
        return is_sanity_check or not (self._is_compiled or self._has_attention)  # A sanity check logs nothing.

    def _trail_to_catch(self) -> Trail | None:
        plan = self._planner.plan
        if not (plan and plan.needs_all_outputs and isinstance(plan.reader, StepReader)) or self._is_compiled:
            return None
        trail = plan.reader.route.trail
        return None if trail.steps and self._has_attention else trail

    # Watching a step's operations turns off compilation and attention's fast path, which would change the last
    # digits that it logs. For such models we make a pass of our own.
    @cached_property
    def _is_compiled(self) -> bool:
        return is_compiled(self._trainer.lightning_module)

    @cached_property
    def _has_attention(self) -> bool:
        return any(isinstance(part, nn.MultiheadAttention) for part in self._trainer.lightning_module.modules())

    def _begun(self, delivery: Delivery) -> Collector | Unplannable:
        if self._stage is None:
            try:
                plan = self._planner.plan_from(delivery.batch, delivery.record)
                self._stage = Collector(plan, self._planner.data())
            except Exception as error:
                is_training_at_stake = self._trainer.state.fn == "fit" and not self._trainer.sanity_checking
                if isinstance(error, TCAVError) and not is_training_at_stake:
                    raise  # A mistake in the configuration is best known now.
                self._stage = Unplannable(self._note(error))
        return self._stage

    def _note(self, error: Exception) -> str:
        """Keep the error as text, since its traceback would hold tensors."""
        if not self._failures:
            log.exception("TCAV failed at step %d. The run goes on without this result.", self._trainer.global_step)
            self._failures.append(plain_text(f"{type(error).__name__}: {error}"))
        return self._failures[0]
