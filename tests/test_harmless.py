"""Whatever state the user's data and module hold, a run is the same with the callback and without."""

import random
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from helpers import Module, assert_same, concepts, fit, loader, shifted, table, trainer
from PIL import Image
from test_inputs import to_tensor
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, Subset, TensorDataset, get_worker_info

from lightning_tcav import Concept, TCAVCallback, tcav

SIZE = 96


class OwnGenerator(Dataset):
    def __init__(self):
        (self.x, self.y), self.rng = table(SIZE), np.random.default_rng(0)

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return self.x[index] + 0.1 * (self.rng.normal() + random.random()), self.y[index]


class LazyFile(OwnGenerator):
    """Opens its file on first use, so that each worker gets a handle of its own."""

    file = None

    def __getitem__(self, index):
        if self.file is None:
            self.file = open("rows", "rb")  # noqa: SIM115
        self.file.seek(index * 32)
        return torch.tensor(np.frombuffer(self.file.read(32), "f4")), self.y[index]


class Rewinding(IterableDataset):
    """Its own iterator, which also counts epochs."""

    epoch = 0

    def __iter__(self):
        self.rows, self.epoch = zip(*table(SIZE, self.epoch), strict=True), self.epoch + 1
        return self

    def __next__(self):
        return next(self.rows)


class ByWorker(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        rows = list(zip(*table(SIZE), strict=True))
        return iter(rows[worker.id :: worker.num_workers] if worker else rows)


class Batches(IterableDataset):
    def __iter__(self):
        return zip(*(column.split(16) for column in table(SIZE)), strict=True)


class OwnShuffle(Sampler):
    def __init__(self):
        self.rng = random.Random(0)

    def __len__(self):
        return SIZE

    def __iter__(self):
        return iter(self.rng.sample(range(SIZE), SIZE))


class NoisyCollate:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, items):
        x, y = torch.utils.data.default_collate(items)
        return x + 0.1 * torch.rand(x.shape, generator=self.generator), y


class Stateful(Module):
    """Each of its `habits` changes something in eval mode that training then depends on."""

    def __init__(self, habits):
        super().__init__()
        self.habits, self.aux, self.seen, self.logged, self.rng = habits, [], [], [], np.random.default_rng(0)
        self.register_buffer("load", torch.zeros(8))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True) if "attention" in habits else None

    def forward(self, x):
        if "reassigns" in self.habits:
            self.load = self.load + x.detach().mean(0)
        if "samples" in self.habits:
            x = x + 0.1 * self.rng.normal() + 0.1 * torch.randn_like(x)
        if self.attention:
            x = self.attention(x.view(-1, 2, 4)).flatten(1)
        logits = self.net(x + 0.01 * self.load)
        self.aux += [logits.square().mean()] * ("collects" in self.habits)
        return logits

    def training_step(self, batch, batch_idx):
        self.seen.append(batch[0].tolist())
        logits, labels = self(batch[0]), (batch[1] + 1) % 3 if "recodes" in self.habits else batch[1]
        if not self.training:
            self.accuracy(logits, labels)
        loss = F.cross_entropy(logits, labels) + 0.01 * sum(self.aux)
        self.aux.clear()
        return loss

    def validation_step(self, batch, batch_idx):
        self.log_dict({"loss": self.training_step(batch, batch_idx), "accuracy": self.accuracy})

    def on_validation_end(self):
        self.logged.append([self.trainer.callback_metrics[name].item() for name in ("loss", "accuracy")])


