"""The file formats: versioned JSON for results, `.npz` for CAVs, and CSV for spreadsheets."""

import io
import json
import math
import os
import uuid
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lightning_tcav.errors import TCAVError
from lightning_tcav.results import verdicts
from lightning_tcav.results.detectors import Detector

FORMAT = "lightning-tcav-result"
VERSION = 2  # Adds the table "reliance" and concepts without examples. Version 1 needs no migration.
CAV_VERSION = 2  # Adds the detectors.
_PROVENANCE = {
    *("layers", "pooling", "output", "targets", "estimator", "draws", "test", "seed", "max_per_class"),
    *("concepts", "pool", "validation", "versions"),
}
Json = Mapping[str, Any]  # A provenance or a row as it is stored. Its keys depend on the format version.
Tables = Mapping[str, pd.DataFrame]
Key = tuple[str, str]  # A concept and a layer.
FilePath = str | os.PathLike[str]


class Measured(Protocol):
    """What is stored of a result."""

    @property
    def tables(self) -> Tables: ...

    @property
    def provenance(self) -> Json: ...


def dumps(tables: Tables, provenance: Json) -> str:
    """JSON with one line per setting and per row, so that a diff shows just what moved."""
    encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode

    def block(lines: list[str], indent: str, brackets: str) -> str:
        body = ",".join(f"\n{indent}  {line}" for line in lines)
        return f"{brackets[0]}{body}\n{indent}{brackets[1]}"

    def table(frame: pd.DataFrame) -> str:
        rows = block([encode(row) for row in records(frame)], "      ", "[]")
        return block([f'"columns": {encode(list(frame.columns))}', f'"rows": {rows}'], "    ", "{}")

    settings = block([f"{encode(key)}: {encode(value)}" for key, value in provenance.items()], "  ", "{}")
    body = block([f"{encode(name)}: {table(frame)}" for name, frame in tables.items()], "  ", "{}")
    head = [
        f'"format": "{FORMAT}"',
        f'"version": {VERSION}',
        f'"provenance": {settings}',
        f'"tables": {body}',
    ]
    return block(head, "", "{}") + "\n"


def loads(text: bytes, source: str, columns: Sequence[str]) -> tuple[Tables, Json]:
    try:
        document = json.loads(text)
    except ValueError as error:
        raise TCAVError(
            f"{source} is not complete JSON ({error}). It may be truncated, hold merge conflicts or be another "
            "kind of file. Restore it, or save the result again."
        ) from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise TCAVError(f"{source} is not a TCAV result. Give a file that `TCAVResult.save` wrote.")
    if document.get("version") not in range(1, VERSION + 1):
        raise TCAVError(
            f"{source} has format version {document.get('version')!r}, and this release reads up to {VERSION}. "
            "Upgrade lightning-tcav."
        )
    try:
        tables = {name: _frame(**table) for name, table in document["tables"].items()}
        scores, provenance = tables["scores"][list(columns)], dict(document["provenance"])
        scores[["n", "score", "effect", "effect_low", "effect_high", "significant"]].astype(float)
        if scores.duplicated(list(columns[:3])).any():
            raise ValueError("a row is there twice")
        if "reliance" in tables:
            _check_reliance(tables["reliance"])
        if "error" not in provenance:
            _check_provenance(provenance)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise TCAVError(f"{source} is damaged ({error!r}). Restore it, or save the result again.") from error
    return tables, provenance


def read(path: FilePath, columns: Sequence[str]) -> tuple[Tables, Json]:
    return loads(Path(os.path.expanduser(path)).read_bytes(), repr(os.fspath(path)), columns)


def records(frame: pd.DataFrame) -> list[Json]:
    """Rows of plain values, with `None` for NaN."""
    columns = [
        [None if value != value or value in (math.inf, -math.inf) else value for value in frame[name].tolist()]
        for name in frame.columns
    ]
    names = list(frame.columns)
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def to_csv(frame: pd.DataFrame) -> str:
    """CSV in which a name such as `=1+1` stays text in a spreadsheet."""

    def defuse(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell

    texts = {name: frame[name].map(defuse) for name in frame.select_dtypes(exclude=["number", "bool"])}
    return frame.assign(**texts).to_csv(index=False, lineterminator="\n")


def write_cavs(path: FilePath, cavs: Mapping[Key, NDArray[np.floating]], detectors: Mapping[Key, Detector]) -> None:
    parts = {
        f"{field}_{index}": values
        for index, key in enumerate(cavs)
        if key in detectors
        for field, values in detectors[key]._asdict().items()
    }
    np.savez(buffer := io.BytesIO(), *cavs.values(), names=np.array(list(cavs)), version=CAV_VERSION, **parts)
    write_atomically(path, buffer.getvalue())


def read_cavs(path: FilePath) -> tuple[dict[Key, NDArray[np.floating]], dict[Key, Detector]]:
    try:
        with np.load(os.path.expanduser(path), allow_pickle=False) as archive:
            if int(archive["version"]) not in range(1, CAV_VERSION + 1):
                raise ValueError(f"its format version is {archive['version']}; upgrade lightning-tcav")
            indices = {(concept, layer): index for index, (concept, layer) in enumerate(archive["names"].tolist())}
            detectors = {
                key: Detector(*(archive[f"{field}_{index}"] for field in Detector._fields))
                for key, index in indices.items()
                if f"weights_{index}" in archive
            }
            return {key: archive[f"arr_{index}"] for key, index in indices.items()}, detectors
    except (KeyError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise TCAVError(
            f"Cannot read CAVs from {os.fspath(path)!r} ({error}). Give a file from `save_cavs`."
        ) from error


def write_atomically(path: FilePath, content: bytes) -> None:
    target = Path(os.path.expanduser(path)).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _check_reliance(table: pd.DataFrame) -> None:
    table[verdicts.COLUMNS][["n", "reliance", "reliance_low", "reliance_high", "p_adjusted"]].astype(float)
    known = (verdicts.RELIES, verdicts.ASSOCIATED, verdicts.IGNORES, verdicts.UNCLEAR)
    if table.duplicated(["concept", "target"]).any() or not table["verdict"].isin(known).all():
        raise ValueError("a row of the reliance table is there twice, or has no known verdict")


def _check_provenance(provenance: Json) -> None:
    if absent := _PROVENANCE - provenance.keys():
        raise KeyError(*absent)
    marks = [provenance["pool"], provenance["validation"]]
    for concept in provenance["concepts"].values():
        marks += [concept[key] for key in ("examples", "column") if key in concept] + concept.get("negatives", [])
    if not all(math.isfinite(number) for mark in marks for number in (mark["count"], mark["norm"], *mark["sums"])):
        raise ValueError("a fingerprint is not finite")


def _frame(columns: list[str], rows: list[Json]) -> pd.DataFrame:
    return pd.DataFrame({name: [np.nan if row[name] is None else row[name] for row in rows] for name in columns})
