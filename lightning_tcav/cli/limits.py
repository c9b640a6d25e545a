"""Scoring as much of the validation data as the config's Trainer would validate."""

from collections.abc import Mapping, Sized
from typing import cast

import numpy as np
from torch.utils.data import DataLoader

from lightning_tcav.data import loaders
from lightning_tcav.engine.offline import OwnedLoader
from lightning_tcav.errors import TCAVError


def limited(owned: OwnedLoader, trainer: Mapping[str, object], seed: int) -> OwnedLoader:
    """`owned`, cut to the `limit_val_batches` of a config's `trainer` section."""
    loader, count = owned.loader, _batch_count(owned.loader, trainer)
    if count is not None and loaders.is_indexed(loader) and isinstance(loaders.sampler_of(loader), loaders.SHUFFLING):
        # Shuffled loaders are read in order, and the first examples of sorted data would all be of one class.
        size = loader.batch_size or 1
        drawn = np.random.default_rng(seed).permutation(loaders.population(loader))[: count * size]
        loader = DataLoader(
            loader.dataset,
            size,
            sampler=sorted(drawn.tolist()),
            collate_fn=loader.collate_fn,
            num_workers=loader.num_workers,
            worker_init_fn=loader.worker_init_fn,
        )
    return owned._replace(loader=loader, max_batches=count)


def _batch_count(loader: object, trainer: Mapping[str, object]) -> int | None:
    """Lightning's rule: an integer counts batches on each rank, and a float up to 1 is a share of them."""
    given = trainer.get("limit_val_batches")
    try:
        limit = float(given) if isinstance(given, str) else given  # To YAML, `1e-1` is text.
    except ValueError:
        limit = given
    if limit is None or (isinstance(limit, float) and limit == 1):
        return None
    if not isinstance(limit, int | float) or not limit > 0 or (limit > 1 and limit % 1 != 0):
        raise TCAVError(
            f"`trainer.limit_val_batches` is {given!r}. Give a number of batches from 1, or a share above 0 and "
            "up to 1.0, or leave it out to score them all."
        )
    if limit >= 1:
        return int(limit) * _rank_count(trainer)
    try:
        length = len(cast(Sized, loader))
    except (TypeError, NotImplementedError) as error:
        raise TCAVError(
            f"`trainer.limit_val_batches` is the share {limit}, but the loader has no length. Give a number of batches."
        ) from error
    if not int(length * limit):
        raise TCAVError(f"`trainer.limit_val_batches` is {limit}, which leaves none of {length} batches. Raise it.")
    return int(length * limit)


def _rank_count(trainer: Mapping[str, object]) -> int:
    """As far as the config says. `devices: auto` counts as one."""
    devices, nodes = trainer.get("devices"), trainer.get("num_nodes")
    if isinstance(devices, str) and "," in devices:
        devices = [device for device in devices.split(",") if device.strip()]
    count = len(devices) if isinstance(devices, list) else int(str(devices)) if str(devices).isdecimal() else 1
    return max(count, 1) * (nodes if isinstance(nodes, int) and nodes > 0 else 1)
