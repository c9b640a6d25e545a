"""The `column` and `groups` of concepts that describe validation examples, read batch by batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lightning_tcav.data import loaders
from lightning_tcav.data.columns import FieldName, as_array, encode, names_a_field, read_field
from lightning_tcav.data.concept import Concept
from lightning_tcav.data.fields import Batch
from lightning_tcav.data.layout import Rows
from lightning_tcav.data.validation import ValidationData
from lightning_tcav.errors import TCAVError


class Key(NamedTuple):
    concept: str
    option: str  # "column" or "groups"

    def __str__(self) -> str:
        return f"The `{self.option}` of {self.concept!r}"


@dataclass(frozen=True)
class Annotations:
    sources: Mapping[Key, FieldName | np.ndarray]

    @classmethod
    def of(cls, concepts: Mapping[str, Concept], labelled: Mapping[str, object]) -> "Annotations":
        sources: dict[Key, object] = {}
        for name, concept in concepts.items():
            if concept.column is not None:
                sources[Key(name, "column")] = concept.column
            # Beside examples, a sequence of groups is theirs alone, but a field is in the validation batches too.
            if concept.groups is not None and (
                concept.examples is None or (name in labelled and names_a_field(concept.groups))
            ):
                sources[Key(name, "groups")] = concept.groups
        return cls({key: source if names_a_field(source) else as_array(source) for key, source in sources.items()})

    @property
    def sequences(self) -> dict[Key, np.ndarray]:
        return {key: source for key, source in self.sources.items() if isinstance(source, np.ndarray)}

    def position(self, concept: str, option: str) -> int | None:
        keys = list(self.sources)
        return keys.index(Key(concept, option)) if Key(concept, option) in keys else None

    def check(self, data: ValidationData, rank_count: int) -> None:
        """A sequence can only be matched with examples that come in a known order."""
        for key, values in self.sequences.items():
            is_indexed = loaders.is_indexed(data.loader)
            if loaders.fixed_order(data.loader) is None if is_indexed else rank_count > 1:
                raise TCAVError(
                    f"{key} is a sequence, but the validation loader shuffles or is a stream on several ranks. "
                    "Put the values into the batch and give their key, or build the loader with shuffle=False."
                )
            if values.ndim != 1 and values.size != len(values):
                raise TCAVError(f"{key} has the shape {values.shape}. Give one value for each example.")
            if is_indexed and len(values) != len(data.dataset):  # type: ignore[arg-type]
                raise _wrong_length(key, len(values), len(data.dataset))  # type: ignore[arg-type]

    def check_count(self, count: int) -> None:
        """For a whole stream, whose length is known only at its end."""
        for key, values in self.sequences.items():
            if len(values) != count:
                raise _wrong_length(key, len(values), count)

    def read(self, batch: Batch, indices: Rows, words: dict[float, str]) -> np.ndarray:
        """`(examples, annotations)` as the codes of `columns.encode`."""
        codes = np.empty((len(indices), len(self.sources)))
        for column, (key, source) in enumerate(self.sources.items()):
            if not isinstance(source, np.ndarray):
                values = read_field(source, batch, len(indices), str(key))
            elif indices.max() < len(source):
                values = source.ravel()[indices]
            else:
                raise _wrong_length(key, len(source), f"at least {indices.max() + 1:,}")
            codes[:, column] = encode(values, words)
        return codes


def _wrong_length(key: Key, length: int, count: int | str) -> TCAVError:
    return TCAVError(f"{key} has {length:,} values, but the validation set has {count} examples. Give one for each.")
