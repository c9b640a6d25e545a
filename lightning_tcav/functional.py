"""TCAV for any `nn.Module`, without a Trainer."""

from collections.abc import Iterator, Mapping, Sized
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset
from tqdm.auto import tqdm

from lightning_tcav.data import loaders
from lightning_tcav.data.batches import map_tensors, rows_of
from lightning_tcav.data.validation import ValidationData
from lightning_tcav.engine.evaluation import Evaluation
from lightning_tcav.engine.options import Options
from lightning_tcav.engine.plan import Study
from lightning_tcav.engine.ranks import Ranks
from lightning_tcav.engine.runtime import Runtime, overrides
from lightning_tcav.errors import TCAVError
from lightning_tcav.model.isolation import private_randomness
from lightning_tcav.results.result import TCAVResult

_BATCH_SIZE = 64


def tcav(model: nn.Module, data: Any, concepts: Any, *, progress: bool = True, **options: Any) -> TCAVResult:
    """Measure how `model` relies on `concepts`, on the device that it is on. The model is left as it was.

    Args:
        model: Any module. A LightningModule's batch transfer hooks are applied.
        data: The labelled examples to score: a DataLoader, a Dataset, a LightningDataModule that is set up,
            a list of batches, or whole tensors as `(inputs, labels)` or in a dict.
        concepts: See `Options`.
        progress: Show a progress bar once the work has taken two seconds.
        options: See `Options`.
    """
    return evaluate(prepare(model, data, Options(concepts=concepts, **options)), progress)


def prepare(model: nn.Module, data: Any, options: Options) -> Study:
    tensors = list(chain(model.parameters(), model.buffers()))
    device = tensors[0].device if tensors else torch.device("cpu")
    dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.get_default_dtype())
    with private_randomness(options.seed, device):
        source = validation_loader(data) if hasattr(data, "val_dataloader") else data
        owner, loader = source if isinstance(source, OwnedLoader) else (None, source)
        loader = _as_loader(loader)
    owners = [owner, model]  # Lightning, too, prefers the DataModule's hooks to the module's.
    before, transfer, after = (
        next((getattr(owner, name) for owner in owners if overrides(owner, name)), None)
        for name in ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
    )

    def place(batch: Any) -> Any:
        batch = map_tensors(batch, lambda t: t.to(dtype) if t.is_floating_point() else t)
        batch = before(batch, 0) if before else batch
        batch = transfer(batch, device, 0) if transfer else map_tensors(batch, partial(_move, device=device))
        return after(batch, 0) if after else batch

    # Our arithmetic turns autocast off, so note the caller's setting for the model's passes.
    autocast = partial(
        torch.autocast,
        device.type,
        torch.get_autocast_dtype(device.type),
        torch.is_autocast_enabled(device.type),
    )
    runtime = Runtime(device, place, autocast, edits_on_host=bool(before or transfer))
    return Study(model, ValidationData(loader, Ranks()), options, runtime)


def evaluate(study: Study, progress: bool, **context: Any) -> TCAVResult:
    """One evaluation of the model's current weights."""
    data = study.data
    total = study.reference.size + len(loaders.population(data.loader)) if loaders.is_indexed(data.loader) else None
    description = f"TCAV at {', '.join(study.probe.layers)}"
    with tqdm(total=total, desc=description, unit=" examples", delay=2, leave=False, disable=not progress) as bar:
        evaluation = Evaluation(study, bar.update)
        with study.isolation()():  # Loaders, transforms and transfer hooks draw random numbers too.
            for batch in data.loader:
                batch = study.feed.place(batch)
                evaluation.update(batch)
                bar.update(study.survey.size_of(batch))
        return evaluation.compute(**context)


class OwnedLoader(NamedTuple):
    owner: Any  # The DataModule, whose transfer hooks the batches need.
    loader: Any


def validation_loader(datamodule: Any, index: int = 0) -> OwnedLoader:
    """Never calls `setup`, which might split the data afresh and put training examples in the validation set."""
    try:
        loader = loaders.pick(datamodule.val_dataloader(), index)
        if getattr(loader, "dataset", loader) is None:
            raise AttributeError("its dataset is None")
    except (AttributeError, TypeError) as error:
        raise TCAVError(f"`val_dataloader()` failed ({error}). Call the DataModule's `setup('fit')` first.") from error
    return OwnedLoader(datamodule, loader)


def _as_loader(data: Any) -> Any:
    if isinstance(data, Tensor | np.ndarray):
        data = (data,)
    if loaders.is_columns(data):
        data = rows_of(data) if isinstance(data, Mapping) else TensorDataset(*map(torch.as_tensor, data))
        return DataLoader(data, batch_size=_BATCH_SIZE)
    if loaders.is_indexed(data):
        reordered = isinstance(loaders.sampler_of(data), (DistributedSampler, *loaders.SHUFFLING))
        return loaders.in_order(data, data.batch_size or _BATCH_SIZE) if reordered or data.generator else data
    if isinstance(data, Dataset) or (isinstance(data, Sized) and hasattr(data, "__getitems__")):
        return DataLoader(data, batch_size=_BATCH_SIZE)  # type: ignore[arg-type]
    return list(data) if isinstance(data, Iterator) else data


def _move(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=device.type == "cuda")
