"""The private corners of torch that we depend on."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction

if TYPE_CHECKING:
    from tensorboard.compat.proto.summary_pb2 import Summary
    from torch.utils.tensorboard import SummaryWriter

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def plain_name(name: str) -> str:
    """A dotted name without the parts that compilation and checkpointing wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def uncompiled(model: nn.Module) -> nn.Module:
    """The module that `torch.compile` wrapped, or `model` itself."""
    return getattr(model, "_orig_mod", model)


def is_compiled(model: nn.Module) -> bool:
    """Whether any part or method of `model` has been through `torch.compile`."""
    return any(
        uncompiled(part) is not part
        or any(hasattr(type(value), "__get__") and hasattr(value, "_torchdynamo_orig_callable") for value in values)
        for part in model.modules()
        for values in (vars(part).values(), vars(type(part)).values())
    )


def eager() -> AbstractContextManager[object]:
    """Compiled code skips new hooks, so run it uncompiled. Importing dynamo only to say so would take seconds."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def parameter_table(module: nn.Module) -> object:
    """The dict in which FSDP swaps a module's sharded and whole parameters."""
    return module._parameters


@contextmanager
def without_reentrant_checkpointing() -> Iterator[None]:
    """Run this thread's reentrant checkpoints as plain calls.

    They refuse `autograd.grad` and hide the layers inside them from the graph. torch has no switch for them,
    and `backward()` is no substitute: under FSDP it would reduce gradients into the user's parameters.
    """
    thread, original, earlier = threading.get_ident(), CheckpointFunction.apply, vars(CheckpointFunction).get("apply")

    def apply(function: Callable[..., object], preserve_rng: bool, *args: object) -> object:
        return function(*args) if threading.get_ident() == thread else original(function, preserve_rng, *args)

    CheckpointFunction.apply = staticmethod(apply)
    try:
        yield
    finally:
        del CheckpointFunction.apply
        if earlier:
            CheckpointFunction.apply = earlier


def add_summary(writer: "SummaryWriter", summary: "Summary", step: int) -> None:
    """Write many values as one event, which is many times faster than the public call for each."""
    writer._get_file_writer().add_summary(summary, step)
