"""Finding checkpoint files, and reading one safely."""

import os
import pickle
import pickletools
import re
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

from lightning_tcav.errors import TCAVError
from lightning_tcav.results.storage import FilePath

_SUFFIXES = (".ckpt", ".pt", ".pth")
_LEGACY_PICKLES = 5  # A file in torch's legacy format opens with this many, and the tensors' bytes follow.


def find_files(checkpoints: FilePath | Iterable[FilePath]) -> list[Path]:
    """The files, in the order of the numbers in their names."""
    files: dict[Path, Path] = {}
    for given in [checkpoints] if isinstance(checkpoints, str | os.PathLike) else checkpoints:
        if not (path := Path(os.path.expanduser(given))).exists():
            raise TCAVError(f"There is no checkpoint or folder {str(path)!r}.")
        for file in sorted(filter(_is_checkpoint, path.iterdir()), key=Path.is_symlink) if path.is_dir() else [path]:
            files.setdefault(file.resolve(), file)  # `last.ckpt` may be a link to another.
    if not files:
        raise TCAVError(f"Found no checkpoints in {checkpoints!r}. Their names must end in {', '.join(_SUFFIXES)}.")

    def by_numbers(file: Path) -> list[int | str]:
        return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(file)))]

    return sorted(files.values(), key=by_numbers)


def check_intact(file: Path) -> None:
    """Compare the bytes with their checksums, which `torch.load` does not. The legacy format has none."""
    if not zipfile.is_zipfile(file):
        return
    try:
        with zipfile.ZipFile(file) as archive:
            has_checksums = any(entry.CRC for entry in archive.infolist())  # torch can be told to leave them out.
            damaged = has_checksums and archive.testzip()
    except zipfile.BadZipFile as error:
        raise _unreadable(file) from error
    if damaged:
        raise TCAVError(f"{str(file)!r} is damaged: {damaged!r} in it fails its checksum. Restore or remove the file.")


def read(file: Path, trust: bool) -> Mapping[str, object]:
    is_zip = zipfile.is_zipfile(file)
    if not is_zip and not _has_whole_pickles(file):
        raise _unreadable(file)
    try:
        content = torch.load(file, map_location="cpu", weights_only=not trust, mmap=is_zip)
    except pickle.UnpicklingError as error:
        if trust:
            raise _unreadable(file) from error
        raise TCAVError(
            f"{str(file)!r} holds more than tensors and plain data, and loading it could run code. "
            "If you trust its source, pass trust=True (--trust on the command line)."
        ) from error
    except (RuntimeError, EOFError, OSError) as error:
        raise _unreadable(file) from error
    if not isinstance(content, Mapping):
        raise TCAVError(f"{str(file)!r} holds a {type(content).__name__}. Save the model's `state_dict()` instead.")
    return content


def counters(content: Mapping[str, object]) -> dict[str, int | None]:
    """The step and epoch that a checkpoint was saved at, if it says."""
    stored = {"step": content.get("global_step"), "epoch": content.get("epoch")}
    return {name: value if isinstance(value, int) else None for name, value in stored.items()}


def _has_whole_pickles(file: Path) -> bool:
    """Runs no code. `torch.load` would report a broken pickle as one that only needs trust."""
    with file.open("rb") as stream:
        try:
            return all(list(pickletools.genops(stream)) for _ in range(_LEGACY_PICKLES))
        except (ValueError, MemoryError, OverflowError):
            return False


def _is_checkpoint(file: Path) -> bool:
    return file.suffix.lower() in _SUFFIXES and not file.name.startswith(".")


def _unreadable(file: Path) -> TCAVError:
    return TCAVError(f"{str(file)!r} is truncated, or is not a file from `torch.save`. Remove or replace it.")
