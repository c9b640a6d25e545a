import logging
import os
from pathlib import Path

import pytest
import torch

pytest_plugins = ["pytester"]
# The models are tiny, and test workers and ranks share the cores.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
for name in ("pytorch_lightning", "lightning.pytorch", "lightning_fabric", "lightning.fabric"):
    logging.getLogger(name).setLevel(logging.WARNING)


@pytest.fixture(autouse=True)
def _seeded_and_in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_evaluation_fails(request, caplog):
    """The callback logs its failures and goes on, so a test could otherwise pass with every result missing."""
    yield
    if not request.node.get_closest_marker("evaluation_may_fail"):
        errors = [r for r in caplog.get_records("call") if r.name == "lightning_tcav" and r.levelno >= logging.ERROR]
        assert not errors, "\n".join(map(logging.Formatter().format, errors))


@pytest.fixture
def real_data():
    folder = os.environ.get("LIGHTNING_TCAV_DATA")
    if not folder:
        pytest.skip("set LIGHTNING_TCAV_DATA to a folder with images/, text/ and weather/")
    return Path(folder)


@pytest.fixture(scope="session")
def digit_models():
    from planted import trained

    settings = {"honest": (1, False), "reseeded": (2, False), "shortcut": (3, True)}
    with torch.random.fork_rng():
        return {name: trained("CNN", seed, shortcut=shortcut, epochs=6) for name, (seed, shortcut) in settings.items()}
