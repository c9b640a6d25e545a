"""A model's true reliance on an artefact, found by editing its inputs and reading its predictions."""

import torch
from artefacts import Edit
from tasks import Examples
from torch import Tensor, nn


@torch.no_grad()
def probabilities(model: nn.Module, inputs: Tensor) -> Tensor:
    """One column per class, also for a model with a single logit."""
    logits = torch.cat([model(batch) for batch in inputs.split(128)]).double()
    if logits.shape[1] == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
    return logits.softmax(1)


def balanced_mean(changes: Tensor, labels: Tensor) -> Tensor:
    """Average column `k` half over the examples of class `k` and half over the others."""
    own = labels[:, None] == torch.arange(changes.shape[1])
    return ((changes * own).sum(0) / own.sum(0) + (changes * ~own).sum(0) / (~own).sum(0)) / 2


def measure(model: nn.Module, clean: Examples, add: Edit, has_artefact: Tensor) -> dict[str, Tensor]:
    """Return `accuracy`, `truth_clean` and `truth_edit`.

    The biased set is `clean` with the artefact on the rows in `has_artefact`. Its predictions are thus shared with
    `truth_clean`, and only those rows need a third pass.
    """
    once = add(clean.inputs)
    twice = add(once[has_artefact])
    without, with_artefact = probabilities(model, clean.inputs), probabilities(model, once)

    before = torch.where(has_artefact[:, None], with_artefact, without)
    after = with_artefact.index_put((has_artefact,), probabilities(model, twice))
    changed = (once != clean.inputs).flatten(1).any(1)
    changed[has_artefact] = (twice != once[has_artefact]).flatten(1).any(1)
    return {
        "accuracy": (before.argmax(1) == clean.labels).double().mean(),
        "truth_clean": balanced_mean(with_artefact - without, clean.labels),
        "truth_edit": balanced_mean((after - before)[changed], clean.labels[changed]),
    }
