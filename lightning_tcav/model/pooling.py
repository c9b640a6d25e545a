"""How a layer's output, and the gradient there, become one vector per example."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from lightning_tcav.errors import TCAVError
from lightning_tcav.model.hooks import Site, Value, data_of, with_data


@dataclass(frozen=True)
class Layer:
    """A hooked tensor, and the way it is pooled.

    A pooled vector moves by `v` when every position that it averages moves by `v`. So the derivative along
    `v` takes the *sum* of the gradient over those positions, where the activation takes their mean.
    """

    site: Site
    batch_axis: int
    pooling: str

    def activations(self, value: Value, mask: Tensor | None) -> Tensor:
        total, count = self._sum(value, mask)
        return total if count is None else total / count

    def gradients(self, value: Value, mask: Tensor | None) -> Tensor:
        return self._sum(value, mask)[0]

    def spread(self, step: Tensor, like: Value, mask: Tensor | None) -> Tensor:
        """The change to the layer's output that moves the pooled vector by `step`: the adjoint of the sum."""
        zeros = torch.zeros_like(data_of(like))
        return torch.autograd.functional.vjp(lambda x: self.gradients(with_data(like, x), mask), zeros, step)[1]

    def _sum(self, value: Value, mask: Tensor | None) -> tuple[Tensor, Tensor | int | None]:
        x, mask = batch_first(value, self.batch_axis, mask)
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        if self.pooling == "flatten":
            return x.reshape(len(x), -1), None
        x = x.flatten(2).transpose(1, 2) if self.pooling == "spatial_mean" else x.flatten(1, -2)
        if mask is not None and mask.shape != x.shape[:2]:
            mask = None
        if self.pooling == "first_token":  # The first real one, since padding may be on the left.
            rows = torch.arange(len(x), device=x.device)
            return (x[:, 0] if mask is None else x[rows, mask.byte().argmax(1)]), None
        if mask is None:
            return x.sum(1), x.shape[1]
        return x.masked_fill(~mask[..., None], 0).sum(1), mask.sum(1, keepdim=True).clamp(min=1)


def batch_first(value: Value, batch_axis: int, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    if isinstance(value, PackedSequence):
        padded, lengths = pad_packed_sequence(value, batch_first=True)
        return padded, (torch.arange(padded.shape[1]) < lengths[:, None]).to(padded.device)
    return value.movedim(batch_axis, 0), mask


def choose_pooling(wanted: str, name: str, value: Value, batch_axis: int, mask: Tensor | None) -> str:
    x, mask = batch_first(value, batch_axis, mask)
    if x.ndim <= 2:
        return "flatten"
    if mask is None or x.ndim > 3:
        return "flatten" if wanted == "auto" else wanted
    fitting = [kind for kind, axis in (("token_mean", 1), ("spatial_mean", 2)) if x.shape[axis] == mask.shape[1]]
    if wanted == "auto":
        return fitting[0] if fitting else "flatten"
    if wanted.endswith("mean") and wanted not in fitting:
        raise TCAVError(
            f"pooling={wanted!r} would average padding at {name!r}: its output {tuple(x.shape)} does not line up "
            f"with the mask {tuple(mask.shape)}. Choose another layer or pooling, or return its 'mask' from `forward`."
        )
    return wanted
