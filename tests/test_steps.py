"""Whatever shape a LightningModule has, its own validation step is what gets scored.

Each is held against `tcav` on the bare network, with the inputs and labels that the step means.
"""

import logging
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from helpers import assert_same, concepts, mlp, table, trainer
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset

from lightning_tcav import TCAVCallback, TCAVError, compare, tcav, tcav_checkpoints

X, Y = table()


class Stepper(pl.LightningModule):
    """It has no `forward`. `step(module, batch)` is its validation step."""

    def __init__(self, step, outputs=3, **parts):
        super().__init__()
        self.net, self.step = mlp(outputs), step
        for name, part in parts.items():
            setattr(self, name, part)

    def validation_step(self, batch):
        self.step(self, batch)

    def training_step(self, batch):
        return self.net(X).sum() * 0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def batches(item=lambda x, y: (x, y), labels=Y):
    return DataLoader([item(x, y) for x, y in zip(X, labels, strict=True)], 32)


class Stream(IterableDataset):
    def __init__(self, items):
        self.items, self.reads = items, 0

    def __iter__(self):
        self.reads += 1
        return iter(self.items)


def streamed(data):
    return DataLoader(Stream(data.dataset), 32)


def by_every_front(module, data, named=None, **options):
    named, options = named or concepts(), {"layers": ["net.1"], "random": X} | options
    for settings in ({"num_sanity_val_steps": 2}, {"num_sanity_val_steps": 0}):
        trainer(callback := TCAVCallback(named, **options), max_epochs=1, **settings).fit(module, [X], data)
        yield callback.result
    trainer(callback := TCAVCallback(named, **options)).validate(module, data, verbose=False)
    yield callback.result
    yield tcav(module, data, named, **options)


def assert_scores(module, data, net=None, labels=Y, scale=1, **options):
    named = {name: scale * examples for name, examples in concepts().items()}
    expected = tcav(net or module.net, (scale * X, labels), named, layers=["1"], random=scale * X)
    for result in by_every_front(module, data, **options):
        assert result.provenance["output"]["task"] == expected.provenance["output"]["task"]
        assert_same(result, expected, ignore=["layer"])


def focal(logits, y):
    chosen = logits.log_softmax(1).gather(1, y[:, None])
    return -((1 - chosen.exp()) ** 2 * chosen).mean()


def in_inference_mode(m, b):
    with torch.inference_mode():
        F.cross_entropy(m.net(b[0]), b[1])


def recoding_in_place(m, b):
    b[1] -= 1
    F.cross_entropy(m.net(b[0]), b[1])


def masked(m, b):
    known = b[1] >= 0
    F.cross_entropy(m.net(b[0])[known], b[1][known])


ONE_BASED = {"labels": Y + 1}
MULTICLASS = {
    "cross entropy": (lambda m, b: F.cross_entropy(m.net(b[0]), b[1]), {}),
    "a loss module, by keyword": (lambda m, b: nn.CrossEntropyLoss()(input=m.net(b[0]), target=b[1]), {}),
    "labels first": (lambda m, b: F.cross_entropy(m.net(b[1]), b[0]), {"item": lambda x, y: (y, x)}),
    "labels third": (lambda m, b: F.cross_entropy(m.net(b[0]), b[2]), {"item": lambda x, y: (x, (y + 1) % 3, y)}),
    "a name first": (
        lambda m, b: F.cross_entropy(m.net(b[1]), b[2]),
        {"item": lambda x, y: ("a long file name", x, y)},
    ),
    "odd nested keys": (
        lambda m, b: F.cross_entropy(m.net(b["scan"]["voxels"]), b["dx"].squeeze(1).long()),
        {"item": lambda x, y: {"label": (y + 1) % 3, "scan": {"voxels": x}, "dx": y[None].float()}},
    ),
    "recoded labels": (lambda m, b: F.cross_entropy(m.net(b[0]), b[1] - 1), ONE_BASED),
    "labels recoded in place": (recoding_in_place, ONE_BASED),
    "labels from words": (
        lambda m, b: F.cross_entropy(m.net(b[0]), torch.tensor(["abc".index(word) for word in b[1]])),
        {"item": lambda x, y: (x, "abc"[y])},
    ),
    "smoothed labels": (lambda m, b: F.cross_entropy(m.net(b[0]), F.one_hot(b[1], 3) * 0.9 + 0.1 / 3), {}),
    "log softmax": (lambda m, b: F.nll_loss(m.net(b[0]).log_softmax(1), b[1]), {}),
    "log of softmax": (lambda m, b: F.nll_loss((m.net(b[0]).softmax(1) + 1e-9).log(), b[1]), {}),
    "detached for the loss": (lambda m, b: F.cross_entropy(m.net(b[0]).detach().cpu(), b[1]), {}),
    "inference mode": (in_inference_mode, {}),
    "only known labels": (masked, {}),
    "own focal loss": (lambda m, b: focal(m.net(b[0]), b[1]), {}),
    "own loss, recoded": (lambda m, b: focal(m.net(b[0]), b[1] - 1), ONE_BASED),
    "own one-hot loss, weighted": (
        lambda m, b: (b[1][:, None] * F.one_hot(b[2], 3) * m.net(b[0]).log_softmax(1)).sum(),
        {"item": lambda x, y: (x, torch.tensor(0.5), y)},
    ),
    "accuracy alone": (lambda m, b: (m.net(b[1]).argmax(1) == b[0]).float().mean(), {"item": lambda x, y: (y, x)}),
    "a metric alone": (
        lambda m, b: torchmetrics.F1Score("multiclass", num_classes=3, average="macro")(m.net(b[0]), b[1]),
        {},
    ),
    "no use of the labels": (lambda m, b: m.net(b["x"]), {"item": lambda x, y: {"x": x, "class_id": y}}),
}


