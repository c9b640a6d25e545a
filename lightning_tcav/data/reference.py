"""The examples that the user gives for fitting CAVs: every concept's, their negatives, and perhaps a pool."""

import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from lightning_tcav.data import loaders
from lightning_tcav.data.columns import as_array, group_ids, names_a_field, read_field
from lightning_tcav.data.concept import Concept, Source, as_concept
from lightning_tcav.data.conforming import InputProfile, Template
from lightning_tcav.data.fields import Batch, FieldPath, Item, copy_of, describe, extent, node_at
from lightning_tcav.data.fingerprint import SKETCH_SIZE, Fingerprint, fingerprint, hashes, sketches
from lightning_tcav.data.labels import carried_labels, given_labels, with_label
from lightning_tcav.data.layout import BatchLayout, Rows, rows_of
from lightning_tcav.data.preprocessing import Preprocessing, Transform
from lightning_tcav.data.roles import Roles
from lightning_tcav.data.sources import read_items
from lightning_tcav.data.validation import Collate, ValidationData
from lightning_tcav.errors import TCAVError, suggest

_DONORS = 8


class Chunk(NamedTuple):
    """A batch on the host, as a loader would give it, with a number for each of its examples."""

    batch: Batch
    ids: Rows


@dataclass(frozen=True, eq=False)
class ExampleSet:
    """One source's examples, ready for the model. Their ids count from 0, in the order given."""

    owner: str  # How errors name it.
    chunks: tuple[Chunk, ...]
    groups: tuple[Hashable, ...] | None
    is_labelled: bool  # Whether its batches hold the examples' true labels.
    fingerprint: Fingerprint
    hashes: Rows
    borrowed: frozenset[FieldPath]  # The fields that were filled in from a validation item.
    variations: tuple[Batch, Batch] | None  # Its first example with one item's such fields, and with several items'.

    @property
    def size(self) -> int:
        return len(self.hashes)

    @property
    def group_ids(self) -> tuple[Hashable, ...]:
        """Without `groups`, only repeats of an example belong together, and only within this set."""
        return self.groups or tuple((id(self), code) for code in self.hashes.tolist())


@dataclass(frozen=True)
class Reference:
    pool: ExampleSet | None  # If `None`, the pool is drawn from each validation.
    concepts: Mapping[str, ExampleSet]
    negatives: Mapping[str, tuple[ExampleSet, ...]]  # Empty where they are the pool.

    @property
    def sets(self) -> list[ExampleSet]:
        """Each set once, though several concepts may name it."""
        negatives = [examples for sets in self.negatives.values() for examples in sets]
        return list(dict.fromkeys([*([self.pool] if self.pool else []), *self.concepts.values(), *negatives]))


