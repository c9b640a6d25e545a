"""Stages and awkward names, against the real loggers. Nothing here reaches a network."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import pytorch_lightning as pl
from helpers import Module, concepts, fit, loader, shifted, trainer
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.custom_scalar.custom_scalars_plugin import CustomScalarsPlugin

from lightning_tcav import Concept, TCAVCallback, plots
from lightning_tcav.results import display
from lightning_tcav.training import spelling

LONG = "очень длинное название понятия " * 5
NAMES = ["条纹", "斑点", f"{LONG}один", f"{LONG}два", "site: A", "etc.", "plain"]


class Logging(Module):
    def validation_step(self, batch, batch_idx):
        self.log("loss", self.training_step(batch, batch_idx))

    test_step = validation_step


def watcher(named=None, **options):
    return TCAVCallback(named or concepts(), layers=["net.1"], draws=3, tags="all", **options)


def awkward():
    return watcher({name: shifted(index, seed=index) for index, name in enumerate(NAMES)})


def test_each_stage_has_its_own_curves_figures_and_heading():
    board, sheet, callback = pl.loggers.TensorBoardLogger("tb"), pl.loggers.CSVLogger("csv"), watcher()
    saver = pl.callbacks.ModelCheckpoint("run", save_top_k=-1)
    run = fit(callback, saver, module=Logging(), logger=[board, sheet])
    tested = run.test(Logging(), loader(seed=3), ckpt_path="run/epoch=0-step=4.ckpt", verbose=False)[0]
    assert not any(tag.startswith("tcav/") for tag in (*tested, *run.callback_metrics))
    validated = trainer(callback, logger=[board, sheet]).validate(Logging(), loader(), verbose=False)[0]
    scores = [result.to_frame()["score"][0] for result in callback.history]
    assert [tested["tcav_test/first/net.1/0"], validated["tcav/first/net.1/0"]] == pytest.approx(scores[2:])

    events, rows = EventAccumulator(board.log_dir).Reload(), pd.read_csv(f"{sheet.log_dir}/metrics.csv")
    curves = {"tcav": {3: scores[0], 7: scores[1]}, "tcav_test": {4: scores[2]}, "tcav_validate": {0: scores[3]}}
    for prefix, curve in curves.items():
        tag = f"{prefix}/first/net.1/0"
        assert {event.step: event.value for event in events.Scalars(tag)} == pytest.approx(curve)
        assert rows.dropna(subset=tag)["step"].tolist() == list(curve)
        assert [event.step for event in events.Scalars(f"{prefix}_effect/first/net.1/0")] == list(curve)
        group = "TCAV" if prefix == "tcav" else f"TCAV {prefix}"
        assert events.Images(f"{group}/heat map/net.1")[-1].step == max(curve)
    assert rows["loss"].count() == 4
    headings = [display.heading(result.provenance) for result in callback.history[1:]]
    assert headings == ["TCAV at step 8", "TCAV in test() at step 4", "TCAV in validate()"]
    assert plots.plot_scores(callback.history).axes[0].lines[0].get_xdata().tolist() == [0, 1]


def test_rotation_is_within_a_stage():
    run = fit(callback := watcher(), module=(module := Module()), max_epochs=1)
    for _ in range(2):
        run.test(Module(), loader(seed=3), verbose=False)
        run.validate(module, loader(), verbose=False)
    assert ["rotation" in result.tables for result in callback.history] == [False, False, False, True, True]
    assert [result.to_frame("rotation")["degrees"].max() for result in callback.history[3:]] == [0, 0]
    assert [bool(result.cavs) for result in callback.history] == [True, False, False, True, True]


def test_a_locale_without_chinese_costs_no_metrics_file():
    code = """
