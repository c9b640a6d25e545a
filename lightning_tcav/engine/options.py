"""The options that every way in shares."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from lightning_tcav.data.concept import Concept, named_concepts
from lightning_tcav.errors import TCAVError, suggest

ESTIMATORS = ("mean", "ridge", "logistic", "svm")
POOLINGS = ("auto", "flatten", "spatial_mean", "token_mean", "first_token")
AUDITS = ("examples", "interventions")
MAX_DRAWS = 10_000


@dataclass(kw_only=True, eq=False)
class Options:
    """Keyword options of `TCAVCallback`, `tcav` and `tcav_checkpoints`. Only `concepts` is required.

    Args:
        concepts: A mapping from name to examples or to a `Concept`; a folder with a sub-folder of
            images for each concept; or a list of Captum `Concept`s.
        layers: Dotted module names. `"lstm:1"` picks the second tensor that a module returns. By default,
            up to three block outputs spread over the depth.
        random: The pool that negatives and random concepts come from, in any form that a concept takes.
            By default, 500 examples drawn uniformly from the validation set.
        targets: Class indices or names, or a mapping from name to index. By default, every class that occurs.
        estimator: `"mean"`, `"ridge"`, `"logistic"`, `"svm"`, or a Captum `Classifier`.
        draws: How often each CAV is refitted against a new draw of negatives.
        pooling: How a layer's output becomes a vector: `"flatten"`, `"spatial_mean"` (channels first),
            `"token_mean"` (features last) or `"first_token"`. `"auto"` takes the masked mean of padded
            sequences and flattens everything else.
        transform: Preprocessing for image folders. By default, the validation dataset's own.
        forward: `forward(model, batch)`, for unusual batches, signatures and outputs. It returns the
            outputs, or a dict of `"logits"` and optionally `"labels"` and `"mask"`.
        seed: Fixes the pool, draws and permutations, which stay the same from epoch to epoch.
        test: `"permutation"`, or `"t-test"` for the original paper's procedure, which is not calibrated.
        max_per_class: Score at most this many validation examples of each class, drawn once.
        subgroups: A batch's key or position, or a function of the batch, that gives each validation
            example's subgroup. Adds the table `"subgroups"`.
        audit: `True`, or some of `"examples"` and `"interventions"`. Adds the tables of those names.
    """

    concepts: Any
    layers: str | Sequence[str] | None = None
    random: Any = None
    targets: Any = None
    estimator: Any = "mean"
    draws: int = 50
    pooling: str = "auto"
    transform: Callable[..., Any] | None = None
    forward: Callable[..., Any] | None = None
    seed: int = 0
    test: str = "permutation"
    max_per_class: int | None = None
    subgroups: int | str | Callable[..., Any] | None = None
    audit: bool | str | Sequence[str] = False

    def __post_init__(self) -> None:
        self.named: dict[str, Concept] = named_concepts(self.concepts)
        self.layer_names = None if self.layers is None else list(dict.fromkeys(_listed(self.layers)))
        if self.layer_names is not None and {type(name) for name in self.layer_names} != {str}:
            raise TCAVError("`layers` takes one or more module names, as in `model.named_modules()`.")
        if self.targets is not None and not isinstance(self.targets, Mapping):
            self.targets = _listed(self.targets)
        if self.targets is not None and not self.targets:
            raise TCAVError("`targets` is empty. Name a class, or leave it out to score every class.")
        self.audits = _listed(AUDITS if self.audit is True else self.audit or ())
        for audit in self.audits:
            _check_choice("audit", audit, AUDITS)
        if not hasattr(self.estimator, "train_and_eval"):
            _check_choice("estimator", self.estimator, ESTIMATORS)
        _check_choice("pooling", self.pooling, POOLINGS)
        _check_choice("test", self.test, ("permutation", "t-test"))
        self.draws = whole_number("draws", self.draws, 2 if self.test == "t-test" else 1, MAX_DRAWS)
        self.seed = whole_number("seed", self.seed, 0)
        if self.max_per_class is not None:
            self.max_per_class = whole_number("max_per_class", self.max_per_class, 1)

    @property
    def estimator_name(self) -> str:
        return self.estimator if isinstance(self.estimator, str) else type(self.estimator).__qualname__


def whole_number(option: str, value: Any, low: int, high: int = 2**32 - 1) -> int:
    if not isinstance(value, Integral) or not low <= int(value) <= high:
        raise TCAVError(f"`{option}` must be a whole number from {low} to {high:,}, not {value!r}.")
    return int(value)


def _listed(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return [value] if isinstance(value, str) or not hasattr(value, "__iter__") else list(value)


def _check_choice(option: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise TCAVError(f"Unknown `{option}` {value!r}. {suggest(value, choices)}")
