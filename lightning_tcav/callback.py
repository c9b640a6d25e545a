"""TCAV at every validation of a Lightning Trainer."""

import logging
import re
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from pytorch_lightning import Callback

from lightning_tcav.engine.options import Options, whole_number
from lightning_tcav.engine.runtime import overrides
from lightning_tcav.errors import TCAVError
from lightning_tcav.model.calling import check_callable
from lightning_tcav.model.hooks import find_sites
from lightning_tcav.results.result import TCAVResult
from lightning_tcav.training import tags
from lightning_tcav.training import trainer as lightning
from lightning_tcav.training.archive import Archive
from lightning_tcav.training.dashboard import Dashboard
from lightning_tcav.training.monitors import Monitors
from lightning_tcav.training.watcher import Watcher

log = logging.getLogger("lightning_tcav")

if TYPE_CHECKING or not find_spec("lightning"):
    _Base = Callback
else:  # The two packages are separate class trees, and each Trainer accepts only its own.
    _Base = type("_Base", (Callback, import_module("lightning.pytorch").Callback), {})


class TCAVCallback(_Base):
    """Scores concepts at each validation of `fit`, and in `validate` and `test`, without changing the run.

    ```python
    callback = TCAVCallback(concepts={"striped": "concepts/striped"})
    Trainer(callbacks=[callback]).fit(module, train_loader, val_loader)
    print(callback.result)
    ```

    Scores are logged as `tcav/{concept}/{layer}/{target}`, and can be monitored.

    Args:
        concepts: See `Options`.
        every_n_epochs: In `fit`, skip the validations of other epochs.
        dataloader_idx: Which validation or test loader to score. Add a callback for each one wanted.
        name: The prefix of the logged tags. A second callback of the same name logs as `tcav2`.
        options: See `Options`.
    """

    def __init__(
        self,
        concepts: Any,
        *,
        every_n_epochs: int = 1,
        dataloader_idx: int = 0,
        name: str = "tcav",
        **options: Any,
    ) -> None:
        self.options = Options(concepts=concepts, **options)
        self.every_n_epochs = whole_number("every_n_epochs", every_n_epochs, 1)
        self.dataloader_idx = whole_number("dataloader_idx", dataloader_idx, 0)
        if not re.fullmatch(r"[\w.-]+", name):
            raise TCAVError(f"`name` {name!r} is a tag's prefix. Use only letters, digits, '_', '.' and '-'.")
        self.name = name
        self._archive = Archive()
        self._run: _Run | None = None

    @property
    def history(self) -> list[TCAVResult]:
        """A result for each validation that was due, oldest first. It continues across a resume."""
        return list(self._archive.results)

    @property
    def result(self) -> TCAVResult | None:
        """The latest result, or `None` before the first."""
        return next(reversed(self._archive.results), None)

    @property
    def state_key(self) -> str:
        options = self.options
        settings = {name: getattr(options, name) for name in ("layer_names", "targets", "pooling", "seed", "test")}
        settings |= {"concepts": sorted(options.named), "estimator": options.estimator_name}
        return self._generate_state_key(name=self.name, dataloader_idx=self.dataloader_idx, **settings)

    def state_dict(self) -> dict[str, Any]:
        return self._archive.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Testing the best checkpoint after `fit` must not cut the history back to that epoch.
        if self._run is None or self._run.is_fit or not self._archive.results:
            self._archive.restore(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_run": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._run = None
        if stage == "predict":
            return
        step = "test_step" if stage == "test" else "validation_step"
        if not overrides(pl_module, step):
            raise TCAVError(
                f"{type(pl_module).__name__} has no `{step}`, so TCAV would never run. Add one; `pass` will do."
            )
        check_callable(pl_module, self.options.forward)
        lightning.check_strategy(trainer)
        if not overrides(pl_module, "configure_model"):  # That hook may create the layers later.
            find_sites(pl_module, self.options.layer_names or ())
        _ = self._archive.results  # Collects what an earlier spawned run left, before this one adds to it.
        namesakes = [
            other for other in trainer.callbacks if isinstance(other, TCAVCallback) and other.name == self.name
        ]
        position = namesakes.index(self)
        self._run = _Run(trainer, self, f"{self.name}{position + 1}" if position else self.name)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.watcher.before_training()
            self._run.check_monitors()
            self._run.monitors.publish({})

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self._run:
            self._run.dashboard.deliver()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if run := self._due(trainer):
            run.watcher.before_validation()

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if dataloader_idx == self.dataloader_idx and (run := self._due(trainer)):
            run.watcher.before_batch(batch)

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if dataloader_idx == self.dataloader_idx and (run := self._due(trainer)):
            run.watcher.after_batch()

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run is None or trainer.sanity_checking:
            return
        if self._due(trainer):
            self._archive.append(self._run.watcher.finish())
            self._run.publish(self._archive.results[-1])
        else:
            self._run.monitors.publish({})

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking and trainer.is_global_zero and (run := self._due(trainer)):
            try:
                run.dashboard.record(self._archive.results, run.unlogged, lightning.logging_step(trainer))
            except Exception:
                log.exception("TCAV could not log its result. It is still in `callback.history`.")

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._run:
            self._run.monitors.unpause_in(checkpoint)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._finish(trainer)

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    def _due(self, trainer: Any) -> "_Run | None":
        skipped = (trainer.current_epoch + 1) % self.every_n_epochs and not trainer.sanity_checking
        return None if self._run and self._run.is_fit and skipped else self._run

    def _finish(self, trainer: Any) -> None:
        run, self._run = self._run, None
        if run:
            run.close()
            if trainer.local_rank == 0 and lightning.is_spawned(trainer):
                self._archive.send_to_parent()


class _Run:
    """The parts that live for one `fit`, `validate` or `test` call."""

    def __init__(self, trainer: Any, callback: TCAVCallback, prefix: str) -> None:
        self.is_fit = trainer.state.fn == "fit"
        self.watcher = Watcher(trainer, callback.options, callback.dataloader_idx)
        self.monitors = Monitors(trainer, prefix)
        self.dashboard = Dashboard(trainer.loggers, prefix)
        self.unlogged: dict[str, float] = {}
        self._prefix = prefix

    def check_monitors(self) -> None:
        if study := self.watcher.study:
            names = [design.name for design in study.designs]
            tags.check_monitored(self.monitors.watched, self._prefix, names, study.probe.layers, study.task.names)

    def publish(self, result: TCAVResult) -> None:
        values = tags.scalars(result, self._prefix, self.monitors.watched)
        logged = self.monitors.publish(values)
        self.unlogged = {tag: value for tag, value in values.items() if value == value and tag not in logged}

    def close(self) -> None:
        self.watcher.close()
        self.monitors.resume()
        self.dashboard.close()
