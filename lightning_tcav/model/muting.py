"""Keeping our runs of the user's step from printing, logging or writing files a second time.

`snapshot.py` undoes what a step does to objects. This covers what it sends out of the process. Other threads
are not muted.
"""

import builtins
import csv
import inspect
import io
import logging
import os
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import IO, cast

import torch
from torch import nn
from torch.utils.data import Dataset

from lightning_tcav.compat.lightning import inherits
from lightning_tcav.data.objects import reachable
from lightning_tcav.model.file_backups import Backup, FileBackups, FileName
from lightning_tcav.model.interception import Interceptor, Method, intercepting

_CSV_WRITER = type(csv.writer(io.StringIO()))
_SENDS = re.compile(r"log$|log_|add_")  # How loggers and experiment trackers name their methods.


@contextmanager
def muted(module: nn.Module) -> Iterator[None]:
    """For one run of `module`'s step."""
    held = list(reachable([vars(module), type(module)], stop_at=(nn.Module, Dataset)))
    with ExitStack() as stack:
        mute = _Mute(stack)
        for owner, name in _outlets(module, held):
            mute.drop_calls(owner, name)
        for owner in (builtins, io, Path):
            mute.intercept(owner, "open", mute.open)
        mute.intercept(torch, "save", mute.save)
        mute.intercept(warnings, "showwarning", mute.let_through)  # Python shows each only once.
        _swap_csv_writers(held, stack)
        yield


def _swap_csv_writers(held: list[object], stack: ExitStack) -> None:
    """They cannot be intercepted, and keep their file's own `write` method."""
    for holder in (vars(thing) if isinstance(thing, csv.DictWriter) else thing for thing in held):
        if isinstance(holder, dict):
            for key in [key for key, value in dict.items(holder) if isinstance(value, _CSV_WRITER)]:
                stack.callback(holder.__setitem__, key, holder[key])
                holder[key] = csv.writer(io.StringIO())


def _outlets(module: nn.Module, held: list[object]) -> Iterator[tuple[object, str]]:
    """The owner and name of each method that only sends something out."""
    # A file that can be read may be scratch space, which the step reads back.
    files = [thing for thing in held if isinstance(thing, io.IOBase) and not thing.closed and not thing.readable()]
    yield from ((file, "write") for file in (sys.stdout, sys.stderr, *files))
    yield logging.Logger, "handle"
    yield sys.modules.get("wandb"), "log"
    trackers = [thing for thing in held if inherits(thing, "SummaryWriter")]
    for logger in getattr(module, "loggers", ()):
        trackers += [logger, *vars(logger).values()]  # Asking it for its `experiment` might start a new one.
    yield from ((tracker, name) for tracker in trackers for name in _sending_methods(cast(type, type(tracker))))


@cache
def _sending_methods(kind: type) -> list[str]:
    return [name for name in dir(kind) if _SENDS.match(name) and inspect.isfunction(getattr(kind, name))]


class _Mute:
    """Intercepts the calls of the thread that made it, until `stack` closes."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack, self._backups = stack, FileBackups()
        stack.callback(self._backups.restore)
        self._thread: int | None = threading.get_ident()

    def intercept(self, owner: object, name: str, interceptor: Interceptor) -> None:
        with suppress(AttributeError):  # There is no such outlet, as when `wandb` is not in use.
            self._stack.enter_context(intercepting(owner, name, partial(self._in_our_thread, interceptor)))

    def drop_calls(self, owner: object, name: str) -> None:
        self.intercept(owner, name, lambda *_, **__: None)

    def open(self, open_file: Method, file: object, mode: str = "r", *args: object, **kwargs: object) -> object:
        """A file is really overwritten, since the step may read it back. What it appends is dropped."""
        if not (isinstance(file, str | os.PathLike) and {"w", "x", "a"} & set(mode)) or "opener" in kwargs:
            return open_file(file, mode, *args, **kwargs)
        backup = self._note(file, overwrites="w" in mode or ("x" in mode and not os.path.exists(file)))
        backup.handles.add(handle := cast(IO[str], open_file(file, mode, *args, **kwargs)))
        if "a" in mode:
            self.drop_calls(handle, "write")
        return handle

    def save(self, save: Method, *args: object, **kwargs: object) -> object:
        """`torch.save` opens its file in C++."""
        if isinstance(file := kwargs.get("f", args[1] if len(args) > 1 else None), str | os.PathLike):
            self._note(file, overwrites=True)
        return save(*args, **kwargs)

    def let_through(self, method: Method, *args: object, **kwargs: object) -> object:
        thread, self._thread = self._thread, None
        try:
            return method(*args, **kwargs)
        finally:
            self._thread = thread

    def _note(self, file: FileName, *, overwrites: bool) -> Backup:
        return cast(Backup, self.let_through(self._backups.note, file, overwrites=overwrites))

    def _in_our_thread(self, interceptor: Interceptor, method: Method, /, *args: object, **kwargs: object) -> object:
        if threading.get_ident() == self._thread:
            return interceptor(method, *args, **kwargs)
        return method(*args, **kwargs)
