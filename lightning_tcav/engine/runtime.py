"""Where and how model passes run. A Trainer and `tcav()` each supply one."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_tcav.engine.ranks import Ranks


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    place: Callable[[Any], Any]  # Takes a collated batch through the transfer hooks to the device.
    precision: Callable[[], AbstractContextManager[Any]]
    edits_on_host: bool = True  # Whether `place` may change the batch it is given.
    ranks: Ranks = field(default_factory=Ranks)

    @property
    def work_device(self) -> torch.device:
        """Where the statistics are computed. They need float64, which MPS lacks."""
        return torch.device("cpu") if self.device.type == "mps" else self.device


def overrides(owner: Any, hook: str) -> bool:
    """Whether `owner` has its own version of one of Lightning's hooks."""
    home = str(getattr(getattr(owner, hook, None), "__module__", ""))
    return hasattr(owner, hook) and not home.startswith(("pytorch_lightning.core", "lightning.pytorch.core"))
