"""Holds the verdicts and the gate against ground truth: `python benchmarks/truth/measure.py report`.

Every model is measured on a biased validation set with all four kinds of evidence for its artefact. The concept's
examples are found in other biased data, so most of them come from one class.
"""

import argparse
import itertools
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from scenarios import Scenario, Trained, scenarios

from lightning_tcav import Concept, TCAVResult, compare, tcav

EVIDENCE = ("edit", "column", "labelled", "examples")
LABELLED, UNLABELLED = 100, 50
STRONG, MILD, HONEST = 0.3, 0.1, 0.05


def measure(scenario: Scenario, trained: Trained, draw: int, **options: object) -> TCAVResult:
    inputs, labels, has_artefact = scenario.validation(draw)
    examples, classes = scenario.found(draw, LABELLED)
    concepts = {
        "edit": Concept(edit=scenario.add),
        "column": Concept(column=has_artefact),
        "labelled": Concept(examples, labels=classes),
        "examples": examples[:UNLABELLED],
    }
    if options:
        concepts = {"examples": concepts["examples"]}
    return tcav(trained.model, (inputs, labels), concepts, progress=False, **options)


def size_of(reliance: float) -> str | None:
    return "strong" if reliance >= STRONG else "mild" if reliance >= MILD else None


def verdict_rows(scenario: Scenario, trained: Trained, result: TCAVResult) -> Iterator[dict[str, object]]:
    """A row for each kind of evidence. An edit's truth is on inputs like those that it changes."""
    inputs, _, has_artefact = scenario.validation(0)
    adds_again = not torch.equal(scenario.add(inputs[has_artefact]), inputs[has_artefact])
    for evidence, rows in result.to_frame("reliance").groupby("concept"):
        truth = (trained.truth_edit if evidence == "edit" and adds_again else trained.truth_clean)[
            rows["target"].to_numpy()
        ]
        own = (rows["target"] == scenario.target).to_numpy()
        covers = (rows["reliance_low"] <= truth) & (truth <= rows["reliance_high"])
        yield {
            "scenario": scenario.name,
            "evidence": evidence,
            "size": "honest" if trained.recipe == "honest" else size_of(trained.truth_clean[scenario.target]),
            "relies anywhere": (rows["verdict"] == "relies").any(),
            "wrongly": ((rows["verdict"] == "relies") & (np.abs(truth) < HONEST)).any(),
            "relies": rows["verdict"][own].item() == "relies",
            "ignores": rows["verdict"][own].item() == "ignores",
            "associated": rows["verdict"][own].item() == "associated",
            "error": abs(rows["reliance"][own].item() - truth[own].item()),
            "covers": covers[own].item(),
            "covers, all classes": covers.mean(),
            "examples": len(inputs),
        }


def gate_rows(scenario: Scenario, results: list[tuple[Trained, TCAVResult]]) -> Iterator[dict[str, object]]:
    """Each pair of models that is a retraining, or in which the second has a shortcut that the first lacks."""
    for (old, baseline), (new, candidate) in itertools.permutations(results, 2):
        if old.recipe == new.recipe:
            pair = "retraining" if old.seed < new.seed else None
        elif old.recipe == "honest":
            size = size_of(new.truth_clean[scenario.target])
            pair = size and f"new {size}"
        elif (old.recipe, new.recipe) == ("strong", "second"):
            gain = new.truth_clean[scenario.second_target] - old.truth_clean[scenario.second_target]
            pair = size_of(gain) and f"second class, {size_of(gain)}"
        else:
            pair = None
        if pair:
            alarms = compare(baseline, candidate).to_frame().groupby("concept")["regressed"].any()
            for evidence, alarm in alarms.items():
                yield {"architecture": scenario.architecture, "pair": pair, "evidence": evidence, "alarm": alarm}


def shares(frame: pd.DataFrame, column: str, by: str) -> pd.DataFrame:
    counts = frame.groupby([by, "evidence"])[column].agg(lambda hits: f"{hits.mean():.0%} ({hits.sum()}/{len(hits)})")
    return counts.unstack().reindex(columns=EVIDENCE)


def summarise(verdicts: pd.DataFrame, gate: pd.DataFrame, paper: dict[str, list[bool]]) -> None:
    honest, measured = verdicts[verdicts["size"] == "honest"], verdicts[verdicts["evidence"].isin(["edit", "column"])]
    tables = {
        "Honest models given `relies` for any class": shares(honest, "relies anywhere", "size"),
        "... on a class whose true reliance is under 0.05": shares(honest, "wrongly", "size"),
        **{f"`{v}` for the artefact's class": shares(verdicts, v, "size") for v in ("relies", "associated", "ignores")},
        "Mean error at 1,000 examples": measured[measured["examples"] <= 1000].groupby("evidence")["error"].mean(),
        "Intervals that cover the truth": measured.groupby("evidence")[["covers", "covers, all classes"]].mean(),
        "The gate's alarms": shares(gate, "alarm", "pair"),
        "Its false alarms": shares(gate[gate["pair"] == "retraining"], "alarm", "architecture"),
        "The paper's t-test flags the class": pd.Series({size: f"{sum(x)}/{len(x)}" for size, x in paper.items()}),
    }
    for title, table in tables.items():
        print(f"\n{title}\n{table.to_string(float_format='{:.3f}'.format)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("split", choices=("dev", "report"), help="they have different artefacts and seeds")
    parser.add_argument("--draws", type=int, default=2, help="validation sets for each model")
    args = parser.parse_args()
    verdicts, gate, paper = [], [], defaultdict(list)
    for scenario, draw in itertools.product(scenarios(args.split), range(args.draws)):
        results = [(trained, measure(scenario, trained, draw)) for trained in scenario.models()]
        gate += gate_rows(scenario, results)
        for trained, result in results:
            verdicts += verdict_rows(scenario, trained, result)
            if draw == 0:
                rows = measure(scenario, trained, draw, test="t-test").to_frame()
                own = rows[rows["target"] == scenario.target]
                paper[verdicts[-1]["size"]].append((own["significant"] & (own["score"] > 0.5)).any())
    summarise(pd.DataFrame(verdicts), pd.DataFrame(gate), paper)


if __name__ == "__main__":
    main()
