"""Building the model, data and options from a LightningCLI config, without building its Trainer."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, cast

import torch
import yaml
from pytorch_lightning import LightningDataModule

from lightning_tcav.cli.building import build, section
from lightning_tcav.cli.limits import limited
from lightning_tcav.compat.lightning import overrides
from lightning_tcav.engine.offline import OwnedLoader, validation_loader
from lightning_tcav.engine.options import NO_CONCEPTS, Options
from lightning_tcav.errors import TCAVError
from lightning_tcav.model.isolation import private_randomness


class Setup(NamedTuple):
    model: torch.nn.Module
    data: OwnedLoader
    options: Options


def set_up(
    path: str, model_class: str | None, data_class: str | None, device: str | None, needs_concepts: bool
) -> Setup:
    config = _read(path)
    trainer = section("trainer", config.get("trainer"))
    entry = _our_entry(trainer)
    if entry is None and needs_concepts:
        raise TCAVError(
            f"{path!r} has no lightning_tcav.TCAVCallback under trainer.callbacks. Add one, with `concepts`."
        )
    sys.path.insert(0, os.getcwd())  # As when the user runs their own script from here.

    # The run's seed, so that a DataModule that splits at random finds the same validation set.
    seed = config.get("seed_everything")
    with private_randomness(seed if type(seed) is int else 0, torch.device("cpu")):
        model = build("model", config.get("model"), model_class)
        if not isinstance(model, torch.nn.Module):
            raise TCAVError(f"The config's `model` is a {type(model).__name__}. Name a LightningModule.")
        has_data = config.get("data") is not None or data_class is not None
        data = cast(LightningDataModule, build("data", config.get("data"), data_class) if has_data else model)
        callback = vars(build("TCAVCallback", entry, check_parts=True)) if entry else {}
        options: Options = callback.get("options", Options(concepts=NO_CONCEPTS))
        if not hasattr(data, "val_dataloader") or not (has_data or overrides(data, "val_dataloader")):
            raise TCAVError(f"{path!r} gives no validation data. Add a `data` section, or pass --data.")
        with _blaming_the_config(path):
            if configure := getattr(model, "configure_model", None):
                configure()
            data.prepare_data()
            data.setup("fit")  # The stage in which the run made its validation set.
            loaded = limited(validation_loader(data, callback.get("dataloader_idx", 0)), trainer, options.seed)
    if str(trainer.get("precision")).startswith("64"):
        model.double()
    model.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    return Setup(model, loaded, options)


def _read(path: str) -> Mapping[str, object]:
    try:
        config = yaml.safe_load(Path(os.path.expanduser(path)).read_bytes())
    except (yaml.YAMLError, ValueError) as error:
        raise TCAVError(f"{path!r} is not valid YAML: {error}") from error
    if not isinstance(config, dict):
        raise TCAVError(f"{path!r} is not a LightningCLI config. It needs `model` and `trainer` sections.")
    return section("fit", config.get("fit", config))


def _our_entry(trainer: Mapping[str, object]) -> object:
    listed = trainer.get("callbacks")
    for entry in listed if isinstance(listed, list) else [listed]:
        if str(entry.get("class_path") if isinstance(entry, dict) else entry).endswith("TCAVCallback"):
            if isinstance(entry, dict) and entry["class_path"] == "TCAVCallback":  # LightningCLI takes short names.
                return {**entry, "class_path": "lightning_tcav.TCAVCallback"}
            return entry
    return None


@contextmanager
def _blaming_the_config(path: str) -> Iterator[None]:
    try:
        yield
    except TCAVError:
        raise
    except Exception as error:
        raise TCAVError(
            f"Setting up the model and data failed ({type(error).__name__}: {error}). Check their settings in {path!r}."
        ) from error
