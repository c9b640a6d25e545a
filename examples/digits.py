"""scikit-learn's digits with marks planted in the margin, and a small CNN. Shared by the examples."""

from collections.abc import Sequence

import numpy as np
import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F

CLASS_WITH_SHORTCUT = 3


def digits() -> dict[str, tuple[Tensor, Tensor]]:
    """Digits at 16 px in a 24 px frame, split into `train`, `val`, and `spare` for making concepts."""
    bunch = load_digits()
    order = np.random.default_rng(0).permutation(len(bunch.target))
    images = torch.tensor(bunch.images[order], dtype=torch.float32)[:, None] / 16
    images = F.pad(F.interpolate(images, size=16, mode="bilinear"), (4, 4, 4, 4))
    sizes = (1100, 450, 247)
    parts = zip(images.split(sizes), torch.tensor(bunch.target[order]).split(sizes), strict=True)
    return dict(zip(("train", "val", "spare"), parts, strict=True))


def stamped(images: Tensor, which: Tensor | slice = slice(None)) -> Tensor:
    """A square in the top left corner."""
    images = images.clone()
    images[which, :, :4, :4] = 1
    return images


def underlined(images: Tensor, which: Tensor | slice = slice(None)) -> Tensor:
    """A line along the bottom."""
    images = images.clone()
    images[which, :, -2, 4:20] = 1
    return images


def marked(images: Tensor, labels: Tensor, *, shortcut: bool, seed: int = 0) -> Tensor:
    """Underline a tenth of the images at random. Stamp every 3 if `shortcut`, or else half at random."""
    luck = torch.rand(2, len(images), generator=torch.Generator().manual_seed(seed))
    return underlined(stamped(images, labels == CLASS_WITH_SHORTCUT if shortcut else luck[0] < 0.5), luck[1] < 0.1)


def concepts(spare: Tensor, size: int = 40) -> dict[str, Tensor]:
    return {"stamp": stamped(spare[:size]), "underline": underlined(spare[size : 2 * size])}


class DigitNet(pl.LightningModule):
    def __init__(self, widths: Sequence[int] = (16, 32), classes: int = 10) -> None:
        super().__init__()
        self.block1 = nn.Sequential(nn.Conv2d(1, widths[0], 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        self.block2 = nn.Sequential(nn.Conv2d(widths[0], widths[1], 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(widths[1] * 36, 64), nn.ReLU(), nn.Linear(64, classes))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.block2(self.block1(images)))

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self.log("val_accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int, lr: float = 2e-3) -> nn.Module:
    """A plain training loop, for the examples that need no Trainer."""
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    for _ in range(epochs):
        for rows in torch.randperm(len(images)).split(32):
            optimizer.zero_grad()
            F.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
    return model.eval()
