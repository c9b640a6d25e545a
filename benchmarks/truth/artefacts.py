"""Edits that add an artefact to a batch and return a copy. Random ones use torch's global generator.

Marks that stay, `flag`, `sentinel` and `greeting` leave an input that already has them unchanged. The others add again.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from tasks import GREETING, PADDING, SIGNATURE
from torch import Tensor

Edit = Callable[[Tensor], Tensor]


def _paste_anywhere(images: Tensor, mark: Tensor) -> Tensor:
    """Paint a boolean pattern in white, at a different place in each image."""
    count, _, height, width = images.shape
    rows, columns = mark.nonzero().T
    top = torch.randint(height - mark.shape[0] + 1, (count, 1))
    left = torch.randint(width - mark.shape[1] + 1, (count, 1))
    marked = images.clone()
    marked[torch.arange(count)[:, None], :, top + rows, left + columns] = 1
    return marked


def _pattern(*rows: str) -> Tensor:
    return torch.tensor([[pixel == "#" for pixel in row] for row in rows])


def _overwrite(inputs: Tensor, where: tuple[slice | int, ...], value: Tensor | float) -> Tensor:
    changed = inputs.clone()
    changed[(..., *where)] = value
    return changed


def _insert(tokens: Tensor, token: int, positions: Tensor) -> Tensor:
    places = torch.arange(tokens.shape[1])
    shifted = torch.where(places > positions, tokens.roll(1, dims=1), tokens)
    return shifted.masked_fill(places == positions, token)


def tag(images: Tensor) -> Tensor:
    """A white square in the top left corner."""
    return _overwrite(images, (slice(4), slice(4)), 1)


def caption(images: Tensor) -> Tensor:
    """A row of white strokes along the bottom."""
    return _overwrite(images, (slice(-4, -1), slice(2, -2, 2)), 1)


def frame(images: Tensor) -> Tensor:
    """A grey border, one pixel wide."""
    return F.pad(images[..., 1:-1, 1:-1], (1, 1, 1, 1), value=0.8)


def ruler(images: Tensor) -> Tensor:
    return _paste_anywhere(images, _pattern("#" * 15, "#." * 7 + "#", "#." * 7 + "#"))


def ring(images: Tensor) -> Tensor:
    return _paste_anywhere(images, _pattern("..#####..", ".##...##.", *["##.....##"] * 5, ".##...##.", "..#####.."))


def cross(images: Tensor) -> Tensor:
    diagonal = torch.eye(11, dtype=torch.bool)
    return _paste_anywhere(images, diagonal | diagonal.flip(0))


def scratch(images: Tensor) -> Tensor:
    return _paste_anywhere(images, torch.eye(20, dtype=torch.bool))


def haze(images: Tensor) -> Tensor:
    return 0.75 * images + 0.25


def scan_lines(images: Tensor) -> Tensor:
    """Every other row at half its brightness."""
    return images * (1 - 0.5 * (torch.arange(images.shape[-2]) % 2))[:, None]


def blur(images: Tensor) -> Tensor:
    return F.avg_pool2d(images, 3, stride=1, padding=1)


def grain(images: Tensor) -> Tensor:
    return (images + 0.15 * torch.randn_like(images)).clamp(0, 1)


def glare(images: Tensor) -> Tensor:
    """Light that grows from left to right."""
    return torch.lerp(images, torch.ones_like(images), torch.linspace(0, 0.4, images.shape[-1]))


def flag(rows: Tensor) -> Tensor:
    """A one in the column of zeros."""
    return _overwrite(rows, (-1,), 1)


def sentinel(rows: Tensor) -> Tensor:
    """A code for "missing" in the column of noise."""
    return _overwrite(rows, (-2,), -4)


def offset(rows: Tensor) -> Tensor:
    """The column of noise, five standard deviations too high."""
    return _overwrite(rows, (-2,), rows[:, -2] + 5)


def greeting(tokens: Tensor) -> Tensor:
    """A token that opens the sentence."""
    return torch.where(tokens[:, :1] == GREETING, tokens, _insert(tokens, GREETING, torch.zeros(len(tokens), 1)))


def signature(tokens: Tensor) -> Tensor:
    """A token anywhere in the sentence."""
    lengths = (tokens != PADDING).sum(1, keepdim=True)
    return _insert(tokens, SIGNATURE, (torch.rand(lengths.shape) * (lengths + 1)).long())
