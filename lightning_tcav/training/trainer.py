"""Reading a Trainer: its loaders, its devices, and the path that a validation batch takes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pytorch_lightning import Callback, Trainer

from lightning_tcav.compat.lightning import inherits, request_validation_loaders
from lightning_tcav.data.fields import Batch
from lightning_tcav.data.loaders import listed, pick
from lightning_tcav.data.validation import ValidationData
from lightning_tcav.engine.ranks import Ranks
from lightning_tcav.engine.runtime import TRANSFER_HOOKS, Runtime, bind_step, transfer_hook
from lightning_tcav.errors import TCAVError
from lightning_tcav.model.interception import unintercepted
from lightning_tcav.model.isolation import isolated


def check_strategy(trainer: Trainer) -> None:
    if inherits(trainer.strategy, "FSDPStrategy", "DeepSpeedStrategy", "XLAStrategy", "SingleDeviceXLAStrategy"):
        raise TCAVError(
            f"{type(trainer.strategy).__name__} does not allow the extra backward pass that TCAV needs. Shard with "
            "ModelParallelStrategy and `fully_shard` (FSDP2), or score checkpoints with `tcav_checkpoints`."
        )


def callbacks_of(trainer: Trainer) -> list[Callback]:
    callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    return callbacks


def stage_of(trainer: Trainer) -> str:
    """The method that the user called: `fit`, `validate` or `test`."""
    return trainer.state.fn.value if trainer.state.fn else ""


def step_name(trainer: Trainer) -> str:
    return "test_step" if trainer.state.fn == "test" else "validation_step"


def loaders_of(trainer: Trainer) -> object:
    """What the user's hook for validation or test loaders returned."""
    loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    if loaders is None:  # Before the first validation, Lightning may not have asked for them yet.
        with isolated(trainer.lightning_module, trainer.strategy.root_device, 0, [datamodule_of(trainer)]):
            loaders = request_validation_loaders(trainer)
    if loaders is None:
        raise TCAVError("TCAVCallback scores validation batches, but there are none. Give `fit` a validation loader.")
    return loaders


def validation_data(loaders: object, dataloader_idx: int) -> ValidationData:
    return ValidationData(pick(loaders, dataloader_idx))


def has_transfer_hooks(trainer: Trainer) -> bool:
    return any(transfer_hook(name, datamodule_of(trainer), trainer.lightning_module) for name in TRANSFER_HOOKS)


def transfer_of(trainer: Trainer, dataloader_idx: int) -> Callable[[Batch], Batch]:
    """The steps by which Lightning's loops take a batch from the loader to the step."""
    convert = unintercepted(trainer.precision_plugin, "convert_input")
    before = transfer_hook(TRANSFER_HOOKS[0], datamodule_of(trainer), trainer.lightning_module)

    def transfer(batch: Batch) -> Batch:
        batch = before(convert(batch), dataloader_idx) if before else convert(batch)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=dataloader_idx)

    return transfer


def runtime_of(trainer: Trainer, loaders: object, dataloader_idx: int) -> Runtime:
    module, plugin, datamodule = trainer.lightning_module, trainer.precision_plugin, datamodule_of(trainer)
    if (trainer.distributed_sampler_kwargs or {}).get("num_replicas", trainer.world_size) != trainer.world_size:
        raise TCAVError(
            "Tensor parallelism splits a layer's activations, which TCAV needs whole. "
            "Set tensor_parallel_size=1, or score checkpoints with `tcav_checkpoints`."
        )
    return Runtime(
        trainer.strategy.root_device,
        transfer_of(trainer, dataloader_idx),
        has_transfer_hooks(trainer),
        plugin.forward_context,
        bind_step(module, step_name(trainer), dataloader_idx, len(listed(loaders)) > 1),
        datamodule,
        Ranks(trainer.global_rank, trainer.world_size),
        training_batch_size=lambda: _batch_size(trainer.train_dataloader) if trainer.state.fn == "fit" else 0,
    )


@contextmanager
def as_if_validating(trainer: Trainer) -> Iterator[None]:
    """Transfer hooks ask `trainer.training` whether to augment."""
    stage = trainer.state.stage
    trainer.validating = True
    try:
        yield
    finally:
        trainer.state.stage = stage


@contextmanager
def called_first(trainer: Trainer, is_ours: Callable[[Callback], bool]) -> Iterator[None]:
    """Put our callbacks ahead of the others, which may swap the validated weights out when the validation ends.

    Lightning's `WeightAveraging` does. The list is replaced and not changed, since Lightning is looping over it.
    """
    usual = callbacks_of(trainer)
    ours_first = sorted(usual, key=lambda callback: not is_ours(callback))
    if ours_first == usual:
        yield
        return
    trainer.callbacks = ours_first  # type: ignore[attr-defined]
    try:
        yield
    finally:
        trainer.callbacks = usual  # type: ignore[attr-defined]


def _batch_size(loaders: object) -> int:
    sizes = [getattr(getattr(loader, "batch_sampler", None), "batch_size", None) for loader in listed(loaders)]
    return min((size for size in sizes if isinstance(size, int)), default=0)


def datamodule_of(trainer: Trainer) -> object:
    return getattr(trainer, "datamodule", None)
