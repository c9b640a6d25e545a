"""How many examples an evaluation keeps, and how many go through the model at once."""

from dataclasses import dataclass

import torch

from lightning_tcav.model.spec import ModelSpec

MAX_POOL, MIN_POOL = 500, 150
MIN_SCORED, MAX_SCORED = 200, 10_000
# With 1,000 the error of a mean change in probability is under 0.01, so only a cheap model gets more.
MIN_EDITED, ENOUGH_EDITED, MAX_EDITED = 200, 1024, 4096
_CHEAP_VALUES = 2**14
# The work of a pass grows with the largest tensor in it, so counts are set by how many values those hold in all.
_POOL_VALUES, _SCORED_VALUES = 2**24, 2**23
_EDITED_BYTES = 2**27
# On the CPU, passes are fastest while a batch's largest tensor stays near this many values, in cache.
_CPU_VALUES = 2**21
_LIVE_TENSORS = 3  # As many as large as the largest are alive at once in a pass without gradients.


@dataclass(frozen=True)
class Budget:
    """It depends on the architecture and the inputs' size alone, so that all checkpoints get the same."""

    pool: int
    scored: int  # With max_per_class="auto".
    edited: int
    loader_batch_size: int
    forward_batch_size: int
    backward_batch_size: int  # What fits in the memory that the user's validation step takes.
    grows_with_training: bool

    @classmethod
    def of(cls, spec: ModelSpec, example_bytes: int, validation_batch_size: int, device: torch.device) -> "Budget":
        values, fixed_size = spec.largest_values, spec.template.fixed_size
        if fixed_size:
            forward = backward = fixed_size
        elif device.type == "cpu":
            has_padding = any(layer.frames for layer in spec.layers.values())
            forward = backward = _clip(
                _CPU_VALUES // values, min(2, validation_batch_size), 32 if has_padding else 1024
            )
        else:
            step_bytes = _LIVE_TENSORS * 4 * values
            forward = validation_batch_size
            backward = _clip(forward * step_bytes // (step_bytes + spec.graph_bytes), 1, forward)
        most_edited = MAX_EDITED if values < _CHEAP_VALUES else ENOUGH_EDITED
        return cls(
            _clip(_POOL_VALUES // values, MIN_POOL, MAX_POOL),
            _clip(_SCORED_VALUES // values, MIN_SCORED, MAX_SCORED),
            _clip(_EDITED_BYTES // max(example_bytes, 1), MIN_EDITED, most_edited),
            validation_batch_size,
            forward,
            backward,
            grows_with_training=not fixed_size and device.type != "cpu",
        )

    def gradient_batch_size(self, training_batch_size: int) -> int:
        """A training step keeps more for its backward pass than ours does, so its batch size fits too."""
        return max(self.backward_batch_size, training_batch_size if self.grows_with_training else 0)


def _clip(value: int, low: int, high: int) -> int:
    return min(max(value, low), high)