@dataclass(frozen=True)
class ExampleReader:
    """Reads a source, and sends its items down the path that validation items take to become batches."""

    sample: list[Item]  # Of validation items.
    data: ValidationData
    roles: Roles
    layout: BatchLayout
    transform: Transform | None
    class_names: Sequence[str]
    checks_size: bool  # Off once the validation data has changed, as in progressive resizing.

    def read(self, concept: Concept, owner: str) -> ExampleSet:
        source, sample, collate = concept.examples, self.sample, self.data.collate
        template = Template.of(sample[0], self.roles)
        preprocessing = Preprocessing.of(owner, template.main_input, self.data.dataset, self.transform)
        items = read_items(source, preprocessing)
        if loaders.collates(source) and source.collate_fn not in (default_collate, collate):
            # This collate_fn may preprocess, so take the batch it builds apart again.
            items = rows_of(collated(source.collate_fn, items, owner))
            sample, collate = [rows_of(collated(collate, [item], owner))[0] for item in sample], default_collate
        template = Template.of(sample[0], self.roles)
        whole, lacking = zip(*(template.complete(item, owner) for item in items), strict=True)
        borrowed = frozenset().union(*lacking)
        if borrowed & self.roles.inputs:  # The output depends on these, so let them vary as they do in validation.
            donors = cycle([Template.of(like, self.roles) for like in sample])
            whole = tuple(donor.complete(item, owner).item for item, donor in zip(items, donors, strict=False))
        labels = self._labels(concept, items, template, borrowed, preprocessing)
        if labels is not None:
            whole = tuple(
                with_label(*pair, template, self.class_names, owner) for pair in zip(whole, labels, strict=True)
            )
        inputs = [node_at(item, template.main) for item in whole]
        profile = InputProfile.of([node_at(item, template.main) for item in sample])
        profile.check(inputs, owner, size=self.checks_size, scale=concept.check_scale)

        # Sequences of like length share a batch, so that little is spent on padding.
        order = np.argsort([extent(main) for main in inputs], kind="stable")
        parts = np.array_split(order, -(-len(order) // self.data.batch_size))
        chunks = tuple(Chunk(collated(collate, [whole[index] for index in ids], owner), ids) for ids in parts)
        codes, total = np.empty(len(items), dtype=np.int64), torch.zeros(SKETCH_SIZE, dtype=torch.float64)
        for batch, ids in chunks:
            codes[ids] = hashes(batch, self.layout).numpy()
            total += sketches(batch, self.layout).sum(0)

        variations = None
        if borrowed:
            count = min(_DONORS, self.data.batch_size)
            likes = [sample[index % len(sample)] for index in range(1 + count)]
            usual, *others = (Template.of(like, self.roles).complete(items[0], owner).item for like in likes)
            variations = collated(collate, [usual] * count, owner), collated(collate, others, owner)
        groups = _groups(concept.groups, chunks, borrowed, owner)
        return ExampleSet(owner, chunks, groups, labels is not None, fingerprint(total), codes, borrowed, variations)

    def _labels(
        self,
        concept: Concept,
        items: list[Item],
        template: Template,
        borrowed: frozenset[FieldPath],
        preprocessing: Preprocessing,
    ) -> list[object] | None:
        """With labels, the model's outputs on the examples count, so they must have every field that it reads."""
        lacking, owner = borrowed & self.roles.inputs, preprocessing.owner
        if concept.labels is None:
            source = concept.examples
            files = preprocessing.folder_files(source) if isinstance(source, str | os.PathLike) else []
            return (
                None if lacking else carried_labels(source, files, items, template, self.data.dataset, self.class_names)
            )
        if lacking:
            fields = ", ".join(sorted(map(describe, lacking)))
            raise TCAVError(
                f"{owner} has `labels` but lacks {fields}, which the model reads. Give its items every field."
            )
        return given_labels(concept.labels, len(items), owner)


def read_reference(concepts: Mapping[str, Concept], pool: Source | None, reader: ExampleReader) -> Reference:
    """Read every source, and one that is named twice only once."""
    known: dict[Hashable, ExampleSet] = {}

    def read(concept: Concept, owner: str) -> ExampleSet:
        source = concept.examples
        place = os.fspath(source) if isinstance(source, str | os.PathLike) else id(source)
        key = (place, id(concept.groups), id(concept.labels))
        if key not in known:
            known[key] = reader.read(concept, owner)
        return known[key]

    def negatives_of(name: str, source: Source | None) -> tuple[ExampleSet, ...]:
        if source is None:
            return ()
        names = list(source) if isinstance(source, list | tuple) else [source]
        if not any(isinstance(other, str) and other in concepts for other in names):
            return (read(as_concept(source), f"The negative set of {name!r}"),)
        others = [other for other in sets if other != name]
        for other in names:
            if other not in others:
                raise TCAVError(f"{other!r} cannot be a negative of {name!r}. {suggest(other, others)}")
        return tuple(dict.fromkeys(sets[str(other)] for other in names))

    given_pool = None if pool is None else read(as_concept(pool), "The `random` pool")
    sets = {
        name: read(concept, f"Concept {name!r}") for name, concept in concepts.items() if concept.examples is not None
    }
    return Reference(given_pool, sets, {name: negatives_of(name, concepts[name].negatives) for name in sets})


def collated(collate: Collate, items: list[Item], owner: str) -> Batch:
    try:
        # The user's own collate_fn may change its items.
        return collate(items if collate is default_collate else [copy_of(item) for item in items])
    except Exception as error:
        raise TCAVError(
            f"{owner} cannot be collated ({type(error).__name__}: {error}). Make its items like the "
            "validation set's. Inputs of unequal length need a validation DataLoader whose collate_fn pads."
        ) from error


def _groups(
    source: object, chunks: Sequence[Chunk], borrowed: frozenset[FieldPath], owner: str
) -> tuple[Hashable, ...] | None:
    if source is None:
        return None
    count = sum(len(chunk.ids) for chunk in chunks)
    if names_a_field(source):
        if any(path[-1] == source for path in borrowed):
            raise TCAVError(
                f"{owner} has no field {source!r} for its `groups`. Give a list with an id for each example."
            )
        values = np.empty(count, dtype=object)
        for batch, ids in chunks:
            values[ids] = read_field(source, batch, len(ids), f"The `groups` of {owner}")
    elif len(values := as_array(source)) != count:
        raise TCAVError(f"{owner} has {count} examples but {len(values)} `groups`. Give one id for each.")
    return group_ids(values, owner)
