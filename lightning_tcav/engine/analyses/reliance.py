"""The table "reliance": one figure and one verdict for each concept and target."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import pandas as pd

from lightning_tcav.engine import frames
from lightning_tcav.engine.analyses.measurement import Measurement
from lightning_tcav.engine.analyses.protocol import Context, ScoredBatch
from lightning_tcav.engine.analyses.scores import ScoreAnalysis
from lightning_tcav.engine.ranks import Ranks
from lightning_tcav.results import verdicts
from lightning_tcav.stats import status
from lightning_tcav.stats.reliance import holm

_UNFIT = (status.TOO_FEW, status.NON_FINITE_ACTIVATIONS, status.NO_DIRECTION)


class Measuring(Protocol):
    def measurements(self) -> dict[str, Measurement]: ...


class RelianceTable:
    """Brings together what other analyses have measured.

    Args:
        layers: TCAV's test at each layer, on outputs that a term added to all logits does not change.
    """

    objective = None

    def __init__(self, context: Context, parts: Sequence[Measuring], layers: ScoreAnalysis) -> None:
        self._context, self._parts, self._layers = context, parts, layers
        self.examples = np.zeros_like(context.sample.scored)

    def update(self, scored: ScoredBatch) -> None:
        pass

    def merge(self, ranks: Ranks) -> None:
        pass

    def tables(self) -> dict[str, pd.DataFrame]:
        context, task = self._context, self._context.task
        measured = {name: found for part in self._parts for name, found in part.measurements().items()}
        occurs = np.ones(len(task.names), dtype=bool) if task.explicit else self._layers.columns["n"][0, 0] > 0
        rows = [self._columns(index, measured[name]) for index, name in enumerate(context.cavs.names)]
        columns = {
            key: np.concatenate([np.broadcast_to(row[key], occurs.shape)[occurs] for row in rows]) for key in rows[0]
        }
        columns["p_adjusted"] = holm(columns["p_adjusted"])
        return {"reliance": verdicts.judged(frames.frame_of(**columns))}

    def _columns(self, index: int, measurement: Measurement) -> dict[str, np.ndarray | str | float]:
        context, design, estimate = self._context, self._context.cavs.designs[index], measurement.estimate
        layers = {name: values[index] for name, values in self._layers.columns.items()}  # (layers, targets)
        obstacle = np.full(len(estimate.value), "", dtype=object)
        if design.evidence == "examples":
            is_unfit = np.isin(layers["status"], _UNFIT).all(0)
            obstacle[is_unfit] = layers["status"][0][is_unfit]
        elif design.evidence != "edit" and not design.contrast.size:
            obstacle[np.isnan(estimate.value)] = status.NO_VARIATION
        value = np.where((obstacle == "") & np.isfinite(estimate.variance), estimate.value, np.nan)
        effects = np.where(layers["significant"], layers["effect"], 0)
        across = measurement.across_labels
        return {
            "concept": np.array(design.name, dtype=object),
            "target": np.array(context.task.names),
            "evidence": np.array(design.evidence, dtype=object),
            "n": measurement.n,
            "reliance": value,
            "reliance_low": value - estimate.margin,
            "reliance_high": value + estimate.margin,
            "flips": np.where(np.isnan(value), np.nan, measurement.flips),
            "p_adjusted": np.where(np.isnan(value), np.nan, estimate.p_value),
            "layer_effect": np.take_along_axis(effects, np.abs(effects).argmax(0)[None], axis=0)[0],
            "visible": layers["learnable"].any(),
            "obstacle": obstacle,
            "across_labels": 0.0 if across is None else np.abs(across.value) + across.margin,
        }
