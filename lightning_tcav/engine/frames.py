"""Laying an evaluation's tensors out as the tables of a result."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from lightning_tcav.engine.plan import Study
from lightning_tcav.results.result import COLUMNS, Histogram
from lightning_tcav.stats import distribution
from lightning_tcav.stats.cavs import LayerCAVs
from lightning_tcav.stats.gradients import GradientStats
from lightning_tcav.stats.table import Columns, tabulate

Layers = Mapping[str, LayerCAVs]
_DIGITS = 6  # Beyond these, float32 activations give noise that would fill every diff of a stored result.


def scores(
    study: Study, cavs: Layers, tallies: Mapping[str, GradientStats]
) -> tuple[pd.DataFrame, dict[tuple[str, str], Histogram]]:
    frame = _rows(study, cavs, [tallies])[0]
    centres = distribution.centres().cpu().numpy()
    counts = {layer: tally.histogram.cpu().numpy() for layer, tally in tallies.items()}
    histograms = {
        (design.name, layer): Histogram(centres, dict(zip(study.task.names, counts[layer][:, index], strict=True)))
        for index, design in enumerate(study.designs)
        for layer in cavs
    }
    return frame, histograms


def subgroups(study: Study, cavs: Layers, tallies: Mapping[str, Mapping[str, GradientStats]]) -> pd.DataFrame:
    parts = _rows(study, cavs, list(tallies.values()))
    for name, part in zip(tallies, parts, strict=True):
        part.insert(3, "subgroup", name)
    return pd.concat(parts, ignore_index=True)


def cosines(study: Study, cavs: Layers) -> pd.DataFrame:
    names = np.array([design.name for design in study.designs], dtype=object)
    first, second = np.triu_indices(len(names), 1)
    values = []
    for layer in cavs.values():
        products = (layer.main @ layer.main.T).double().cpu().numpy()
        usable = np.array(layer.usable())
        values.append(np.where(usable[first] & usable[second], products[first, second].clip(-1, 1), np.nan))
    return frame_of(
        concept=np.tile(names[first], len(cavs)),
        other=np.tile(names[second], len(cavs)),
        layer=np.repeat(list(cavs), len(first)),
        cosine=np.concatenate(values),
    )


def main_cavs(study: Study, cavs: Layers) -> dict[tuple[str, str], Tensor]:
    return {
        (design.name, name): vector
        for name, layer in cavs.items()
        for design, vector, usable in zip(study.designs, layer.main.cpu(), layer.usable(), strict=True)
        if usable
    }


def keyed(study: Study, layers: Sequence[str], columns: Columns) -> pd.DataFrame:
    """A row per concept, layer and target, from columns with those three axes."""
    concept, layer, target = (axis.ravel() for axis in np.indices(columns["n"].shape))
    frame = frame_of(
        concept=np.array([design.name for design in study.designs])[concept],
        layer=np.array(layers)[layer],
        target=np.array(study.task.names)[target],
        **{name: values.ravel() for name, values in columns.items()},
    )
    return frame if study.task.explicit else frame[frame["n"] > 0].reset_index(drop=True)


def frame_of(**columns: NDArray[Any]) -> pd.DataFrame:
    return pd.DataFrame({name: _rounded(v) if v.dtype.kind == "f" else v for name, v in columns.items()})


def _rows(study: Study, cavs: Layers, groups: Sequence[Mapping[str, GradientStats]]) -> list[pd.DataFrame]:
    parts = [(cavs[layer], tally) for tallies in groups for layer, tally in tallies.items()]
    tables = tabulate(parts, study.reference.pool.rows, study.options.draws, study.options.test)
    by_group = [tables[start : start + len(cavs)] for start in range(0, len(tables), len(cavs))]
    return [
        keyed(
            study,
            list(cavs),
            {name: np.stack([table[name] for table in group], axis=1) for name in COLUMNS[3:]},
        )
        for group in by_group
    ]


def _rounded(values: NDArray[Any]) -> NDArray[np.float64]:
    values = np.where(np.isfinite(values), values, np.nan).astype(np.float64)
    with np.errstate(all="ignore"):
        scale = 10.0 ** np.nan_to_num(_DIGITS - 1 - np.floor(np.log10(np.abs(values))), posinf=0).clip(0, 300)
    return np.round(values * scale) / scale
