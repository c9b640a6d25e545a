"""Do heat waves and cold waves matter to a small weather forecaster?

Five days of maximum temperature, minimum temperature and rain predict day six. This follows the CAV entry
of A. Jung's Dictionary of Applied Machine Learning. It takes one station's daily CSV, with GeoSphere
Austria's columns (time, tlmax, tlmin, rr) or with date, temperature_max, temperature_min and precipitation.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from lightning_tcav import Concept, TCAVResult, tcav
from lightning_tcav.plane import plot_plane

COLUMNS = {"time": "date", "tlmax": "temperature_max", "tlmin": "temperature_min", "rr": "precipitation"}
LABELS = {"rain": lambda day: day[:, 2] >= 1, "hot": lambda day: day[:, 0] >= 25}
WAVES = 40


def windows(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Every run of six days without a gap, as (day, measure), and whether it lies in the last six years."""
    try:
        table = pd.read_csv(path, sep=None, engine="python", dtype=str, encoding="utf-8-sig")
        table = table.rename(columns=lambda name: name.strip().lower()).rename(columns=COLUMNS)
        table = table[list(COLUMNS.values())].dropna(how="all")
        dates = pd.to_datetime(table.pop("date").str.strip().str[:10], format="%Y-%m-%d")
        days = table.astype(float).set_axis(dates).sort_index().asfreq("D")  # Missing dates become NaN rows.
        if len(days.dropna()) < 6:
            raise ValueError("it has fewer than six whole days")
    except (KeyError, ValueError, csv.Error) as error:
        raise SystemExit(
            f"Cannot read {path}: {error}\nIt needs decimal points, one row per YYYY-MM-DD date, "
            f"and the columns {list(COLUMNS)} or {list(COLUMNS.values())} in its first line."
        ) from error
    days["precipitation"] = days["precipitation"].clip(lower=0)  # Negative values mark dry days.
    runs = np.lib.stride_tricks.sliding_window_view(days.to_numpy(), 6, axis=0).transpose(0, 2, 1)
    whole, recent = np.isfinite(runs).all((1, 2)), days.index[:-5].year > days.index[-1].year - 6
    return runs[whole], recent[whole]


def train(inputs: Tensor, labels: Tensor) -> nn.Module:
    model = nn.Sequential(nn.Linear(15, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(20):
        for rows in torch.randperm(len(inputs)).split(256):
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(model(inputs[rows])[:, 0], labels[rows]).backward()
            optimizer.step()
    return model


def main(path: Path, label: str, figure: str | None = None) -> TCAVResult:
    torch.manual_seed(0)
    runs, recent = windows(path)
    inputs = torch.tensor(runs[:, :5].reshape(len(runs), 15), dtype=torch.float32)
    inputs = (inputs - inputs[~recent].mean(0)) / inputs[~recent].std(0)
    labels = torch.tensor(LABELS[label](runs[:, 5]), dtype=torch.float32)
    model, test = train(inputs[~recent], labels[~recent]), (inputs[recent], labels[recent])

    # Overlapping windows are near-copies, so each wave's windows form one group.
    waves = {"heat wave": (runs[:, :5, 0] >= 30).all(1), "cold wave": (runs[:, :5, 1] <= -5).all(1)}
    concepts = {}
    for name, is_wave in waves.items():
        rows = np.flatnonzero(is_wave & ~recent)
        episodes = np.cumsum(np.diff(rows, prepend=-9) >= 5)
        picks = torch.randperm(len(rows))[:WAVES].numpy()
        concepts[name] = Concept(inputs[rows[picks]], groups=[f"{name} {episode}" for episode in episodes[picks]])
    if figure:
        plot_plane(model, test, concepts, concept="heat wave", layer="1").savefig(figure)
    return tcav(model, test, concepts, layers=["1"], targets={label: 1})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path)
    parser.add_argument("--figures", default="weather", help="the start of the figures' file names")
    args = parser.parse_args()
    for label in LABELS:
        result = main(args.csv, label, f"{args.figures}-{label}.png")
        scores = result.to_frame()[["concept", "score", "effect", "p_adjusted"]]
        print(result, scores.round(3).to_string(index=False), sep="\n\n", end="\n\n")
