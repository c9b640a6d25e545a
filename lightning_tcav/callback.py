"""TCAV at every validation of a Lightning Trainer."""

import re
from collections.abc import Mapping, Sequence
from typing import TypeGuard, cast

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.utilities import rank_zero_info
from typing_extensions import Unpack

from lightning_tcav.compat.lightning import is_spawned, overrides
from lightning_tcav.data.concept import Concepts
from lightning_tcav.data.fields import Batch
from lightning_tcav.engine.options import OptionKeywords, Options, whole_number
from lightning_tcav.errors import TCAVError
from lightning_tcav.model.hooks import find_sites
from lightning_tcav.results.result import TCAVResult
from lightning_tcav.training import trainer as lightning
from lightning_tcav.training.archive import Archive
from lightning_tcav.training.base import AnyTrainersCallback
from lightning_tcav.training.planner import Planner
from lightning_tcav.training.resuming import closest_key
from lightning_tcav.training.session import Session
from lightning_tcav.training.survival import surviving
from lightning_tcav.training.tags import kinds_to_log


class TCAVCallback(AnyTrainersCallback):
    """Scores concepts at each validation of `fit`, and in `validate` and `test`, without changing the run.

    ```python
    callback = TCAVCallback(concepts={"striped": "concepts/striped"})
    Trainer(callbacks=[callback]).fit(module, train_loader, val_loader)
    print(callback.result)
    ```

    The loggers get the findings as pictures, `tcav_reliance/{concept}/{target}`, and the TCAV scores as
    `tcav/{concept}/{layer}/{target}`. Those of `validate` and `test` start with `tcav_validate` and `tcav_test`.

    Args:
        concepts: See `Options`.
        every_n_epochs: In `fit`, skip the validations of other epochs.
        dataloader_idx: Which validation or test loader to score. Add a callback for each one wanted.
        name: The prefix of the logged tags. A second callback of the same name logs as `tcav2`.
        tags: More to send to the loggers: `"all"`, or kinds such as `["effect", "cav_accuracy", "heat_maps"]`.
        options: See `Options`.
    """

    def __init__(
        self,
        concepts: Concepts,
        *,
        every_n_epochs: int = 1,
        dataloader_idx: int = 0,
        name: str = "tcav",
        tags: str | Sequence[str] = (),
        **options: Unpack[OptionKeywords],
    ) -> None:
        self.options = Options(concepts=concepts, **options)
        self.every_n_epochs = whole_number("every_n_epochs", every_n_epochs, 1)
        self.dataloader_idx = whole_number("dataloader_idx", dataloader_idx, 0)
        if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
            raise TCAVError(f"`name` {name!r} is a tag's prefix. Use only letters, digits, '_', '.' and '-'.")
        self.name = name
        self._kinds = kinds_to_log(tags)
        self._archive = Archive()
        self._session: Session | None = None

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
        settings: dict[str, object] = {"layer_names": options.layer_names, "targets": options.chosen_targets}
        settings |= {"pooling": options.pooling, "seed": options.seed, "test": options.test}
        settings |= {"concepts": sorted(options.named), "estimator": options.estimator_name}
        settings |= {"head": options.head} if options.head else {}
        return self._generate_state_key(name=self.name, dataloader_idx=self.dataloader_idx, **settings)

    def state_dict(self) -> dict[str, object]:
        with surviving("put its history into this checkpoint"):
            return self._archive.state()
        return {}

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        # Testing the best checkpoint after `fit` must not cut the history back to that epoch.
        if self._session is None or self._session.is_fit or not self._archive.results:
            self._archive.restore(state_dict)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Mapping[str, object]
    ) -> None:
        if self._session:
            self._session.note_checkpoint(checkpoint)
        with surviving("continue the checkpoint's history"):
            saved = cast(Mapping[str, Mapping[str, object]], checkpoint.get("callbacks", {}))
            if key := closest_key(
                self.state_key, saved, [other.state_key for other in lightning.callbacks_of(trainer)]
            ):
                self.load_state_dict(saved[key])
                rank_zero_info("TCAV's concepts differ from the checkpoint's. It continues that history all the same.")

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_session": None}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._session = None
        if stage == "predict":
            return
        if not overrides(pl_module, step := lightning.step_name(trainer)):
            raise TCAVError(
                f"{type(pl_module).__name__} has no `{step}`, so TCAV would never run. Add one; `pass` will do."
            )
        lightning.check_strategy(trainer)
        if not overrides(pl_module, "configure_model"):  # That hook may create the layers later.
            find_sites(pl_module, self.options.layer_names or ())
        _ = self._archive.results  # Collects what an earlier spawned run left, before this one adds to it.
        namesakes = [other for other in lightning.callbacks_of(trainer) if _is_ours(other) and other.name == self.name]
        position = namesakes.index(self)
        prefix = f"{self.name}{position + 1}" if position else self.name
        self._session = Session(Planner(trainer, self.options, self.dataloader_idx), prefix, self._kinds, self._archive)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session:
            self._session.before_training()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Batch, batch_idx: int) -> None:
        if self._session:
            self._session.before_training_step(batch)

    def on_train_batch_end(self, *_: object, **__: object) -> None:
        if self._session:
            self._session.deliver_figures()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_due = (trainer.current_epoch + 1) % self.every_n_epochs == 0 or trainer.sanity_checking
        if self._session and (is_due or not self._session.is_fit):
            self._session.start_validation(_is_ours)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Batch, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._session and self._session.watch and dataloader_idx == self.dataloader_idx:
            self._session.watch.before_step(batch)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: object,
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._session and self._session.watch and dataloader_idx == self.dataloader_idx:
            self._session.watch.after_step()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session:
            self._session.end_validation()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session:
            self._session.write_logs()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._finish(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._session:
            self._session.say_findings()
        self._finish(trainer)

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    def _finish(self, trainer: Trainer) -> None:
        session, self._session = self._session, None
        if session:
            session.close()
            if trainer.local_rank == 0 and is_spawned(trainer):
                with surviving("send its history to the parent process"):
                    self._archive.send_to_parent()


def _is_ours(callback: Callback) -> TypeGuard[TCAVCallback]:
    return isinstance(callback, TCAVCallback)
