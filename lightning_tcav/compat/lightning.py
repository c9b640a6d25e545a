"""The private corners of Lightning that we depend on, and tests that hold for both of its class trees."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lightning_utilities.core.overrides import is_overridden

if TYPE_CHECKING:
    from pytorch_lightning import Trainer
    from pytorch_lightning.loggers import Logger
    from torch.utils.data import DistributedSampler


def inherits(value: object, *names: str) -> bool:
    """`isinstance` by name, which holds for both `pytorch_lightning` and `lightning.pytorch`."""
    return any(base.__name__ in names for base in type(value).__mro__)


def overrides(owner: object, hook: str) -> bool:
    """Whether `owner` has its own version of one of Lightning's hooks."""
    bases = [base for base in type(owner).__mro__ if base.__name__ in ("LightningModule", "LightningDataModule")]
    return is_overridden(hook, owner, bases[-1]) if bases else hasattr(owner, hook)


def request_validation_loaders(trainer: Trainer) -> object | None:
    """Call the user's `val_dataloader` hook, for when Lightning has not yet done so."""
    source = trainer.fit_loop.epoch_loop.val_loop._data_source
    return source.dataloader() if source.is_defined() else None


def logging_step(trainer: Trainer) -> int:
    """The step that Lightning has just logged this validation's scalars at."""
    return int(trainer.callback_metrics.get("step", trainer.fit_loop.epoch_loop._batches_that_stepped))


def is_spawned(trainer: Trainer) -> bool:
    return inherits(trainer.strategy.launcher, "_MultiProcessingLauncher")


def wrapped_sampler(sampler: DistributedSampler[object]) -> object:
    """The user's own sampler, if Lightning wrapped one to share it among ranks."""
    return getattr(sampler.dataset, "_sampler", sampler)


def tag_prefix(logger: Logger) -> str:
    """What a TensorBoard or MLflow logger puts before every tag."""
    return f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}" if logger._prefix else ""  # type: ignore[attr-defined]


def final_logging(trainer: Trainer) -> tuple[object, str]:
    """The owner and name of the method that sends an evaluation's final metrics, its one argument, to the loggers."""
    return trainer._logger_connector, "log_eval_end_metrics"
