"""Holds `ConceptUnlearning` against ground truth and RR-ClArC: `python benchmarks/truth/unlearn.py report`.

A model with a strong shortcut trains for two more epochs on data as biased as before, with Adam at 0.001. It is then
judged by editing held-out inputs. RR-ClArC is detoxai's, on the CNNs, with its best of four settings for each.
"""

import argparse
import logging
import warnings
from copy import deepcopy

import lightning as L
import pandas as pd
import torch
from reliance import balanced_mean, probabilities
from scenarios import Scenario, scenarios
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_tcav import Concept, ConceptUnlearning

SETTINGS = [(block, strength) for block in (1, 2) for strength in (1e3, 1e4)]  # The best of 15 on the dev split.
EPOCHS, JUDGED = 2, 5000


class Classifier(L.LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = deepcopy(model).train()

    def criterion(self, logits: Tensor, labels: Tensor) -> Tensor:
        if logits.shape[1] == 1:
            return F.binary_cross_entropy_with_logits(logits[:, 0], labels.float())
        return F.cross_entropy(logits, labels)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.criterion(self.model(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def shuffled(data: tuple[Tensor, ...]) -> DataLoader:
    torch.manual_seed(0)
    return DataLoader(TensorDataset(*data), 64, shuffle=True, drop_last=True)


def trained_on(model: nn.Module, data: tuple[Tensor, ...], *callbacks: L.Callback) -> nn.Module:
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    module = Classifier(model)
    L.Trainer(max_epochs=EPOCHS, callbacks=list(callbacks), accelerator="cpu", **quiet).fit(module, shuffled(data))
    return module.model


def rr_clarc(scenario: Scenario, model: nn.Module, data: tuple[Tensor, ...], block: int, strength: float) -> nn.Module:
    """With a pattern CAV from the shortcut's own class. The layers up to it are frozen, or the CAV goes stale."""
    from detoxai.methods.clarcs.rrclarc import RRCLARC, RRMaskingPattern

    inputs, labels, has = (column[data[1] == scenario.target] for column in data)
    with torch.no_grad():
        activations = model[:block](inputs).flatten(1).numpy()
    settings = {"lambda_rr": strength, "masking_pattern": RRMaskingPattern.ALL_LOGITS_RANDOM}
    peer = RRCLARC(Classifier(model), "benchmark", "cpu", settings)
    layer = f"block{block}"
    peer.model[:block].requires_grad_(False)
    peer.model[0].register_forward_pre_hook(lambda _, inputs: inputs[0].requires_grad_())
    peer.activations = {layer: activations, "labels": torch.stack([labels, has], dim=1).numpy()}
    peer.compute_cavs("signal", [layer])
    peer.apply_model_correction([layer], shuffled(data), fine_tune_epochs=EPOCHS)
    return peer.model


def judged(scenario: Scenario, model: nn.Module) -> dict[str, float]:
    """A group is one class, with the artefact or without it."""
    clean = scenario.task().held_out[: min(JUDGED, scenario.truth_size)]
    torch.manual_seed(0)
    without, with_it = (probabilities(model.eval(), inputs) for inputs in (clean.inputs, scenario.add(clean.inputs)))
    hits = pd.DataFrame({"without": without.argmax(1) == clean.labels, "with": with_it.argmax(1) == clean.labels})
    return {
        "reliance": balanced_mean(with_it - without, clean.labels)[scenario.target].item(),
        "accuracy": hits.mean(axis=None),
        "worst group": hits.groupby(clean.labels.numpy()).mean().min(axis=None),
    }


def measure(scenario: Scenario, with_peer: bool) -> pd.DataFrame:
    models = {trained.recipe: trained.model for trained in scenario.models()}
    model, data = models["strong"], scenario.training_data("strong", 0)
    rows = {
        "before": judged(scenario, model),
        "unbiased": judged(scenario, trained_on(models["honest"], scenario.training_data("honest", 0))),
    }
    for name, concept in {"edit": Concept(edit=scenario.add), "column": Concept(column=2)}.items():
        rows[name] = judged(scenario, trained_on(model, data, ConceptUnlearning({"artefact": concept})))
    if with_peer and scenario.architecture == "CNN":
        tried = [judged(scenario, rr_clarc(scenario, model, data, *setting)) for setting in SETTINGS]
        # A strength that only breaks the model removes its reliance too.
        sound = [row for row in tried if row["accuracy"] >= rows["before"]["accuracy"]] or tried
        rows["RR-ClArC"] = min(sound, key=lambda row: abs(row["reliance"]))
    return pd.DataFrame(rows).T.rename_axis("method").assign(scenario=scenario.name).reset_index()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("split", choices=("dev", "report"))
    parser.add_argument("--no-peer", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    parts = []
    for scenario in scenarios(args.split):
        parts.append(measure(scenario, not args.no_peer))
        print(parts[-1].to_string(index=False, float_format="{:.3f}".format), flush=True)
    table = pd.concat(parts)
    table = table.assign(reliance=table["reliance"].abs(), cnn=table["scenario"].str.startswith("cnn"))
    print(f"\nMeans, with reliance in size\n{table.groupby(['cnn', 'method']).mean(numeric_only=True).round(3)}")


if __name__ == "__main__":
    main()
