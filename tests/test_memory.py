from contextlib import nullcontext
from types import SimpleNamespace

import psutil
import pytest
from helpers import assert_same, concepts, fit, loader, mlp, table
from test_callback import Untrainable
from torch import nn

from lightning_tcav import TCAVCallback, TCAVError, tcav
from lightning_tcav.engine import budget, matrices, memory, store
from lightning_tcav.engine.analyses import scores
from lightning_tcav.engine.offline import prepare
from lightning_tcav.engine.options import Options
from lightning_tcav.stats.states import Records


def test_a_job_that_cannot_fit_is_refused_before_training(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=2**26, available=2**26))
    module = Untrainable(nn.Sequential(nn.Linear(8, 200_000), nn.Tanh(), nn.Linear(200_000, 3)))
    with pytest.raises(TCAVError, match=r"need 0\.2 GiB.*200,000 values each at 'net.0'.*pooling="):
        fit(TCAVCallback(concepts()), module=module, num_sanity_val_steps=0)


def test_gradients_are_reduced_as_they_come(monkeypatch):
    waiting, flush = [], scores.ScoreAnalysis.flush
    monkeypatch.setattr(scores, "PENDING_VALUES", 1)
    monkeypatch.setattr(scores.ScoreAnalysis, "flush", lambda self: (waiting.append(len(self._pending)), flush(self)))
    assert tcav(mlp(), loader(5000), concepts()).to_frame()["n"][:3].sum() == 5000
    assert len(waiting) > 4
    assert max(waiting) <= 2


def test_activations_are_merged_as_they_come(monkeypatch):
    expected, merged, drain = tcav(mlp(), loader(), concepts()), [], Records.drain

    def counting(self):
        merged.append(len((columns := drain(self))["row"]))
        return columns

    monkeypatch.setattr(matrices, "_MERGE_BYTES", 1)
    monkeypatch.setattr(Records, "drain", counting)
    assert_same(tcav(mlp(), loader(), concepts()), expected, tolerance=1e-9)
    assert merged == [120, 30, 30, 0]


@pytest.mark.parametrize("cap", [None, 30])
def test_pruning_and_spilling_do_not_change_the_result(monkeypatch, cap):
    expected = tcav(mlp(), loader(2000), concepts(), max_per_class=cap)
    monkeypatch.setattr(store, "_PRUNE_EVERY_BYTES", 4000)
    assert_same(tcav(mlp(), loader(2000), concepts(), max_per_class=cap), expected, tolerance=1e-6)
    monkeypatch.setattr(store, "MAX_BYTES", 8000)
    prepared = prepare(mlp(), loader(2000), Options(concepts=concepts(), max_per_class=cap))
    assert sum(len(chunk.ids) for chunk in prepared.sample.store._chunks) < 400
    assert_same(prepared.score(), expected, tolerance=1e-6)


def test_by_default_a_large_validation_is_sampled_evenly_and_a_rare_class_kept_whole(monkeypatch):
    monkeypatch.setattr(budget, "MAX_SCORED", 300)
    x, y = table(2000, classes=2)
    y[:20] = 2
    assert tcav(mlp(), (x, y), concepts()).to_frame()["n"][:3].tolist() == [140, 140, 20]


@pytest.mark.parametrize(("limit", "fits"), [("max\n", True), (f"{2**62}\n", True), (f"{2**26}\n", False)])
def test_a_containers_limit_counts(limit, fits, monkeypatch, tmp_path):
    (path := tmp_path / "memory.max").write_text(limit)
    monkeypatch.setattr(memory, "CGROUP_LIMITS", (path,))
    with nullcontext() if fits else pytest.raises(TCAVError, match="TCAV would need"):
        assert not tcav(mlp(), loader(), concepts()).missing
