"""Finding, checking and loading a series of checkpoints, and scoring each."""

import os
import pickle
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from lightning_tcav.compat.torch import plain_name
from lightning_tcav.engine.offline import Prepared, prepare
from lightning_tcav.engine.options import Options
from lightning_tcav.errors import TCAVError
from lightning_tcav.results import history
from lightning_tcav.results.result import TCAVResult
from lightning_tcav.results.storage import FilePath

_SUFFIXES = (".ckpt", ".pt", ".pth")


def score_checkpoints(
    model: nn.Module,
    checkpoints: FilePath | Iterable[FilePath],
    data: object,
    options: Options,
    trust: bool,
    progress: bool,
) -> list[TCAVResult]:
    files = _files(checkpoints)
    # Opening every file first finds a bad one before any has been scored. Mapping reads no weights.
    stamps = {file: _open(file, model, trust)[1] for file in files}
    if all(stamp["step"] is not None for stamp in stamps.values()):
        files.sort(key=lambda file: stamps[file]["step"] or 0)
    own = {k: v.detach().to("cpu", copy=True) if isinstance(v, Tensor) else v for k, v in model.state_dict().items()}
    results: list[TCAVResult] = []
    prepared: Prepared | None = None
    try:
        for file in tqdm(files, desc="Checkpoints", delay=2, leave=False, disable=not progress):
            model.load_state_dict(_open(file, model, trust)[0])
            prepared = prepared.for_new_weights(progress) if prepared else prepare(model, data, options, progress)
            history.extend(
                results, prepared.score(progress, checkpoint=file.name, position=len(results), **stamps[file])
            )
    finally:
        model.load_state_dict(own)
    return results


def _files(checkpoints: FilePath | Iterable[FilePath]) -> list[Path]:
    files: dict[Path, Path] = {}
    for path in map(Path, [checkpoints] if isinstance(checkpoints, str | os.PathLike) else checkpoints):
        if not path.exists():
            raise TCAVError(f"There is no checkpoint or folder {str(path)!r}.")
        inside = (file for file in path.iterdir() if file.suffix.lower() in _SUFFIXES and file.name[0] != ".")
        for file in sorted(inside, key=Path.is_symlink) if path.is_dir() else [path]:
            files.setdefault(file.resolve(), file)  # `last.ckpt` may be a link to another.
    if not files:
        raise TCAVError(f"Found no checkpoints in {checkpoints!r}. Their names must end in {', '.join(_SUFFIXES)}.")

    def by_numbers(file: Path) -> list[int | str]:
        return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(file)))]

    return sorted(files.values(), key=by_numbers)


def _open(file: Path, model: nn.Module, trust: bool) -> tuple[dict[str, object], dict[str, int | None]]:
    """The weights under `model`'s own names, and the step and epoch."""
    try:
        content = torch.load(file, map_location="cpu", weights_only=not trust, mmap=True)
    except pickle.UnpicklingError as error:
        raise TCAVError(
            f"{str(file)!r} holds more than tensors and plain data, and loading it could run code. "
            "If you trust its source, pass trust=True (--trust on the command line)."
        ) from error
    except (RuntimeError, EOFError, OSError) as error:
        raise TCAVError(
            f"{str(file)!r} is truncated, or is not a file from `torch.save`. Remove or replace it."
        ) from error
    if not isinstance(content, Mapping):
        raise TCAVError(f"{str(file)!r} holds a {type(content).__name__}. Save the model's `state_dict()` instead.")
    stored = {plain_name(str(name)): value for name, value in content.get("state_dict", content).items()}
    wanted = model.state_dict()
    names = {plain_name(name): name for name in wanted}
    problems = [f"it lacks {name!r}" for name in names if name not in stored][:2]
    problems += [f"the model lacks {name!r}" for name in stored if name not in names][:2]
    problems = problems or [
        f"{name!r} has another shape"
        for name, value in stored.items()
        if isinstance(value, Tensor)
        and not nn.parameter.is_lazy(wanted[names[name]])
        and value.shape != wanted[names[name]].shape
    ]
    if problems:
        raise TCAVError(
            f"{str(file)!r} does not fit the model: {'; '.join(problems[:4])}. Pass the module that saved it."
        )
    counters = {"step": content.get("global_step"), "epoch": content.get("epoch")}
    stamp = {name: value if isinstance(value, int) else None for name, value in counters.items()}
    return {names[name]: value for name, value in stored.items()}, stamp
