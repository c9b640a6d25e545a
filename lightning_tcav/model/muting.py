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
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, cast

import torch

from lightning_tcav.data.objects import is_in_project
from lightning_tcav.model.file_backups import Backup, FileBackups, FileName
from lightning_tcav.model.interception import Interceptor, Method, intercepting
from lightning_tcav.model.outlets import csv_writers, current_outlets

_PLUMBING = ("os", "pathlib", "logging", "lightning_tcav")  # What lies between a call and our sight of it.


@contextmanager
def muted() -> Iterator[None]:
    """For one run of the step, within `outlets.watching_outlets`."""
    outlets = current_outlets.get()
    with ExitStack() as stack:
        mute = _Mute(stack, outlets.backups)
        for owner, name in [(sys.stdout, "write"), (sys.stderr, "write"), *outlets.senders]:
            mute.drop_calls(owner, name)
        for file in outlets.files:
            mute.drop_writes(file)
        for owner in (builtins, io, Path):
            mute.intercept(owner, "open", mute.open)
        for name in ("rename", "replace"):
            mute.intercept(os, name, mute.rename)
        mute.intercept(os, "mkdir", mute.make_folder)
        mute.intercept(logging.Logger, "addHandler", mute.add_handler)
        mute.intercept(torch, "save", mute.save)
        mute.intercept(warnings, "showwarning", mute.let_through)  # Python shows each only once.
        # A CSV writer cannot be intercepted, and keeps its file's own `write` method, so it is swapped for another.
        for holder in outlets.csv_holders:
            for key in csv_writers(holder):
                stack.callback(holder.__setitem__, key, holder[key])
                holder[key] = csv.writer(io.StringIO())
        yield


class _Mute:
    """Intercepts the calls of the thread that made it, until `stack` closes."""

    def __init__(self, stack: ExitStack, backups: FileBackups) -> None:
        self._stack, self._backups = stack, backups
        self._thread: int | None = threading.get_ident()

    def intercept(self, owner: object, name: str, interceptor: Interceptor) -> None:
        with suppress(AttributeError):  # There is no such outlet, as when a process has no `stdout`.
            self._stack.enter_context(intercepting(owner, name, partial(self._in_our_thread, interceptor)))

    def drop_calls(self, owner: object, name: str) -> None:
        self.intercept(owner, name, lambda *_, **__: None)

    def drop_writes(self, file: object) -> None:
        """NumPy writes to a file's descriptor, and then seeks to where that has got to."""
        self._stack.callback(os.close, nowhere := os.open(os.devnull, os.O_WRONLY))
        self.intercept(file, "fileno", lambda _: nowhere)
        for name in ("write", "seek"):
            self.drop_calls(file, name)

    def open(self, open_file: Method, file: object, mode: str = "r", *args: object, **kwargs: object) -> object:
        """A file is really overwritten, since the step may read it back. What it appends is dropped."""
        if not (isinstance(file, str | os.PathLike) and {"w", "x", "a"} & set(mode)) or "opener" in kwargs:
            return open_file(file, mode, *args, **kwargs)
        backup = self._note(file, overwrites="w" in mode or ("x" in mode and not os.path.exists(file)))
        backup.handles.add(handle := cast(IO[str], self.let_through(open_file, file, mode, *args, **kwargs)))
        if "a" in mode:
            self.drop_writes(handle)
        return handle

    def save(self, save: Method, obj: object, f: object, *args: object, **kwargs: object) -> object:
        """`torch.save` opens its file in C++."""
        if isinstance(f, str | os.PathLike):
            self._note(f, overwrites=True)
        return save(obj, f, *args, **kwargs)

    def rename(self, rename: Method, src: FileName, dst: FileName, **kwargs: object) -> object:
        """A new name is left standing. That is how libraries fill caches, which other processes may be reading."""
        if os.path.isfile(dst):
            self._note(dst, overwrites=True)
        return rename(src, dst, **kwargs)

    def make_folder(self, make: Method, path: FileName, *args: object, **kwargs: object) -> None:
        """Only the user's own folders are undone, since a library may remember that it has made one."""
        if not _is_users_call():
            make(path, *args, **kwargs)
        elif not os.path.isdir(path):  # If it is, the real step has made it.
            make(path, *args, **kwargs)
            self._backups.new_folders.append(Path(path).resolve())

    def add_handler(self, add: Method, logger: logging.Logger, hdlr: logging.Handler) -> None:
        """The real step will add it again, since whatever the user's code notes of this is undone."""
        if not _is_users_call():
            add(logger, hdlr)

    def let_through(self, method: Method, /, *args: object, **kwargs: object) -> object:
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


def _is_users_call() -> bool:
    """Whether the call being intercepted comes from the user's own project, and not from a library."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    caller = next(frame for frame in frames if frame.f_globals.get("__name__", "").split(".")[0] not in _PLUMBING)
    return is_in_project(caller.f_code.co_filename)
