"""A planted case for each question that an audit answers."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Known, mlp, shifted, table
from scipy import stats
from torch import nn

from lightning_tcav import Concept, TCAVError, tcav
from lightning_tcav.stats.resampling import plan_contrast

WIDTH = 60


def wide(concepts, data=None, **options):
    """Sixty features, of which the model reads the first three."""
    data = data or (torch.randn(150, WIDTH), torch.arange(150) % 3)
    return tcav(Known(torch.eye(3, WIDTH)), data, concepts, layers=["hidden"], **options)


def patients(count, copies):
    examples = torch.randn(count, 1, WIDTH) + 0.05 * torch.randn(count, copies, WIDTH)
    return examples.flatten(0, 1), [f"p{torch.randint(10**9, ()).item()}" for _ in range(count)]


def test_near_copies_fool_the_test_unless_they_are_grouped():
    frames = []
    for _ in range(60):
        (examples, ids), (pool, pool_ids) = patients(6, 8), patients(50, 3)
        both = {"naive": examples, "grouped": Concept(examples, groups=np.repeat(ids, 8))}
        frames.append(wide(both, random=Concept(pool, groups=np.repeat(pool_ids, 3))).to_frame())
    naive, grouped = (pd.concat(frames).query("concept == @name") for name in ("naive", "grouped"))
    assert naive["cav_accuracy"].mean() > 0.8
    assert naive["learnable"].mean() > 0.95
    assert grouped["cav_accuracy"].mean() == pytest.approx(0.5, abs=0.05)
    assert grouped["learnable"].mean() <= 0.05
    assert (grouped["p_value"] <= 0.05).sum() <= stats.binom.ppf(0.99, 180, 0.05)
    assert ((grouped["score_low"] <= 0.5) & (grouped["score_high"] >= 0.5)).mean() >= 0.9


@pytest.mark.parametrize("seed", range(8))
def test_every_resampling_keeps_groups_whole(seed):
    rng = np.random.default_rng(seed)
    groups = np.concatenate([rng.integers(0, 9, 30), rng.integers(rng.integers(10), 25, 60)])
    contrast = plan_contrast("c", [range(30), range(30, 90)], groups.tolist(), 5, seed)
    fits, sides = contrast.fits, contrast.relabellings[:, contrast.unit_of].numpy()
    weights, held_out = fits.weights.numpy(), fits.held_out.numpy() != 0
    assert (held_out.sum(0) == 1).all()
    for fold, out in zip(weights[fits.cav_count :], held_out, strict=True):
        assert not set(groups[fold != 0]) & set(groups[out])
    np.testing.assert_allclose([weights.clip(min=0).sum(1), -weights.clip(max=0).sum(1)], 0.5)
    for group in set(groups):
        members = groups == group
        moved = sides[:, members] != sides[0, members]
        assert (moved.all(1) | ~moved.any(1)).all()
        own = weights[6 : fits.cav_count, :30][:, members[:30]]
        assert (own == own[:, :1]).all()


def on_scanner(size):
    """The scanner shifts feature 0, which the model reads."""
    return torch.randn(size, WIDTH) + 3 * torch.eye(WIDTH)[0]


def test_projecting_out_a_nuisance_removes_its_effect_and_keeps_a_real_one():
    frames = []
    for _ in range(60):
        ignored, real = on_scanner(40) + 3 * torch.eye(WIDTH)[9], on_scanner(40) + 3 * torch.eye(WIDTH)[1]
        named = {"ignored": Concept(ignored, nuisance="scanner"), "real": Concept(real, nuisance="scanner")}
        result = wide(named | {"scanner": on_scanner(40)})
        frames.append(result.to_frame())
    rows = pd.concat(frames).set_index(["concept", "target"]).sort_index()
    assert rows.loc[("ignored", 0), "significant"].all()
    assert (rows.loc[("ignored without scanner", 0), "p_value"] <= 0.05).sum() <= stats.binom.ppf(0.99, 60, 0.05)
    assert rows.loc[("real without scanner", 1), "significant"].all()

    cosines = result.to_frame("cosines").set_index(["concept", "other"])["cosine"]
    expected = result.cav("ignored", "hidden") @ result.cav("scanner", "hidden")
    assert cosines["ignored", "scanner"] == pytest.approx(expected.item(), abs=1e-5)
    assert cosines["ignored", "scanner"] > 0.5
    assert abs(cosines["ignored without scanner", "scanner"]) < 0.3


@pytest.mark.parametrize("estimator", ["mean", "logistic"])
def test_a_corrected_concept_is_the_same_in_wide_and_narrow_layers(estimator):
    net = nn.Sequential(nn.ConstantPad1d((0, 600), 0), nn.ConstantPad1d((0, -600), 0), Known())
    named = {"a": Concept(shifted(0) + shifted(1, seed=3), nuisance="b"), "b": shifted(0, seed=2)}
    rows = (
        tcav(net, table(), named, layers=["0", "1"], estimator=estimator).to_frame().query("concept == 'a without b'")
    )
    columns = ["score", "sensitivity", "effect", "effect_low", "cav_accuracy"]
    np.testing.assert_allclose(rows[columns][:3], rows[columns][3:], atol=2e-3)


def test_opposite_sites_average_to_a_half_and_are_both_reported():
    class BySite(Known):
        def forward(self, x):
            return super().forward(x) * x[:, 7:].detach().sign()

    x = table(200)[0]
    x[:, 7] = torch.tensor([1, -1]).repeat(100)
    data = [{"x": row, "label": 0, "site": "north" if row[7] > 0 else "south"} for row in x]
    result = tcav(
        BySite(), torch.utils.data.DataLoader(data, 32), {"c": shifted(0)}, layers=["hidden"], subgroups="site"
    )
    assert result.to_frame()["score"].tolist() == [0.5]
    sites = result.to_frame("subgroups")
    assert sites[["subgroup", "n", "score", "significant"]].to_numpy().tolist() == [
        ["north", 100, 1, True],
        ["south", 100, 0, True],
    ]
    assert sites["effect"][0] > 2 > -2 > sites["effect"][1]


def test_equal_scores_of_different_size_are_told_apart():
    large, small = (
        tcav(Known(scale * torch.eye(3, 8)), table(), {"c": shifted(0)}, layers=["hidden"], audit="examples")
        for scale in (1, 0.01)
    )
    a, b = large.to_frame().iloc[0], small.to_frame().iloc[0]
    assert a["score"] == b["score"] == 1
    assert a["sensitivity_q50"] / b["sensitivity_q50"] == pytest.approx(100, rel=0.01)
    values = large.to_frame("examples").query("target == 0")
    assert values["index"].tolist() == (table()[1] == 0).nonzero().flatten().tolist()
    assert a["sensitivity_q50"] == pytest.approx(values["sensitivity"].median(), rel=0.13)


def test_interventions_match_the_closed_form():
    (x, y), model = table(), Known()
    pool = table(30, 1)[0]
    result = tcav(model, (x, y), {"c": shifted(0)}, random=pool, layers=["hidden"], audit="interventions")
    row, own = result.to_frame("interventions").iloc[0], x[y == 0]
    stepped, removed = own.clone(), own.clone()
    stepped[:, 0] += 2.5
    removed[:, 0] = pool[:, 0].mean()
    for move, moved in (("step", stepped), ("removal", removed)):
        before, after = model(own).detach(), model(moved).detach()
        assert row[f"{move}_output"] == pytest.approx((after - before)[:, 0].mean().item(), abs=1e-4)
        assert row[f"{move}_others"] == pytest.approx(0, abs=1e-5)
        assert row[f"{move}_flipped"] == pytest.approx((after.argmax(1) != 0).float().mean().item(), abs=1e-5)
        assert row[f"{move}_predicted"] == -row[f"{move}_flipped"]
        assert abs(row[f"{move}_output_random"]) < abs(row[f"{move}_output"]) / 2


def test_removing_a_shortcut_changes_predictions_and_top_examples_carry_it(digit_models):
    import digits

    images, labels = digits.digits()["val"]
    images, named = digits.marked(images, labels, shortcut=True), digits.concepts(digits.digits()["spare"][0])
    result = tcav(digit_models["shortcut"], (images, labels), named, layers=["block2"], audit=True)
    rows = result.to_frame("interventions").set_index(["concept", "target"])
    assert rows.loc[("stamp", 3), "removal_predicted"] < -0.3
    assert rows.loc[("stamp", 3), "removal_flipped"] > rows.loc[("stamp", 3), "removal_flipped_random"] + 0.25
    assert np.average(rows.loc["underline", "removal_flipped"], weights=rows.loc["underline", "n"]) < 0.03
    extremes = result.to_frame("extremes").query("concept == 'stamp'")
    carries = images[extremes["index"].tolist(), 0, 0, 0] == 1
    assert carries.tolist() == (extremes["end"] == "most").tolist()


def test_a_concept_without_a_cav_has_no_audit_figures():
    named = {"void": torch.full((9, 8), torch.nan), "c": shifted(0)}
    result = tcav(mlp(), table(), named, audit=True)
    for name, column in (("examples", "alignment"), ("interventions", "step_output")):
        rows = result.to_frame(name)
        assert rows[column].isna().tolist() == (rows["concept"] == "void").tolist()
    assert set(result.to_frame("extremes")["concept"]) == {"c"}


def test_audits_run_only_on_request():
    result = tcav(mlp(), table(), {"c": shifted(0)})
    assert set(result.tables) == {"scores", "cosines", "reliance"}
    with pytest.raises(TCAVError, match="audit='interventions'"):
        result.to_frame("interventions")
