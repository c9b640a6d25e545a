"""The outcome of one evaluation. Importing this does not import torch."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lightning_tcav.errors import TCAVError, suggest
from lightning_tcav.results import display, storage, verdicts
from lightning_tcav.results.detectors import Detector
from lightning_tcav.results.findings import Finding, findings
from lightning_tcav.results.storage import Json

if TYPE_CHECKING:
    from torch import Tensor

KEYS = ["concept", "layer", "target"]
COLUMNS = [
    *KEYS,
    *(
        "n",
        "score",
        "score_low",
        "score_high",
        "random_score",
        "sensitivity",
        "effect",
        "effect_low",
        "effect_high",
    ),
    *("cav_accuracy", "learnable", "p_value", "p_adjusted", "significant", "status"),
    *("sensitivity_q05", "sensitivity_q25", "sensitivity_q50", "sensitivity_q75", "sensitivity_q95"),
]
FROM_FIRST_RELEASE = "has format version 1, which holds scores but no reliance."
_REQUESTS = {
    "subgroups": "subgroups=...",
    "examples": "audit='examples'",
    "extremes": "audit='examples'",
    "interventions": "audit='interventions'",
}


class Histogram(NamedTuple):
    centres: NDArray[np.float64]
    counts: Mapping[int | str, NDArray[np.int32]]  # By target.


@dataclass(frozen=True, eq=False, repr=False)
class TCAVResult:
    """Scores and verdicts for every concept, layer and target, with a record of what was measured.

    Attributes:
        tables: The tables by name. `to_frame` returns a copy of one.
        provenance: Layers, output, estimator, pooling, seed, step, versions and the examples' fingerprints.
        cavs: Unit vectors by concept and layer. Of a history, only each stage's latest result keeps them.
        histograms: The sensitivities' distributions by concept and layer, kept like `cavs`.
        detectors: What `locate` and `carriers` use, kept and saved with `cavs`.
    """

    tables: Mapping[str, pd.DataFrame]
    provenance: Json
    cavs: Mapping[tuple[str, str], Tensor] = field(default_factory=dict)
    histograms: Mapping[tuple[str, str], Histogram] = field(default_factory=dict)
    detectors: Mapping[tuple[str, str], Detector] = field(default_factory=dict)

    @classmethod
    def failed(cls, error: str, **context: object) -> TCAVResult:
        """Stands in a history for a validation that could not be measured."""
        return cls(
            {"scores": pd.DataFrame(columns=COLUMNS), "reliance": pd.DataFrame(columns=verdicts.COLUMNS)},
            {"error": error, **context},
        )

    @property
    def missing(self) -> bool:
        """Whether the evaluation failed. `provenance["error"]` then says why, and there are no rows."""
        return "error" in self.provenance

    @property
    def step(self) -> int | None:
        """The Trainer's `global_step` when it was measured, if that is known."""
        return self.provenance.get("step")

    @property
    def stage(self) -> str | None:
        """`"fit"`, `"validate"` or `"test"`: the Trainer's method that measured it, if one did."""
        return self.provenance.get("stage")

    @property
    def findings(self) -> list[Finding]:
        """The answer for each concept in plain words, strongest first. Printing a result shows the first few."""
        return findings([self])

    def to_frame(self, table: str = "scores") -> pd.DataFrame:
        """A row per concept, layer and target, or another of the result's tables.

        `"reliance"` has the verdicts, a row per concept and target. The others are `"cosines"` and, on request,
        `"subgroups"`, `"examples"`, `"extremes"` and `"interventions"`.
        """
        if table not in self.tables:
            if table == "reliance":
                raise TCAVError(f"This result {FROM_FIRST_RELEASE} Measure the model again.")
            fix = f"Pass {_REQUESTS[table]} to get it." if table in _REQUESTS else suggest(table, self.tables)
            raise TCAVError(f"This result has no table {table!r}. {fix}")
        return self.tables[table].copy()

    def cav(self, concept: str, layer: str) -> Tensor:
        """The unit CAV of all the concept's examples against all its negatives, on the CPU."""
        if not self.cavs:
            raise TCAVError(
                "This result holds no CAVs. Only a fresh result, or the latest of a history, does; "
                "store them with `save_cavs` and pass that file to `load(path, cavs=...)`."
            )
        if (concept, layer) not in self.cavs:
            raise TCAVError(f"There is no CAV for {concept!r} at {layer!r}. {suggest((concept, layer), self.cavs)}")
        return self.cavs[concept, layer].clone()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the tables and provenance as JSON, a row per line. The file is replaced whole or not at all."""
        storage.write_atomically(path, storage.dumps(self.tables, self.provenance).encode())

    def save_cavs(self, path: str | os.PathLike[str]) -> None:
        """Write the CAVs, and what `locate` and `carriers` need, as a NumPy `.npz` archive."""
        if not self.cavs:
            self.cav("", "")  # Raises, with the reason.
        storage.write_cavs(path, {key: vector.numpy() for key, vector in self.cavs.items()}, self.detectors)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, cavs: str | os.PathLike[str] | None = None) -> TCAVResult:
        """Read what `save` wrote, and optionally what `save_cavs` wrote. Nothing is unpickled."""
        tables, provenance = storage.read(path, COLUMNS)
        if cavs is None:
            return cls(tables, provenance)
        import torch

        vectors, detectors = storage.read_cavs(cavs)
        return cls(tables, provenance, {key: torch.from_numpy(v) for key, v in vectors.items()}, {}, detectors)

    def tables_only(self) -> TCAVResult:
        """This result without the parts that grow with the layers' width or the validation set."""
        return TCAVResult({k: v for k, v in self.tables.items() if k not in ("examples", "extremes")}, self.provenance)

    def __repr__(self) -> str:
        return display.screen(self)

    def _repr_html_(self) -> str:
        return display.notebook(self)


History = TCAVResult | Sequence[TCAVResult]
Stored = TCAVResult | str | os.PathLike[str]


def as_result(result: Stored) -> TCAVResult:
    if result is None:
        raise TCAVError("There is no result yet. Run a validation first.")
    return result if isinstance(result, TCAVResult) else TCAVResult.load(result)


def as_history(history: History) -> list[TCAVResult]:
    return [history] if isinstance(history, TCAVResult) else list(history)


def history_frame(history: History, table: str = "scores") -> pd.DataFrame:
    """One table of a whole history, with each result's `position`, and its `time` in the unit `attrs["time"]`.

    A curve shows one stage: training if the history has any, or else that of the latest result.
    """
    results = as_history(history)
    stages = [result.stage or "fit" for result in results if not result.missing]
    shown = {"fit"} if "fit" in stages else set(stages[-1:])
    kept = {position: result for position, result in enumerate(results) if (result.stage or "fit") in shown}
    kept = {position: result for position, result in kept.items() if not result.missing and table in result.tables}
    if not kept:
        older = f" A result that {FROM_FIRST_RELEASE[:-1]} cannot show it." * bool(stages)
        raise TCAVError(f"There is no measured result to show. Run a validation first.{older}")
    clocks = {unit: [result.provenance.get(unit) for result in kept.values()] for unit in ("epoch", "step")}
    # The first that tells all the results apart. There may be several validations in an epoch.
    unit = next((unit for unit, times in clocks.items() if len(set(times) - {None}) == len(kept)), "result")
    frame = pd.concat(
        [
            result.tables[table].assign(position=position, time=time)
            for (position, result), time in zip(kept.items(), clocks.get(unit, kept), strict=True)
        ],
        ignore_index=True,
    )
    frame.attrs["time"] = unit
    return frame
