import numpy as np
import pytest
import torch
from helpers import Known, shifted, table
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import NearestCentroid
from sklearn.svm import LinearSVC
from torch import nn

from lightning_tcav import tcav
from lightning_tcav.engine.options import ESTIMATORS
from lightning_tcav.stats import estimators
from lightning_tcav.stats.activations import ActivationMatrix


def reference(name, x, y, weights):
    """scikit-learn's normal vector at the objective in `estimators`."""
    weights = np.abs(weights)
    x = x - weights @ x
    penalty = estimators.PENALTY * weights @ (x**2).sum(1)
    if name == "mean":
        return np.average(x[y], 0, weights[y]) - np.average(x[~y], 0, weights[~y])
    scale = penalty**0.5  # Only so that the intercept, which liblinear penalises, is all but free.
    model = {
        "ridge": RidgeClassifier(alpha=1),
        "logistic": LogisticRegression(C=1, tol=1e-10, max_iter=10_000),
        "svm": LinearSVC(C=0.5, dual=False, tol=1e-10, intercept_scaling=1000, max_iter=100_000),
    }[name]
    return model.fit(x / scale, y, sample_weight=weights).coef_.ravel()


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize("seed", range(6))
def test_matches_scikit_learn_and_points_to_the_concept(name, seed):
    rng = np.random.default_rng(seed)
    size, others, width = rng.integers(8, 40), rng.integers(8, 90), [3, 12, 60, 400, 2000, 30][seed]
    x = rng.normal(size=(size + others, width)) * rng.lognormal(size=width) + 5
    y = np.arange(len(x)) < size
    x[y] += rng.normal(size=width) * rng.uniform(0.2, 2)
    x *= 10.0 ** rng.integers(-4, 5)
    counts = rng.integers(1, 4, size=(3, len(x))).astype(float)
    weights = np.where(y, counts / counts[:, y].sum(1)[:, None], -counts / counts[:, ~y].sum(1)[:, None]) / 2

    rows = range(len(x))
    span = ActivationMatrix(torch.tensor(x, dtype=torch.float32), [rows], rows)
    cavs = span.combine([rows], estimators.fit(name, span.kernel([rows]), torch.tensor(weights))[0]).double().numpy()
    for cav, row in zip(cavs, weights, strict=True):
        expected = reference(name, x, y, row)
        assert cav @ expected / np.linalg.norm(cav) / np.linalg.norm(expected) >= 0.999
        assert row @ x @ cav > 0


@pytest.mark.parametrize("name", ESTIMATORS)
def test_the_results_cav_is_the_fit_against_the_whole_pool(name):
    concept, pool = shifted(0), table(200, 3)[0]
    result = tcav(Known(), table(), {"c": concept}, random=pool, layers=["hidden"], estimator=name)
    x, y = torch.cat([concept, pool]).double().numpy(), np.arange(230) < 30
    expected = reference(name, x, y, np.where(y, 1 / 60, 1 / 400))
    cav = result.cav("c", "hidden").numpy()
    assert np.linalg.norm(cav) == pytest.approx(1, abs=1e-5)
    assert cav @ expected / np.linalg.norm(expected) >= 0.999


@pytest.mark.parametrize("name", ESTIMATORS)
def test_wide_and_narrow_layers_give_one_table(name):
    """Zero padding makes the layer wide, which takes the Gram path, and changes no inner product."""
    net = nn.Sequential(nn.ConstantPad1d((0, 600), 0), nn.ConstantPad1d((0, -600), 0), Known())
    frame = tcav(net, table(), {"c": shifted(0)}, layers=["0", "1"], estimator=name).to_frame()
    columns = ["score", "score_low", "random_score", "sensitivity", "effect", "cav_accuracy", "p_value"]
    np.testing.assert_allclose(frame[columns][:3], frame[columns][3:], atol=2e-3)


def test_accuracy_agrees_with_scikit_learns_cross_validation():
    concept, pool = shifted(0, 300, by=1.5), table(300, 3)[0]
    frame = tcav(Known(), table(), {"c": concept}, random=pool, layers=["hidden"]).to_frame()
    x, y = torch.cat([concept, pool]).numpy(), np.arange(600) < 300
    expected = cross_val_score(NearestCentroid(), x, y, scoring="balanced_accuracy").mean()
    assert frame["cav_accuracy"][0] == pytest.approx(expected, abs=0.02)
