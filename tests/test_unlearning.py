"""`ConceptUnlearning` on real Trainers, judged by editing held-out inputs."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from helpers import Steps, trainer
from scipy.special import rel_entr
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_tcav import Concept, ConceptUnlearning, TCAVCallback, TCAVError
from lightning_tcav.model.task import Task
from lightning_tcav.training.unlearning.offsets import ColumnOffsets
from lightning_tcav.training.unlearning.pairs import penalty


def flagged(x, value=1):
    return torch.cat([x[:, :-1], torch.full_like(x[:, -1:], value)], dim=1)


def biased(size=1500, seed=0):
    """The first feature tells the class in part, and the last is a flag that comes with class 1."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(size) % 2
    has = torch.rand(size, generator=generator) < 0.1 + 0.8 * y
    x = torch.randn(size, 4, generator=generator)
    x[:, 0] += 1.5 * (y - 0.5)
    x[:, -1] = has
    return x, y, has


def batches(size=1500, **options):
    return DataLoader(TensorDataset(*biased(size)), 50, **options)


class Body(Steps):
    def __init__(self, outputs=2, dropout=0.0):
        super().__init__(nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Dropout(dropout), nn.Linear(16, outputs)))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.005)


class Plain(Body, pl.LightningModule):
    pass


class OneLogit(Plain):
    def __init__(self):
        super().__init__(1)

    def training_step(self, batch):
        return {"loss": F.binary_cross_entropy_with_logits(self(batch[0])[:, 0], batch[1].float())}


class TwoLabels(Plain):
    def training_step(self, batch):
        return F.binary_cross_entropy_with_logits(self(batch[0]), F.one_hot(batch[1], 2).float())


class OwnLossAfterSoftmax(Plain):
    def training_step(self, batch):
        return -(self(batch[0]) / 2).softmax(1).gather(1, batch[1][:, None]).log().mean()


