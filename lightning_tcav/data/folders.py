"""Image folders, as people keep them."""

import os
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from lightning_tcav.errors import TCAVError

_READABLE = {
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}
# Skipping these like stray text files would silently drop examples.
_UNREADABLE = {".cr2", ".dcm", ".dng", ".heic", ".heif", ".jp2", ".jxl", ".nef", ".nii", ".nii.gz", ".psd", ".svg"}
_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"}


def concept_folders(root: str | os.PathLike[str]) -> dict[str, Path]:
    """A concept for each sub-folder of `root`."""
    found = entries(Path(root).expanduser(), "`concepts`")
    folders = {_name(entry): entry for entry in found if entry.is_dir()}
    if not folders:
        raise TCAVError(
            f"The folder {str(root)!r} has no sub-folders. Put each concept's images in one, "
            f"or name this folder as a single concept: concepts={{'name': {str(root)!r}}}."
        )
    return folders


def image_files(folder: str | os.PathLike[str], owner: str, suffixes: Collection[str] = ()) -> list[Path]:
    """The images in and below `folder`, each once, in an order that is the same on every file system.

    Args:
        suffixes: Further kinds of file that the user's own loader reads.
    """
    wanted, seen = (*_READABLE, *_UNREADABLE, *suffixes), set[Path]()

    def below(path: Path) -> Iterator[Path]:
        if path.resolve() not in seen:  # A link may lead back to a folder above it.
            seen.add(path.resolve())
            for entry in entries(path, owner):
                yield from below(entry) if entry.is_dir() else [entry]

    files = [file for file in below(Path(folder).expanduser()) if file.name.lower().endswith(wanted)]
    if not files:
        raise TCAVError(f"{owner} is empty: there are no images in {str(folder)!r}. Add PNG or JPEG files.")
    return files


def open_image(path: Path, mode: str, owner: str) -> Image.Image:
    """The picture as a viewer shows it: upright, 8 bits deep, and on white where it is transparent."""
    if path.name.lower().endswith(tuple(_UNREADABLE)):
        raise TCAVError(f"{owner}: cannot decode {str(path)!r}. Convert it to PNG, or pass a Dataset.")
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode in ("I", "F"):
            raise ValueError("32-bit pixels have no agreed range")
        if image.mode.startswith("I;16"):  # `convert` would clip these to white.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise TCAVError(f"{owner}: cannot read the image {str(path)!r} ({error}). Replace or remove it.") from error


def entries(folder: Path, owner: str) -> list[Path]:
    if not folder.is_dir():
        raise TCAVError(
            f"{owner}: {str(folder)!r} is not a folder (looked from {os.getcwd()!r}). "
            "A string names an image folder; give sentences as a list."
        )
    visible = (path for path in folder.iterdir() if path.name[0] != "." and path.name not in _SYSTEM_FOLDERS)
    return sorted(visible, key=lambda path: (_name(path).casefold(), path.name))


def _name(path: Path) -> str:
    # macOS stores accents decomposed, and a name in a legacy encoding cannot be written as UTF-8.
    return unicodedata.normalize("NFC", os.fsencode(path.name).decode(errors="backslashreplace"))
