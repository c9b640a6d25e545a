import random

import numpy as np
import pytest
import torch
from captum.concept import TCAV, Classifier
from captum.concept import Concept as CaptumConcept
from captum.concept._utils.classifier import DefaultClassifier
from helpers import Known, assert_same, mlp, shifted, table
from torch import nn
from torch.utils.data import DataLoader

from lightning_tcav import tcav
from lightning_tcav.captum import CAVClassifier
from lightning_tcav.engine.options import ESTIMATORS

pytestmark = pytest.mark.filterwarnings("ignore:Using default classifier")


class MeanDifference(Classifier):
    """Written apart from the package, as an outside reference."""

    def __init__(self):
        self.ids = self.vector = None

    def train_and_eval(self, dataloader, **kwargs):
        x, y = map(torch.cat, zip(*dataloader, strict=True))
        self.ids = y.unique().tolist()
        vector = x[y == self.ids[1]].mean(0) - x[y == self.ids[0]].mean(0)
        self.vector = vector / vector.norm()

    def weights(self):
        return torch.stack([-self.vector, self.vector])

    def classes(self):
        return self.ids


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.relu = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.norm(self.conv(x))
        out += x
        return self.relu(out)


def cnn():
    stem = (nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(inplace=True))
    return nn.Sequential(*stem, Residual(), Residual(), nn.Flatten(), nn.Linear(144, 8), nn.Tanh(), nn.Linear(8, 3))


def transformer():
    blocks = [nn.TransformerEncoderLayer(8, 2, 16, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Linear(4, 8), *blocks, nn.Flatten(), nn.Linear(40, 3))


MODELS = {
    "mlp": (mlp, (8,), ["0", "1"]),
    "cnn": (cnn, (2, 6, 6), ["2", "3"]),
    "transformer": (transformer, (5, 4), ["0", "1"]),
}


def pair(concept, pool):
    return [
        CaptumConcept(i, name, DataLoader(x, batch_size=10))
        for i, (name, x) in enumerate([("c", concept), ("r", pool)])
    ]


def captum_scores(model, layers, sets, inputs, target, classifier, folder):
    scores = TCAV(model, layers, classifier=classifier, save_path=str(folder)).interpret(inputs, [sets], target=target)
    return {layer: {name: value[0].item() for name, value in scores["0-1"][layer].items()} for layer in layers}


@pytest.mark.parametrize(
    ("architecture", "estimator"), [*((name, None) for name in MODELS), *(("cnn", e) for e in ESTIMATORS)]
)
def test_sign_counts_and_magnitudes_equal_captums(architecture, estimator, tmp_path):
    build, shape, layers = MODELS[architecture]
    model = build().eval()
    x, y = torch.randn(90, *shape), torch.arange(90) % 3
    sets = pair(torch.randn(20, *shape) + 0.4 * torch.randn(shape), torch.randn(20, *shape))
    frame = tcav(model, (x, y), sets[:1], random=sets[1], layers=layers, estimator=estimator or "mean").to_frame()
    for target in range(3):
        classifier = CAVClassifier(estimator) if estimator else MeanDifference()
        theirs = captum_scores(model, layers, sets, x[y == target], target, classifier, tmp_path / str(target))
        for row in frame[frame["target"] == target].itertuples():
            assert round(row.score * 30) == round(theirs[row.layer]["sign_count"] * 30)
            assert row.sensitivity == pytest.approx(theirs[row.layer]["magnitude"], rel=1e-4, abs=1e-7)


def test_agrees_with_captums_default_classifier_within_its_spread(tmp_path):
    model, (x, y) = Known(torch.eye(3, 8) - 0.5 * torch.eye(3, 8).roll(1, 0)), table(150)
    sets = pair(shifted(0, 60), table(60, 3)[0])
    ours = tcav(model, (x, y), sets[:1], random=sets[1], layers=["hidden"], estimator="svm").to_frame()["score"]
    for target, expected in ((0, 1), (1, 0)):
        theirs = []
        for seed in range(6):
            random.seed(seed)
            np.random.seed(seed)
            scores = captum_scores(model, ["hidden"], sets, x[y == target], target, None, tmp_path / f"{target}-{seed}")
            theirs.append(scores["hidden"]["sign_count"])
        assert min(theirs) <= ours[target] <= max(theirs)
        assert ours[target] == expected


@pytest.mark.parametrize("width", [16, 400])
def test_a_captum_classifier_works_here(width):
    model = nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 3))
    results = [tcav(model, table(), {"c": shifted(0)}, layers=["0"], estimator=e) for e in ("mean", MeanDifference())]
    assert_same(*results)


def test_captums_default_classifier_works_here_and_is_repeatable():
    options = {"layers": ["hidden"], "estimator": DefaultClassifier(), "draws": 5}
    first, second = (tcav(Known(), table(), {"c": shifted(0)}, **options) for _ in range(2))
    assert first.to_frame()["score"][0] == 1
    assert_same(first, second, tolerance=0)


def test_our_classifier_separates_three_concepts():
    x, y = torch.cat([shifted(k, seed=k, by=5) for k in range(3)]), torch.tensor([7, 4, 9]).repeat_interleave(30)
    classifier = CAVClassifier("logistic")
    assert classifier.train_and_eval([(x, y)])["accs"] > 0.95
    assert classifier.classes() == [4, 7, 9]
    assert classifier.weights().argmax(1).tolist() == [1, 0, 2]
