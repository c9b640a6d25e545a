"""Building the model, data and options from a LightningCLI config, without building its Trainer."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import yaml
from jsonargparse import ArgumentError, ArgumentParser
from pytorch_lightning import Callback

from lightning_tcav.engine.offline import validation_loader
from lightning_tcav.engine.sweep import score_checkpoints
from lightning_tcav.errors import TCAVError
from lightning_tcav.model.isolation import private_randomness
from lightning_tcav.results.result import TCAVResult


def score_from_config(
    path: str,
    checkpoints: Sequence[str],
    model_class: str | None,
    data_class: str | None,
    device: str | None,
    trust: bool,
) -> list[TCAVResult]:
    try:
        config = yaml.safe_load(Path(path).read_bytes())
    except yaml.YAMLError as error:
        raise TCAVError(f"{path!r} is not valid YAML: {error}") from error
    if not isinstance(config, dict):
        raise TCAVError(f"{path!r} is not a LightningCLI config. It needs `model` and `trainer` sections.")
    config = config.get("fit", config)
    listed = (config.get("trainer") or {}).get("callbacks") or []
    entries = [entry for entry in (listed if isinstance(listed, list) else [listed]) if isinstance(entry, dict)]
    ours = [entry for entry in entries if str(entry.get("class_path")).endswith("TCAVCallback")]
    if not ours:
        raise TCAVError(
            f"{path!r} has no lightning_tcav.TCAVCallback under trainer.callbacks. Add one, with `concepts`."
        )
    sys.path.insert(0, os.getcwd())  # As when the user runs their own script from here.

    # The run's seed, so that a DataModule that splits at random finds the same validation set.
    seed = config.get("seed_everything")
    with private_randomness(seed if type(seed) is int else 0, torch.device("cpu")):
        model = _build("model", config.get("model"), model_class, torch.nn.Module)
        has_data = config.get("data") is not None or data_class is not None
        data = _build("data", config.get("data"), data_class, Any) if has_data else model
        callback = _build("callback", ours[0], None, Callback)
        if not hasattr(data, "val_dataloader"):
            raise TCAVError(f"{path!r} gives no validation data. Add a `data` section, or pass --data.")
        if hasattr(model, "configure_model"):
            model.configure_model()
        data.prepare_data()
        data.setup("fit")  # The stage in which the run made its validation set.
        loaded = validation_loader(data, callback.dataloader_idx)
    if str((config.get("trainer") or {}).get("precision")).startswith("64"):
        model.double()
    model.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    return score_checkpoints(model, checkpoints, loaded, callback.options, trust, progress=True)


def _build(section: str, settings: Any, class_path: str | None, base: Any) -> Any:
    if class_path is not None and "class_path" not in (settings or {}):
        settings = {"class_path": class_path, "init_args": settings or {}}
    if "class_path" not in (settings or {}):
        raise TCAVError(f"The config does not say which class `{section}` is. Pass --{section} package.module.Class.")
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument(f"--{section}", type=base)
    try:
        instantiate = getattr(parser, "instantiate", None) or parser.instantiate_classes
        built = instantiate(parser.parse_object({section: settings}))[section]
    except (ArgumentError, ValueError) as error:
        raise TCAVError(f"Cannot build `{section}` from the config: {error}") from error
    if isinstance(built, dict):
        raise TCAVError(
            f"Cannot build `{section}`: check that {settings['class_path']!r} imports and takes those arguments."
        )
    return built
