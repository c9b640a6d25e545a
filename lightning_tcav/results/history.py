"""Growing a list of results, with how far each CAV has turned since the one before."""

import math
from dataclasses import replace

import pandas as pd

from lightning_tcav.results.result import TCAVResult


def extend(history: list[TCAVResult], result: TCAVResult) -> None:
    """Append `result` with a `"rotation"` table. The result before it gives up its CAVs, to bound memory."""
    previous = history[-1].cavs if history else {}
    rows = []
    for key, cav in result.cavs.items():
        if key in previous and previous[key].shape == cav.shape:
            chord = float((cav - previous[key]).norm())  # Unlike the cosine, precise for small angles.
            rows.append((*key, round(math.degrees(2 * math.asin(min(chord / 2, 1))), 3)))
    if rows:
        rotation = pd.DataFrame(rows, columns=["concept", "layer", "degrees"])
        result = replace(result, tables={**result.tables, "rotation": rotation})
    history[-1:] = [*(earlier.tables_only() for earlier in history[-1:]), result]
