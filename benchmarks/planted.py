"""Three small architectures trained on digits with known ground truth, for the statistical benchmarks."""

import sys
from pathlib import Path

import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import digits

DATA = digits.digits()


class PatchTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Conv2d(1, 32, 8, stride=8)
        self.position = nn.Parameter(torch.randn(9, 32) * 0.1)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True) for _ in range(3))
        self.head = nn.Linear(32, 10)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.embed(images).flatten(2).transpose(1, 2) + self.position
        for block in self.blocks:
            tokens = block(tokens)
        return self.head(tokens.mean(1))


def mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(576, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


ARCHITECTURES = {"MLP": mlp, "CNN": lambda: digits.DigitNet((8, 16)), "transformer": PatchTransformer}


def trained(architecture: str, seed: int, *, shortcut: bool, epochs: int = 10, also: int = -1) -> nn.Module:
    torch.manual_seed(seed)
    return train_on(ARCHITECTURES[architecture](), seed, shortcut=shortcut, epochs=epochs, also=also)


def train_on(model: nn.Module, seed: int, *, shortcut: bool, epochs: int, also: int = -1) -> nn.Module:
    """`also` is a second class whose images are all stamped."""
    images, labels = DATA["train"]
    images = digits.stamped(digits.marked(images, labels, shortcut=shortcut, seed=seed), labels == also)
    return digits.train(model.train(), images, labels, epochs)


def draw(size: int) -> tuple[Tensor, Tensor]:
    """Independent examples from one population: held-out digits with fresh noise and marks."""
    images, labels = (torch.cat(pair) for pair in zip(DATA["val"], DATA["spare"], strict=True))
    rows = torch.randint(len(labels), (size,))
    noisy = images[rows] + 0.05 * torch.randn(size, 1, 24, 24)
    return digits.marked(noisy, labels[rows], shortcut=True, seed=int(torch.randint(2**31, ()))), labels[rows]
