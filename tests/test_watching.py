"""Loggers, plots and the report."""

import gc
import html.parser
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from helpers import Known, Module, concepts, fit, mlp, shifted, table
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, TensorDataset

from lightning_tcav import Concept, TCAVCallback, TCAVError, TCAVResult, compare, plots, tcav, write_report
from lightning_tcav.reporting import canvas
from lightning_tcav.results import storage
from lightning_tcav.training import spelling, tags

AWKWARD = ["<b>", "a/b", "a%2Fb", "$x$", r"$\frac$", "=1+1", "_a[1]", "..", "a|b*"]


class Logging(Module):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))


class PictureLogger(pl.loggers.CSVLogger):
    """Has the method of Lightning's WandbLogger."""

    def log_image(self, key, images, step):
        vars(self).setdefault("pictures", []).append((key, images[0].ndim, step))


def events(logger):
    return EventAccumulator(logger.log_dir, size_guidance={"histograms": 0, "images": 0}).Reload()


def test_every_logger_gets_everything_on_the_scalars_step_axis():
    board, sheet, callback = (
        pl.loggers.TensorBoardLogger("tb"),
        PictureLogger("csv"),
        TCAVCallback(concepts(), tags="all"),
    )
    fit(callback, module=Logging(), logger=[board, sheet], max_epochs=3)
    logged, rows = events(board), callback.result.to_frame()
    steps = [event.step for event in logged.Scalars("val_loss")]
    csv = pd.read_csv(f"{sheet.log_dir}/metrics.csv")
    for column in ("score", "score_low", "score_high", "random_score", "n", "effect", "p_adjusted", "significant"):
        tag = f"tcav{'' if column == 'score' else '_' + column}/first/net.1/0"
        assert [event.step for event in logged.Scalars(tag)] == csv["step"][csv[tag].notna()].tolist() == steps
        assert logged.Scalars(tag)[-1].value == pytest.approx(float(rows[column][0]))
    assert sum(tag.startswith("tcav/") for tag in logged.Tags()["scalars"]) == len(rows)
    assert [event.step for event in logged.Scalars("tcav_cav_rotation/first/net.1")] == steps[1:]
    assert logged.Scalars("tcav_cav_accuracy/first/net.1")[-1].value == pytest.approx(rows["cav_accuracy"][0])
    histograms = logged.Histograms("tcav_sensitivities/first/net.1/0")
    assert [event.step for event in histograms] == steps
    assert sum(histograms[-1].histogram_value.bucket) == rows["n"][0]
    pictures = [f"TCAV/{kind}/net.{k}" for kind in ("heat map", "trends/first", "trends/idle") for k in (1, 2)]
    pictures = sorted([*pictures, "TCAV/findings", "TCAV/reliance 1", "TCAV/reliance 2"])
    assert sorted(logged.Tags()["images"]) == pictures
    assert {logged.Images(tag)[-1].step for tag in pictures} == {steps[-1]}
    assert sorted(sheet.pictures[-9:]) == [(tag, 3, steps[-1]) for tag in pictures]
    assert b"first (30 examples)" in logged.Tensors("TCAV/what was measured/text_summary")[0].tensor_proto.string_val[0]


def test_by_default_loggers_get_a_few_things_and_whatever_is_monitored_or_asked_for():
    board, callback = pl.loggers.TensorBoardLogger("tb"), TCAVCallback(concepts(), tags=["cav_accuracy"])
    fit(callback, pl.callbacks.ModelCheckpoint(monitor="tcav_effect/idle/net.1/2"), module=Logging(), logger=board)
    logged = events(board)
    ours = Counter(tag.partition("/")[0] for tag in logged.Tags()["scalars"] if tag.startswith("tcav"))
    assert ours == {"tcav": 12, "tcav_reliance": 6, "tcav_cav_accuracy": 4, "tcav_effect": 1}
    assert sorted(logged.Tags()["images"]) == ["TCAV/findings", "TCAV/reliance 1", "TCAV/reliance 2"]
    assert not logged.Tags()["histograms"]
    # What a card holds without shrinking.
    assert {(card.width, card.height) for tag in logged.Tags()["images"] for card in logged.Images(tag)} == {(300, 215)}
    text = logged.Tensors("TCAV/findings/text_summary")[-1].tensor_proto.string_val[0].decode()
    assert text.startswith("**The model responds to the examples of first for class 0")
    with pytest.raises(TCAVError, match="Did you mean 'effect'"):
        TCAVCallback(concepts(), tags=["efect"])


