"""Running the user's code only as far as a tensor that a recording found."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_tcav.data.fields import tensors_of
from lightning_tcav.errors import TCAVError
from lightning_tcav.model.isolation import sharded_parts
from lightning_tcav.model.lineage import TRANSPARENT, StopStep, Trail, operation_name


def run_to(trail: Trail, model: nn.Module, run: Callable[[], object]) -> Tensor:
    """Call `run()`, and stop it at the tensor that `trail` leads to, before it can log or count anything."""
    catcher = _Catcher(trail)
    with ExitStack() as stack, suppress(StopStep):
        stack.enter_context(model.get_submodule(trail.module).register_forward_hook(catcher.module_returned))
        for part in sharded_parts(model):
            stack.enter_context(part.register_forward_pre_hook(catcher.shard_entered))
            stack.enter_context(part.register_forward_hook(catcher.shard_left))
        if trail.steps:
            stack.enter_context(catcher)
        run()
    if catcher.found is None:
        raise TCAVError(
            f"On this batch the model did not give its output where it did before, after {trail.module!r}. "
            "Pass `forward=` to say how to call it."
        )
    return catcher.found


class _Catcher(TorchFunctionMode):
    """Numbers the tensors that follow from a module's output as `StepRecorder` does."""

    def __init__(self, trail: Trail) -> None:
        super().__init__()
        self.found: Tensor | None = None
        self._trail = trail
        self._steps = WeakIdKeyDictionary()  # The steps that led to each tensor.
        self._occurrences = Counter[tuple[str, ...]]()
        self._open_shards = 0

    def module_returned(self, _module: nn.Module, _inputs: object, output: object) -> None:
        if not self._occurrences:
            self._note(tensors_of([output])[self._trail.position], ())

    def shard_entered(self, *_: object) -> None:
        self._open_shards += 1

    def shard_left(self, *_: object) -> None:
        self._open_shards -= 1
        self._stop_if_done()

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if self._occurrences and self.found is None:
            name = operation_name(func, args)
            earlier = [self._steps[tensor] for tensor in tensors_of([args, kwargs]) if tensor in self._steps]
            for tensor in tensors_of([args[0] if name == "setitem" else result]) if earlier else ():
                if name in TRANSPARENT:
                    self._steps[tensor] = earlier[0]
                else:
                    self._note(tensor, (*earlier[0], name))
        return result

    def _note(self, tensor: Tensor, steps: tuple[str, ...]) -> None:
        self._steps[tensor] = steps
        if (steps, self._occurrences[steps]) == (self._trail.steps, self._trail.occurrence):
            self.found = tensor
        self._occurrences[steps] += 1
        self._stop_if_done()

    def _stop_if_done(self) -> None:
        # A sharded module must run to its end, where it frees its parameters and prepares the backward pass.
        if self.found is not None and not self._open_shards:
            raise StopStep
