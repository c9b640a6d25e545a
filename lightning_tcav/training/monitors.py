"""Handing figures to `ModelCheckpoint`, `EarlyStopping` and schedulers, and withholding stale ones."""

import io
import sys
from collections.abc import Mapping
from contextlib import ExitStack

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from lightning_tcav.compat.lightning import final_logging, inherits
from lightning_tcav.devices import CPU, to_device
from lightning_tcav.model.interception import Method, intercepting
from lightning_tcav.training import tags
from lightning_tcav.training.trainer import callbacks_of


class Monitors:
    """Keeps `trainer.callback_metrics` true to the latest validation, for the tags under one prefix."""

    def __init__(self, trainer: Trainer, prefix: str) -> None:
        self._trainer, self._prefix = trainer, prefix
        self._heads = tags.axes_by_head(prefix)
        self._paused = ExitStack()

    @property
    def watched(self) -> set[str]:
        watchers = (*callbacks_of(self._trainer), *self._trainer.lr_scheduler_configs)
        monitored = (getattr(watcher, "monitor", None) for watcher in watchers)
        return {tag for tag in monitored if isinstance(tag, str) and self._is_ours(tag)}

    def publish(self, values: Mapping[str, float]) -> None:
        """Replace our tags with `values`."""
        self.resume()
        metrics, module, watched = (
            self._trainer.callback_metrics,
            self._trainer.lightning_module,
            self.watched,
        )
        for tag in [tag for tag in metrics if self._is_ours(tag)]:
            del metrics[tag]
        known = {tag: value for tag, value in values.items() if value == value}
        scores = {tag for tag in known if tag.startswith((f"{self._prefix}/", f"{self._prefix}_reliance/"))}
        # No more than these, because `ModelCheckpoint` deep-copies them all.
        kept = sorted(scores | watched)
        # A monitored tag with no value is NaN, which `ModelCheckpoint` ranks last.
        figures = to_device(torch.tensor([known.get(tag, torch.nan) for tag in kept], device=CPU), module.device)
        metrics.update(zip(kept, figures.unbind(), strict=True))
        if self._trainer.state.fn != "fit":
            self._return({tag: metrics[tag] for tag in sorted(scores)})
        for tag in watched - known.keys():
            self._pause_stoppers(tag)

    def resume(self) -> None:
        self._paused.close()

    def _return(self, scores: Mapping[str, Tensor]) -> None:
        """`validate` and `test` return and print what went through `log`. The loggers get ours from the dashboard."""
        trainer = self._trainer
        # The printed table may hold our names, or an ellipsis for a long one, which the stream's encoding may lack.
        if isinstance(stream := sys.stdout, io.TextIOWrapper) and stream.errors != "backslashreplace":
            self._paused.callback(stream.reconfigure, errors=stream.errors)
            stream.reconfigure(errors="backslashreplace")

        def withhold(send: Method, metrics: Mapping[str, object]) -> object:
            return send({tag: value for tag, value in metrics.items() if tag not in scores})

        self._paused.enter_context(intercepting(*final_logging(trainer), withhold))
        for tag, value in scores.items():  # All ranks hold the same value. These flags say so, and skip the collective.
            trainer.lightning_module.log(tag, value, batch_size=1, sync_dist=True, rank_zero_only=True)

    def _is_ours(self, tag: str) -> bool:
        return tag.partition("/")[0] in self._heads

    def _pause_stoppers(self, tag: str) -> None:
        """A missing value must neither stop training, as NaN would at once, nor use up patience.

        No value does that, so the stopper's checks are skipped. Its fields stay as they are.
        """
        for stopper in callbacks_of(self._trainer):
            if inherits(stopper, "EarlyStopping") and getattr(stopper, "monitor", None) == tag:
                for hook in ("on_validation_end", "on_train_epoch_end"):
                    self._paused.enter_context(intercepting(stopper, hook, _skip))


def _skip(*_: object) -> None:
    pass
