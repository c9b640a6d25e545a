import importlib
import random

import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from helpers import Module, Steps, assert_same, concepts, fit, loader, mlp, shifted, table, trainer
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from lightning_tcav import TCAVCallback, TCAVError, tcav
from lightning_tcav.engine.analyses.scores import ScoreAnalysis
from lightning_tcav.engine.collector import Collector
from lightning_tcav.model.probe import Probe

TAG = "tcav/first/net.1/0"


@pytest.fixture(params=["pytorch_lightning", "lightning.pytorch"])
def package(request):
    pytest.importorskip(request.param.split(".")[0])
    return importlib.import_module(request.param)


def test_fit_validate_and_test_under_both_trainers(package):
    module, callback = type("Net", (Steps, package.LightningModule), {})(), TCAVCallback(concepts=concepts())
    run = fit(callback, module=module, package=package)
    assert [result.step for result in callback.history] == [4, 8]  # The sanity check adds nothing.
    expected = tcav(module, loader(), concepts())
    assert_same(callback.result, expected)
    assert run.callback_metrics[TAG] == pytest.approx(expected.to_frame()["score"][0])
    for method, tag in ((run.validate, TAG), (run.test, TAG.replace("tcav", "tcav_test"))):
        assert method(module, loader(), verbose=False)[0][tag] == pytest.approx(expected.to_frame()["score"][0])
        assert_same(callback.result, expected)
    assert [result.provenance["stage"] for result in callback.history] == ["fit", "fit", "validate", "test"]


class Augmented(Dataset):
    def __init__(self, size, seed):
        self.x, self.y = table(size, seed)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.1 * (torch.randn(8) + random.random() + np.random.rand()), self.y[index]


