from types import SimpleNamespace

import psutil
import pytest
from helpers import concepts, fit, loader, mlp
from test_callback import Untrainable
from torch import nn

from lightning_tcav import TCAVCallback, TCAVError
from lightning_tcav.engine import evaluation
from lightning_tcav.engine.options import Options
from lightning_tcav.functional import prepare


def test_a_job_that_cannot_fit_is_refused_before_training(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=2**26, available=2**26))
    module = Untrainable(nn.Sequential(nn.Linear(8, 200_000), nn.Tanh(), nn.Linear(200_000, 3)))
    with pytest.raises(TCAVError, match=r"need 0\.1 GiB.*200,000 values each at 'net.0'.*pooling="):
        fit(TCAVCallback(concepts()), module=module, num_sanity_val_steps=0)


def test_gradients_are_reduced_as_they_come(monkeypatch):
    monkeypatch.setattr(evaluation, "_PENDING_VALUES", 1)
    running = evaluation.Evaluation(prepare(mlp(), loader(), Options(concepts=concepts())))
    for batch in loader(600, batch_size=10):
        running.update(batch)
        assert len(running._pending) < 4
    assert running.compute().to_frame()["n"][:3].sum() == 600
