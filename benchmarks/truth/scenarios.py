"""The benchmark's scenarios. `python scenarios.py dev|report` trains their models and prints the true reliances.

Develop a method on "dev" and report it on "report": the two share no artefact and no seed. The images need Debian's
`dataset-fashion-mnist`, and the text needs text/uci_sentiment.csv in the folder LIGHTNING_TCAV_DATA.
"""

import argparse
from functools import partial
from typing import Literal

import artefacts as art
import tasks
from shortcuts import Scenario, Trained

__all__ = ["Scenario", "Trained", "scenarios"]

# Fashion-MNIST's items. Shirts are the target throughout: they are the hardest to tell, so a shortcut pays.
T_SHIRT, PULLOVER, COAT, SHIRT = 0, 2, 4, 6
TWO_SHIRTS, TWO_COATS = 11 * SHIRT, 11 * COAT


def scenarios(split: Literal["dev", "report"]) -> list[Scenario]:
    """List a split's scenarios. No data is read and no model is trained until a scenario is used."""
    if split not in ("dev", "report"):
        raise ValueError(f"The split must be 'dev' or 'report', not {split!r}.")
    seed = 0 if split == "dev" else 100

    def on(task: partial[tasks.Task], classes: int, target: int, second: int | None = None) -> partial[Scenario]:
        return partial(
            Scenario, task=partial(task, seed), classes=classes, target=target, second_target=second, first_seed=seed
        )

    two = on(partial(tasks.fashion, (T_SHIRT, SHIRT)), 2, 1)
    four = on(partial(tasks.fashion, (T_SHIRT, PULLOVER, COAT, SHIRT)), 4, 3, 1)
    ten = on(partial(tasks.fashion, tuple(range(10))), 10, SHIRT, PULLOVER)
    hundred = on(partial(tasks.fashion_pairs, TWO_SHIRTS), 100, TWO_SHIRTS, TWO_COATS)
    rare = partial(on(partial(tasks.rare_fashion, SHIRT), 2, 1), single_logit=True)
    table2, table4, table10 = (on(partial(tasks.table, n), n, 1, 0 if n > 2 else None) for n in (2, 4, 10))
    text = on(partial(tasks.sentiment), 2, 1)

    if split == "dev":
        return [
            four("CNN", add=art.tag, rates=(0.7, 0.08), mild=(0.5, 0.12), strong=(0.8, 0.05)),
            four("CNN", add=art.ruler, rates=(0.9, 0.2), mild=(0.7, 0.1)),
            ten("CNN", add=art.haze, rates=(0.5, 0.02), mild=(0.5, 0.07)),
            rare("CNN", add=art.tag, rates=(0.7, 0.03), mild=(0.4, 0.06)),
            four("transformer", add=art.scan_lines, rates=(0.7, 0.08), mild=(0.5, 0.12)),
            two("CNN", add=art.haze, rates=(0.8, 0.25), mild=(0.6, 0.17), strong=(0.85, 0.07)),
            two("transformer", add=art.tag, rates=(0.8, 0.2), mild=(0.6, 0.17)),
            ten("transformer", add=art.ruler, rates=(0.8, 0.05), mild=(0.7, 0.03)),
            table4("table", add=art.sentinel, rates=(0.6, 0.05), mild=(0.5, 0.1)),
            text("text", add=art.greeting, rates=(0.7, 0.1), mild=(0.5, 0.15), strong=(0.75, 0.08)),
        ]
    return [
        four("CNN", add=art.ring, rates=(0.7, 0.08), mild=(0.7, 0.07)),
        four("CNN", add=art.blur, rates=(0.9, 0.2), mild=(0.5, 0.12), strong=(0.8, 0.05)),
        two("CNN", add=art.grain, rates=(0.9, 0.3), mild=(0.6, 0.17), strong=(0.85, 0.07)),
        ten("CNN", add=art.caption, rates=(0.4, 0.011), mild=(0.6, 0.06)),
        ten("CNN", add=art.cross, rates=(0.8, 0.04), mild=(0.8, 0.025)),
        hundred("CNN", add=art.frame, rates=(0.8, 0.015), mild=(0.6, 0.05), steps=1000, validation_size=5000),
        rare("CNN", add=art.scratch, rates=(0.8, 0.02), mild=(0.6, 0.04)),
        two("transformer", add=art.frame, rates=(0.8, 0.2), mild=(0.6, 0.17)),
        four("transformer", add=art.scratch, rates=(0.5, 0.04), mild=(0.8, 0.07)),
        ten("transformer", add=art.glare, rates=(0.9, 0.06), mild=(0.45, 0.09)),
        four("pretrained", add=art.cross, rates=(0.7, 0.08), mild=(0.6, 0.1), truth_size=3000),
        table2("table", add=art.flag, rates=(0.7, 0.2), mild=(0.65, 0.13)),
        table10("table", add=art.offset, rates=(0.6, 0.03), mild=(0.5, 0.1), strong=(0.8, 0.04)),
        text("text", add=art.signature, rates=(0.6, 0.1), mild=(0.45, 0.2), strong=(0.75, 0.08)),
    ]


def describe(scenario: Scenario) -> str:
    """A line for each recipe, with one figure for each seed. The truths are those of the target."""
    lines = [f"{scenario.name}: on {scenario.prevalence:.0%} of the validation set"]
    models = scenario.models()
    for recipe in dict.fromkeys(trained.recipe for trained in models):
        group = [trained for trained in models if trained.recipe == recipe]
        columns = {
            "accuracy": [trained.accuracy for trained in group],
            "clean": [trained.truth_clean[scenario.target] for trained in group],
            "edit": [trained.truth_edit[scenario.target] for trained in group],
        }
        if recipe == "second":
            columns["clean, second target"] = [trained.truth_clean[scenario.second_target] for trained in group]
        cells = [f"{name} {' '.join(f'{value:5.2f}' for value in values):17}" for name, values in columns.items()]
        lines.append(f"  {recipe:8}{'   '.join(cells)}".rstrip())
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("split", choices=["dev", "report"])
    for scenario in scenarios(parser.parse_args().split):
        print(describe(scenario), flush=True)