@pytest.mark.parametrize("shape", MULTICLASS)
def test_multiclass_steps(shape):
    step, data = MULTICLASS[shape]
    assert_scores(Stepper(step), batches(**data))


@pytest.mark.parametrize(
    "loss",
    [
        lambda out, y: F.binary_cross_entropy_with_logits(out.squeeze(1), y.float()),
        lambda out, y: F.binary_cross_entropy(out.sigmoid().view(-1), y.float()),
        lambda out, y: F.binary_cross_entropy_with_logits(out[:, 0], y * 0.9 + 0.05),
        lambda out, y: -((1 - y) * (1 - out.sigmoid()[:, 0]).log() + y * out.sigmoid()[:, 0].log()).mean(),
        lambda out, y: (1 - (2 * y - 1) * out[:, 0]).relu().mean(),
    ],
)
def test_binary_steps(loss):
    labels = (Y > 0).long()
    assert_scores(Stepper(lambda m, b: loss(m.net(b[0]), b[1]), outputs=1), batches(labels=labels), labels=labels)


@pytest.mark.parametrize("loss", [F.mse_loss, lambda out, y: (out - y).abs().mean()])
def test_the_loss_names_a_regression_even_if_it_has_few_values(loss):
    module = Stepper(lambda m, b: loss(m.net(b[0])[:, 0], b[1].float()), outputs=1)
    assert_scores(module, batches(), labels=X[:, 0])


def test_preprocessing_in_the_step():
    assert_scores(Stepper(lambda m, b: F.cross_entropy(m.net(b[0] / 4), b[1])), batches(), scale=0.25)


def test_a_compiled_module_and_checkpoints_follow_the_step_too():
    module = Stepper(lambda m, b: F.cross_entropy(m.net(b[0] / 4), b[1] - 1))
    options, data = {"layers": ["net.1"], "random": X}, batches(**ONE_BASED)
    expected = tcav(module, data, concepts(), **options)
    torch.save(module.state_dict(), "weights.pt")
    assert_same(tcav_checkpoints(module, "weights.pt", data, concepts(), **options)[0], expected)
    for result in by_every_front(torch.compile(module, backend="eager"), data):
        assert_same(result, expected)


def test_operations_between_the_last_layer_and_the_loss_count():
    sharper = mlp()
    sharper[4].weight.data *= 2
    assert_scores(Stepper(lambda m, b: F.cross_entropy(m.net(b[0]) / 0.5, b[1])), batches(), net=sharper)


@pytest.mark.parametrize("loss", [F.cross_entropy, focal])
def test_a_head_that_is_only_a_parameter(loss):
    def step(m, b):
        loss(F.linear(m.net[:4](b[0]), m.net[4].weight, m.net[4].bias), b[1])

    assert_scores(Stepper(step), batches())


@pytest.mark.parametrize(
    "forward",
    [lambda m, x: m.net[:2](x), lambda m, x: m.net(x).argmax(1), lambda m, *args: None, lambda m, x: m.teacher(x)],
)
def test_forward_is_not_what_gets_scored(forward):
    kind = type("Other", (Stepper,), {"forward": forward})
    assert_scores(kind(MULTICLASS["cross entropy"][0], teacher=mlp(seed=9)), batches())


