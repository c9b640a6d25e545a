"""Checkpoint files as other tools write them, and resuming from our own."""

from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from helpers import Module, assert_same, concepts, fit, loader, mlp, shifted, table
from torch import nn

from lightning_tcav import TCAVCallback, TCAVError, TCAVResult, tcav, tcav_checkpoints, write_report

FIXTURES = Path(__file__).parent / "fixtures"
RAW, AVERAGE = mlp(seed=1).state_dict(), mlp(seed=2).state_dict()
pytestmark = pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")


def scored(path, model=None, **options):
    return tcav_checkpoints(model or mlp(), path, table(), concepts(), draws=3, **options)[0]


def expected(model):
    return tcav(model, table(), concepts(), draws=3)


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


@pytest.mark.parametrize(
    ("content", "choice"),
    [
        ({"state_dict": RAW, "state_dict_ema": AVERAGE}, "state_dict_ema"),
        ({"state_dict": RAW, "teacher": prefixed("module.", AVERAGE)}, "teacher/module"),
        ({"state_dict": RAW | prefixed("model_ema.module.", AVERAGE)}, "state_dict/model_ema.module"),
        ({"state_dict": RAW, "callbacks": {"EMA": {"weights": AVERAGE}}}, "callbacks/EMA/weights"),
        ({"state_dict": RAW, "optimizer_states": [{"ema": tuple(AVERAGE.values())}]}, "optimizer_states/0/ema"),
        ({"state_dict": RAW, "ema": {"decay": 0.9, "shadow_params": list(AVERAGE.values())}}, "ema/shadow_params"),
    ],
)
def test_an_average_beside_the_weights_needs_a_choice(content, choice):
    torch.save(content, "a.pt")
    with pytest.raises(TCAVError, match=f"weights=.*Choose from 'state_dict', '{choice}'"):
        scored("a.pt")
    assert_same(result := scored("a.pt", weights=choice), expected(mlp(seed=2)))
    assert result.provenance["weights"] == choice
    assert_same(scored("a.pt", weights="state_dict"), expected(mlp(seed=1)))


def test_unusual_sets_of_weights():
    torch.save({"model": RAW, "model_ema": AVERAGE}, "a.pt")
    with pytest.raises(TCAVError, match="Choose from 'model', 'model_ema'"):
        scored("a.pt")
    with pytest.raises(TCAVError, match=r"no weights for this model in 'model_eme'\. Did you mean 'model_ema'"):
        scored("a.pt", weights="model_eme")
    assert_same(scored("a.pt", weights="model_ema"), expected(mlp(seed=2)))
    torch.save({"state_dict": RAW, "ema": {"flat": torch.zeros(99)}}, "a.pt")
    with pytest.raises(TCAVError, match="in 'ema'"):
        scored("a.pt")
    torch.save({"state_dict": RAW, "copy": RAW, "hyper_parameters": {"ema": {"decay": 0.9}}}, "a.pt")
    assert_same(scored("a.pt"), expected(mlp(seed=1)))


def test_an_average_of_the_parameters_alone_takes_the_files_buffers():
    model = nn.Sequential(nn.BatchNorm1d(8), *mlp(seed=2))
    model(3 * table()[0] + 1)
    raw = model.state_dict() | {"1.bias": torch.ones(16)}
    torch.save({"state_dict": raw, "ema": dict(model.named_parameters())}, "a.pt")
    assert_same(scored("a.pt", nn.Sequential(nn.BatchNorm1d(8), *mlp()), weights="ema"), expected(model))


@pytest.mark.skipif(not hasattr(pl.callbacks, "WeightAveraging"), reason="needs a newer Lightning")
def test_lightnings_average_is_scored_as_it_was_validated():
    averaging = pl.callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.9))
    fit(callback := TCAVCallback(concepts(), draws=3), averaging, pl.callbacks.ModelCheckpoint("run"))
    assert_same(scored("run", Module()), callback.result)
    assert_same(scored("run", Module(), weights="current_model_state"), expected(fit().lightning_module))


def test_legacy_files_and_files_without_checksums_load():
    torch.save(RAW, "old.pt", _use_new_zipfile_serialization=False)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(RAW, "unsummed.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    for name in ("old.pt", "unsummed.pt"):
        assert_same(scored(name), expected(mlp(seed=1)))


def test_damaged_files_are_refused():
    torch.save(RAW, path := Path("a.pt"))
    whole, weights = path.read_bytes(), RAW["0.weight"].numpy().tobytes()
    path.write_bytes(whole.replace(weights, bytes(len(weights))))
    with pytest.raises(TCAVError, match="fails its checksum"):
        scored(path)
    torch.save(RAW, path, _use_new_zipfile_serialization=False)
    for content in (b"", b"version https://git-lfs", whole[:-100], path.read_bytes()[:-100], path.read_bytes()[:200]):
        path.write_bytes(content)
        with pytest.raises(TCAVError, match="truncated"):
            scored(path)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    torch.save(RAW, home / "a.pt")
    (result := scored("~/a.pt")).save("~/r.json")
    result.save_cavs(Path("~/c.npz"))
    write_report(result, "~/r.html")
    assert_same(TCAVResult.load("~/r.json", cavs="~/c.npz"), result)
    assert {file.name for file in home.iterdir()} == {"a.pt", "r.json", "c.npz", "r.html"}
    assert not Path("~").exists()


def watcher(*names, layers=("net.1",)):
    return TCAVCallback({name: shifted(len(name)) for name in names}, layers=list(layers), draws=3)


@pytest.mark.parametrize("names", [("first", "idle", "new"), ("idle",), ("idle", "it's")])
def test_the_first_releases_history_continues_with_other_concepts(names):
    board = pl.loggers.TensorBoardLogger("tb")
    fit(callback := watcher(*names), max_epochs=3, ckpt_path=FIXTURES / "run-v1.ckpt", logger=board)
    assert [result.step for result in callback.history] == [4, 8, 12]
    assert [set(result.to_frame()["concept"]) for result in callback.history[1:]] == [{"first", "idle"}, set(names)]
    write_report(callback.history, "report.html")


def test_each_callback_resumes_its_own_history():
    fit(watcher("a", "b"), watcher("b", "c"), watcher("d")).save_checkpoint("last.ckpt")
    resumed = watcher("b", "c", "e"), watcher("a", "b", "e"), watcher("d")
    fresh = watcher("d", "e"), watcher("f"), watcher("a", "b", layers=["net.3"])
    fit(*resumed, *fresh, val=loader(), max_epochs=3, ckpt_path="last.ckpt")
    assert [list(one.history[0].provenance["concepts"]) for one in resumed] == [["b", "c"], ["a", "b"], ["d"]]
    assert [len(one.history) for one in (*resumed, *fresh)] == [3, 3, 3, 1, 1, 1]