def test_a_module_that_logs_its_own_step_moves_ours_too():
    class ByEpoch(Logging):
        def on_validation_epoch_end(self):
            self.log("step", float(self.current_epoch))

    fit(TCAVCallback(concepts()), module=ByEpoch(), logger=(board := pl.loggers.TensorBoardLogger("tb")))
    assert [event.step for event in events(board).Scalars("tcav/first/net.1/0")] == [0, 1]


def test_logging_is_bounded_with_1000_classes_and_any_row_can_be_monitored():
    val = DataLoader(TensorDataset(torch.randn(2000, 8), torch.arange(2000) % 1000), 500)
    callback, best = TCAVCallback(concepts()), pl.callbacks.ModelCheckpoint(monitor="tcav/idle/net.1/987")
    fit(
        callback,
        best,
        module=Module(mlp(1000)),
        val=val,
        logger=(board := pl.loggers.TensorBoardLogger("tb")),
        max_epochs=1,
    )
    rows = callback.result.to_frame().set_index(["concept", "layer", "target"])
    assert len(rows) == 4000
    assert len(events(board).Tags()["scalars"]) < 1000
    assert best.best_model_score.item() == pytest.approx(rows.loc[("idle", "net.1", 987), "score"])
    assert len(repr(callback.result).splitlines()) < 24