def test_a_side_input_is_neither_the_label_nor_made_up():
    def step(m, b):
        F.cross_entropy(m.net[3:](m.net[:3](b[0]) + m.site(b[1])), b[2])

    module = Stepper(step, site=nn.Embedding(2, 12))
    data = batches(lambda x, y: (x, (x[7] > 0).long(), y))
    for result in by_every_front(module, data, layers=None):
        assert result.to_frame()["n"][:3].tolist() == Y.bincount().tolist()
        assert set(result.provenance["layers"]) <= {"net.1", "net.2"}
    with pytest.raises(TCAVError, match=r"lacks the fields batch\[1\]"):
        tcav(module, data, concepts(), layers=["net.3"])


def two_heads(m, b):
    features = m.net[:4](b[0])
    F.mse_loss(m.size(features)[:, 0], b[0][:, 0] * 0 + b[2]) + F.cross_entropy(m.net[4](features), b[1])


def test_of_several_heads_the_classifier_is_scored_or_the_one_named():
    module, data = Stepper(two_heads, size=nn.Linear(12, 1)), batches(lambda x, y: (x, y, x[5]))
    assert_scores(module, data)
    assert_scores(module, data, net=nn.Sequential(*module.net[:4], module.size), labels=X[:, 5], head="size")
    with pytest.raises(TCAVError, match="Did you mean 'size'"):
        tcav(module, data, concepts(), head="sise")


def test_results_of_different_heads_are_not_compared():
    def step(m, b):
        return [F.cross_entropy(head(hidden), b[1]) for hidden in [m.net(b[0])] for head in (m.first, m.other)]

    module = Stepper(step, 8, first=mlp(), other=mlp(seed=1))
    results = {
        head: tcav(module, batches(), concepts(), layers=["net.1"], head=head) for head in (None, "first", "other")
    }
    assert not compare(results[None], results["first"]).regressed
    with pytest.raises(TCAVError, match="head: 'first', then 'other'"):
        compare(results["first"], results["other"])


def test_two_heads_cut_from_one_layer():
    def step(m, b):
        out = m.net(b[0])
        F.mse_loss(out[:, :2], b[0][:, :2]) + F.cross_entropy(out[:, 2:], b[1])

    net = mlp(5)
    net[4].weight.data, net[4].bias.data = net[4].weight.data[2:], net[4].bias.data[2:]
    assert_scores(Stepper(step, outputs=5), batches(), net=net)


@pytest.mark.parametrize(("link", "outputs"), [(nn.Softmax(1), 3), (nn.LogSoftmax(1), 3), (nn.Sigmoid(), 1)])
def test_a_plain_model_that_ends_in_probabilities(link, outputs):
    data = X, Y.clamp(max=max(outputs - 1, 1))
    result = tcav(nn.Sequential(*mlp(outputs), link), data, concepts())
    assert_same(result, tcav(mlp(outputs), data, concepts()))
    assert "before its s" in result.provenance["read"]


def test_the_losss_ignore_index_is_left_out():
    module = Stepper(lambda m, b: F.cross_entropy(m.net(b[0]), b[1], ignore_index=255))
    assert_scores(module, batches(labels=Y.where(Y > 0, 255)), labels=Y.where(Y > 0, -100))


@pytest.mark.parametrize(
    ("module", "item", "message"),
    [
        (lambda: Stepper(lambda m, b: m.net(b["x"])), lambda x, y: {"x": x, "a": y, "b": y}, "could be the labels"),
        (lambda: Stepper(lambda m, b: (m.net(b[0]), m.other(b[0])), other=mlp()), None, "several outputs.*`head=`"),
        (
            lambda: Stepper(lambda m, b: F.cross_entropy(m.net(m.net(b[0]).repeat(1, 3)[:, :8]), b[1])),
            None,
            "later call",
        ),
        (lambda: Stepper(lambda m, b: ((1 - b[1]) * m.net(b[0])[:, 0]).sum(), 1), lambda x, y: (x, y % 2), "unclear"),
    ],
)
@pytest.mark.parametrize(("sanity_steps", "is_stream"), [(2, False), (0, False), (2, True), (0, True)])
def test_what_cannot_be_told_stops_before_training(module, item, message, sanity_steps, is_stream):
    run, data = trainer(TCAVCallback(concepts()), num_sanity_val_steps=sanity_steps), batches(*filter(None, [item]))
    with pytest.raises(TCAVError, match=message):
        run.fit(module(), data, streamed(data) if is_stream else data)
    assert run.global_step == 0


def test_a_stream_is_not_read_ahead_and_a_resumed_run_is_not_stopped():
    module, data = Stepper(lambda m, b: m.net(b["x"])), streamed(batches(lambda x, y: {"x": x, "a": y}))
    training = batches(lambda x, y: {"x": x, "a": y, "b": y})
    with pytest.raises(TCAVError, match="tried on a training batch"):
        trainer(TCAVCallback(concepts()), num_sanity_val_steps=0).fit(module, training, data)
    assert data.dataset.reads == 0
    saver = pl.callbacks.ModelCheckpoint("run", every_n_train_steps=3, save_top_k=-1)
    trainer(TCAVCallback(concepts()), saver, max_epochs=1).fit(module, training, data)
    trainer(callback := TCAVCallback(concepts())).fit(module, training, data, ckpt_path="run/epoch=0-step=3.ckpt")
    assert not callback.result.missing


