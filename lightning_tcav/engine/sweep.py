"""Scoring each of a series of checkpoints."""

from collections.abc import Iterable
from pathlib import Path

from torch import Tensor, nn
from tqdm.auto import tqdm

from lightning_tcav.engine import checkpoint_files
from lightning_tcav.engine.offline import Prepared, prepare
from lightning_tcav.engine.options import Options
from lightning_tcav.engine.weights import choose_weights
from lightning_tcav.errors import TCAVError
from lightning_tcav.results import history
from lightning_tcav.results.result import TCAVResult
from lightning_tcav.results.storage import FilePath


def score_checkpoints(
    model: nn.Module,
    checkpoints: FilePath | Iterable[FilePath],
    data: object,
    options: Options,
    trust: bool,
    progress: bool,
    weights: str | None = None,
) -> list[TCAVResult]:
    files = checkpoint_files.find_files(checkpoints)
    # Opening every file first finds a bad one before any has been scored.
    for file in files:
        checkpoint_files.check_intact(file)
    stamps = {file: _open(file, model, trust, weights)[1] for file in files}
    if all(stamp["step"] is not None for stamp in stamps.values()):
        files.sort(key=lambda file: stamps[file]["step"] or 0)
    own = {k: v.detach().to("cpu", copy=True) if isinstance(v, Tensor) else v for k, v in model.state_dict().items()}
    results: list[TCAVResult] = []
    prepared: Prepared | None = None
    try:
        for file in tqdm(files, desc="Checkpoints", delay=2, leave=False, disable=not progress):
            model.load_state_dict(_open(file, model, trust, weights)[0])
            prepared = prepared.for_new_weights(progress) if prepared else prepare(model, data, options, progress)
            stamp = {"checkpoint": file.name, "position": len(results), **stamps[file]}
            history.extend(results, prepared.score(progress, **stamp, **({"weights": weights} if weights else {})))
    finally:
        model.load_state_dict(own)
    return results


def load_weights(model: nn.Module, checkpoint: FilePath, trust: bool, weights: str | None) -> None:
    file, *others = checkpoint_files.find_files(checkpoint)
    if others:
        raise TCAVError(f"{str(checkpoint)!r} holds {1 + len(others)} checkpoints. Name one of them.")
    checkpoint_files.check_intact(file)
    model.load_state_dict(_open(file, model, trust, weights)[0])


def _open(
    file: Path, model: nn.Module, trust: bool, weights: str | None
) -> tuple[dict[str, object], dict[str, int | None]]:
    """The weights under `model`'s own names, and the step and epoch."""
    content = checkpoint_files.read(file, trust)
    return choose_weights(content, model, weights, repr(str(file))), checkpoint_files.counters(content)