class Manual(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(F.cross_entropy(self(batch[0]), batch[1]))
        self.optimizers().step()


@torch.no_grad()
def judged(model):
    """The mean change in the probability of class 1, and the accuracy with the flag set at random."""
    x, y, _ = biased(2000, seed=9)
    logits = [model.eval().float()(flagged(x, value)) for value in (0, 1)]
    without, with_it = ((z[:, 0] if z.shape[1] == 1 else z[:, 1] - z[:, 0]).sigmoid() for z in logits)
    return float((with_it - without).mean()), float(
        ((torch.cat([without, with_it]) > 0.5) == y.repeat(2)).float().mean()
    )


pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`")
WAYS = {"edit": Concept(edit=flagged), "column": Concept(column=2)}
BEST = 0.773  # The accuracy of the best classifier that ignores the flag: Phi(0.75).


def test_without_it_the_model_learns_the_shortcut():
    trainer(max_epochs=8).fit(model := Plain(), batches())
    reliance, accuracy = judged(model)
    assert reliance > 0.5
    assert accuracy < 0.7


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("build", "options"),
    [
        *((build, {}) for build in (Plain, OneLogit, TwoLabels, OwnLossAfterSoftmax, Manual)),
        (Plain, {"precision": "bf16-mixed"}),
        (Plain, {"accumulate_grad_batches": 2}),
    ],
)
def test_it_takes_the_shortcut_out_of_a_trained_model(build, options, way):
    model = build()
    trainer(max_epochs=4).fit(model, batches())
    before, attributes = judged(model)[0], set(vars(model))
    trainer(ConceptUnlearning({"flag": WAYS[way]}), max_epochs=8, **options).fit(model.train(), batches(shuffle=True))
    reliance, accuracy = judged(model)
    assert abs(reliance) < 0.2 * before
    assert accuracy > BEST - 0.03
    assert set(vars(model)) == attributes
    assert not any(part._forward_hooks for part in model.modules())


@pytest.mark.parametrize("values", ["words", "amounts"])
def test_columns_of_categories_and_of_amounts_with_gaps(values):
    x, y, has = biased()
    column = ["site A" if flag else "site B" if i % 3 else "site C" for i, flag in enumerate(has)]
    column = column if values == "words" else (has + 0.1 * torch.randn(len(x))).tolist()
    column[::50] = ["" if values == "words" else np.nan] * len(column[::50])
    items = [(row, label, {"site": value}) for row, label, value in zip(x, y, column, strict=True)]
    unlearning = ConceptUnlearning({"site": Concept(column="site")})
    trainer(unlearning, max_epochs=8).fit(model := Plain(), DataLoader(items, 50, shuffle=True))
    assert abs(judged(model)[0]) < 0.12


def test_an_edit_works_for_a_regression_and_a_column_is_refused():
    class Regression(Plain):
        def training_step(self, batch):
            return F.mse_loss(self(batch[0])[:, 0], batch[1] + 0.1 * batch[0][:, 1])

    x, effects = biased(500, 3)[0], []
    for callbacks in ([], [ConceptUnlearning({"flag": WAYS["edit"]})]):
        trainer(*callbacks, max_epochs=8).fit(model := Regression(1), batches())
        effects.append((model(flagged(x)) - model(flagged(x, 0))).mean().abs())
    assert effects[1] < 0.15 * effects[0]
    with pytest.raises(TCAVError, match="give the concept as an `edit`"):
        trainer(ConceptUnlearning({"flag": WAYS["column"]})).fit(Regression(1), batches())


def test_a_resumed_run_ends_with_the_same_weights_and_its_checkpoint_needs_no_library():
    def run(epochs, **options):
        torch.manual_seed(0)
        (fitting := trainer(ConceptUnlearning({"flag": WAYS["column"]}), max_epochs=epochs)).fit(
            Plain(), batches(300), **options
        )
        return fitting

    run(1).save_checkpoint("half.ckpt")
    torch.testing.assert_close(
        run(2, ckpt_path="half.ckpt").model.state_dict(), run(2).model.state_dict(), rtol=0, atol=0
    )
    Plain().load_state_dict(torch.load("half.ckpt", weights_only=True)["state_dict"])


def test_state_of_format_version_1_still_loads():
    stored = torch.load(Path(__file__).parent / "fixtures/unlearning-v1.pt", weights_only=True)
    (unlearning := ConceptUnlearning({"flag": WAYS["column"]})).load_state_dict(stored)
    trainer(unlearning, max_epochs=1).fit(Plain(), batches(200))
    assert unlearning.state_dict()["columns"]["flag"]["counts"][:, 0].sum() == 300 + 200


def test_both_sides_of_a_pair_get_the_same_dropout_and_the_step_logs_once():
    class Counting(Plain):
        losses = ()

        def training_step(self, batch):
            self.losses += (loss := F.cross_entropy(self(batch[0]), batch[1]),)
            return loss

        def on_train_batch_end(self, outputs, batch, batch_idx):
            assert outputs["loss"] == self.losses[-1]  # The model cannot see this edit, so it costs nothing.

        def on_train_epoch_end(self):
            assert "training_step" not in vars(self)

    model = Counting(dropout=0.5)
    model.net[0].weight.requires_grad_(False)[:, -1] = 0
    trainer(ConceptUnlearning({"flag": WAYS["edit"]}), max_epochs=1).fit(model, batches(300))
    assert len(model.losses) == 6


def test_it_works_compiled_and_beside_the_watching_callback_in_either_package():
    package = pytest.importorskip("lightning.pytorch")
    model, named = type("Other", (Body, package.LightningModule), {})(), {"flag": WAYS["edit"]}
    unlearning, watcher = pickle.loads(pickle.dumps(ConceptUnlearning(named))), TCAVCallback(named)
    run = trainer(unlearning, watcher, package=package, max_epochs=6)
    run.fit(torch.compile(model, backend="eager"), batches(), batches(400))
    assert watcher.result.to_frame("reliance")["reliance"].abs().max() < 0.1
    assert judged(model)[1] > BEST - 0.03


def test_offsets_are_the_log_of_the_chances_and_the_penalty_is_scipys_divergence():
    _, y, has = biased(20_000)
    task, state = Task.infer(2, y[:, None].float(), "softmax", None, None), ColumnOffsets.empty(2)
    cells = state.cells_of(has.double().numpy(), False, "c")
    state.update(cells, y[:, None].float(), 50 * F.one_hot(y).float(), task)  # Right and sure, so there is no push.
    offsets = state.offsets(cells, task)
    assert (offsets[:, 1] - offsets[:, 0]).tolist() == pytest.approx(
        (np.log(9) * (2 * has.float() - 1)).tolist(), abs=0.1
    )

    a, b = torch.randn(2, 1, 5)
    p, q = a.softmax(1).numpy(), b.softmax(1).numpy()
    opposite = penalty(torch.cat([a, a]), torch.cat([b, b]), torch.tensor([True, False]), "softmax")
    assert opposite == pytest.approx((rel_entr(p, q) + rel_entr(q, p)).sum(), rel=1e-5)


@pytest.mark.parametrize(
    ("concept", "message"),
    [
        (Concept(torch.zeros(30, 4)), "needs an `edit` or a `column`"),
        (Concept(column=[True, False]), "Put the values into the dataset"),
        (Concept(column="absent"), "Its fields are"),
        (Concept(edit=lambda x: x), "changes no training input"),
        (Concept(edit=flagged, expect="relies"), "Leave it out"),
    ],
)
def test_mistakes_name_their_fix_and_leave_the_model_as_it_is(concept, message):
    model = Plain()
    with pytest.raises(TCAVError, match=message):
        trainer(ConceptUnlearning({"flag": concept})).fit(model, batches())
    assert "training_step" not in vars(model)
