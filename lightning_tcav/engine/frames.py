"""Laying an evaluation's tensors out as the tables of a result."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from lightning_tcav.engine.fitting import FittedCAVs
from lightning_tcav.model.task import Task
from lightning_tcav.stats.table import Columns

_DIGITS = 6  # Beyond these, float32 activations give noise that would fill every diff of a stored result.


def usable(cavs: FittedCAVs) -> NDArray[np.bool_]:
    """`(concepts, layers)`: where there is a main CAV."""
    return np.array([layer.usable() for layer in cavs.layers.values()]).T


def cosines(cavs: FittedCAVs) -> pd.DataFrame:
    names = np.array(cavs.names, dtype=object)
    first, second = np.triu_indices(len(names), 1)
    values = []
    for layer, exists in zip(cavs.layers.values(), usable(cavs).T, strict=True):
        products = (layer.main_on_host @ layer.main_on_host.T).double().numpy()
        values.append(np.where(exists[first] & exists[second], products[first, second].clip(-1, 1), np.nan))
    return frame_of(
        concept=np.tile(names[first], len(cavs.layers)),
        other=np.tile(names[second], len(cavs.layers)),
        layer=np.repeat(list(cavs.layers), len(first)),
        cosine=np.concatenate(values),
    )


def main_cavs(cavs: FittedCAVs) -> dict[tuple[str, str], Tensor]:
    return {
        (concept, name): vector
        for name, layer in cavs.layers.items()
        for concept, vector, exists in zip(cavs.names, layer.main_on_host, layer.usable(), strict=True)
        if exists
    }


def keyed(cavs: FittedCAVs, task: Task, columns: Columns) -> pd.DataFrame:
    """A row per concept, layer and target, from columns with those three axes."""
    concept, layer, target = (axis.ravel() for axis in np.indices(columns["n"].shape))
    frame = frame_of(
        concept=np.array(cavs.names)[concept],
        layer=np.array(list(cavs.layers))[layer],
        target=np.array(task.names)[target],
        **{name: values.ravel() for name, values in columns.items()},
    )
    return frame if task.explicit else frame[frame["n"] > 0].reset_index(drop=True)


def frame_of(**columns: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame({name: _rounded(v) if v.dtype.kind == "f" else v for name, v in columns.items()})


def _rounded(values: np.ndarray) -> NDArray[np.float64]:
    values = np.where(np.isfinite(values), values, np.nan).astype(np.float64)
    with np.errstate(all="ignore"):
        scale = 10.0 ** np.nan_to_num(_DIGITS - 1 - np.floor(np.log10(np.abs(values))), posinf=0).clip(0, 300)
    return np.round(values * scale) / scale