@pytest.mark.parametrize(
    "training",
    [
        X,
        (X,),
        (X, X + 1),
        ((X, X), Y),
        {"x": X},
        (X, Y.masked_fill(Y == 0, 255)),
        (X, torch.arange(120)),
        (X, X[:, :3]),
    ],
)
def test_training_batches_of_another_kind_do_not_stop_a_run_that_validates_on_a_stream(training):
    run = trainer(callback := TCAVCallback(concepts()), num_sanity_val_steps=0, max_epochs=1)
    module = Stepper(lambda m, b: F.cross_entropy(m.net(b[0]), b[1]))
    run.fit(module, DataLoader([training], None), streamed(batches()))
    assert not callback.result.missing


def test_a_lazy_module_is_checked_as_soon_as_it_has_weights():
    module = Stepper(lambda m, b: (m.net(b[0]), m.other(b[0])), other=mlp(), net=nn.LazyLinear(3))
    with pytest.raises(TCAVError, match="several outputs"):
        (run := trainer(TCAVCallback(concepts()), num_sanity_val_steps=0)).fit(module, batches(), batches())
    assert run.global_step == 1


@pytest.mark.parametrize(
    ("outputs", "labels", "expected"),
    [
        (1, (Y % 2).where(torch.arange(120) % 10 > 0, -1), "binary"),
        (3, F.one_hot(Y) * 0.9 + 0.1 / 3, "multiclass"),
        (1, Y % 2 + 1, "take the values 1, 2"),
        (1, Y % 2 * 0.9 + 0.05, "take the values 0.05, 0.95"),
        (2, Y % 2 * 2 - 1, "-1 and 1"),
    ],
)
def test_an_unknown_coding_is_never_a_regression(outputs, labels, expected):
    try:
        outcome = tcav(mlp(outputs), (X, labels), concepts()).provenance["output"]["task"]
    except TCAVError as error:
        outcome = str(error)
    assert expected in outcome


def test_every_label_is_checked():
    x, y = table(5000)
    y[4321] = 3
    with pytest.raises(TCAVError, match="label is 3"):
        tcav(mlp(), (x, y), concepts())


@pytest.mark.parametrize("recode", [0, 1])
@pytest.mark.parametrize("loss", [F.cross_entropy, focal])
def test_side_effects_never_happen_twice(loss, recode):
    def step(m, b):
        m.entered += 1
        logits = m.net(b[0]) / 2
        m.accuracy.update(logits, b[1] - recode)
        with open("predictions", "a") as file:
            file.write("x" * len(logits))
        m.log("loss", loss(logits, b[1] - recode if recode else b[1]))

    module = Stepper(step, entered=0, accuracy=torchmetrics.Accuracy("multiclass", num_classes=3))
    callbacks = TCAVCallback(concepts()), TCAVCallback(concepts(), audit=True, name="b")
    trainer(*callbacks).validate(module, batches(labels=Y + recode), verbose=False)
    assert (module.entered, module.accuracy.update_count, len(Path("predictions").read_text())) == (4, 4, 120)
    assert_same(*(callback.result for callback in callbacks))
    assert "validation_step" not in vars(module)


def test_a_step_that_needs_what_a_validation_sets_up_is_waited_for():
    class Collecting(Stepper):
        def on_validation_epoch_start(self):
            self.inputs = []

    module = Collecting(lambda m, b: (m.inputs.append(b[0]), F.cross_entropy(m.net(b[0]), b[1])))
    trainer(callback := TCAVCallback(concepts()), num_sanity_val_steps=0).fit(module, [X], batches())
    assert (len(module.inputs), callback.result.missing) == (4, False)


def test_the_start_up_line_says_what_was_read(caplog):
    module = Stepper(lambda m, b: F.nll_loss(m.net(b["x"]).log_softmax(1), b["dx"] - 1))
    with caplog.at_level(logging.INFO, "pytorch_lightning.utilities.rank_zero"):
        logging.getLogger("pytorch_lightning.utilities.rank_zero").addHandler(caplog.handler)
        trainer(TCAVCallback(concepts())).validate(module, batches(lambda x, y: {"x": x, "dx": y + 1}), verbose=False)
    assert "'net.4' before its softmax and the labels that the step makes from batch['dx']" in caplog.text
