"""Where and how model passes run. A Trainer and `tcav()` each supply one."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from lightning_tcav.compat.lightning import overrides
from lightning_tcav.data.fields import Batch, copy_of, map_fields
from lightning_tcav.devices import work_device
from lightning_tcav.engine.ranks import Ranks
from lightning_tcav.errors import TCAVError
from lightning_tcav.model.interception import unintercepted
from lightning_tcav.model.muting import muted
from lightning_tcav.model.probe import Precision
from lightning_tcav.model.readers import Step

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
# Steps often plot or save their first batch, so ours never claim to be it.
_BATCH_INDEX = 1


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    transfer: Callable[[Batch], Batch]  # From the loader, through the user's transfer hooks, to the device.
    has_transfer_hooks: bool
    precision: Precision
    step: Step | None  # The user's validation step, as a function of the batch alone.
    datamodule: object = None
    ranks: Ranks = field(default_factory=Ranks)
    training_batch_size: Callable[[], int] = lambda: 0  # It is not yet known during the sanity check.

    @cached_property
    def work_device(self) -> torch.device:
        return work_device(self.device)

    def place(self, batch: Batch) -> Batch:
        """`batch` as the step would get it. Hooks, and objects that move themselves, get a copy to change."""
        if self.has_transfer_hooks:
            return self.transfer(copy_of(batch))
        return self.transfer(map_fields(batch, lambda _, part: part if isinstance(part, Tensor) else copy_of(part)))


def transfer_hook(name: str, datamodule: object, module: object) -> Callable[..., Batch] | None:
    """The user's version of a transfer hook. Lightning, too, prefers the DataModule's to the module's."""
    return next((getattr(owner, name) for owner in (datamodule, module) if overrides(owner, name)), None)


def bind_step(module: nn.Module, name: str, dataloader_idx: int, has_several_loaders: bool) -> Step:
    """A step for us to run: muted, and given whichever of `batch_idx` and `dataloader_idx` it takes."""
    step = unintercepted(module, name)
    signature = inspect.signature(step)
    if "dataloader_iter" in signature.parameters:
        raise TCAVError("A step that takes `dataloader_iter` hides its batches from callbacks. Make it take `batch`.")
    with_loader = (_BATCH_INDEX, dataloader_idx)
    for extra in [with_loader] * has_several_loaders + [(_BATCH_INDEX,), (), with_loader]:
        try:
            signature.bind(None, *extra)
            break
        except TypeError:
            continue

    def run(batch: Batch) -> object:
        with muted():
            return step(batch, *extra)

    return run
