"""Small classifiers with named blocks and a non-linear head. Each takes a batch of inputs and returns logits."""

from collections import OrderedDict
from copy import deepcopy
from functools import cache

import torch
import torch.nn.functional as F
from tasks import PADDING, VOCABULARY
from torch import Tensor, nn


def _named(**blocks: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(blocks))


def _head(features: int, outputs: int, hidden: int = 64) -> nn.Sequential:
    return nn.Sequential(nn.Flatten(), nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def cnn(shape: torch.Size, outputs: int) -> nn.Module:
    def block(before: int, after: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(before, after, 3, stride=2, padding=1), nn.BatchNorm2d(after), nn.ReLU())

    cells = -(-shape[1] // 8) * -(-shape[2] // 8)
    return _named(block1=block(1, 16), block2=block(16, 24), block3=block(24, 32), head=_head(32 * cells, outputs))


class PatchTransformer(nn.Module):
    """Two encoder blocks over patches of 7 by 7 pixels."""

    def __init__(self, shape: torch.Size, outputs: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, 32, 7, stride=7)
        self.positions = nn.Parameter(0.2 * torch.randn(shape.numel() // 49, 32))
        self.block1 = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True, norm_first=True)
        self.block2 = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True, norm_first=True)
        self.head = _head(32, outputs)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patches(images).flatten(2).mT + self.positions
        return self.head(self.block2(self.block1(tokens)).mean(1))


class Upsample(nn.Module):
    """Turn small grey images into normalised colour ones of twice the size."""

    def forward(self, images: Tensor) -> Tensor:
        return ((F.interpolate(images, scale_factor=2, mode="bilinear") - 0.45) / 0.225).expand(-1, 3, -1, -1)


@cache
def _imagenet_resnet() -> nn.Module:
    import timm  # Only this network needs it.

    with torch.random.fork_rng(devices=[]):  # Otherwise the first model of a process would get other random numbers.
        return timm.create_model("resnet18.a1_in1k", pretrained=True)


def resnet(shape: torch.Size, outputs: int) -> nn.Module:
    """ImageNet's ResNet-18 with a new head. The weights before `layer4` are frozen."""
    source = deepcopy(_imagenet_resnet()).requires_grad_(False)
    return _named(
        upsample=Upsample(),
        stem=nn.Sequential(source.conv1, source.bn1, source.act1, source.maxpool),
        layer1=source.layer1,
        layer2=source.layer2,
        layer3=source.layer3,
        layer4=source.layer4.requires_grad_(),
        pool=nn.AdaptiveAvgPool2d(1),
        head=_head(512, outputs),
    )


def mlp(shape: torch.Size, outputs: int) -> nn.Module:
    return _named(
        block1=nn.Sequential(nn.Linear(shape[0], 64), nn.ReLU()),
        block2=nn.Sequential(nn.Linear(64, 64), nn.ReLU()),
        head=_head(64, outputs, hidden=32),
    )


class TextCNN(nn.Module):
    """Two convolutions along the sentence, then each channel's maximum over the real tokens."""

    def __init__(self, shape: torch.Size, outputs: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 24, padding_idx=PADDING)
        self.embedding.weight.data *= 0.1  # A thousand sentences are too few to unlearn a large random start.
        self.block1 = nn.Sequential(nn.Dropout(0.3), nn.Conv1d(24, 32, 3, padding=1), nn.ReLU())
        self.block2 = nn.Sequential(nn.Conv1d(32, 32, 1), nn.ReLU())
        self.head = _head(32, outputs, hidden=32)

    def forward(self, tokens: Tensor) -> Tensor:
        features = self.block2(self.block1(self.embedding(tokens).mT))
        return self.head((features * (tokens != PADDING)[:, None]).amax(2))
