"""Putting files back as they were before one of our runs of the user's step wrote to them."""

import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO
from weakref import WeakSet

FileName = str | os.PathLike[str]


@dataclass(frozen=True)
class Backup:
    existed: bool
    copy: Path | None = None  # There is none of a file that is only appended to, which may be a long log.
    handles: WeakSet[IO[str]] = field(default_factory=WeakSet)  # Those through which the step writes to it.


class FileBackups:
    def __init__(self) -> None:
        self._backups: dict[Path, Backup] = {}
        self._overwritten: set[Path] = set()

    def note(self, file: FileName, *, overwrites: bool) -> Backup:
        """Call it before the file is opened."""
        path = Path(file).resolve()
        backup = self._backups.setdefault(path, Backup(path.exists()))
        if overwrites and path not in self._overwritten:
            self._overwritten.add(path)
            if backup.existed and path.is_file():
                descriptor, copy = tempfile.mkstemp(prefix="lightning_tcav_")
                os.close(descriptor)
                shutil.copy2(path, copy)
                self._backups[path] = Backup(True, Path(copy), backup.handles)
        return self._backups[path]

    def restore(self) -> None:
        for path, backup in self._backups.items():
            # A file that is still open has been set up for the user's own steps, which will go on writing to it.
            if all(handle.closed for handle in backup.handles):
                if backup.copy:
                    shutil.copy2(backup.copy, path)
                elif not backup.existed:
                    self._remove(path)
            if backup.copy:
                backup.copy.unlink()

    def _remove(self, path: Path) -> None:
        with suppress(FileNotFoundError):
            if path in self._overwritten or not path.stat().st_size:  # Another rank may have appended to it.
                path.unlink()
