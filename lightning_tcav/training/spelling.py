"""Respelling a tag for a logger that cannot take it as it is. Different tags stay different."""

import hashlib
import locale
import re
import sys

from pytorch_lightning.loggers import Logger

from lightning_tcav.compat.lightning import inherits, tag_prefix

_MLFLOW_LENGTH = 250
_MLFLOW_PART_LENGTH = 48  # A tag has up to four parts, and the logger may add a prefix.
_FILE_NAME_BYTES = 200  # File systems allow 255, and W&B appends a step and a hash.


def for_scalar(logger: Logger, tag: str) -> str:
    if inherits(logger, "MLFlowLogger"):
        return for_mlflow(tag, _MLFLOW_LENGTH - len(tag_prefix(logger)))
    if inherits(logger, "CSVLogger"):  # It empties its file, and then rewrites it in the locale's encoding.
        return encodable(tag, locale.getpreferredencoding(False))
    return tag


def for_figure(logger: Logger, tag: str) -> str:
    """Except in TensorBoard, a figure's tag becomes a file's path, which must be valid on Windows too."""
    if inherits(logger, "TensorBoardLogger"):
        return tag
    if inherits(logger, "MLFlowLogger"):
        return for_mlflow(tag)
    tag = re.sub(r":|[. ](?=/)", lambda match: _percent(match[0]), encodable(tag, sys.getfilesystemencoding()))
    return "/".join(_shortened(part, _FILE_NAME_BYTES) for part in tag.split("/"))


def for_mlflow(tag: str, length: int = _MLFLOW_LENGTH) -> str:
    """Lightning's MLflow logger drops other characters, and MLflow refuses a whole batch for one bad name."""
    plain = re.sub(r"[^a-zA-Z0-9_/. -]|[. ](?=/|$)", lambda match: f"_x{ord(match[0]):x}_", tag)
    parts = [part or "_x_" for part in plain.split("/")]
    if len(whole := "/".join(parts)) <= length:
        return whole
    return "/".join(_shortened(part, _MLFLOW_PART_LENGTH) for part in parts)


def encodable(tag: str, encoding: str) -> str:
    """`tag` with the characters that `encoding` lacks percent-encoded."""
    if tag.isascii():
        return tag
    return "".join(character if character.encode(encoding, "ignore") else _percent(character) for character in tag)


def _percent(character: str) -> str:
    return "".join(f"%{byte:02X}" for byte in character.encode())


def _shortened(part: str, size: int) -> str:
    if len(raw := part.encode()) <= size:
        return part
    return f"{raw[: size - 9].decode(errors='ignore')}-{hashlib.sha256(raw).hexdigest()[:8]}"
