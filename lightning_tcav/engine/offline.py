"""Evaluating without a Trainer: we run the loader ourselves, on the device that the model is on."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import NamedTuple, cast

import numpy as np
import torch
from lightning_fabric.utilities import move_data_to_device
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset
from tqdm.auto import tqdm

from lightning_tcav.compat.lightning import inherits, overrides
from lightning_tcav.compat.torch import uncompiled
from lightning_tcav.data import loaders
from lightning_tcav.data.fields import Batch, Item, copy_of, map_tensors
from lightning_tcav.data.layout import rows_of
from lightning_tcav.data.validation import ValidationData
from lightning_tcav.devices import CPU, host_by_default
from lightning_tcav.engine.collector import Collector, Delivery, ValidationSample
from lightning_tcav.engine.evaluation import evaluate
from lightning_tcav.engine.options import Options
from lightning_tcav.engine.plan import EvaluationPlan
from lightning_tcav.engine.planning import build_plan
from lightning_tcav.engine.runtime import TRANSFER_HOOKS, Runtime, bind_step, transfer_hook
from lightning_tcav.errors import TCAVError
from lightning_tcav.model.isolation import private_randomness
from lightning_tcav.results.result import TCAVResult

_BATCH_SIZE = 64


class OwnedLoader(NamedTuple):
    """One of a DataModule's validation loaders."""

    loader: object
    owner: object = None  # The DataModule, whose transfer hooks the batches need.
    index: int = 0  # type: ignore[assignment]
    is_one_of_several: bool = False
    max_batches: int | None = None


@dataclass(frozen=True)
class Prepared:
    """A plan and the validation examples."""

    plan: EvaluationPlan
    sample: ValidationSample
    max_batches: int | None = None

    def for_new_weights(self, progress: bool = False) -> "Prepared":
        """The examples stay good, but any outputs kept with them do not."""
        plan, data = self.plan, self.sample.data
        if not plan.needs_all_outputs:
            return self
        with private_randomness(plan.options.seed, plan.runtime.device):
            batches = map(copy_of, cast(Iterable[Batch], data.loader))
            return Prepared(plan, _collect(plan, data, batches, self.max_batches, progress), self.max_batches)

    def score(self, progress: bool = False, **stamp: object) -> TCAVResult:
        plan, sample = self.plan, self.sample
        total = sum(examples.size for examples in plan.reference.sets) + len(sample.pool) + int(sample.scored.sum())
        with progress_bar(f"TCAV at {', '.join(plan.spec.layers)}", total, progress) as bar:
            return evaluate(plan, sample, stamp, bar.update)


@host_by_default()
def prepare(model: nn.Module, data: object, options: Options, progress: bool = False) -> Prepared:
    """Plan the evaluation, and read the validation data once."""
    with private_randomness(options.seed, device_of(model)):  # Loaders and transforms draw random numbers too.
        owned = owned_loader(data)
        owned = owned._replace(loader=list(owned.loader)) if isinstance(owned.loader, Iterator) else owned
        validation = ValidationData(owned.loader)
        batches = map(copy_of, cast(Iterable[Batch], validation.loader))
        first = list(islice(batches, 1))
        plan = plan_for(model, owned, options, next(iter(first), None))
        sample = _collect(plan, validation, chain(first, batches), owned.max_batches, progress)
        return Prepared(plan, sample, owned.max_batches)


def device_of(model: nn.Module) -> torch.device:
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), CPU)


def owned_loader(data: object) -> OwnedLoader:
    """Any form of data that `tcav` takes."""
    source = validation_loader(data) if hasattr(data, "val_dataloader") else data
    owned = source if isinstance(source, OwnedLoader) else OwnedLoader(source)
    return owned._replace(loader=_as_loader(owned.loader))


def plan_for(model: nn.Module, owned: OwnedLoader, options: Options, first: Batch | None) -> EvaluationPlan:
    model = uncompiled(model)
    floats = (tensor.dtype for tensor in chain(model.parameters(), model.buffers()) if tensor.is_floating_point())
    runtime = _runtime(model, owned, device_of(model), next(floats, torch.get_default_dtype()))
    return build_plan(model, options, runtime, ValidationData(owned.loader), first)


def _collect(
    plan: EvaluationPlan, data: ValidationData, batches: Iterable[Batch], max_batches: int | None, progress: bool
) -> ValidationSample:
    collector = Collector(plan, data)
    with progress_bar("Reading the validation data", data.size, progress) as bar:
        for batch in islice(batches, max_batches):
            collector.add(Delivery(batch))
            bar.update(plan.layout.size_of(batch))
    sample = collector.finish()
    if data.size is None and max_batches is None:
        plan.annotations.check_count(len(sample.keys))
    return sample


def validation_loader(datamodule: object, index: int = 0) -> OwnedLoader:
    """Never calls `setup`, which might split the data afresh and put training examples in the validation set."""
    try:
        offered = datamodule.val_dataloader()  # type: ignore[attr-defined]
        loader = loaders.pick(offered, index)
        if getattr(loader, "dataset", loader) is None:
            raise AttributeError("its dataset is None")
    except (AttributeError, TypeError) as error:
        raise TCAVError(f"`val_dataloader()` failed ({error}). Call the DataModule's `setup('fit')` first.") from error
    return OwnedLoader(loader, datamodule, index, len(loaders.listed(offered)) > 1)


def _runtime(model: nn.Module, owned: OwnedLoader, device: torch.device, dtype: torch.dtype) -> Runtime:
    before, move, after = (transfer_hook(name, owned.owner, model) for name in TRANSFER_HOOKS)

    def transfer(batch: Batch) -> Batch:
        batch = map_tensors(batch, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
        batch = before(batch, owned.index) if before else batch
        batch = move(batch, device, owned.index) if move else move_data_to_device(batch, device)
        return after(batch, owned.index) if after else batch

    # Our arithmetic turns autocast off, so note the caller's setting for the model's passes.
    autocast = partial(
        torch.autocast, device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
    )
    steps = [
        name
        for name in ("validation_step", "test_step")
        if inherits(model, "LightningModule") and overrides(model, name)
    ]
    step = bind_step(model, steps[0], owned.index, owned.is_one_of_several) if steps else None
    return Runtime(device, transfer, bool(before or move or after), autocast, step, owned.owner)


def _as_loader(data: object) -> object:
    if isinstance(data, Tensor | np.ndarray):
        data = (data,)
    if isinstance(data, Mapping):
        data = DataLoader(cast(Dataset[Item], rows_of(data)), batch_size=_BATCH_SIZE)
    elif isinstance(data, tuple) and loaders.is_columns(data):
        data = TensorDataset(*map(torch.as_tensor, data))
    if loaders.is_indexed(data):
        reordered = isinstance(loaders.sampler_of(data), (DistributedSampler, *loaders.SHUFFLING))
        return loaders.in_order(data, data.batch_size or _BATCH_SIZE) if reordered or data.generator else data
    if isinstance(data, Dataset) or (isinstance(data, Sized) and hasattr(data, "__getitems__")):
        return DataLoader(cast(Dataset[Item], data), batch_size=_BATCH_SIZE)
    return data


def progress_bar(description: str, total: int | None, shown: bool) -> "tqdm[None]":
    return tqdm(total=total, desc=description, unit=" examples", delay=2, leave=False, disable=not shown)
