"""Tests on the simulated device. test_devices.py runs them in their own process, since it changes torch for good."""

import pytest
import simulated_device as sim
import torch
from helpers import Module, assert_same, concepts, loader, mlp, shifted, table, trainer
from test_models import Recurrent, sentences, text_loader
from test_search import marked_images, marked_net
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_tcav import Concept, TCAVCallback, TCAVScore, carriers, compare, discover, locate, tcav
from lightning_tcav.captum import CAVClassifier
from lightning_tcav.engine import memory
from lightning_tcav.engine.offline import prepare
from lightning_tcav.options import Options
from lightning_tcav.plane import plot_plane

DEVICE = sim.DEVICE


def every_kind():
    return {
        "a": Concept(shifted(0), groups=torch.arange(30) // 2, nuisance="b"),
        "b": shifted(1, 40),
        "edit": Concept(edit=lambda x: x + 1),
        "column": Concept(column=table()[0][:, 4] > 0),
        "labelled": Concept(shifted(2), labels=[0, 1, 2] * 10),
    }


@pytest.fixture(params=[True, False], ids=["float64", "no float64"])
def _either_kind_of_device(request, monkeypatch):
    monkeypatch.setattr(sim.state, "float64", request.param)


@pytest.mark.usefixtures("_either_kind_of_device")
@pytest.mark.parametrize("estimator", ["mean", "svm"])
def test_the_device_gives_the_cpus_tables(estimator):
    options = {"estimator": estimator, "audit": True, "subgroups": 1, "draws": 3}
    results = [tcav(Module().to(device), loader(), every_kind(), **options) for device in ("cpu", DEVICE)]
    for name in ("scores", "reliance", "subgroups", "interventions", "examples"):
        assert_same(*results, name)


@pytest.mark.usefixtures("_either_kind_of_device")
def test_the_other_fronts():
    x, y = (part.to(DEVICE) for part in table(40))
    assert plot_plane(Module().to(DEVICE), loader(), concepts(), concept="first", layer="net.1", draws=2).axes
    assert (classifier := CAVClassifier("svm")).train_and_eval([(x, (x[:, 0] > 0).long())])["accs"] > 0.8
    assert classifier.weights().device == DEVICE
    assert TCAVScore(3).to(DEVICE)(x[:, 0], y).cpu()[0].item() == pytest.approx(
        (x[y == 0, 0] > 0).float().mean().item()
    )


@pytest.mark.usefixtures("_either_kind_of_device")
def test_locating_ranking_and_discovering():
    model, (images, labels, has), found = marked_net(), marked_images(120), []
    for device in ("cpu", DEVICE):
        result = tcav(model.to(device), (images, labels), {"c": Concept(column=has)}, draws=2, audit="examples")
        ranked = carriers(model, images, result, "c").sort_values("index")["strength"].to_numpy()
        candidate = discover(model, (images, labels)).strengths["candidate 1"].to_numpy()
        found.append([locate(model, images, result, "c"), torch.tensor(ranked), torch.tensor(candidate)])
    torch.testing.assert_close(*found, atol=0.01, rtol=0.01)


class Split(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.a, self.b = mlp()[:2].to(device), mlp()[2:]

    def forward(self, x):
        return self.b(self.a(x).cpu())


class Box:
    def __init__(self, x):
        self.x = x

    def to(self, device, **_):
        return Box(self.x.to(device))


def with_a_mask_on_the_host(model, batch):
    ids = batch[0]
    return {"logits": model(ids), "mask": (ids != 0).cpu()}


def as_default(device):
    model, data, named = Module().to(device), loader(), every_kind()
    with torch.device(device):
        return tcav(model, data, named, audit=True, draws=2)


def boxed(device):
    data = loader(
        collate_fn=lambda items: (Box(torch.stack([x for x, _ in items])), torch.stack([y for _, y in items]))
    )
    return tcav(mlp().to(device), data, concepts(), forward=lambda model, batch: model(batch[0].x))


@pytest.mark.parametrize(
    "run",
    [
        lambda device: tcav(Split(device), loader(), every_kind(), layers=["a.1", "b.2"], audit=True),
        lambda device: tcav(mlp().to(device), tuple(t.to(device) for t in table()), {"c": shifted(0).to(device)}),
        lambda device: tcav(Recurrent(nn.GRU, True).to(device), text_loader(6), {"c": sentences(8, 20, 1)}),
        lambda device: tcav(
            Recurrent(nn.GRU, False).to(device),
            text_loader(6),
            {"c": sentences(8, 20, 1)},
            forward=with_a_mask_on_the_host,
        ),
        as_default,
        boxed,
    ],
)
def test_devices_are_never_mixed_up(run):
    assert_same(*((torch.manual_seed(0), run(device))[1] for device in (torch.device("cpu"), DEVICE)))


def test_tf32_does_not_make_results_incomparable():
    x, y, named = torch.randn(1000, 8), torch.arange(1000) % 3, concepts()
    exact = tcav(mlp().to(DEVICE), (x, y), named)
    torch.set_float32_matmul_precision("high")
    try:
        assert not compare(exact, tcav(mlp().to(DEVICE), (x, y), named)).regressed
    finally:
        torch.set_float32_matmul_precision("highest")


def deep_net():
    def block():
        return nn.Sequential(
            nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.GELU(), nn.Conv2d(8, 8, 1), nn.GELU()
        )

    torch.manual_seed(0)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), *(block() for _ in range(6)), *head)


