"""Reading a map of logits, with a label for each position, as a few numbers for each example."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_tcav.errors import ADAPTER_HINT, TCAVError

_VOID = 255  # The usual label of positions that do not count.


@dataclass(frozen=True)
class Segmentation:
    channels: int
    dimensions: int  # Of the map.
    is_exclusive: bool  # Whether each position has one class, by a softmax.
    ignore_index: int | None

    @classmethod
    def of(
        cls, outputs: Tensor, labels: object, family: str | None, ignore_index: int | None = None
    ) -> "Segmentation | None":
        """`None` unless `outputs` is `(examples, classes, *positions)` and `labels` has a class for each position."""
        if (
            not isinstance(labels, Tensor)
            or outputs.ndim < 3
            or outputs.shape[2:].numel() == 1
            or family == "regression"
        ):
            return None
        channels, dimensions = outputs.shape[1], outputs.ndim - 2
        lead, size = labels.shape[:-dimensions], labels.shape[-dimensions:]
        # A model may predict at a lower resolution than its labels have.
        is_map = len(size) == dimensions and all(a >= b for a, b in zip(size, outputs.shape[2:], strict=True))
        if not is_map or lead not in [(len(outputs), *extra) for extra in ((), (1,), (channels,))]:
            return None
        if family is None and labels.is_floating_point() and not bool((labels == labels.round()).all()):
            return None
        has_channels = channels > 1 and lead[1:] == (channels,)
        return cls(
            channels,
            dimensions,
            family == "softmax" or (family is None and channels > 1 and not has_channels),
            ignore_index,
        )

    @property
    def classes(self) -> int:
        return max(self.channels, 2)

    def presence(self, labels: Tensor) -> Tensor:
        """`(examples, classes)`: which classes have a region."""
        if self.channels > 1 and not self._has_channels(labels):
            unknown = labels[(labels >= self.channels) & (labels != _VOID) & (labels != (self.ignore_index or _VOID))]
            if len(unknown):
                raise TCAVError(
                    f"A mask has the label {int(unknown[0])}, but the model has {self.channels} classes. {ADAPTER_HINT}"
                )
        return self._regions(labels).flatten(2).any(2)

    def summarise(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """`(examples, 3 * classes)`, in three blocks.

        The first is each class's mean logit over its region, which scores differentiate. The second is the log-odds of
        its mean probability there, or over the whole map if it has no region, which reliance is measured in. The
        third is always over the whole map, for a concept's examples, which have no regions.
        """
        logits = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        logits = torch.cat([-logits, logits], dim=1) if self.channels == 1 else logits
        regions = self._regions(labels.to(outputs.device)).to(logits.dtype)
        if regions.shape[2:] != logits.shape[2:]:
            regions = torch.nn.functional.interpolate(regions, logits.shape[2:], mode="area")
        logits, regions = logits.flatten(2), regions.flatten(2)
        areas = regions.sum(2, keepdim=True)
        shares = torch.where(areas > 0, regions / areas.clamp(min=1e-9), 1 / regions.shape[2])
        probabilities = logits.softmax(1) if self.is_exclusive else logits.sigmoid()
        means = torch.cat([(probabilities * shares).sum(2), probabilities.mean(2)], dim=1)
        return torch.cat([(logits * shares).sum(2), means.logit(1e-6)], dim=1)

    def _has_channels(self, labels: Tensor) -> bool:
        return self.channels > 1 and labels.ndim == self.dimensions + 2 and labels.shape[1] == self.channels

    def _regions(self, labels: Tensor) -> Tensor:
        if self._has_channels(labels):
            return labels > 0.5
        labels = labels.reshape(len(labels), 1, *labels.shape[-self.dimensions :])
        if self.channels == 1:
            return torch.cat([(labels >= 0) & (labels <= 0.5), labels > 0.5], dim=1)
        classes = torch.arange(self.channels, device=labels.device).view(1, -1, *[1] * self.dimensions)
        return (labels == classes) & (classes != (-1 if self.ignore_index is None else self.ignore_index))
