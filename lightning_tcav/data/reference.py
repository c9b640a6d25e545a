"""The examples that CAVs are fitted on: every concept, its negatives, and the pool."""

import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import default_collate

from lightning_tcav.data import loaders
from lightning_tcav.data.batches import rows_of
from lightning_tcav.data.concept import Concept, as_concept
from lightning_tcav.data.conforming import InputProfile, complete
from lightning_tcav.data.sources import read_items
from lightning_tcav.data.validation import ValidationData
from lightning_tcav.engine.options import Options
from lightning_tcav.errors import TCAVError, suggest

POOL_SIZE = 500


@dataclass(eq=False)
class ExampleSet:
    """Examples that take up the rows `start` to `start + size` of every activation matrix."""

    owner: str
    start: int
    size: int
    groups: list[Hashable]
    items: list[Any]
    collate: Callable[[list[Any]], Any]
    borrowed: set[Any] = field(default_factory=set)
    first: Any = None  # The first item as it was given.

    @property
    def rows(self) -> range:
        return range(self.start, self.start + self.size)


class Reference:
    """All example sets, read once. A source that is named twice is held once."""

    def __init__(self, options: Options, data: ValidationData, sample: list[Any]) -> None:
        self._data, self._sample, self._profile = data, sample, InputProfile(sample)
        self._transform = options.transform or data.attribute("transform")
        self._sets: dict[Hashable, ExampleSet] = {}
        if options.random is None:
            self.pool = self._append("pool", "The validation sample", sample, None, data.collate)
        else:
            self.pool = self._read(as_concept(options.random), "The `random` pool")
        self.concepts = {name: self._read(concept, f"Concept {name!r}") for name, concept in options.named.items()}
        self.negatives = {name: self._negatives(name, concept.negatives) for name, concept in options.named.items()}
        del self._sample  # The sets' items are dropped once collated, and this would keep them alive.
        self.sets = list(self._sets.values())
        self.size = sum(examples.size for examples in self.sets)

    def _negatives(self, name: str, source: Any) -> list[ExampleSet]:
        if source is None:
            return [self.pool]
        names = list(source) if isinstance(source, list | tuple) else [source]
        if any(isinstance(other, str) and other in self.concepts for other in names):
            others = [other for other in self.concepts if other != name]
            for other in names:
                if other not in others:
                    raise TCAVError(f"{other!r} cannot be a negative of {name!r}. {suggest(other, others)}")
            return list(dict.fromkeys(self.concepts[other] for other in names))
        return [self._read(as_concept(source), f"The negative set of {name!r}")]

    def _read(self, concept: Concept, owner: str) -> ExampleSet:
        source = concept.examples
        key = (os.fspath(source) if isinstance(source, str | os.PathLike) else id(source), id(concept.groups))
        if key in self._sets:
            return self._sets[key]
        items = read_items(source, owner, self._sample[0], self._transform)
        if loaders.collates(source) and source.collate_fn not in (default_collate, self._data.collate):
            # This collate_fn may preprocess, so take the batch it builds apart again.
            items = rows_of(source.collate_fn(items))
            collated = [rows_of(self._data.collate([item]))[0] for item in self._sample]
            like, collate, profile = collated[0], default_collate, InputProfile(collated)
        else:
            like, collate, profile = self._sample[0], self._data.collate, self._profile
        borrowed: set[Any] = set()
        whole = [complete(item, like, owner, borrowed) for item in items]
        profile.check(whole, owner, concept.check_scale)
        examples = self._append(key, owner, whole, concept.groups, collate)
        examples.borrowed, examples.first = borrowed, items[0]
        return examples

    def _append(
        self, key: Hashable, owner: str, items: list[Any], groups: Any, collate: Callable[[list[Any]], Any]
    ) -> ExampleSet:
        start = sum(examples.size for examples in self._sets.values())
        if groups is None:
            ids: list[Hashable] = [("row", start + index) for index in range(len(items))]
        else:
            ids = groups.tolist() if hasattr(groups, "tolist") else list(groups)
            ids = [group.item() if hasattr(group, "item") else group for group in ids]
            if len(ids) != len(items):
                raise TCAVError(f"{owner} has {len(items)} examples but {len(ids)} `groups`. Give one id for each.")
            if any(group is None or group != group for group in ids):
                raise TCAVError(f"{owner} has a missing id in `groups`. Give every example a group.")
        self._sets[key] = ExampleSet(owner, start, len(items), ids, items, collate)
        return self._sets[key]
