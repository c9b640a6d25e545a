"""How often `compare` catches a planted or lost shortcut, and how often it objects to an honest retraining.

Models are scored on three concepts: the stamp, a harmless underline, and a real one, "is a zero". A catch
must name the stamp, while any offending row of the table is a false alarm.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator

import pandas as pd
from planted import ARCHITECTURES, DATA, digits, train_on, trained
from torch import nn

from lightning_tcav import TCAVResult, compare, tcav

Results = dict[tuple[str, int], dict[str, TCAVResult]]


def score(model: nn.Module) -> TCAVResult:
    images, labels = DATA["val"]
    spare, spare_labels = DATA["spare"]
    concepts = digits.concepts(spare) | {"zero": spare[spare_labels == 0]}
    return tcav(model, (digits.marked(images, labels, shortcut=False), labels), concepts, progress=False)


def results(seeds: range) -> Results:
    """For each architecture and seed, models with and without the shortcut after 10 and 30 epochs."""
    found: Results = defaultdict(dict)
    for name in ARCHITECTURES:
        for seed in seeds:
            for shortcut, kind in enumerate(("honest", "shortcut")):
                model = trained(name, 3 * seed + shortcut, shortcut=bool(shortcut))
                found[name, seed][kind] = score(model)
                train_on(model, 3 * seed + shortcut, shortcut=bool(shortcut), epochs=20)
                found[name, seed][f"{kind}, longer"] = score(model)
            found[name, seed]["spread"] = score(trained(name, 3 * seed + 2, shortcut=True, also=7))
    return found


def pairs(own: dict[str, TCAVResult], other: dict[str, TCAVResult]) -> Iterator[tuple[str, TCAVResult, TCAVResult]]:
    for longer in ("", ", longer"):
        yield "shortcut planted", own[f"honest{longer}"], own[f"shortcut{longer}"]
        yield "shortcut lost", own[f"shortcut{longer}"], other[f"honest{longer}"]
    yield "shortcut spreads to a second class", own["shortcut"], own["spread"]
    for kind in ("honest", "shortcut"):
        yield "reseeded", own[kind], other[kind]
        yield "reseeded", own[f"{kind}, longer"], other[f"{kind}, longer"]
        yield "trained longer", own[kind], own[f"{kind}, longer"]


def judge(found: Results) -> pd.DataFrame:
    seeds = sorted({seed for _, seed in found})
    outcomes = defaultdict(list)
    for (name, seed), own in found.items():
        for kind, baseline, candidate in pairs(own, found[name, seeds[seeds.index(seed) - 1]]):
            rows = compare(baseline, candidate).to_frame()
            rows = rows[rows["concept"] == "stamp"] if kind.startswith("shortcut") else rows
            for column in (name, "all"):
                outcomes[kind, column].append(rows["regressed"].any())
            outcomes[kind, "a score moved by 0.2"].append(
                ((rows["score_candidate"] - rows["score_baseline"]).abs() > 0.2).any()
            )
    return pd.Series({key: f"{sum(hits)}/{len(hits)}" for key, hits in outcomes.items()}).unstack()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=17, help="per architecture")
    parser.add_argument("--first-seed", type=int, default=100, help="the rule was chosen on seeds below 100")
    args = parser.parse_args()
    print(judge(results(range(args.first_seed, args.first_seed + args.seeds))).to_string())
