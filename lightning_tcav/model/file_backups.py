"""Putting files back as they were before our runs of the user's step wrote to them."""

import filecmp
import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO
from weakref import WeakSet

FileName = str | os.PathLike[str]


@dataclass
class Backup:
    is_new: bool
    is_overwritten: bool = False  # If not, it is only opened for appending, and may be a long log.
    copy: Path | None = None
    handles: WeakSet[IO[str]] = field(default_factory=WeakSet)  # Those through which the step writes to it.


class FileBackups:
    def __init__(self) -> None:
        self.new_folders: list[Path] = []
        self._backups: dict[Path, Backup] = {}

    def note(self, file: FileName, *, overwrites: bool) -> Backup:
        """Call it before the file changes."""
        path = Path(file).resolve()
        backup = self._backups.setdefault(path, Backup(is_new=not path.exists()))
        if overwrites and not backup.is_overwritten:
            if not backup.is_new and path.is_file():
                descriptor, copy = tempfile.mkstemp(prefix="lightning_tcav_")
                os.close(descriptor)
                backup.copy = Path(shutil.copy2(path, copy))
            backup.is_overwritten = True
        return backup

    def restore(self) -> None:
        for path, backup in self._backups.items():
            still_open = [handle for handle in backup.handles if not handle.closed]
            for handle in still_open:
                handle.flush()  # Or it would write over the file once that is back.
            if backup.copy:
                _put_back(backup.copy, path)
            # A file that is still open may have been set up for the user's own steps.
            elif backup.is_new and not still_open:
                with suppress(FileNotFoundError):
                    if backup.is_overwritten or not path.stat().st_size:  # Another rank may have appended to it.
                        path.unlink()
        for folder in reversed(self.new_folders):
            with suppress(OSError):  # It is gone, or holds someone's files.
                folder.rmdir()


def _put_back(copy: Path, path: Path) -> None:
    if path.exists() and filecmp.cmp(copy, path, shallow=False):
        shutil.copystat(copy, path)
    elif path.exists() or copy.stat().st_size:  # An empty file that has gone was a temporary one.
        shutil.copy2(copy, path)
    copy.unlink()
