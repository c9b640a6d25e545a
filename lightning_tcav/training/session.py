"""One call of `fit`, `validate` or `test`: its plan, its current validation, and where the results go."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from pytorch_lightning import Callback
from pytorch_lightning.utilities import rank_zero_info

from lightning_tcav.compat.lightning import logging_step
from lightning_tcav.data.concept import row_names
from lightning_tcav.data.fields import Batch
from lightning_tcav.engine.checkpoint_files import counters
from lightning_tcav.errors import TCAVError
from lightning_tcav.results import display
from lightning_tcav.results.result import TCAVResult
from lightning_tcav.stats import status
from lightning_tcav.training import tags
from lightning_tcav.training.archive import Archive
from lightning_tcav.training.dashboard import Dashboard
from lightning_tcav.training.monitors import Monitors
from lightning_tcav.training.planner import Planner
from lightning_tcav.training.survival import surviving
from lightning_tcav.training.trainer import stage_of
from lightning_tcav.training.validation import ValidationWatch

log = logging.getLogger("lightning_tcav")


class Session:
    def __init__(self, planner: Planner, prefix: str, kinds: Collection[str], archive: Archive) -> None:
        trainer = planner.trainer
        self.is_fit = trainer.state.fn == "fit"
        self.watch: ValidationWatch | None = None  # Set during a validation that is due.
        self._trainer, self._archive = trainer, archive
        self._logged_prefix = tags.stage_prefix(prefix, stage_of(trainer))
        # `validate` measures what `fit` monitors, so it returns the same tags. Test scores must not pass for those.
        self._prefix = self._logged_prefix if stage_of(trainer) == "test" else prefix
        self._loaded: dict[str, int] = {}  # The step and epoch of the checkpoint being evaluated.
        self._planner, self._kinds, self._has_measured = planner, kinds, False
        self._monitors = Monitors(trainer, self._prefix)
        self._dashboard = Dashboard(trainer.loggers, self._logged_prefix, kinds)
        self._unlogged: dict[str, float] | None = None  # The latest scalars, until the loggers have had them.

    def note_checkpoint(self, checkpoint: Mapping[str, object]) -> None:
        """Outside `fit`, Lightning loads a checkpoint's weights but leaves its own counters as they were."""
        if not self.is_fit:
            self._loaded = {name: value for name, value in counters(checkpoint).items() if value is not None}

    def before_training(self) -> None:
        with surviving("prepare before training", except_for=TCAVError):
            self._planner.plan_before_training()
            if plan := self._planner.plan:
                concepts = plan.options.named
                known = {"concept": row_names(concepts), "layer": plan.spec.layers, "target": plan.task.names}
                columns = [name for name, concept in concepts.items() if concept.column is not None]
                tags.check_monitored(self._monitors.watched, self._prefix, known, columns)
            self._monitors.publish({})

    def before_training_step(self, batch: Batch) -> None:
        with surviving("check the validation step", except_for=TCAVError):
            self._planner.check_step_once(batch)

    def start_validation(self, is_ours: Callable[[Callback], bool]) -> None:
        self.watch = ValidationWatch(self._planner, is_ours)

    def end_validation(self) -> None:
        """Hand the result, or the lack of one, to the monitors. They read it before the loggers do."""
        watch, self.watch = self.watch, None
        if self._trainer.sanity_checking:
            if watch:
                watch.end_sanity_check()
            return
        result = watch.finish() if watch else None
        with surviving("publish its result"):
            values: dict[str, float] = {}
            if result:
                self._archive.append(replace(result, provenance={**result.provenance, **self._loaded}))
                self._report_non_finite(result)
                values = tags.scalars(self._archive.results[-1], self._prefix, self._monitors.watched)
                logged = tags.for_loggers(values, self._prefix, self._kinds, self._monitors.watched)
                self._unlogged = {self._logged_prefix + tag.removeprefix(self._prefix): logged[tag] for tag in logged}
                self._has_measured = True
            self._monitors.publish(values)

    def write_logs(self) -> None:
        scalars, self._unlogged = self._unlogged, None
        if scalars is not None and self._trainer.is_global_zero:
            with surviving("log its result, which is still in `callback.history`"):
                step = self._loaded.get("step", logging_step(self._trainer))
                self._dashboard.record(self._archive.results, scalars, step)

    def deliver_figures(self) -> None:
        self._dashboard.deliver()

    def say_findings(self) -> None:
        if self._has_measured:
            with surviving("put its findings into words"):
                rank_zero_info(display.closing_words(self._archive.results))

    def close(self) -> None:
        if self.watch:
            self.watch.close()
        self._monitors.resume()
        with surviving("log its last figures"):
            self._dashboard.close()

    def _report_non_finite(self, result: TCAVResult) -> None:
        states = result.tables["scores"]["status"]
        broken = int(states.isin([status.NON_FINITE_ACTIVATIONS, status.NON_FINITE_GRADIENTS]).sum())
        if broken and self._trainer.is_global_zero:
            log.error("TCAV met non-finite values at step %d: %d rows have no score.", result.step, broken)
