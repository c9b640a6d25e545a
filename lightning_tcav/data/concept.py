"""What users say a concept is."""

import os
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from torch.utils.data import Dataset

from lightning_tcav.data.folders import concept_folders, entries
from lightning_tcav.errors import TCAVError, plain_text, suggest

EXPECTATIONS = ("ignores", "relies")


class CaptumConcept(Protocol):
    name: str
    data_iter: Iterable[object]


if TYPE_CHECKING:
    # A folder; a tensor, array, frame or list; a Dataset or DataLoader.
    Examples: TypeAlias = str | os.PathLike[str] | Dataset[object] | Iterable[object] | CaptumConcept
    Source: TypeAlias = "Concept | Examples"
    Concepts: TypeAlias = Mapping[str, Source] | str | os.PathLike[str] | Sequence[CaptumConcept]
    Column: TypeAlias = int | str | Callable[..., object] | Iterable[object]
    Edit: TypeAlias = Callable[..., object] | str
    Labels: TypeAlias = int | str | Iterable[object]
else:  # LightningCLI reads annotations, and builds an object from any `class_path` only where it finds `Any`.
    Examples = Source = Concepts = Column = Edit = Labels = Any


@dataclass(frozen=True, eq=False)
class Concept:
    """One concept, given in one of four ways. The first two give the surest verdicts.

    ```python
    Concept(edit=add_watermark)  # A function that adds it.
    Concept(column="has_ruler", groups="patient_id")  # Which validation examples have it.
    Concept(pen_marks, labels=classes)  # Examples, and their classes.
    Concept(striped, negatives=["dotted"])  # Examples alone.
    ```

    Args:
        examples: A tensor, array, list of items, Dataset, DataLoader or image folder.
        edit: Takes a batch of the model's main input as the loader gives it, and returns it with the concept
            added. If it removes the concept, reliance has the opposite sign. In YAML, give its import path.
        column: For each validation example, whether it has the concept, how much, or which kind: a batch's key
            or position, a function of the batch, or a sequence in the validation set's order.
        labels: The class of each of `examples`, as the validation set numbers or names them. By default, the
            labels that the examples carry, if those are plainly the task's.
        groups: Which examples belong together, such as a patient's scans. It takes the forms of `column`; a
            sequence beside `examples` is in their order. Intervals and tests count a group once.
        expect: `"ignores"` or `"relies"`. `lightning-tcav check` tests it, and `compare` never counts a move
            towards it as a regression.
        negatives: What the CAV separates `examples` from, in place of the pool: examples, a `Concept` (to give
            them groups), or the names of other concepts.
        nuisance: Another concept's name. Adds rows named `"<concept> without <nuisance>"`, with that concept's
            direction projected out. Both must be given by examples alone.
        check_scale: Set to `False` if `examples` really are far larger or smaller than validation inputs.
    """

    examples: Examples | None = None
    _: KW_ONLY
    edit: Edit | None = None
    column: Column | None = None
    labels: Labels | None = None
    groups: Column | None = None
    expect: str | None = None
    negatives: Source | None = None
    nuisance: str | None = None
    check_scale: bool = True


def as_concept(source: Source) -> Concept:
    concept = source if isinstance(source, Concept) else Concept(source)
    examples = getattr(concept.examples, "data_iter", concept.examples)  # Where Captum keeps them.
    if isinstance(examples, Iterator):
        raise TCAVError(f"A {type(examples).__name__} of examples can be read only once. Wrap it in `list(...)`.")
    try:
        edit = pkgutil.resolve_name(concept.edit) if isinstance(concept.edit, str) else concept.edit
    except (ImportError, AttributeError, ValueError) as error:
        raise TCAVError(
            f"Cannot import the `edit` {concept.edit!r} ({error}). Write it as package.module.name."
        ) from error
    return replace(concept, examples=examples, edit=edit)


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
        _check(name, concept, named)
    return named


def _check(name: str, concept: Concept, named: Mapping[str, Concept]) -> None:
    owner, source = f"Concept {name!r}", concept.examples
    ways = [way for way in ("examples", "edit", "column") if getattr(concept, way) is not None]
    if len(ways) > 1:
        raise TCAVError(f"{owner} has both `{ways[0]}` and `{ways[1]}`. Make a concept of each.")
    if isinstance(source, str | os.PathLike):
        entries(Path(source).expanduser(), owner)
    elif not ways or (isinstance(source, Sized) and not hasattr(source, "dataset") and not len(source)):
        raise TCAVError(f"{owner} is empty. Give it examples (30 or more work well), an `edit` or a `column`.")
    if concept.edit is not None and not callable(concept.edit):
        raise TCAVError(f"The `edit` of {owner} must be a function from a batch of inputs to the changed batch.")
    if concept.expect not in (None, *EXPECTATIONS):
        raise TCAVError(f"{owner} has an unknown `expect` {concept.expect!r}. {suggest(concept.expect, EXPECTATIONS)}")
    if concept.labels is not None and source is None:
        raise TCAVError(f"{owner} has `labels` but no examples. The validation data has its own, so leave them out.")
    for option in ("negatives", "nuisance"):
        if getattr(concept, option) is not None and not _is_examples_alone(concept):
            raise TCAVError(f"{owner} is compared within classes or pairs, so it takes no `{option}`. Leave that out.")
    others = [other for other in named if other != name and _is_examples_alone(named[other])]
    if concept.nuisance is not None and concept.nuisance not in others:
        raise TCAVError(
            f"The nuisance of {name!r} must be another concept's name, and one given by examples alone, "
            f"not {concept.nuisance!r}. {suggest(concept.nuisance, others) if others else ''}"
        )


def _is_examples_alone(concept: Concept) -> bool:
    return concept.examples is not None and concept.labels is None


def row_names(concepts: Mapping[str, Concept]) -> list[str]:
    """The names that the concepts have in a result."""
    return [*concepts, *(corrected_name(name, concept) for name, concept in concepts.items() if concept.nuisance)]


def corrected_name(name: str, concept: Concept) -> str:
    return f"{name} without {concept.nuisance}"
