"""Plant an artefact in a task: biased data, and cached models that rely on it to a known degree."""

import os
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from artefacts import Edit
from reliance import measure
from tasks import Examples, Task
from torch import Tensor, nn
from training import SCHEDULES, fit

RECIPES = ("honest", "honest", "honest", "mild", "mild", "strong", "strong", "second")

Rates = tuple[float, float]
"""The share of examples that have the artefact: in the target class, and in each other class."""


@dataclass(frozen=True)
class Trained:
    """A model in eval mode, with its accuracy on biased held-out data and its true reliance for each class.

    Reliance is the change in the predicted probability of class `k` when the artefact is added, averaged half over the
    examples of `k` and half over the others. `truth_clean` is measured on inputs without the artefact. `truth_edit` is
    measured on inputs as biased as the validation set, over those that the edit changes.
    """

    model: nn.Module
    recipe: str
    seed: int
    accuracy: float
    truth_clean: np.ndarray
    truth_edit: np.ndarray


@dataclass(frozen=True)
class Scenario:
    """An architecture, a task with `classes` classes, and an artefact that comes with class `target`.

    `rates` biases the held-out data. `mild` and `strong` bias the training data of those recipes. "second" is "strong"
    with the artefact on `second_target` too, and "honest" has it equally often on all classes.
    """

    architecture: str
    task: Callable[[], Task]
    add: Edit
    classes: int
    target: int
    second_target: int | None
    rates: Rates
    mild: Rates
    first_seed: int
    strong: Rates = (0.95, 0.01)
    single_logit: bool = False
    steps: int | None = None
    validation_size: int = 1000
    truth_size: int = 20_000

    @property
    def artefact(self) -> str:
        return self.add.__name__

    @property
    def name(self) -> str:
        return f"{self.architecture.lower()}-{'rare' if self.single_logit else self.classes}-{self.artefact}"

    @property
    def prevalence(self) -> float:
        """The expected share of a validation set that has the artefact."""
        share = (self.task().held_out.labels == self.target).double().mean().item()
        return share * self.rates[0] + (1 - share) * self.rates[1]

    def validation(self, seed: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the inputs and labels of a biased validation set, and which inputs have the artefact."""
        held_out = self.task().held_out
        with self._seeded("validation", seed):
            examples = held_out[self._order(seed)[: self.validation_size]]
            has_artefact = self._draw(examples.labels, self.rates)
            return self._plant(examples, has_artefact).inputs, examples.labels, has_artefact

    def found(self, seed: int, count: int) -> tuple[Tensor, Tensor]:
        """Return the inputs and labels of examples with the artefact, from biased data outside `validation(seed)`."""
        held_out = self.task().held_out
        with self._seeded("found", seed):
            rest = self._order(seed)[self.validation_size :]
            rows = rest[self._draw(held_out.labels[rest], self.rates)]
            if len(rows) < count:
                raise ValueError(f"{self.name} has only {len(rows)} examples with the artefact to find, not {count}.")
            examples = held_out[rows[:count]]
            return self.add(examples.inputs), examples.labels

    def training_data(self, recipe: str, seed: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the training inputs as biased as a recipe has them, their labels, and which have the artefact."""
        with self._seeded("training data", seed):
            has_artefact = self._draw(self.task().train.labels, self._rates(recipe))
            return self._plant(self.task().train, has_artefact).inputs, self.task().train.labels, has_artefact

    def models(self) -> list[Trained]:
        """Train the models, or load them from the folder LIGHTNING_TCAV_CACHE. Empty it after changing the code."""
        recipes = [recipe for recipe in RECIPES if recipe != "second" or self.second_target is not None]
        return [self._model(recipe, seed) for seed, recipe in enumerate(recipes, self.first_seed)]

    def _model(self, recipe: str, seed: int) -> Trained:
        task, schedule = self.task(), SCHEDULES[self.architecture]
        schedule = replace(schedule, steps=self.steps or schedule.steps)
        rates = self._rates(recipe)
        settings = (recipe, np.round(rates, 4).tolist(), self.rates, self.target, schedule.steps, self.truth_size)
        folder = Path(os.environ.get("LIGHTNING_TCAV_CACHE") or Path(tempfile.gettempdir(), "lightning_tcav_truth"))
        path = folder / f"{self.name}-{seed}-{zlib.crc32(repr(settings).encode()):08x}.pt"

        with self._seeded("model", seed):
            model = schedule.build(task.train.inputs.shape[1:], 1 if self.single_logit else self.classes)
            if not path.exists():
                has_artefact = self._draw(task.train.labels, rates, second=recipe == "second")
                fit(model, self._plant(task.train, has_artefact), schedule)
                clean = task.held_out[: self.truth_size]
                truth = measure(model.eval(), clean, self.add, self._draw(clean.labels, self.rates))
                folder.mkdir(parents=True, exist_ok=True)
                torch.save({"weights": model.state_dict(), **truth}, path.with_suffix(".part"))
                path.with_suffix(".part").replace(path)
        stored = torch.load(path, weights_only=True)
        model.load_state_dict(stored["weights"])
        truths = stored["truth_clean"].numpy(), stored["truth_edit"].numpy()
        return Trained(model.eval(), recipe, seed, stored["accuracy"].item(), *truths)

    def _rates(self, recipe: str) -> Rates:
        return {"honest": (self.prevalence, self.prevalence), "mild": self.mild}.get(recipe, self.strong)

    def _draw(self, labels: Tensor, rates: Rates, second: bool = False) -> Tensor:
        """Choose which examples get the artefact."""
        favoured = [self.target, self.second_target] if second else [self.target]
        return torch.where(torch.isin(labels, torch.tensor(favoured)), *rates).bernoulli().bool()

    def _plant(self, examples: Examples, where: Tensor) -> Examples:
        return Examples(examples.inputs.index_put((where,), self.add(examples.inputs[where])), examples.labels)

    def _order(self, seed: int) -> Tensor:
        with self._seeded("order", seed):
            return torch.randperm(len(self.task().held_out))

    @contextmanager
    def _seeded(self, purpose: str, seed: int) -> Iterator[None]:
        """Give each scenario and purpose its own random numbers, and leave the caller's as they were."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(zlib.crc32(f"{self.name} {purpose} {seed}".encode()))
            yield
