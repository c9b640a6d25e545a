"""Reading a Trainer: its loaders, devices and steps, some of which Lightning keeps in private attributes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_tcav.data.loaders import pick
from lightning_tcav.engine.ranks import Ranks
from lightning_tcav.engine.runtime import Runtime, overrides
from lightning_tcav.errors import TCAVError
from lightning_tcav.model.isolation import private_randomness


def inherits(value: Any, *names: str) -> bool:
    """`isinstance` by name, which holds for both of Lightning's class trees."""
    return any(base.__name__ in names for base in type(value).__mro__)


def check_strategy(trainer: Any) -> None:
    if inherits(trainer.strategy, "FSDPStrategy", "DeepSpeedStrategy", "XLAStrategy", "SingleDeviceXLAStrategy"):
        raise TCAVError(
            f"{type(trainer.strategy).__name__} does not allow the extra backward pass that TCAV needs. Shard with "
            "ModelParallelStrategy and `fully_shard` (FSDP2), or score checkpoints with `tcav_checkpoints`."
        )


def runtime_of(trainer: Any, dataloader_idx: int) -> Runtime:
    module, plugin = trainer.lightning_module, trainer.precision_plugin
    if (trainer.distributed_sampler_kwargs or {}).get("num_replicas", trainer.world_size) != trainer.world_size:
        raise TCAVError(
            "Tensor parallelism splits a layer's activations, which TCAV needs whole. "
            "Set tensor_parallel_size=1, or score checkpoints with `tcav_checkpoints`."
        )

    def place(batch: Any) -> Any:  # The steps that Lightning's evaluation loop takes.
        batch = module._on_before_batch_transfer(plugin.convert_input(batch), dataloader_idx=dataloader_idx)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=dataloader_idx)

    edits_on_host = any(
        overrides(owner, hook)
        for owner in (module, trainer.datamodule)
        for hook in ("on_before_batch_transfer", "transfer_batch_to_device")
    )
    ranks = Ranks(trainer.global_rank, trainer.world_size)
    return Runtime(trainer.strategy.root_device, place, plugin.forward_context, edits_on_host, ranks)


def loader_of(trainer: Any, dataloader_idx: int) -> Any:
    loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    if loaders is None:  # Before the first validation, Lightning may not have asked for them yet.
        source = trainer.fit_loop.epoch_loop.val_loop._data_source
        if not source.is_defined():
            raise TCAVError(
                "TCAVCallback scores validation batches, but there are none. Give `fit` a validation loader."
            )
        with private_randomness(0, trainer.strategy.root_device):
            loaders = source.dataloader()
    return pick(loaders, dataloader_idx)


def batch_limit(trainer: Any) -> int | None:
    limit = trainer.limit_test_batches if trainer.testing else trainer.limit_val_batches
    return limit if isinstance(limit, int) else None


@contextmanager
def as_if_validating(trainer: Any) -> Iterator[None]:
    """Transfer hooks ask `trainer.training` whether to augment."""
    stage = trainer.state.stage
    trainer.validating = True
    try:
        yield
    finally:
        trainer.state.stage = stage


def logging_step(trainer: Any) -> int:
    """The step that Lightning has just logged this validation's scalars at."""
    return int(trainer.callback_metrics.get("step", trainer.fit_loop.epoch_loop._batches_that_stepped))


def is_spawned(trainer: Any) -> bool:
    return inherits(trainer.strategy.launcher, "_MultiProcessingLauncher")


def is_compiled(module: Any) -> bool:
    return bool(getattr(module, "_compiler_ctx", None)) or any(
        hasattr(part, "_orig_mod") or part._compiled_call_impl is not None for part in module.modules()
    )