def run(seed, watch):
    """One seeded combination. Returns all that the user could observe, and the callback."""
    rng = random.Random(seed)
    kind = [OwnGenerator, LazyFile, Rewinding, ByWorker, Batches][seed % 5]
    workers = rng.choice([0, 0, 1, 2])
    habits = {habit for habit in ("reassigns", "samples", "collects", "recodes", "attention") if rng.random() < 0.5}
    pl.seed_everything(seed, verbose=False)
    dataset, module, named = kind(), Stateful(habits), concepts()
    shared = {"num_workers": workers, "persistent_workers": workers > 0 and rng.random() < 0.5}
    shared |= {"batch_size": None if kind is Batches else 16, "generator": rng.choice([None, torch.Generator()])}
    shared |= {"collate_fn": None if kind is Batches else rng.choice([None, NoisyCollate()])}
    if not isinstance(dataset, IterableDataset):
        shared["sampler"], named["own"] = rng.choice([None, OwnShuffle()]), Subset(dataset, range(20))
    named |= {"edit": Concept(edit=lambda x: x + torch.rand(8)), "column": Concept(column=lambda b: b[0][:, 4] > 0)}
    callback = TCAVCallback(named, draws=5, max_per_class=rng.choice([None, 12]))
    callbacks, loaders = [callback] * watch, (DataLoader(dataset, **shared), DataLoader(dataset, **shared))
    trainer(*callbacks, num_sanity_val_steps=rng.choice([0, 2])).fit(module, *loaders)
    trainer(*callbacks).validate(module, loaders[1], verbose=False)
    weights = {name: value.tolist() for name, value in module.state_dict().items()}
    return (weights, module.logged, module.seen, sorted(vars(module)), sorted(vars(dataset))), callback


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.filterwarnings("ignore")
def test_a_run_is_identical_with_and_without_the_callback(seed):
    table(SIZE)[0].numpy().tofile("rows")
    (watched, callback), (plain, _) = run(seed, True), run(seed, False)
    assert watched == plain
    assert [
        result.to_frame()["effect"].notna().all() and len(result.to_frame()) > 0 for result in callback.history
    ] == [True] * 3


def test_a_no_data_value_and_a_legacy_file_name_reach_a_checkpoint():
    class Masking(Module):
        def forward(self, x):
            return self.net(x.masked_fill(x < -1e30, 0))

    x, y = table()
    x[5, 3] = torch.finfo(torch.float32).min
    data = TensorDataset(x, y)
    data.classes = [b"caf\xe9".decode(errors="surrogateescape"), "tea", "water"]
    saver, board = pl.callbacks.ModelCheckpoint(), pl.loggers.TensorBoardLogger(".")
    fit(
        first := TCAVCallback(concepts()), saver, module=Masking(), val=DataLoader(data, 32), logger=board, max_epochs=1
    )
    (second := TCAVCallback(concepts())).load_state_dict(
        torch.load(saver.best_model_path)["callbacks"][first.state_key]
    )
    assert_same(first.result, second.result, tolerance=0)
    assert second.result.to_frame()["target"][0] == r"caf\udce9"


@pytest.mark.evaluation_may_fail
@pytest.mark.parametrize(
    "victim",
    [
        "training.archive.Archive.state",
        "training.dashboard.Dashboard.record",
        "training.tags.scalars",
        "training.planner.build_plan",
        "training.validation.copy_of",
        "model.lineage.StepRecorder._note_result",
    ],
)
def test_a_bug_of_ours_cannot_end_a_run(victim, monkeypatch):
    monkeypatch.setattr(f"lightning_tcav.{victim}", lambda *_, **__: 1 / 0)
    assert fit(TCAVCallback(concepts()), pl.callbacks.ModelCheckpoint()).global_step == 8


class Resized(Dataset):
    side = 8

    def __init__(self):
        self.images = [Image.fromarray(a) for a in np.random.default_rng(0).integers(0, 256, (60, 16, 16), np.uint8)]

    def transform(self, image):
        return to_tensor(image.resize((self.side, self.side)))

    def __len__(self):
        return 60

    def __getitem__(self, index):
        return self.transform(self.images[index]), index % 3


def test_the_pool_and_the_concepts_follow_progressive_resizing():
    class Growing(Module):
        def on_train_epoch_start(self):
            data.side = 10 + 2 * self.current_epoch

    data = Resized()
    Path("folder").mkdir()
    for index, image in enumerate(data.images[:12]):
        image.save(f"folder/{index}.png")
    layers = nn.Conv2d(1, 2, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(8, 3)
    module, named = Growing(nn.Sequential(*layers)), {"folder": "folder", "subset": Subset(data, range(20, 40))}
    trainer(callback := TCAVCallback(named)).fit(module, DataLoader(data, 20), DataLoader(data, 20))
    assert not callback.history[0].missing
    assert callback.result.cav("folder", "net.0").numel() == 2 * 10 * 10
    assert_same(callback.result, tcav(module, data, named))


def test_weights_swapped_out_by_an_earlier_callback_are_still_the_ones_scored():
    class Swapping(pl.Callback):
        def on_validation_epoch_start(self, trainer, module):
            module.net[0].weight.data.neg_()

        on_validation_epoch_end = on_validation_epoch_start

    run = fit(swapper := Swapping(), callback := TCAVCallback({"c": shifted(0)}))
    assert run.callbacks[:2] == [swapper, callback]
    swapper.on_validation_epoch_start(run, run.lightning_module)
    assert_same(callback.result, tcav(run.lightning_module, loader(), {"c": shifted(0)}))