def pictures(count, batch_size):
    return DataLoader(TensorDataset(torch.randn(count, 3, 48, 48), torch.arange(count) % 3), batch_size)


def peak_of_a_run(train, val, *callbacks):
    with sim.recording() as seen:
        run = trainer(*callbacks, max_epochs=1, **sim.trainer_arguments())
        run.fit(Module(deep_net()), pictures(train, train), pictures(max(val, 12), val))
    return seen.peak


def watcher():
    return TCAVCallback({"c": torch.randn(16, 3, 48, 48)}, pooling="spatial_mean", draws=2)


@pytest.mark.parametrize(("train", "val"), [(16, 16), (16, 64), (1, 1)])
def test_our_passes_fit_where_the_users_steps_do(train, val):
    assert peak_of_a_run(train, val, watcher()) <= 1.25 * peak_of_a_run(train, val)


def test_a_pass_that_runs_out_of_memory_is_halved():
    class Cramped(nn.Sequential):
        def forward(self, x):
            if len(x) > 5:
                raise torch.OutOfMemoryError("out of memory")
            return super().forward(x)

    assert_same(*(tcav(kind(*mlp()).to(DEVICE), loader(), concepts()) for kind in (Cramped, nn.Sequential)))


class SecondValidation(TCAVCallback):
    """Records its own second validation, without the user's steps' share."""

    def on_validation_start(self, trainer, module):
        self.recording = sim.recording()
        self.seen = self.recording.__enter__()
        super().on_validation_start(trainer, module)

    def on_validation_end(self, trainer, module):
        super().on_validation_end(trainer, module)
        self.recording.__exit__(None, None, None)


@pytest.mark.parametrize(("estimator", "operations"), [("mean", 3000), ("svm", 4500)])
def test_a_validation_seldom_waits_for_the_device(estimator, operations):
    net = nn.Sequential(*mlp()[:4], nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 10))
    named = {name: shifted(index, 40 + 5 * index) for index, name in enumerate("abc")}
    callback = SecondValidation(named, estimator=estimator, layers=["net.0", "net.2", "net.4"])
    val = DataLoader(TensorDataset(table(640)[0], torch.arange(640) % 10), 64)
    trainer(callback, **sim.trainer_arguments()).fit(Module(net), loader(64, batch_size=64), val)
    print(callback.seen.syncs, callback.seen.ops.total())
    assert callback.seen.syncs.total() <= 25
    assert callback.seen.ops.total() <= operations


@pytest.mark.parametrize(
    ("width", "classes", "count", "size", "estimator"),
    [
        (16, 3, 20, 40, "mean"),
        (4000, 10, 3, 50, "mean"),
        (4000, 10, 3, 50, "svm"),
        (64, 500, 5, 50, "mean"),
        (3000, 3, 1, 2000, "mean"),
    ],
)
def test_the_memory_check_is_near_the_real_allocation(width, classes, count, size, estimator):
    net = nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, classes)).to(DEVICE)
    options = Options(concepts={str(k): table(size, k)[0] for k in range(count)}, estimator=estimator)
    prepared = prepare(net, (table(2000, 99)[0], torch.arange(2000) % classes), options)
    with sim.recording() as seen:
        prepared.score()
    predicted = memory.Job.of(prepared.plan, 2000).needed_bytes
    print(predicted / seen.peak, seen.peak / 2**20)
    assert seen.peak <= predicted <= 2.5 * seen.peak
