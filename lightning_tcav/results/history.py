"""Growing a list of results, with how far each CAV has turned since the one before in the same stage."""

import math
from dataclasses import replace

import pandas as pd

from lightning_tcav.results.result import TCAVResult


def extend(history: list[TCAVResult], result: TCAVResult) -> None:
    """Append `result` with a `"rotation"` table. Its stage's last result gives up its CAVs, to bound memory."""
    last = next((at for at in reversed(range(len(history))) if history[at].stage == result.stage), None)
    previous = {} if last is None else history[last].cavs
    rows = []
    for key, cav in result.cavs.items():
        if key in previous and previous[key].shape == cav.shape:
            chord = float((cav - previous[key]).norm())  # Unlike the cosine, precise for small angles.
            rows.append((*key, round(math.degrees(2 * math.asin(min(chord / 2, 1))), 3)))
    if rows:
        rotation = pd.DataFrame(rows, columns=["concept", "layer", "degrees"])
        result = replace(result, tables={**result.tables, "rotation": rotation})
    if last is not None:
        history[last] = history[last].tables_only()
    history.append(result)
