"""Running the user's code only as far as a tensor that a recording found."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_tcav.data.fields import map_tensors, tensors_of
from lightning_tcav.errors import TCAVError
from lightning_tcav.model.isolation import sharded_parts
from lightning_tcav.model.lineage import TRANSPARENT, StopStep, Trail, operation_name


def run_to(trail: Trail, model: nn.Module, run: Callable[[], object]) -> Tensor:
    """Call `run()`, and stop it at the tensor that `trail` leads to, before it can log or count anything."""
    catcher = Catcher(trail, stops=True)
    with suppress(StopStep), catcher.watching(model):
        run()
    if catcher.found is None:
        raise TCAVError(
            f"On this batch the model did not give its output where it did before, after {trail.module!r}. "
            "Pass `forward=` to say how to call it."
        )
    return catcher.found


class Catcher(TorchFunctionMode):
    """Finds a trail's tensor, by numbering those that follow from a module's output as `StepRecorder` does.

    Args:
        stops: Whether to end the run there. If not, the run may be the user's real step, and a copy is kept.
        change: The run goes on with what this makes of the tensor. The tensor itself is kept, with its graph.
    """

    def __init__(self, trail: Trail, *, stops: bool, change: Callable[[Tensor], Tensor] | None = None) -> None:
        super().__init__()
        self.found: Tensor | None = None
        self._trail, self._stops, self._change = trail, stops, change
        self._steps = WeakIdKeyDictionary()  # The steps that led to each tensor.
        self._occurrences = Counter[tuple[str, ...]]()
        self._open_shards = 0

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(model.get_submodule(self._trail.module).register_forward_hook(self._module_returned))
            for part in sharded_parts(model) if self._stops else ():
                stack.enter_context(part.register_forward_pre_hook(self._shard_entered))
                stack.enter_context(part.register_forward_hook(self._shard_left))
            if self._trail.steps:
                stack.enter_context(self)
            yield

    def _module_returned(self, _module: nn.Module, _inputs: object, output: object) -> object:
        if self._occurrences or self._trail.position >= len(tensors := tensors_of([output])):
            return None
        self._note(tensors[self._trail.position], ())
        return self._changed(output)

    def _shard_entered(self, *_: object) -> None:
        self._open_shards += 1

    def _shard_left(self, *_: object) -> None:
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
            return self._changed(result)
        return result

    def _changed(self, result: object) -> object:
        change, found = self._change, self.found
        if change is None or found is None:
            return result
        return map_tensors(result, lambda tensor: change(tensor) if tensor is found else tensor)

    def _note(self, tensor: Tensor, steps: tuple[str, ...]) -> None:
        self._steps[tensor] = steps
        if (steps, self._occurrences[steps]) == (self._trail.steps, self._trail.occurrence):
            self.found = tensor if self._stops or self._change else tensor.detach().clone()
        self._occurrences[steps] += 1
        self._stop_if_done()

    def _stop_if_done(self) -> None:
        # A sharded module must run to its end, where it frees its parameters and prepares the backward pass.
        if self._stops and self.found is not None and not self._open_shards:
            raise StopStep
