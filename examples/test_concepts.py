"""A regression test to copy into your CI. Replace `checkpoint` and `result` with your own model and data.

pytest examples/test_concepts.py                 # passes
SHORTCUT=1 pytest examples/test_concepts.py      # fails: this model has learnt that a stamp means 3
pytest examples/test_concepts.py --force-regen   # accepts a deliberate change as the new baseline
"""

import os

import pytest
import torch
from digits import DigitNet, digits, marked, stamped, train

from lightning_tcav import Concept, tcav_checkpoints
from lightning_tcav.testing import assert_does_not_rely_on, assert_relies_on


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Stands in for the checkpoint that your training job made."""
    torch.manual_seed(0)
    images, labels = digits()["train"]
    model = train(DigitNet(), marked(images, labels, shortcut="SHORTCUT" in os.environ), labels, epochs=15)
    torch.save(model.state_dict(), path := tmp_path_factory.mktemp("run") / "model.pt")
    return path


@pytest.fixture(scope="module")
def result(checkpoint):
    (images, labels), (spare, spare_labels) = digits()["val"], digits()["spare"]
    concepts = {"stamp": Concept(edit=stamped, expect="ignores"), "ring": spare[spare_labels == 0]}
    return tcav_checkpoints(DigitNet(), checkpoint, (marked(images, labels, shortcut=False), labels), concepts)[-1]


def test_reliance_has_not_changed(result, tcav_regression):
    tcav_regression(result)


def test_zeros_are_known_by_their_ring(result):
    assert_relies_on(result, "ring", target=0, accept_associated=True)


def test_the_stamp_is_ignored(result):
    assert_does_not_rely_on(result, "stamp")
