"""Quick, seeded versions of benchmarks/calibration.py, and the statuses."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Known, assert_same, concepts, mlp, shifted, table
from scipy import stats
from torch import nn

from lightning_tcav import Concept, tcav
from lightning_tcav.stats import status
from lightning_tcav.stats.metric import shares


def known(concept, model=None, data=None, **options):
    return tcav(model or Known(), data or table(), {"c": concept}, layers=["hidden"], **options).to_frame()


@pytest.fixture(scope="module")
def null_trials():
    frames = []
    for seed in range(100):
        examples = {name: table(30, 1000 * (k + 1) + seed)[0] for k, name in enumerate("ab")}
        frames.append(tcav(mlp(), table(200, seed), examples, seed=seed).to_frame().assign(trial=seed))
    return pd.concat(frames)


def test_meaningless_concepts_are_flagged_at_the_nominal_rate(null_trials):
    one_per_concept = null_trials[(null_trials["layer"] == "1") & (null_trials["target"] == 0)]["p_value"]
    assert stats.kstest(one_per_concept, "uniform").pvalue > 0.01
    assert null_trials.groupby("trial")["significant"].any().sum() <= stats.binom.ppf(0.99, 100, 0.05)
    assert null_trials["learnable"].mean() < 0.05


def test_the_interval_covers_a_meaningless_concepts_true_score(null_trials):
    assert ((null_trials["score_low"] <= 0.5) & (null_trials["score_high"] >= 0.5)).mean() >= 0.9
    assert null_trials["random_score"].mean() == pytest.approx(0.5, abs=0.02)


def test_real_effects_are_found_and_covered():
    rows = pd.concat(
        known(shifted(0, seed=500 + seed, by=1.5), Known(torch.eye(3, 8) + 0.1), table(200, seed), seed=seed)
        for seed in range(40)
    )
    truth = rows.groupby("target")[["score", "effect"]].transform("mean")
    assert rows["significant"][truth["effect"].abs() > 1].mean() >= 0.95
    for name in truth:
        assert ((rows[f"{name}_low"] <= truth[name]) & (truth[name] <= rows[f"{name}_high"])).mean() >= 0.9


def test_effect_and_p_value_match_scipys_permutation_test():
    (x, y), concept, pool = table(), shifted(0, by=0.4), table(80, 3)[0]
    row = known(concept, random=pool).iloc[0]
    slope = (1 + 0.2 * x[y == 0, 0].cos()).mean()
    a, b = ((slope * examples[:, 0]).double().numpy() for examples in (concept, pool))
    assert row["effect"] == pytest.approx((a.mean() - b.mean()) / b.std(ddof=1), rel=1e-4)
    expected = stats.permutation_test(
        (a, b), lambda a, b: abs(a.mean() - b.mean()), alternative="greater", random_state=0
    )
    assert row["p_value"] == pytest.approx(expected.pvalue, abs=3 * (expected.pvalue / 999) ** 0.5 + 0.002)


def test_a_table_of_1000_classes_can_reach_significance():
    weights = torch.randn(1000, 8)
    weights[:, 0] = 0
    weights[417] = torch.eye(8)[0]
    frame = known(shifted(0), Known(weights), (torch.randn(3000, 8), torch.arange(3000) % 1000))
    assert len(frame) == 1000
    assert frame["target"][frame["significant"]].tolist() == [417]


def test_the_papers_test_is_scipys_and_raises_false_alarms(monkeypatch):
    seen = []
    monkeypatch.setattr("lightning_tcav.stats.table.shares", lambda *counts: seen.append(shares(*counts)) or seen[-1])
    frame = tcav(mlp(), table(), {"c": table(30, 9)[0]}, layers=["1"], test="t-test", draws=500).to_frame()
    scores = seen[0]
    np.testing.assert_allclose(
        frame["p_value"], stats.ttest_ind(scores[:, 1:501], scores[:, -500:], axis=1).pvalue, rtol=1e-4
    )
    assert frame["significant"].any()


def test_a_score_that_opposes_the_effect_says_so():
    """Ridge subtracts a correlated distractor, which the model reads with a positive weight."""

    def examples(size, shift):
        noise = torch.randn(size, 1) * 2
        x = torch.cat([noise + shift, noise + shift / 3, torch.zeros(size, 6)], 1)
        return x + 0.05 * torch.randn(size, 8)

    model = Known(torch.eye(3, 8).roll(1, 1))
    row = known(examples(100, 4), model, (examples(300, 0), torch.zeros(300).long()), estimator="ridge").iloc[0]
    assert (row["significant"], row["effect"] > 0, row["score"] < 0.5) == (True, True, True)
    assert row["status"] == status.CONFLICT


def test_relative_cavs_cancel_what_the_concepts_share():
    family = {name: shifted(0, seed=k) for k, name in enumerate("abc", 1)}
    for k, examples in enumerate(family.values()):
        examples[:, 1 + k] += 3
    relative = {
        "matched": Concept(family["a"], negatives=shifted(0, 60, 9)),
        "rivals": Concept(family["a"], negatives=["b", "c"]),
    }
    result = tcav(Known(), table(), family | relative, layers=["hidden"])
    rows = result.to_frame().set_index(["concept", "target"])
    assert rows.loc[("a", 0), "significant"]
    for name in relative:
        assert rows.loc[name, "significant"][:2].tolist() == [False, True]
    expected = family["a"].mean(0) - torch.cat([family["b"], family["c"]]).mean(0)
    torch.testing.assert_close(result.cav("rivals", "hidden"), expected / expected.norm())


def poisoned(x):
    x = x.clone()
    x[0, 0] = torch.nan
    return x


class Root(Known):
    def forward(self, x):
        return (self.hidden(x) * 0).sqrt() @ self.weights.T


@pytest.mark.parametrize(
    ("expected", "arguments"),
    [
        (status.NO_EXAMPLES, lambda: {"data": (table()[0], table()[1].clamp(min=1)), "targets": [0]}),
        (status.ZERO_GRADIENTS, lambda: {"model": Known(torch.zeros(3, 8))}),
        (status.NON_FINITE_ACTIVATIONS, lambda: {"concept": poisoned(shifted(0))}),
        (status.NON_FINITE_GRADIENTS, lambda: {"model": Root()}),
        (status.TOO_FEW, lambda: {"concept": shifted(0, 4)}),
        (status.TOO_FEW, lambda: {"concept": shifted(0, 1)}),
        (status.TOO_FEW, lambda: {"random": shifted(1, 1)}),
        (status.TOO_FEW, lambda: {"concept": Concept(shifted(0), groups=[0, 1] * 15)}),
        (status.NO_DIRECTION, lambda: {"random": shifted(0)}),
    ],
)
@pytest.mark.parametrize("estimator", ["mean", "svm"])
def test_what_cannot_be_measured_has_a_reason_and_no_numbers(expected, arguments, estimator):
    frame = known(**{"concept": shifted(0)} | arguments(), estimator=estimator)
    assert set(frame["status"]) == {expected}
    assert frame[["score", "score_low", "effect", "sensitivity", "p_value", "p_adjusted"]].isna().all(axis=None)
    assert not frame["significant"].any()


def test_a_nan_example_is_not_scored_even_if_its_gradient_is_finite():
    (x, y), model = table(), nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
    frame = tcav(model, (poisoned(x), y), {"c": shifted(0)}, random=table(90, 3)[0]).to_frame()
    assert frame["target"][frame["score"].isna()].tolist() == [y[0]]
    assert frame["status"][int(y[0])] == status.NON_FINITE_GRADIENTS


def test_a_layer_before_a_linear_head_has_an_effect_but_no_score():
    frame = tcav(mlp(), table(), concepts(), layers=["3"]).to_frame()
    assert set(frame["status"]) == {status.CONSTANT_GRADIENT}
    assert frame["score"].isna().all()
    assert frame["effect"].notna().all()


def test_one_broken_concept_leaves_the_others_alone():
    wide = nn.Sequential(nn.Linear(8, 400), nn.Tanh(), nn.Linear(400, 3))
    alone, beside = (
        tcav(wide, table(), {"a": shifted(0), **more}).to_frame() for more in ({}, {"b": poisoned(shifted(1))})
    )
    pd.testing.assert_frame_equal(alone, beside[:3], atol=1e-4)


def test_an_unlearnable_concept_is_shown_as_such():
    result = tcav(Known(), table(), {"c": table(40, 7)[0]}, layers=["hidden"])
    assert set(result.to_frame()["status"]) == {status.NOT_LEARNABLE}
    assert "cannot tell it from its absence" in result.findings[0].statement


def test_the_seed_fixes_the_table_and_concept_order_does_not_matter():
    first = tcav(mlp(), table(), concepts())
    assert_same(first, tcav(mlp(), table(), concepts()), tolerance=0)
    assert not first.to_frame().equals(tcav(mlp(), table(), concepts(), seed=1).to_frame())
    backwards = tcav(mlp(), table(), dict(reversed(concepts().items()))).to_frame()
    backwards = backwards.sort_values(["concept", "layer", "target"], ignore_index=True)
    pd.testing.assert_frame_equal(first.to_frame(), backwards, atol=1e-5)
