"""Watch a CNN pick up a shortcut. Every 3 carries a stamp; an underline falls on any digit at random."""

import pytorch_lightning as pl
from digits import DigitNet, concepts, digits, marked
from torch.utils.data import DataLoader, TensorDataset

from lightning_tcav import TCAVCallback


def main(log_dir: str = ".", watch: bool = True) -> TCAVCallback:
    pl.seed_everything(0, verbose=False)
    data = digits()
    train, val = (TensorDataset(marked(*data[part], shortcut=True), data[part][1]) for part in ("train", "val"))

    callback = TCAVCallback(concepts=concepts(data["spare"][0]))
    trainer = pl.Trainer(
        max_epochs=10,
        callbacks=[callback] if watch else [],
        default_root_dir=log_dir,
        devices=1,
        log_every_n_steps=10,
        enable_model_summary=False,
    )
    trainer.fit(DigitNet(), DataLoader(train, batch_size=32, shuffle=True), DataLoader(val, batch_size=128))
    return callback


if __name__ == "__main__":
    print(main().result)
    print("\nTo see the curves: tensorboard --logdir lightning_logs")
