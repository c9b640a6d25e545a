"""Running our own passes without leaving a trace on the model or the process."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointFunction

# Observers and counters that change in eval mode are small; masks and tables that do not are large.
_SMALL_BUFFER = 8192


@contextmanager
def private_randomness(seed: int, device: torch.device) -> Iterator[None]:
    """Seed Python's, NumPy's and torch's generators, and put them back afterwards."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            backend = torch.get_device_module(device)
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield


def is_sharded(model: nn.Module) -> bool:
    """Whether forward passes are collectives (FSDP2), which every rank must make alike and to the end."""
    return any(hasattr(module, "_get_fsdp_state") for module in model.modules())


class Isolation:
    """`with isolation():` holds the model fixed, in eval mode, hookable and differentiable.

    It lists the model's parts once, because it is entered for every validation batch.
    """

    def __init__(self, model: nn.Module, device: torch.device, seed: int) -> None:
        self._device, self._seed = device, seed
        self._modules = list(model.modules())
        # FSDP decides what to reduce from `requires_grad`, and remembers it.
        self._parameters = [] if is_sharded(model) else [p for p in model.parameters() if not p.is_inference()]
        self._buffers = [
            buffer
            for module in self._modules
            if not isinstance(module, _NormBase)
            for buffer in module.buffers(recurse=False)
            if buffer.numel() <= _SMALL_BUFFER and not buffer.is_inference()
        ]
        self._recurrent = any(isinstance(module, nn.RNNBase) for module in self._modules)

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with ExitStack() as stack:

            def swap(owner: Any, name: str, value: Any) -> None:
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)

            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.autocast(self._device.type, enabled=False))
            stack.enter_context(private_randomness(self._seed, self._device))
            # The flag, not `eval()`: overrides of `train()` may merge or round weights.
            for module in self._modules:
                if module.training:
                    swap(module, "training", False)
            # With frozen weights autograd records nothing before the first hooked layer.
            for parameter in self._parameters:
                if parameter.requires_grad:
                    swap(parameter, "requires_grad", False)
            for buffer in self._buffers:
                swap(buffer, "data", buffer.data.clone())
            if self._recurrent and self._device.type == "cuda":  # cuDNN has no RNN backward in eval mode.
                swap(torch.backends.cudnn, "enabled", False)
            stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)  # It hands hooks nested tensors.
            if "torch._dynamo" in sys.modules:  # Compiled code skips new hooks. Without dynamo there is none.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if "apply" not in vars(CheckpointFunction):
                CheckpointFunction.apply = staticmethod(_run_directly)
                stack.callback(delattr, CheckpointFunction, "apply")
            yield


def _run_directly(function: Callable[..., Any], _preserve_rng: bool, *args: Any) -> Any:
    """Stands in for reentrant checkpointing, which refuses `autograd.grad`."""
    return function(*args)


class CloneInferenceTensors(TorchFunctionMode):
    """Lets autograd use caches that a model first filled under `inference_mode`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, lambda t: t.clone() if t.is_inference() else t, (args, kwargs))
        return func(*args, **(kwargs or {}))