class Counting(nn.Module):
    """Learns in eval mode too, like a quantisation observer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x + 1e-3 * self.calls.clone()


def stochastic_module():
    layers = [nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.Dropout(0.3), Counting()]
    return Module(nn.Sequential(*layers, nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 3)))


def snapshot(module):
    parts = list(module.modules())
    return {
        "rng": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        "state": {name: value.tolist() for name, value in module.state_dict().items()},
        "modes": [part.training for part in parts],
        "hooks": [(len(part._forward_hooks), len(part._forward_pre_hooks)) for part in parts],
        "grads": [(p.requires_grad, None if p.grad is None else p.grad.tolist()) for p in module.parameters()],
        "flags": (torch.is_grad_enabled(), torch.backends.mha.get_fastpath_enabled()),
        "checkpointing": "apply" in vars(torch.utils.checkpoint.CheckpointFunction),
    }


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_sanity_val_steps": 0, "check_val_every_n_epoch": 2},
        {"accumulate_grad_batches": 3, "val_check_interval": 2},
        {"precision": "bf16-mixed", "reload_dataloaders_every_n_epochs": 1},
    ],
)
def test_training_is_bit_identical(settings):
    def train(*callbacks):
        pl.seed_everything(3, verbose=False)
        module = stochastic_module()
        loaders = DataLoader(Augmented(80, 1), 16, shuffle=True), DataLoader(Augmented(60, 2), 16)
        trainer(*callbacks, max_epochs=3, **settings).fit(module, *loaders)
        return snapshot(module)

    callback = TCAVCallback({"c": DataLoader(Augmented(20, 4), 5, shuffle=True)}, max_per_class=15, audit=True)
    assert train(callback) == train()
    assert callback.history
    assert not any(result.missing for result in callback.history)


@pytest.mark.parametrize("calls", [1, 3, 5, 7, 9, None])
def test_nothing_is_left_changed_even_after_an_exception(calls):
    module = stochastic_module().train()
    module.net[0].bias.requires_grad_(False)
    module(torch.randn(4, 8)).sum().backward()
    seen = []

    def forward(model, batch):
        seen.append(1)
        if len(seen) == calls:
            raise KeyboardInterrupt
        return model(batch[0])

    before = snapshot(module)
    try:
        tcav(module, DataLoader(Augmented(60, 2), 16, shuffle=True), concepts(), forward=forward)
    except KeyboardInterrupt:
        assert calls
    else:
        assert calls is None
    assert snapshot(module) == before


def test_checkpointing_and_early_stopping_monitor_scores():
    tag = "tcav_effect/first/net.1/0"
    best, callback = pl.callbacks.ModelCheckpoint(monitor=tag, mode="max"), TCAVCallback(concepts())
    run = fit(pl.callbacks.EarlyStopping(TAG, mode="max", patience=2), best, callback, max_epochs=30)
    assert run.current_epoch < 30
    assert best.best_model_score == pytest.approx(max(result.to_frame()["effect"][0] for result in callback.history))
    count = len(callback.history)
    run.test(ckpt_path="best", dataloaders=loader(), verbose=False)
    assert len(callback.history) == count + 1


class NoForward(pl.LightningModule):
    training_step, configure_optimizers = Steps.training_step, Steps.configure_optimizers

    def validation_step(self, batch):
        pass

    def __init__(self):
        super().__init__()
        self.net = mlp()


class NoValidationStep(Module):
    validation_step = pl.LightningModule.validation_step


class Untrainable(Module):
    def training_step(self, batch, batch_idx):
        raise AssertionError("training began")


@pytest.mark.parametrize("sanity_steps", [2, 0])
@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (Untrainable, {"concepts": {"void": torch.empty(0, 8)}}, "'void' is empty. Give it"),
        (Untrainable, {"concepts": {"void": DataLoader([])}}, "'void' is empty. Give it"),
        (Untrainable, {"layers": ["net.11"]}, "no layer 'net.11'. Did you mean 'net.1'"),
        (Untrainable, {"concepts": {"odd": torch.randn(9, 7)}}, r"'odd'.*shape \(7,\).*have \(8,\)"),
        (Untrainable, {"targets": [3]}, "no target 3"),
        (Untrainable, {"estimator": "svn"}, "Did you mean 'svm'"),
        (Untrainable, {"dataloader_idx": 1}, "loaders run from 0 to 0"),
        (Untrainable, {"subgroups": 2}, r"fields are batch\[0\], batch\[1\]"),
        (NoForward, {}, "NoForward has no `forward`.*forward=lambda"),
        (NoValidationStep, {}, "has no `validation_step`.*Add one"),
    ],
)
@pytest.mark.filterwarnings("ignore:You passed in a `val_dataloader`")
def test_bad_configurations_fail_before_training(module, options, message, sanity_steps):
    with pytest.raises(TCAVError, match=message):
        fit(TCAVCallback(**{"concepts": concepts()} | options), module=module(), num_sanity_val_steps=sanity_steps)


def test_a_mistyped_monitor_and_a_missing_loader_fail_before_training():
    with pytest.raises(TCAVError, match="Did you mean 'first'"):
        fit(TCAVCallback(concepts()), pl.callbacks.EarlyStopping("tcav/frist/net.1/0"), module=Untrainable())
    with pytest.raises(TCAVError, match="Give `fit` a validation loader"), pytest.warns(UserWarning):
        trainer(TCAVCallback(concepts())).fit(Untrainable(), loader())


def test_a_step_that_consumes_its_batch_is_harmless():
    class Greedy(Module):
        def validation_step(self, batch, batch_idx):
            self(batch[0]).numpy()
            batch.pop().zero_()
            batch[0].zero_()

    callback = TCAVCallback(concepts())
    assert_same(tcav(fit(callback, module=Greedy()).lightning_module, loader(), concepts()), callback.result)


@pytest.mark.parametrize("precision", ["64-true", "bf16-mixed", "bf16-true", "16-true"])
def test_precisions_agree_with_single_precision(precision):
    callback, expected = TCAVCallback(concepts()), tcav(Module(), loader(), concepts()).to_frame()
    trainer(callback, precision=precision).validate(Module(), loader(), verbose=False)
    columns = ["n", "score", "effect"]
    np.testing.assert_allclose(callback.result.to_frame()[columns], expected[columns], atol=0.03)


def test_concepts_pass_through_a_datamodules_transfer_hooks():
    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return loader(seed=5)

        def val_dataloader(self):
            return loader()

        def on_before_batch_transfer(self, batch, dataloader_idx):
            x, y = batch
            return x.mul_(2), y

        def on_after_batch_transfer(self, batch, dataloader_idx):
            x, y = batch
            return x + (100 if self.trainer and self.trainer.training else 1) * 0.01, y

    module, callback, (x, y) = Module(), TCAVCallback(concepts(), random=table()[0]), table()
    trainer(callback, num_sanity_val_steps=0).fit(module, datamodule=Data())
    expected = tcav(
        module, (2 * x + 0.01, y), {name: 2 * c + 0.01 for name, c in concepts().items()}, random=2 * x + 0.01
    )
    for result in (callback.result, tcav(module, Data(), concepts(), random=x)):
        assert_same(result, expected)


@pytest.mark.skipif(not hasattr(pl.callbacks, "WeightAveraging"), reason="needs a newer Lightning")
def test_ema_weights_are_the_ones_scored():
    averaging = pl.callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.9))
    callback = TCAVCallback(concepts())
    averaged = fit(callback, averaging).lightning_module  # Lightning leaves the average in the module.
    assert_same(callback.result, tcav(averaged, loader(), concepts()))


class Manual(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


class Witness(pl.Callback):
    """Scores the weights that the first validation step saw."""

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx, dataloader_idx=0):
        self.net = mlp()
        self.net.load_state_dict(module.net.state_dict())


@pytest.mark.parametrize(
    ("settings", "others", "results"),
    [
        ({"module": Manual()}, [], 2),
        ({"max_epochs": 4}, [pl.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2)], 4),
        ({"val_check_interval": 0.5, "accumulate_grad_batches": 2}, [], 4),
        ({"check_val_every_n_epoch": 2, "max_epochs": 4, "num_sanity_val_steps": 0}, [], 2),
    ],
)
def test_trainer_settings(settings, others, results):
    callback, witness = TCAVCallback(concepts()), Witness()
    fit(callback, witness, *others, **settings)
    assert len(callback.history) == results
    assert_same(callback.result, tcav(Module(witness.net), loader(), concepts()))


@pytest.mark.parametrize(("settings", "n"), [({"limit_val_batches": 2}, 64), ({"fast_dev_run": True}, 32)])
def test_limited_validation_scores_what_was_validated(settings, n):
    fit(callback := TCAVCallback(concepts(), layers="net.1"), **settings)
    assert callback.result.to_frame()["n"][:3].sum() == n


def test_an_endless_stream_ends_where_validation_does():
    class Endless(IterableDataset):
        def __iter__(self):
            while True:
                yield from TensorDataset(*table())

    fit(callback := TCAVCallback(concepts()), val=DataLoader(Endless(), 20), limit_val_batches=6)
    assert callback.result.provenance["validation"]["count"] == callback.result.provenance["pool"]["count"] == 120


def test_two_callbacks_on_two_loaders():
    first, second = TCAVCallback(concepts()), TCAVCallback(concepts(), dataloader_idx=1)
    run = fit(first, second, val=[loader(), loader(70, 8)])
    assert_same(first.result, tcav(run.lightning_module, loader(), concepts()))
    assert_same(second.result, tcav(run.lightning_module, loader(70, 8), concepts()))
    for prefix, callback in (("tcav", first), ("tcav2", second)):
        logged = [value.item() for tag, value in run.callback_metrics.items() if tag.startswith(f"{prefix}/")]
        assert sorted(logged) == pytest.approx(sorted(callback.result.to_frame()["score"]))


def test_a_name_that_extends_another_keeps_its_tags():
    callbacks = TCAVCallback(concepts(), name="tcav_other"), TCAVCallback(concepts())
    assert {TAG, "tcav_other/first/net.1/0"} <= set(fit(*callbacks).callback_metrics)


def test_a_datamodule_is_never_split_again():
    class Splitting(pl.LightningDataModule):
        def setup(self, stage):
            self.val = torch.utils.data.random_split(TensorDataset(*table()), [60, 60])[1]

        def val_dataloader(self):
            return DataLoader(self.val, 32)

    with pytest.raises(TCAVError, match="setup"):
        tcav(mlp(), data := Splitting(), concepts())
    data.setup("fit")
    assert_same(tcav(mlp(), data.val, concepts()), tcav(mlp(), data, concepts()))


def test_lazy_modules_are_initialised_by_the_user():
    def train(*callbacks):
        torch.manual_seed(0)
        module = Module(nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.Linear(8, 3)))
        return snapshot(fit(*callbacks, module=module).lightning_module)

    assert train(callback := TCAVCallback(concepts())) == train()
    assert not callback.result.missing


def test_skipped_epochs_neither_look_fresh_nor_stop_training():
    seen = []

    class Reader(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            seen.append(("tcav/idle/net.1/0" in trainer.callback_metrics, trainer.callback_metrics[TAG].isnan().item()))

    callback, best = TCAVCallback(concepts(), every_n_epochs=3), pl.callbacks.ModelCheckpoint(monitor=TAG, mode="max")
    stopper = pl.callbacks.EarlyStopping(TAG, mode="max", patience=1)
    fit(callback, Reader(), stopper, best, last := pl.callbacks.ModelCheckpoint("last"), max_epochs=4)
    assert [result.provenance["epoch"] for result in callback.history] == [2]
    assert seen == [(False, True), (False, True), (True, False), (False, True)]
    assert "epoch=2" in best.best_model_path
    assert (stopper.patience, stopper.check_finite, stopper.wait_count) == (1, True, 0)
    saved = torch.load(last.best_model_path, weights_only=True)["callbacks"][stopper.state_key]
    assert (saved["patience"], saved["wait_count"]) == (1, 0)


@pytest.mark.parametrize(
    ("owner", "method"), [(Probe, "activations"), (Probe, "gradients"), (ScoreAnalysis, "flush"), (Collector, "add")]
)
@pytest.mark.evaluation_may_fail
def test_running_out_of_memory_costs_one_result_and_no_training(owner, method, monkeypatch, caplog):
    module, original = Module(), getattr(owner, method)

    def flaky(*args, **kwargs):
        if module.current_epoch == 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, method, flaky)
    callback, logger = TCAVCallback(concepts()), pl.loggers.CSVLogger(".")
    others = pl.callbacks.EarlyStopping(TAG, patience=2), pl.callbacks.ModelCheckpoint(monitor=TAG)
    fit(callback, *others, module=module, max_epochs=3, logger=logger, log_every_n_steps=100)
    assert [result.missing for result in callback.history] == [False, True, False]
    assert "out of memory" in repr(callback.history[1])
    assert "TCAV failed" in caplog.text
    logged = pd.read_csv(f"{logger.log_dir}/metrics.csv").set_index("step")
    assert logged["tcav_missing"].dropna().to_dict() == {7: 1}
    assert logged[TAG].dropna().index.tolist() == [3, 11]
    assert snapshot(module)["state"] == snapshot(fit(max_epochs=3).lightning_module)["state"]


@pytest.mark.evaluation_may_fail
def test_diverged_weights_are_reported_loudly(caplog):
    class Diverging(Module):
        def on_validation_start(self):
            if self.current_epoch == 1:
                self.net[0].weight.data.fill_(torch.nan)

    run = fit(callback := TCAVCallback(concepts()), module=Diverging())
    assert set(callback.result.to_frame()["status"]) == {"non-finite activations"}
    assert TAG not in run.callback_metrics
    assert "non-finite" in caplog.text


def test_resuming_continues_the_history(tmp_path):
    fit(first := TCAVCallback(concepts())).save_checkpoint(path := tmp_path / "last.ckpt")
    state = torch.load(path, weights_only=True)["callbacks"][first.state_key]
    assert state["version"] == 2
    assert sum(map(len, state["history"])) < 5000
    fit(second := TCAVCallback(concepts()), max_epochs=3, ckpt_path=path)
    assert [result.step for result in second.history] == [4, 8, 12]
    assert_same(first.result, second.history[1], tolerance=0)
    with pytest.raises(TCAVError, match="Upgrade"):
        second.load_state_dict(state | {"version": 3})


def test_only_the_latest_result_keeps_its_cavs():
    fit(callback := TCAVCallback({"c": shifted(0)}, layers="net.1"))
    assert [bool(result.cavs) for result in callback.history] == [False, True]
    fit(earlier := TCAVCallback({"c": shifted(0)}, layers="net.1"), max_epochs=1)
    cosine = earlier.result.cav("c", "net.1") @ callback.result.cav("c", "net.1")
    assert callback.result.to_frame("rotation")["degrees"][0] == pytest.approx(cosine.acos().rad2deg().item(), abs=0.01)
