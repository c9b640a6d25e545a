"""What users say a concept is."""

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from torch.utils.data import Dataset

from lightning_tcav.data.folders import concept_folders, image_files
from lightning_tcav.errors import TCAVError, plain_text, suggest


class CaptumConcept(Protocol):
    name: str
    data_iter: Iterable[object]


if TYPE_CHECKING:
    # A folder; a tensor, array, frame or list; a Dataset or DataLoader.
    Examples: TypeAlias = str | os.PathLike[str] | Dataset[object] | Iterable[object] | CaptumConcept
    Source: TypeAlias = "Concept | Examples"
    Concepts: TypeAlias = Mapping[str, Source] | str | os.PathLike[str] | Sequence[CaptumConcept]
    Values: TypeAlias = Iterable[Hashable]
else:  # LightningCLI reads annotations, and builds an object from any `class_path` only where it finds `Any`.
    Examples = Source = Concepts = Values = Any


@dataclass(frozen=True, eq=False)
class Concept:
    """A concept's examples, with what to compare them against.

    ```python
    Concept(striped, negatives=["dotted", "zigzagged"])
    Concept(margins, groups=patient_ids, nuisance="scanner")
    ```

    Args:
        examples: A tensor, array, list of items, Dataset, DataLoader or image folder. Items may carry
            labels, as validation items do.
        negatives: What the CAV separates the examples from, in place of the pool: examples, a `Concept`
            (to give them groups), or the names of other concepts.
        groups: One id per example, such as its patient. Cross-validation, intervals and permutations keep
            groups whole. Equal ids in different sets mean the same group.
        nuisance: Another concept's name. Adds rows named `"<concept> without <nuisance>"`, with that
            concept's direction projected out.
        check_scale: Set to `False` if the values really are far larger or smaller than validation inputs.
    """

    examples: Examples
    _: KW_ONLY
    negatives: Source | None = None
    groups: Values | None = None
    nuisance: str | None = None
    check_scale: bool = True


def as_concept(source: Source) -> Concept:
    concept = source if isinstance(source, Concept) else Concept(source)
    examples = getattr(concept.examples, "data_iter", concept.examples)  # Where Captum keeps them.
    if isinstance(examples, Iterator):
        raise TCAVError(f"A {type(examples).__name__} of examples can be read only once. Wrap it in `list(...)`.")
    return replace(concept, examples=examples)


def named_concepts(concepts: Concepts) -> dict[str, Concept]:
    """Any accepted form of the `concepts` option as a mapping, checked as far as it can be without data."""
    pairs: list[tuple[str, Source]]
    if isinstance(concepts, str | os.PathLike):
        pairs = list(concept_folders(concepts).items())
    elif isinstance(concepts, Mapping):
        pairs = [(plain_text(name), source) for name, source in concepts.items()]
    elif isinstance(concepts, list | tuple) and all(hasattr(concept, "data_iter") for concept in concepts):
        pairs = [(concept.name, concept) for concept in concepts]
    else:
        raise TCAVError(
            f"`concepts` is a {type(concepts).__name__}. Name each one, as in concepts={{'striped': examples}}, "
            "or give a folder of sub-folders or a list of Captum Concepts."
        )
    named = {name: as_concept(source) for name, source in pairs}
    if not named:
        raise TCAVError("`concepts` is empty. Give at least one, as in concepts={'striped': examples}.")
    rows = [name for name, _ in pairs] + row_names(named)[len(named) :]
    for name in rows:
        if not name or rows.count(name) > 1:
            raise TCAVError(f"The concept name {name!r} is blank or taken twice. Give each its own name.")
    for name, concept in named.items():
        source = concept.examples
        if isinstance(source, str | os.PathLike):
            image_files(source, f"Concept {name!r}")
        elif source is None or (isinstance(source, Sized) and not hasattr(source, "dataset") and not len(source)):
            raise TCAVError(f"Concept {name!r} is empty. Give it examples; 30 or more work well.")
        if concept.nuisance is not None and concept.nuisance not in named.keys() - {name}:
            raise TCAVError(
                f"The nuisance of {name!r} must be another concept's name, not {concept.nuisance!r}. "
                + suggest(concept.nuisance, [other for other in named if other != name])
            )
    return named


def row_names(concepts: Mapping[str, Concept]) -> list[str]:
    """The names that the concepts have in a result."""
    return [*concepts, *(corrected_name(name, concept) for name, concept in concepts.items() if concept.nuisance)]


def corrected_name(name: str, concept: Concept) -> str:
    return f"{name} without {concept.nuisance}"
