"""Watch a CNN pick up a shortcut. Every 3 carries a stamp, and an underline falls on any digit at random."""

import pytorch_lightning as pl
import torch
from digits import DigitNet, digits, stamped, underlined
from torch.utils.data import DataLoader, TensorDataset

from lightning_tcav import Concept, TCAVCallback


def biased(images: torch.Tensor, labels: torch.Tensor) -> TensorDataset:
    return TensorDataset(underlined(stamped(images, labels == 3), torch.rand(len(labels)) < 0.5), labels)


def main(log_dir: str = ".", watch: bool = True) -> TCAVCallback:
    pl.seed_everything(0, verbose=False)
    data = digits()
    train, val = biased(*data["train"]), biased(*data["val"])

    # Each concept is a function that adds it to a batch of images.
    callback = TCAVCallback(concepts={"stamp": Concept(edit=stamped), "underline": Concept(edit=underlined)})
    trainer = pl.Trainer(
        max_epochs=20,
        callbacks=[callback] if watch else [],
        default_root_dir=log_dir,
        devices=1,
        log_every_n_steps=5,
        enable_model_summary=False,
    )
    trainer.fit(DigitNet(), DataLoader(train, batch_size=128, shuffle=True), DataLoader(val, batch_size=128))
    return callback


if __name__ == "__main__":
    main()
    print("To see the curves: tensorboard --logdir lightning_logs")
