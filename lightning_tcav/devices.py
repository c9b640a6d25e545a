"""Moving tensors between the host and an accelerator without waiting for it more often than need be."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")
_users_default: ContextVar[torch.device] = ContextVar("users_default", default=CPU)
Key = TypeVar("Key")


def to_device(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    tensor = values if isinstance(values, Tensor) else torch.tensor(values, device=CPU)
    # Only a copy from the host may go on unwatched, and on MPS not even that.
    return tensor.to(device, non_blocking=tensor.device == CPU and device.type != "mps")


def to_host(tensors: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
    """Start all the copies, and then wait once."""
    *others, last = tensors.values()
    started = [
        t.to(CPU, non_blocking=t.device == last.device and t.device.type != "mps" and last.numel() > 0) for t in others
    ]
    return dict(zip(tensors, [*started, last.cpu()], strict=True))


def work_device(device: torch.device) -> torch.device:
    """Where statistics for a model on `device` are computed. They need float64, which some devices lack."""
    try:
        torch.empty((), dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return CPU
    return device


@contextmanager
def host_by_default() -> Iterator[None]:
    """Our bookkeeping stays on the host, whatever `torch.set_default_device` says."""
    default = torch.get_default_device()
    if default == CPU:
        yield
        return
    token = _users_default.set(default)
    try:
        with CPU:
            yield
    finally:
        _users_default.reset(token)


def users_default_device() -> AbstractContextManager[object]:
    """For running the user's code inside `host_by_default`."""
    default = _users_default.get()
    return nullcontext() if default == CPU else default
