"""Finding the loggers, trackers and open files through which a model's step can send something out."""

import csv
import inspect
import io
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from torch import nn
from torch.utils.data import Dataset

from lightning_tcav.compat.lightning import inherits
from lightning_tcav.data.objects import reachable
from lightning_tcav.model.file_backups import FileBackups

_CSV_WRITER = type(csv.writer(io.StringIO()))
_SENDS = re.compile(r"log$|log_|add_")  # How loggers and experiment trackers name their methods.


@dataclass(frozen=True)
class Outlets:
    """The ways out that a model's step has."""

    senders: list[tuple[object, str]]  # The owner and name of each method that only sends something out.
    files: list[io.IOBase]
    csv_holders: list[dict[object, object]]
    backups: FileBackups


current_outlets: ContextVar[Outlets] = ContextVar("outlets")


@contextmanager
def watching_outlets(model: nn.Module) -> Iterator[None]:
    """Within the block, `muting.muted` can be used. At its end, the files that muted steps wrote are put back."""
    held = list(reachable([model, type(model)], stop_at=(Dataset,)))
    # A file that can be read may be scratch space, which the step reads back.
    files = [thing for thing in held if isinstance(thing, io.IOBase) and not thing.closed and not thing.readable()]
    holders = (vars(thing) if isinstance(thing, csv.DictWriter) else thing for thing in held)
    csv_holders = [holder for holder in holders if isinstance(holder, dict) and csv_writers(holder)]
    outlets = Outlets(list(_senders(model, held)), files, csv_holders, FileBackups())
    token = current_outlets.set(outlets)
    try:
        yield
    finally:
        current_outlets.reset(token)
        outlets.backups.restore()


def csv_writers(holder: dict[object, object]) -> list[object]:
    return [key for key, value in dict.items(holder) if isinstance(value, _CSV_WRITER)]


def _senders(model: nn.Module, held: list[object]) -> Iterator[tuple[object, str]]:
    yield logging.Logger, "handle"
    for package in filter(None, map(sys.modules.get, ("wandb", "mlflow"))):
        yield from ((package, name) for name, value in vars(package).items() if _SENDS.match(name) and callable(value))
    trackers = [
        thing for thing in held if inherits(thing, "SummaryWriter") or type(thing).__module__.startswith("wandb.")
    ]
    for logger in model.loggers if inherits(model, "LightningModule") else ():  # type: ignore[union-attr]
        trackers += [logger, *vars(logger).values()]  # Asking it for its `experiment` might start a new one.
    for tracker in trackers:
        names = filter(_SENDS.match, dir(type(tracker)))
        yield from ((tracker, name) for name in names if inspect.isfunction(getattr(type(tracker), name)))
