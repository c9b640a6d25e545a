"""Sending a validation's scalars and figures to a Trainer's loggers."""

import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import cast

import numpy as np
from numpy.typing import NDArray
from pytorch_lightning.loggers import Logger, MLFlowLogger, TensorBoardLogger, WandbLogger

from lightning_tcav.compat.lightning import inherits
from lightning_tcav.results.result import TCAVResult
from lightning_tcav.training import spelling, tensorboard
from lightning_tcav.training.survival import surviving

Pictures = dict[str, NDArray[np.uint8]]
# Drawing holds Python's lock, so even in a thread it may take only this share of the run's time.
_DRAWING_SHARE = 0.05
_USUAL_SECONDS = 0.5


class Dashboard:
    """Figures are drawn in a thread. When validations come fast some get none, but the last always does."""

    def __init__(self, loggers: Sequence[Logger], prefix: str, kinds: Collection[str]) -> None:
        self._loggers, self._prefix, self._kinds = loggers, prefix, kinds
        # Capitals sort first, which puts the figures at the top of TensorBoard's opening page.
        self._group = "TCAV" if prefix == "tcav" else f"TCAV {prefix}"
        self._takers = list(filter(_takes_pictures, loggers))
        self._painter = ThreadPoolExecutor(1, "lightning_tcav")
        self._drawing: tuple[Future[Pictures], int] | None = None
        self._undrawn: tuple[list[TCAVResult], int] | None = None
        self._rest_until = time.monotonic() + _USUAL_SECONDS / _DRAWING_SHARE
        self._introduced = False

    def record(self, history: list[TCAVResult], scalars: Mapping[str, float], step: int) -> None:
        result = history[-1]
        history = [earlier for earlier in history if earlier.stage == result.stage]
        for logger in self._loggers:
            with surviving(f"log to {type(logger).__name__}. The result is still in `callback.history`"):
                self._write(logger, history, scalars, step)
        if self._takers and not result.missing:
            self._introduced = True
            self._undrawn = (history, step)
            self.deliver()
            if self._drawing is None and time.monotonic() >= self._rest_until:
                self._draw()

    def deliver(self, wait: bool = False) -> None:
        """Hand finished figures to the loggers, from the training thread, as loggers expect."""
        if self._drawing is None or not (wait or self._drawing[0].done()):
            return
        (pictures, step), self._drawing = self._drawing, None
        with surviving("draw its figures"):
            drawn = pictures.result()
            for logger in self._takers:
                with surviving(f"log its figures to {type(logger).__name__}"):
                    for name, picture in drawn.items():
                        _log_picture(logger, spelling.for_figure(logger, f"{self._group}/{name}"), picture, step)

    def close(self) -> None:
        self.deliver(wait=True)
        if self._undrawn:
            self._draw()
            self.deliver(wait=True)
        self._painter.shutdown()

    def _write(self, logger: Logger, history: list[TCAVResult], scalars: Mapping[str, float], step: int) -> None:
        result = history[-1]
        if inherits(logger, "TensorBoardLogger") and not result.missing:
            board = cast(TensorBoardLogger, logger)
            histograms = tensorboard.histograms(result, self._prefix) if "sensitivities" in self._kinds else {}
            tensorboard.write(board, scalars, histograms, step)
            board.experiment.add_text(f"{self._group}/findings", tensorboard.findings_text(history), step)
            if not self._introduced:
                board.experiment.add_text(f"{self._group}/what was measured", tensorboard.facts_text(result), step)
                tensorboard.add_interval_charts(board, result, self._prefix, self._kinds)
        elif scalars:
            logger.log_metrics({spelling.for_scalar(logger, tag): value for tag, value in scalars.items()}, step=step)
            logger.save()

    def _draw(self) -> None:
        # Imported here and not in the thread, where a loader's fork could catch it half done.
        from lightning_tcav.training.pictures import pictures_of

        def paint(history: list[TCAVResult]) -> Pictures:
            start = time.thread_time()
            pictures = pictures_of(history, self._kinds)
            self._rest_until = time.monotonic() + (time.thread_time() - start) / _DRAWING_SHARE
            return pictures

        assert self._undrawn is not None
        (history, step), self._undrawn = self._undrawn, None
        self._drawing = (self._painter.submit(paint, history), step)


def _takes_pictures(logger: Logger) -> bool:
    return inherits(logger, "TensorBoardLogger", "MLFlowLogger") or hasattr(type(logger), "log_image")


def _log_picture(logger: Logger, tag: str, picture: NDArray[np.uint8], step: int) -> None:
    if inherits(logger, "TensorBoardLogger"):
        cast(TensorBoardLogger, logger).experiment.add_image(tag, picture, step, dataformats="HWC")
    elif inherits(logger, "MLFlowLogger"):
        tracker = cast(MLFlowLogger, logger)
        tracker.experiment.log_image(tracker.run_id, picture, artifact_file=f"{tag}/{step:09}.png")
    else:
        cast(WandbLogger, logger).log_image(key=tag, images=[picture], step=step)