from test_loggers import *
run = fit(awkward(), module=Logging(), logger=pl.loggers.CSVLogger(".", name="", version="csv"))
run.validate(Logging(), loader())
"""
    folders = [str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")]
    settings = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONPATH": os.pathsep.join(folders)}
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | settings, capture_output=True, text=True)
    assert (done.returncode, "TCAV could not" in done.stderr) == (0, False), done.stderr
    counts = pd.read_csv("csv/metrics.csv", encoding_errors="replace").count()
    assert counts[["loss", "tcav/plain/net.1/0", "tcav/%E6%9D%A1%E7%BA%B9/net.1/0"]].tolist() == [3, 2, 2]
    assert counts["tcav_validate/%E6%9D%A1%E7%BA%B9/net.1/0"] == 1


@pytest.mark.filterwarnings("ignore:Glyph")
def test_mlflow_gets_every_value_and_figure(tmp_path, monkeypatch):
    for name in ("MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK", "MLFLOW_ALLOW_FILE_STORE"):
        monkeypatch.setenv(name, "true")
    pytest.importorskip("mlflow")
    logger = pl.loggers.MLFlowLogger(tracking_uri=(tmp_path / "store").as_uri(), prefix="run")
    fit(callback := awkward(), module=Logging(), logger=logger, max_epochs=1).validate(
        Logging(), loader(), verbose=False
    )
    metrics = logger.experiment.get_run(logger.run_id).data.metrics
    for prefix, result in zip(("tcav", "tcav_validate"), callback.history, strict=True):
        logged = [value for tag, value in metrics.items() if tag.startswith(f"run-{prefix}_effect/")]
        assert sorted(logged) == pytest.approx(sorted(result.to_frame()["effect"]))
    assert {"run-loss", "run-tcav/plain/net.1/0", "run-tcav/_x6761__x7eb9_/net.1/0"} <= set(metrics)
    assert len(list(Path("store").rglob("*.png"))) == 2 * (1 + 5 + 1 + len(NAMES))


@pytest.mark.filterwarnings("ignore:Glyph")
def test_wandb_on_windows_gets_every_figure(tmp_path, monkeypatch):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "CONSOLE": "off"}
    for name, value in (settings | dict.fromkeys(("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"), str(tmp_path))).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    wandb = pytest.importorskip("wandb")
    quiet = wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True, disable_git=True)
    logger = pl.loggers.WandbLogger(offline=True, save_dir=tmp_path, settings=quiet)
    named = {name: shifted(0) for name in NAMES[1:6]} | {"site": Concept(column=["A", "B", "C"] * 40)}
    try:
        summary = logger.experiment.summary
        with monkeypatch.context() as patch:
            patch.setattr(platform, "system", lambda: "Windows")
            named["ward: A"] = named.pop("site: A")
            fit(callback := watcher(named), logger=logger, max_epochs=1)
        rows = callback.result.to_frame().set_index(["concept", "target"])
        assert summary["tcav_effect/site: B/net.1/0"] == pytest.approx(rows.loc[("site: B", 0), "effect"])
    finally:
        wandb.teardown()
    pictures = list(Path("wandb").glob("offline-run-*/files/media/**/*.png"))
    assert len(pictures) == 1 + 5 + 1 + 8
    assert any("%3A A" in str(file) for file in pictures)


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_end"])
def test_custom_scalars_show_the_users_charts_and_each_callbacks(hook):
    def own_layout(self):
        self.logger.experiment.add_custom_scalars({"mine": {"losses": ["Multiline", ["loss"]]}})

    module = type("Charting", (Logging,), {hook: own_layout})()
    board = pl.loggers.TensorBoardLogger("tb")
    fit(watcher({"c": shifted(0)}), watcher({"c": shifted(0)}, seed=1), module=module, logger=board, max_epochs=1)
    (runs := EventMultiplexer().AddRunsFromDirectory("tb")).Reload()
    plugin = CustomScalarsPlugin(TBContext(logdir="tb", data_provider=MultiplexerDataProvider(runs, "tb")))
    layout = plugin.layout_impl(RequestContext(), "")
    for title in ('"mine"', '"c at net.1"', '"c at net.1 (tcav2)"', '"tcav2_score_low/c/net.1/0"'):
        assert title in layout


@pytest.mark.evaluation_may_fail
def test_a_failing_logger_costs_the_others_nothing(caplog):
    class Refusing(pl.loggers.CSVLogger):
        def log_metrics(self, metrics, step=None):
            if any(tag.startswith("tcav") for tag in metrics):
                raise OSError("refused")

    loggers = [Refusing("a"), sheet := pl.loggers.CSVLogger("b")]
    trainer(watcher(), logger=loggers).validate(Logging(), loader(), verbose=False)
    assert pd.read_csv(f"{sheet.log_dir}/metrics.csv")["tcav_validate/first/net.1/0"].count() == 1
    assert "could not log to Refusing" in caplog.text


def test_only_tags_that_mlflow_would_refuse_are_shortened():
    assert spelling.for_mlflow(tag := f"tcav/{'a' * 200}/net.1/0") == tag
    assert len(spelling.for_mlflow("/".join([LONG] * 4))) < 200
