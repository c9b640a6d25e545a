"""`locate`, `carriers` and `discover`, against marks whose places we know."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from helpers import Module, concepts, fit, mlp, shifted, table
from PIL import Image
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_tcav import Concept, TCAVCallback, TCAVError, TCAVResult, carriers, discover, locate, tcav, write_report
from lightning_tcav.stats.detection import fit_discriminants
from lightning_tcav.stats.mixtures import find_mixtures

HEIGHT, WIDTH = 16, 24


def mark(images):
    """A bright red square, anywhere."""
    images = images.clone()
    for image in images:
        top, left = (int(torch.randint(side - 3, ())) for side in (HEIGHT, WIDTH))
        image[:, top : top + 4, left : left + 4] = torch.tensor([1.0, 0, 0])[:, None, None]
    return images


def marked_images(count):
    """Class 1 is bluer, and has the mark far more often."""
    labels = torch.arange(count) % 2
    images = 0.5 * torch.rand(count, 3, HEIGHT, WIDTH)
    images[:, 2] += 0.1 * (labels + torch.randn(count)).view(-1, 1, 1)
    has = torch.rand(count) < 0.1 + 0.5 * labels
    images[has] = mark(images[has])
    return images, labels, has


def marked_net():
    def block(inputs):
        return nn.Sequential(nn.Conv2d(inputs, 12, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2))

    head = nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(12, 2))
    return nn.Sequential(block(3), block(12), head)


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Conv2d(3, 16, 4, 4), nn.Linear(16, 2)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(16, 2, 16, 0, batch_first=True) for _ in range(2))

    def forward(self, images):
        tokens = F.pad(self.embed(images).flatten(2).mT, (0, 0, 1, 0))  # A class token comes first.
        for block in self.blocks:
            tokens = block(tokens)
        return self.head(tokens[:, 0])


class Normalising(Module):
    """The step prepares its inputs, which `forward` does not."""

    def validation_step(self, batch, batch_idx):
        return F.cross_entropy(self(5 * batch["image"] - 1), batch["label"])


def hit_rate(maps, clean, marked):
    """A peak may be off by half a patch, which is two pixels."""
    near = F.max_pool2d((marked != clean).any(1, keepdim=True).float(), 5, 1, 2)
    return near.flatten(1).gather(1, maps.flatten(1).argmax(1, keepdim=True)).mean()


@pytest.mark.parametrize("evidence", ["edit", "column", "examples"])
@pytest.mark.parametrize(("build", "pooling"), [(marked_net, "auto"), (marked_net, "spatial_mean"), (Patches, "auto")])
def test_maps_peak_on_a_mark_that_moves_and_its_carriers_come_first(build, pooling, evidence):
    model, (images, labels, has), clean = build(), marked_images(300), 0.5 * torch.rand(40, 3, HEIGHT, WIDTH)
    concept = {"edit": Concept(edit=mark), "column": Concept(column=has), "examples": images[has][:60]}[evidence]
    result, marked = tcav(model, (images, labels), {"mark": concept}, pooling=pooling, draws=2), mark(clean)
    maps = locate(model, marked, result, "mark")
    assert maps.shape == (40, HEIGHT, WIDTH)
    assert hit_rate(maps, clean, marked) >= 0.9
    images, labels, has = marked_images(200)
    ranked = carriers(model, (images, labels), result, "mark")
    assert ranked["strength"].is_monotonic_decreasing
    assert ranked["label"].tolist() == labels[ranked["index"].tolist()].tolist()
    assert roc_auc_score(has[ranked["index"].tolist()], ranked["strength"]) > 0.95


def test_a_vision_transformer_that_ends_its_blocks_in_a_layer_scale_gets_maps_of_its_patches():
    from transformers import Dinov2Config, Dinov2ForImageClassification

    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 4, "image_size": 16}
    model, (images, labels, _) = Dinov2ForImageClassification(Dinov2Config(**sizes)), marked_images(200)
    result, clean = tcav(model, (images, labels), {"mark": Concept(edit=mark)}), 0.5 * torch.rand(40, 3, HEIGHT, WIDTH)
    assert hit_rate(locate(model, marked := mark(clean), result, "mark"), clean, marked) >= 0.9


def test_bare_inputs_take_the_step_and_a_stored_result_finds_the_same():
    model, (images, labels, has) = Normalising(marked_net()), marked_images(200)
    result = tcav(model, {"image": images, "label": labels}, {"mark": Concept(column=has)})
    result.save("result.json")
    result.save_cavs("cavs.npz")
    whole = locate(model, {"image": images, "label": labels}, result, "mark")
    stored = TCAVResult.load("result.json", cavs="cavs.npz")
    torch.testing.assert_close(locate(model, images, stored, "mark"), whole)
    torch.testing.assert_close(locate(model, images[:1], stored, "mark"), whole[:1], atol=1e-4, rtol=1e-4)
    ranked = carriers(model, (batch for batch in images.split(7)), stored, "mark")
    assert ranked["label"].isna().all()
    assert (
        ranked["index"].tolist()
        == carriers(model, {"image": images, "label": labels}, result, "mark")["index"].tolist()
    )
    assert model.training


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(30, 96, padding_idx=0), nn.Linear(96, 2)
        self.block = nn.Sequential(nn.Linear(96, 96), nn.Tanh())

    def forward(self, ids):
        return self.head((self.block(self.embedding(ids)) * (ids > 0)[..., None]).sum(1).tanh())


class Spelling:
    def decode(self, ids, skip_special_tokens):
        return " ".join("<b>" if id_ == 1 else f"w{id_}" for id_ in ids if id_)


def test_a_token_is_highlighted_and_padding_is_not():
    model, ids, has = Words(), torch.randint(2, 30, (200, 12)), torch.rand(200) < 0.4
    ids[has, torch.randint(6, (int(has.sum()),))] = 1
    ids[torch.arange(12) >= torch.randint(6, 13, (200, 1))] = 0
    model.tokenizer = Spelling()
    result = tcav(model, (ids, torch.arange(200) % 2), {"word": Concept(column=has)}, layers="block", audit="examples")
    maps = locate(model, [ids[has][:20], ids[has][20:, :8]], result, "word")
    assert (ids[has].gather(1, maps.argmax(1, keepdim=True)) == 1).all()
    assert not maps[ids[has] == 0].any()
    pairs = json.loads(result.to_frame("extremes")["tokens"][0])
    assert max(pairs, key=lambda pair: pair[1])[0] == "<b>"
    write_report(result, "report.html")
    assert ">&lt;b&gt;</mark>" in Path("report.html").read_text()


def test_the_example_audit_puts_overlays_into_tensorboard_and_the_report():
    images, labels, _ = marked_images(120)
    data, board = DataLoader(TensorDataset(images, labels), 40), pl.loggers.TensorBoardLogger("tb")
    callback = TCAVCallback({"mark": Concept(edit=mark)}, audit="examples")
    pl.Trainer(callbacks=[callback], logger=board, enable_progress_bar=False).validate(
        Module(marked_net()), data, verbose=False
    )
    assert "TCAV tcav_validate/where 1" in EventAccumulator(board.log_dir).Reload().Tags()["images"]
    extremes = callback.result.to_frame("extremes")
    assert ((extremes["overlay"] != "") == (extremes["end"] == "most")).all()
    write_report(callback.result, "report.html")
    assert extremes["overlay"][0] in Path("report.html").read_text()


def test_carriers_of_a_shuffled_folder_have_paths_and_become_a_column():
    from torchvision import datasets, transforms

    model, (images, labels, has) = marked_net(), marked_images(90)
    for index, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
        os.makedirs(f"=data/{label}", exist_ok=True)
        pixels = (255 * image.clamp(0, 1)).byte().permute(1, 2, 0).numpy()
        Image.fromarray(pixels).save(f"=data/{label}/{'marked' if has[index] else 'clean'}-{index}.png")
    part = Subset(datasets.ImageFolder("=data", transforms.ToTensor()), range(89, 4, -1))
    truth = ["marked" in part.dataset.samples[index][0] for index in part.indices]
    result = tcav(model, part, {"mark": Concept(column=truth)})
    ranked = carriers(model, DataLoader(part, 16, shuffle=True, drop_last=True), result, "mark")
    assert sorted(ranked["index"]) == list(range(85))
    assert roc_auc_score(ranked["path"].str.contains("marked"), ranked["strength"]) > 0.95
    assert all(path.startswith("./=") and Path(path).exists() for path in ranked["path"])
    ranked.to_csv("carriers.csv")
    checked = pd.read_csv("carriers.csv", index_col=0)
    with pytest.raises(TCAVError, match="Sort the frame first"):
        tcav(model, part, {"mark": Concept(column=checked["strength"] > 0.5)})
    column = checked.sort_values("index")["strength"] > 0.5
    assert (column == truth).mean() > 0.9
    assert tcav(model, part, {"mark": Concept(column=column)}).to_frame("reliance")["reliance"].notna().all()


def test_carriers_work_on_the_callbacks_result_for_a_table():
    run = fit(callback := TCAVCallback(concepts()))
    rows = torch.cat([table(100, 7)[0], shifted(0, 100, 8)])
    ranked = carriers(run.lightning_module, rows, callback.result, "first")
    assert roc_auc_score(ranked["index"] >= 100, ranked["strength"]) > 0.9


def test_bad_requests_name_their_fix():
    model, data = mlp(), table()
    result = tcav(model, data, concepts())
    own = tcav(model, data, concepts(), forward=lambda model, batch: model(batch[0]))
    requests = {
        "Did you mean 'first'": lambda: carriers(model, data, result, "frist"),
        "save_cavs": lambda: carriers(model, data, result.tables_only(), "first"),
        "has positions": lambda: locate(model, data, result, "first"),
        "same `forward=`": lambda: carriers(model, data, own, "first"),
        "Stack the inputs": lambda: carriers(model, data[0][0], result, "first"),
        "other channels": lambda: carriers(
            nn.Sequential(nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 3)), data, result, "first"
        ),
        "empty": lambda: carriers(model, [], result, "first"),
        "50 examples or more": lambda: discover(model, table(20)),
    }
    for message, request in requests.items():
        with pytest.raises(TCAVError, match=message):
            request()


@pytest.mark.parametrize("width", [6, 400])
def test_a_discriminant_is_the_closed_form_and_near_scikit_learns(width):
    has = torch.arange(300) < 100
    rows = (
        torch.randn(300, width).double() @ (torch.eye(width) + torch.rand(width, width) / width).double() + has[:, None]
    )
    contrast = torch.where(has, 1 / 100, -1 / 200).double()[None]
    weights, offset, gap = (part[0].numpy() for part in fit_discriminants(rows, range(300), contrast))
    scale = rows.numpy().std(0) + 0.05 * rows.numpy().std(0).mean()
    expected = np.linalg.solve(np.cov(rows.T, bias=True) + 0.3 * np.diag(scale**2), (contrast @ rows)[0].numpy())
    np.testing.assert_allclose(weights, expected, atol=1e-6)
    strengths = (rows.numpy() @ weights - offset) / gap
    assert [strengths[has].mean(), strengths[~has].mean()] == pytest.approx([1, 0], abs=1e-6)
    theirs = LinearDiscriminantAnalysis("lsqr", 0.3).fit(rows, has).decision_function(rows)
    assert np.corrcoef(strengths, theirs)[0, 1] > 0.95


@pytest.mark.parametrize("seed", range(4))
def test_two_mixtures_that_go_with_one_class_are_told_apart_and_the_label_is_not_restated(seed):
    torch.manual_seed(seed)
    labels = torch.arange(900) % 3
    has = torch.rand(900, 2) < torch.where(labels == 0, 0.7, 0.1)[:, None]
    features = torch.randn(900, 30) + 3 * torch.randn(3, 30)[labels] + has.float() @ torch.randn(2, 30)
    outputs = (torch.randn(900) + has.sum(1))[:, None]
    strengths = find_mixtures([features], outputs, labels, 2)
    agreement = ((strengths > 0.5)[:, :, None] == has[:, None]).float().mean(0)
    assert agreement.amax(0).min() > 0.95


@pytest.mark.parametrize("form", ["tensors", "shuffled", "stream"])
def test_discover_proposes_the_mark_and_it_becomes_a_concept(form):
    model, (images, labels, has) = marked_net(), marked_images(400)
    loader = DataLoader(TensorDataset(images, labels), 50, shuffle=form == "shuffled")
    found = discover(model, {"tensors": (images, labels), "shuffled": loader, "stream": iter(loader)}[form])
    areas = found.strengths.apply(lambda strengths: roc_auc_score(has, strengths))
    assert areas[:3].max() > 0.97
    best = areas.idxmax()
    assert found.spread[best].tolist() == pytest.approx([has[labels == k].numpy().mean() for k in (0, 1)], abs=0.08)
    assert has[found.examples.query("candidate == @best and end == 'most'")["index"].tolist()].all()
    assert "of class 1" in found.statements[best]
    assert (found.concept(best).column == has.numpy()).mean() > 0.93


def test_discover_on_a_regression_and_on_a_model_that_sees_nothing():
    x, has = torch.randn(300, 8), torch.rand(300) < 0.2
    x[:, 3] += 8 * has
    found = discover(mlp(1), (x, x[:, 0]))
    assert found.strengths.apply(lambda strengths: roc_auc_score(has, strengths)).max() > 0.95
    write_report(found, "regression.html")
    blind = discover(mlp(), (torch.zeros(60, 8), torch.arange(60) % 3))
    write_report(blind, "blind.html")
    assert repr(blind).startswith("Found no feature")
