"""From a suspicion to a guarded fix: discover a shortcut, see it, mark it, measure it, unlearn it, and pass the gate.

Noisy digits stand in for scans. Someone has stamped nearly every 3, and we pretend not to know.
"""

import warnings
from pathlib import Path

import pytorch_lightning as pl
import torch
from digits import DigitNet, digits, stamped
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from lightning_tcav import Concept, ConceptUnlearning, carriers, compare, discover, locate, tcav, write_report
from lightning_tcav.comparison import Comparison
from lightning_tcav.testing import assert_does_not_rely_on, assert_no_regression


def scans(images: Tensor, labels: Tensor, copies: int) -> tuple[Tensor, Tensor]:
    images, labels = images.repeat(copies, 1, 1, 1), labels.repeat(copies)
    noisy = (0.8 * images + 0.15 * torch.randn_like(images)).clamp(0, 1)
    return stamped(noisy, torch.rand(len(labels)) < torch.where(labels == 3, 0.9, 0.02)), labels


def fit(model: DigitNet, data: TensorDataset, epochs: int, *callbacks: pl.Callback) -> None:
    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    trainer = pl.Trainer(max_epochs=epochs, callbacks=list(callbacks), devices=1, enable_progress_bar=False, **quiet)
    trainer.fit(model, DataLoader(data, batch_size=64, shuffle=True))


def main(folder: Path = Path("shortcut")) -> Comparison:
    warnings.filterwarnings("ignore", ".*(val_dataloader|many workers)")
    pl.seed_everything(0, verbose=False)
    train, val = TensorDataset(*scans(*digits()["train"], copies=5)), TensorDataset(*scans(*digits()["val"], copies=4))
    fit(model := DigitNet(), train, 4)

    print("\n1. Discover. What might the model be relying on?")
    discovery = discover(model, val, candidates=3)
    write_report(discovery, folder / "discovery.html")
    print(discovery)

    print("\n2. Locate. Where is the first candidate?")
    suspect = tcav(model, val, {"suspect": discovery.concept("candidate 1")})
    strongest = discovery.strengths["candidate 1"].nlargest(20).index.tolist()
    heat = locate(model, val.tensors[0][strongest], suspect, "suspect").mean(0)
    row, column = divmod(int(heat.argmax()), heat.shape[1])
    print(f"Its maps peak at row {row}, column {column}. The report shows a stamp there.")

    print("\n3. Mark its carriers. Which training examples have it?")
    ranked = carriers(model, train, suspect, "suspect")
    ranked.to_csv(folder / "carriers.csv")
    has_stamp = torch.tensor(ranked.sort_values("index")["strength"].to_numpy() > 0.5)
    threes = (train.tensors[1][has_stamp] == 3).float().mean()
    print(f"{int(has_stamp.sum()):,} of {len(train):,}, of which {threes:.0%} are 3s.")

    print("\n4. Measure. Now that we know what it is, we can add it to any image.")
    concepts = {"stamp": Concept(edit=stamped, expect="ignores")}
    before = tcav(model, val, concepts)
    before.save(folder / "before.json")
    print(before)

    print("\n5. Unlearn. It takes a column, an edit or both.")
    unlearning = ConceptUnlearning({"marked": Concept(column=2), "stamp": Concept(edit=stamped)})
    fit(model, TensorDataset(*train.tensors, has_stamp), 6, unlearning)

    print("\n6. Guard. The gate passes, and the new result is the baseline from now on.")
    after = tcav(model, val, concepts)
    after.save(folder / "after.json")
    assert_no_regression(before, after)
    assert_does_not_rely_on(after, "stamp", target=3)
    comparison = compare(folder / "before.json", folder / "after.json")
    write_report(comparison, folder / "comparison.html")
    print(comparison)
    return comparison


if __name__ == "__main__":
    main()
