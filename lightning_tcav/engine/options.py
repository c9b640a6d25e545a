"""The options that every way in shares."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Literal, TypedDict, cast

from lightning_tcav.data.concept import Concept, Concepts, Source, named_concepts
from lightning_tcav.data.preprocessing import Transform
from lightning_tcav.errors import TCAVError, suggest
from lightning_tcav.model.readers import Adapter
from lightning_tcav.model.task import Target, Targets
from lightning_tcav.stats.external import CaptumClassifier

ESTIMATORS = ("mean", "ridge", "logistic", "svm")
POOLINGS = ("auto", "flatten", "spatial_mean", "token_mean", "first_token")
AUDITS = ("examples", "interventions")
MAX_DRAWS = 10_000
NO_CONCEPTS: Mapping[str, Source] = {}  # For a plan that only runs the model. A user's own empty mapping is an error.


class OptionKeywords(TypedDict, total=False):
    """The keywords of `Options`, for editors and type checkers. A test keeps the two in step."""

    layers: str | Sequence[str] | None
    random: Source | None
    targets: Target | Targets | None
    estimator: str | CaptumClassifier
    draws: int
    pooling: str
    transform: Transform | None
    head: str | None
    forward: Adapter | None
    seed: int
    test: str
    max_per_class: int | Literal["auto"] | None
    subgroups: int | str | Callable[..., object] | None
    audit: bool | str | Sequence[str]


@dataclass(frozen=True, kw_only=True, eq=False)
class Options:
    """Keyword options of `TCAVCallback`, `tcav` and `tcav_checkpoints`. Only `concepts` is required.

    Args:
        concepts: A mapping from name to examples or to a `Concept`; a folder with a sub-folder of
            images for each concept; or a list of Captum `Concept`s.
        layers: Dotted module names. `"lstm:1"` picks the second tensor that a module returns. By default,
            up to three block outputs spread over the depth.
        random: The pool that negatives and random concepts come from, in any form that a concept takes.
            By default, up to 500 examples drawn uniformly from the validation set.
        targets: Class indices or names, or a mapping from name to index. By default, every class that occurs.
        estimator: `"mean"`, `"ridge"`, `"logistic"`, `"svm"`, or a Captum `Classifier`.
        draws: How often each CAV is refitted against a new draw of negatives.
        pooling: How a layer's output becomes a vector: `"flatten"`, `"spatial_mean"` (channels first),
            `"token_mean"` (features last) or `"first_token"`. `"auto"` flattens up to 32,768 values,
            averages larger maps over a coarse grid, and takes the masked mean where sizes vary.
        transform: Preprocessing for image folders. By default, the validation dataset's own.
        head: For a step with several losses, the module whose output to score. By default, the first one
            that reaches a classification loss, or else any loss.
        forward: `forward(model, batch)`, to score a scalar of your own in place of the step's output. It returns
            the outputs, or a dict of `"logits"` and optionally `"labels"` and `"mask"`.
        seed: Fixes the pool, draws and permutations, which stay the same from epoch to epoch.
        test: `"permutation"`, or `"t-test"` for the original paper's procedure, which is not calibrated.
        max_per_class: Score at most this many validation examples of each class, by a seeded draw. `None` scores
            every example. `"auto"` scores 200 to 10,000 in all, the fewer the larger the model's activations.
        subgroups: A batch's key or position, or a function of the batch, that gives each validation
            example's subgroup. Adds the table `"subgroups"`.
        audit: `True`, or some of `"examples"` and `"interventions"`. Adds the tables of those names.
    """

    concepts: Concepts
    layers: str | Sequence[str] | None = None
    random: Source | None = None
    targets: Target | Targets | None = None
    estimator: str | CaptumClassifier = "mean"
    draws: int = 50
    pooling: str = "auto"
    transform: Transform | None = None
    head: str | None = None
    forward: Adapter | None = None
    seed: int = 0
    test: str = "permutation"
    max_per_class: int | Literal["auto"] | None = "auto"
    subgroups: int | str | Callable[..., object] | None = None
    audit: bool | str | Sequence[str] = False

    def __post_init__(self) -> None:
        _ = self.named
        if self.layer_names is not None and {type(name) for name in self.layer_names} != {str}:
            raise TCAVError("`layers` takes one or more module names, as in `model.named_modules()`.")
        if self.chosen_targets is not None and not self.chosen_targets:
            raise TCAVError("`targets` is empty. Name a class, or leave it out to score every class.")
        if self.head is not None and self.forward is not None:
            raise TCAVError("`head` and `forward` both say which output to score. Keep one of them.")
        for audit in self.audits:
            _check_choice("audit", audit, AUDITS)
        if not hasattr(self.estimator, "train_and_eval"):
            _check_choice("estimator", self.estimator, ESTIMATORS)
        _check_choice("pooling", self.pooling, POOLINGS)
        _check_choice("test", self.test, ("permutation", "t-test"))
        limits = {"draws": (2 if self.test == "t-test" else 1, MAX_DRAWS), "seed": (0, 2**32 - 1)}
        if self.max_per_class not in ("auto", None):
            limits["max_per_class"] = (1, 2**32 - 1)
        for name, (low, high) in limits.items():  # As Python's own integers, which JSON can hold.
            object.__setattr__(self, name, whole_number(name, getattr(self, name), low, high))

    @cached_property
    def named(self) -> dict[str, Concept]:
        return {} if self.concepts is NO_CONCEPTS else named_concepts(self.concepts)

    @property
    def layer_names(self) -> list[str] | None:
        return None if self.layers is None else list(dict.fromkeys(cast(list[str], _listed(self.layers))))

    @property
    def chosen_targets(self) -> Targets | None:
        if self.targets is None or isinstance(self.targets, Mapping):
            return self.targets
        return cast(list[Target], _listed(self.targets))

    @property
    def audits(self) -> list[object]:
        return _listed(AUDITS if self.audit is True else self.audit or ())

    @property
    def estimator_name(self) -> str:
        return self.estimator if isinstance(self.estimator, str) else type(self.estimator).__qualname__


def whole_number(option: str, value: object, low: int, high: int = 2**32 - 1) -> int:
    if not isinstance(value, Integral) or not low <= int(value) <= high:
        raise TCAVError(f"`{option}` must be a whole number from {low} to {high:,}, not {value!r}.")
    return int(value)


def _listed(value: object) -> list[object]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _check_choice(option: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise TCAVError(f"Unknown `{option}` {value!r}. {suggest(value, choices)}")
