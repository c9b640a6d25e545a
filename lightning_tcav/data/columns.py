"""Values that belong to examples, such as "has a ruler" or a patient's id: finding them, and what they mean."""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sized
from numbers import Integral, Real
from typing import NamedTuple, TypeGuard

import numpy as np
import pandas as pd
from torch import Tensor

from lightning_tcav.data.fields import Batch, describe, fields_of, node_at
from lightning_tcav.errors import TCAVError, plain_text

MAX_CATEGORIES = 50
FieldName = int | str | Callable[..., object]  # A batch's key or position, or a function of the batch.
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?"}
_TRUTH = {**dict.fromkeys(("yes", "y", "true", "t"), 1.0), **dict.fromkeys(("no", "n", "false", "f"), 0.0)}
_TEXT_CODES = 2.0**900  # Above any measurement.


class Amounts(NamedTuple):
    """How much of one concept each example has: 0 or 1, or standard deviations. It is NaN where unknown."""

    name: str
    values: np.ndarray
    is_presence: bool


def names_a_field(source: object) -> TypeGuard[FieldName]:
    return isinstance(source, Integral | str) or callable(source)


def read_field(field: FieldName, batch: Batch, size: int, owner: str) -> np.ndarray:
    """One value for each example of `batch`."""
    try:
        values = field(batch) if callable(field) else _look_up(field, batch)
    except (LookupError, TypeError) as error:
        fields = ", ".join(map(describe, fields_of(batch)))
        raise TCAVError(f"{owner} failed on a batch ({error!r}). Its fields are {fields}.") from error
    values = as_array(values).ravel()
    if len(values) != size:
        raise TCAVError(f"{owner} gave {len(values)} values for {size} examples. Name a field with one each.")
    return values


def as_array(values: object) -> np.ndarray:
    """Numbers as they are, and anything else as objects. The values of a pandas Categorical become text."""
    if isinstance(values, Tensor):
        return values.detach().cpu().double().numpy() if values.is_floating_point() else values.cpu().numpy()
    if isinstance(values, pd.Series) and values.index.name == "rank" and values.index.is_monotonic_increasing:
        raise TCAVError(
            "These values are still ranked as `carriers` returned them, but a column is in the data's own order. "
            "Sort the frame first, with `sort_values('index')`."
        )
    if is_categorical(values):
        return np.array([None if pd.isna(value) else str(value) for value in pd.Series(values)], dtype=object)
    if isinstance(values, pd.Series | pd.DataFrame):
        return np.asarray(values.to_numpy())
    if isinstance(values, np.ndarray):
        return values
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    array = np.empty(len(listed), dtype=object)  # NumPy would turn ["yes", nan] into two words.
    array[:] = [value.item() if isinstance(value, Tensor | np.generic) else value for value in listed]
    return array


def is_categorical(values: object) -> bool:
    return isinstance(getattr(values, "dtype", None), pd.CategoricalDtype)


def encode(values: np.ndarray, words: dict[float, str]) -> np.ndarray:
    """Values as floats that a metric can hold, with NaN for missing ones. Each text gets a code, noted in `words`."""
    if values.dtype.kind in "bf" or (values.dtype.kind in "iu" and np.abs(values).max(initial=0) < 2**53):
        return values.astype(np.float64)
    positions, distinct = pd.factorize(values.astype(object))
    return np.array([*(_code(value, words) for value in distinct), np.nan])[positions]


def amounts_of(name: str, codes: np.ndarray, words: Mapping[float, str], categorical: bool) -> list[Amounts]:
    """The concepts in a column: one for yes and no or for numbers, and one for each value otherwise."""
    distinct, positions = np.unique(codes, return_inverse=True)
    texts = [words.get(code) for code in distinct.tolist()]
    numbers = np.array([code if text is None else _number(text) for code, text in zip(distinct, texts, strict=True)])
    odd = [text for text, number in zip(texts, numbers, strict=True) if text is not None and np.isnan(number)]
    if not odd and not (categorical and not np.isin(numbers[np.isfinite(numbers)], (0, 1)).all()):
        values = np.where(np.isfinite(numbers), numbers, np.nan)[positions]
        known = values[np.isfinite(values)]
        if np.isin(known, (0, 1)).all():
            return [Amounts(name, values, True)]
        return [Amounts(name, (values - known.mean()) / (known.std() or 1), False)]
    labels = {code: text or f"{code:g}" for code, text in zip(distinct.tolist(), texts, strict=True) if code == code}
    if len(labels) > MAX_CATEGORIES:
        raise TCAVError(
            f"The column of {name!r} has {len(labels):,} categories, such as {(odd or list(labels.values()))[0]!r}, "
            f"and the limit is {MAX_CATEGORIES}. Merge the rare ones or, for a measurement, give plain numbers."
        )
    return [
        Amounts(category_name(name, label), np.where(np.isnan(codes), np.nan, codes == code), True)
        for code, label in sorted(labels.items(), key=lambda pair: pair[1])
    ]


def category_name(concept: str, value: str) -> str:
    return f"{concept}: {value}"


def group_ids(values: np.ndarray, owner: str) -> tuple[Hashable, ...]:
    """Codes that are equal for equal ids, in whichever set they turn up."""
    codes = encode(values, {})
    if np.isnan(codes).any():
        raise TCAVError(f"{owner} has a missing id in `groups`. Give every example a group.")
    return tuple(codes.tolist())


def _look_up(key: int | str, batch: Batch) -> object:
    """A key may also lie deeper, as in `(x, y, {"site": ...})`, if it does so only once."""
    nested = [path for path in fields_of(batch) if path[-1:] == (key,) and isinstance(key, str)]
    if len(nested) == 1:
        return node_at(batch, nested[0])
    if isinstance(key, str) and not isinstance(batch, Sized):
        raise KeyError(key)
    return batch[key]  # type: ignore[index]


def _code(value: object, words: dict[float, str]) -> float:
    if isinstance(value, Real | np.bool_) and abs(float(value)) < 2**53:
        return float(value)
    text = plain_text(value).strip()
    if text.casefold() in _MISSING:
        return np.nan
    digest = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest(), "big")
    words[code := _TEXT_CODES * (1 + digest / 2**48)] = text
    return code


def _number(text: str) -> float:
    return _TRUTH.get(text.casefold(), pd.to_numeric(text, errors="coerce"))