def test_a_long_run_holds_no_more_tensors_than_a_short_one():
    counts = {}

    class Census(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            if trainer.current_epoch in (3, 19):
                gc.collect()
                counts[trainer.current_epoch] = sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    fit(TCAVCallback(concepts()), Census(), max_epochs=20)
    assert counts[19] <= counts[3]


def test_names_never_collide_in_a_tag():
    rng = np.random.default_rng(0)
    keys = {tuple("".join(rng.choice(list("a/%2F_.~ <"), rng.integers(1, 4))) for _ in range(2)) for _ in range(20_000)}
    paths = {tags.path(*key) for key in keys}
    assert len(paths) == len(keys)
    assert {path.count("/") for path in paths} == {1}
    assert spelling.for_mlflow(tags.path("縞", "a/b")) == "_x7e1e_/a_x25_2Fb"


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.sources, self.texts = set(), [], []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.elements.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_awkward_names_stay_text_everywhere():
    named = {name: shifted(index % 8, seed=index) for index, name in enumerate(AWKWARD)}
    options = {
        "layers": ["hidden"],
        "targets": {"<i>": 0, "$y$": 1},
        "audit": True,
        "subgroups": lambda b: ["<u>"] * len(b[1]),
    }
    result = tcav(Known(), table(), named, **options)
    write_report(result, "report.html")
    page = Page("report.html")
    assert not page.elements & {"i", "u", "link"}
    assert set(AWKWARD) <= set(page.texts)
    assert all(source.startswith(("data:", "#")) for source in page.sources)
    assert "<b>" not in result._repr_html_()
    assert "\n'=1+1,hidden" in storage.to_csv(result.to_frame())
    labels = [label.get_text() for label in plots.plot_heatmap(result).axes[0].get_yticklabels()]
    assert r"\$x\$" in labels
    assert canvas.pixels(plots.plot_extremes(result, r"$\frac$", "hidden")).std() > 0


def test_reports_of_a_history_and_a_comparison():
    fit(callback := TCAVCallback(concepts() | {"tiny": shifted(0, 2)}))
    write_report([*callback.history, TCAVResult.failed("out of memory", step=12)], "history.html")
    texts = Page("history.html").texts
    assert {
        "Reliance over training",
        "Do the layers agree?",
        "TCAV result at step 12 is missing: out of memory",
    } <= set(texts)
    write_report(compare(*callback.history), "comparison.html")
    assert {"What has changed?", "epoch 0, step 4", "epoch 1, step 8"} <= set(Page("comparison.html").texts)


def test_the_plots_show_the_tables_numbers():
    fit(callback := TCAVCallback(concepts()))
    rows = callback.result.to_frame()
    heatmap = plots.plot_heatmap(callback.result, "net.1").axes[0]
    first = rows[rows["layer"] == "net.1"]
    np.testing.assert_allclose(heatmap.images[0].get_array().ravel(), first["effect"])
    assert [text.get_text().endswith("*") for text in heatmap.texts] == first["significant"].tolist()
    assert [float(text.get_text().rstrip("*")) for text in heatmap.texts] == first["effect"].round(1).tolist()
    curve = plots.plot_scores(callback.history).axes[0].lines[0]
    assert curve.get_xydata().tolist() == [
        [epoch, r.to_frame()["score"][0]] for epoch, r in enumerate(callback.history)
    ]
    turned = plots.plot_cavs(callback.history).axes[2].lines[0].get_ydata()[-1]
    assert turned == callback.result.to_frame("rotation")["degrees"][0]


def test_a_class_keeps_its_colour_and_its_name_stays_distinct():
    classes = {
        f"melanocytic lesion, of the kind {kind}, found on the skin of the back": k for k, kind in enumerate("ABC")
    }
    named = {f"c{k}": Concept(edit=lambda x, k=k: x + torch.eye(8)[k]) for k in range(3)}
    result, colours = tcav(Known(), table(), named, layers=["hidden"], targets=classes), []
    for name in named:
        lines = plots.plot_reliance(result, name).axes[0].lines
        reliances = result.to_frame("reliance").query("concept == @name")["reliance"]
        assert lines[0].get_ydata()[0] == pytest.approx(100 * reliances.max())
        assert len({line.get_label() for line in lines}) == 3
        colours.append({line.get_label(): line.get_color() for line in lines})
    assert colours[0] == colours[1] == colours[2]


def test_a_figure_says_what_it_has_no_room_for():
    result = tcav(mlp(30), (torch.randn(300, 8), torch.arange(300) % 30), concepts())
    assert "20 of 30 classes" in plots.plot_heatmap(result).texts[0].get_text()
    assert plots.plot_reliance(result, "first").legends[0].texts[-1].get_text() == " 27 other classes"


def test_characters_without_a_font_still_differ_in_a_picture(monkeypatch):
    monkeypatch.setattr(canvas, "_font_with", lambda _: None)
    result = tcav(Known(), table(), {"縞": shifted(0), "斑": shifted(0)}, layers=["hidden"])
    first, second = (canvas.pixels(plots.plot_reliance(result, name))[:20] for name in "縞斑")
    assert (first != second).any()


def test_the_plane_puts_the_decision_boundary_where_it_is():
    from lightning_tcav.plane import plot_plane

    pool = table(30, 1)[0]
    x = table()[0]
    ax = plot_plane(
        Known(torch.eye(1, 8)), (x, (x[:, 0] > 0).long()), {"c": shifted(0)}, concept="c", layer="hidden", random=pool
    ).axes[0]
    boundary = ax.collections[-1].get_paths()[0].vertices
    np.testing.assert_allclose(boundary[:, 0], -pool[:, 0].mean(), atol=0.01)
    assert ax.lines[0].get_xdata()[0] == pytest.approx(1.25, abs=1e-4)
