"""Running our own passes without leaving a trace on the model or the process."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_tcav.compat.lightning import inherits
from lightning_tcav.compat.torch import eager, parameter_table
from lightning_tcav.data.fields import map_tensors
from lightning_tcav.model.outlets import watching_outlets
from lightning_tcav.model.snapshot import preserved

Reset = Callable[[], None]


@contextmanager
def isolated(model: nn.Module, device: torch.device, seed: int, others: Sequence[object] = ()) -> Iterator[Reset]:
    """Hold the model in eval mode, hookable and differentiable, and undo all that the block does to it.

    Yields a function that returns the model and the random generators to their state at the start, so that no
    pass depends on those before it.

    Args:
        others: More of the user's objects that the block may change, such as a DataModule.
    """
    modules, shards = list(model.modules()), sharded_parts(model)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(private_randomness(seed, device))
        stack.enter_context(eager())
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)  # It hands hooks nested tensors.
        if device.type == "cuda" and any(isinstance(module, nn.RNNBase) for module in modules):
            stack.enter_context(replaced(torch.backends.cudnn, "enabled", False))  # No RNN backward in eval mode.
        for module in modules:
            if module.training:  # The flag, not `eval()`: overrides of `train()` may merge or round weights.
                stack.enter_context(replaced(module, "training", False))
            if inherits(module, "LightningModule"):
                stack.enter_context(silenced(module))
        # With frozen weights autograd records nothing before the first hooked layer. FSDP must not see a change.
        for parameter in () if shards else model.parameters():
            if parameter.requires_grad and not parameter.is_inference():
                stack.enter_context(replaced(parameter, "requires_grad", False))
        managed_by_fsdp = set(map(id, [*map(parameter_table, modules), *model.parameters()] if shards else ()))
        # It ends last, when the undoing has dropped any file that a step opened and kept.
        stack.enter_context(watching_outlets(model))
        restore = stack.enter_context(preserved(model, others, skip=managed_by_fsdp))

        def reset() -> None:
            restore()
            seed_everything(seed, device)

        yield reset


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute for the length of the block. A method of the class is only hidden, and then shows again."""
    hides_method = callable(value) and name not in vars(owner)
    earlier = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if hides_method else setattr(owner, name, earlier)


@contextmanager
def private_randomness(seed: int, device: torch.device) -> Iterator[None]:
    """Seed Python's, NumPy's and torch's generators, and put them back afterwards."""
    restore = saved_randomness(device)
    try:
        seed_everything(seed, device)
        yield
    finally:
        restore()


def saved_randomness(device: torch.device) -> Reset:
    """A function that puts Python's, NumPy's and torch's generators back as they are now."""
    python, numpy, host = random.getstate(), np.random.get_state(), torch.get_rng_state()
    accelerator = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(host)
        if accelerator is not None:
            torch.get_device_module(device).set_rng_state(accelerator, device)

    return restore


@contextmanager
def silenced(module: nn.Module) -> Iterator[None]:
    """Keep a LightningModule from logging."""
    with ExitStack() as stack:
        for method in ("log", "log_dict", "print"):
            stack.enter_context(replaced(module, method, _do_nothing))
        yield


def seed_everything(seed: int, device: torch.device) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)


def sharded_parts(model: nn.Module) -> list[nn.Module]:
    """The modules under FSDP2. Their passes are collectives, which every rank must make alike and to the end."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return []
    from torch.distributed.fsdp import FSDPModule  # Slow to import.

    return [module for module in model.modules() if isinstance(module, FSDPModule)]


class CloneInferenceTensors(TorchFunctionMode):
    """Lets a pass use, and change, tensors that the user's own step made under `inference_mode`."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        args, kwargs = map_tensors((args, kwargs), _usable)
        return func(*args, **(kwargs or {}))


def _usable(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_inference() and not torch.is_inference_mode_enabled() else tensor


def _do_nothing(*_: object, **__: object) -> None:
    pass
