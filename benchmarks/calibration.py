"""False alarms, power and interval coverage on known ground truth, beside the paper's t-test.

Every trial draws a new validation set of 600 examples (the default pool comes from it), a new concept of 30
examples and a new seed. A row's true score is its mean over all the trials.
"""

import argparse
from unittest import mock

import numpy as np
import pandas as pd
import torch
from planted import ARCHITECTURES, digits, draw, trained
from scipy import stats

from lightning_tcav import tcav
from lightning_tcav.engine.options import ESTIMATORS
from lightning_tcav.stats import table


def trial(model: torch.nn.Module, planted: bool, seed: int, estimator: str, draws: int) -> pd.DataFrame:
    """One validation set and concept, read by both tests."""
    torch.manual_seed(seed)
    data, examples = draw(600), draw(30)[0]
    concepts = {"concept": digits.stamped(examples) if planted else examples}
    options = {"estimator": estimator, "draws": draws, "seed": seed, "progress": False}
    frame = tcav(model, data, concepts, **options).to_frame()
    # The t-interval needs each draw's score, which only the t-test itself gets to see.
    with mock.patch.object(table, "_t_test", wraps=table._t_test) as t_test:
        paper = tcav(model, data, concepts, test="t-test", **options).to_frame()
    by_draw = np.concatenate([call.args[0] for call in t_test.call_args_list[: frame["layer"].nunique()]])
    margin = stats.t.ppf(0.975, draws - 1) * stats.sem(by_draw, axis=1)
    return frame.assign(t_p=paper["p_value"], t_significant=paper["significant"], t_margin=margin, trial=seed)


def share(hits: pd.Series, trials: list[pd.Series]) -> str:
    """A percentage with its standard error. Rows of one trial are not independent, so trials are the unit."""
    by_trial = hits.groupby(trials).mean()
    return f"{100 * by_trial.mean():.1f} ± {100 * by_trial.sem():.1f}%"


def summarise(rows: pd.DataFrame) -> dict[str, str]:
    truth = rows.groupby(["model", "planted", "layer", "target"])["score"].transform("mean")
    rows = rows.assign(
        covered=(rows["score_low"] <= truth) & (truth <= rows["score_high"]),
        t_covered=(rows["score"] - truth).abs() <= rows["t_margin"] + 1e-9,
    )
    null, planted = rows[~rows["planted"]], rows[rows["planted"]]
    shortcut = planted[planted["target"] == digits.CLASS_WITH_SHORTCUT]
    tables = null.groupby(["model", "trial"], as_index=False)[["significant", "t_significant"]].any()

    def of(frame: pd.DataFrame, hits: pd.Series) -> str:
        return share(hits, [frame["model"], frame["trial"]])

    return {
        "null trials": str(len(tables)),
        "meaningless rows with p <= 0.05": of(null, null["p_value"] <= 0.05),
        "  t-test": of(null, null["t_p"] <= 0.05),
        "null tables with a significant row": of(tables, tables["significant"]),
        "  t-test, Bonferroni": of(tables, tables["t_significant"]),
        "shortcut rows found": of(shortcut, shortcut["significant"] & (shortcut["effect"] > 0)),
        "  t-test, Bonferroni ": of(shortcut, shortcut["t_significant"] & (shortcut["score"] > 0.5)),
        "coverage, meaningless": of(null, null["covered"]),
        "  t-interval over draws": of(null, null["t_covered"]),
        "coverage, planted": of(planted, planted["covered"]),
        "  t-interval over draws ": of(planted, planted["t_covered"]),
        "mean interval width, planted": f"{(planted['score_high'] - planted['score_low']).mean():.2f}",
        "shortcut's score": f"{shortcut['score'].mean():.3f}",
        "significant rows whose score opposes": f"{(planted['status'] == 'score opposes effect').sum()}"
        f" of {planted['significant'].sum()}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=340, help="null trials per architecture")
    trials = parser.parse_args().trials
    models = {name: trained(name, 0, shortcut=True) for name in ARCHITECTURES}

    def run(estimator: str, draws: int, null: int, planted: int) -> pd.DataFrame:
        return pd.concat(
            [
                trial(model, seed >= null, 10_000 * number + seed, estimator, draws).assign(
                    model=name, planted=seed >= null
                )
                for number, (name, model) in enumerate(models.items())
                for seed in range(null + planted)
            ],
            ignore_index=True,
        )

    rows = run("mean", 50, trials, trials // 3)
    columns = {"all": summarise(rows)} | {name: summarise(part) for name, part in rows.groupby("model")}
    print(pd.DataFrame(columns).to_string(), end="\n\n", flush=True)
    few = max(trials // 10, 2)
    columns = {name: summarise(run(name, 50, few, few)) for name in ESTIMATORS}
    print(pd.DataFrame(columns | {"mean, 500 draws": summarise(run("mean", 500, few, few))}).to_string())


if __name__ == "__main__":
    main()
