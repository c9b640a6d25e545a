"""Awkward models from real libraries get the right figures or a clear refusal. The truth is plain autograd's."""

import copy
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Module, assert_same, concepts, loader, mlp, shifted, table, trainer
from PIL import Image
from test_inputs import small_cnn, to_tensor
from test_steps import Stepper
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from lightning_tcav import Concept, TCAVCallback, TCAVError, tcav


def effects(model, layer, call, inputs, labels, examples, pool=lambda x: x.flatten(1)):
    """The effect for each class. `pool` turns the layer's output into a row per example."""
    seen = []

    def cut(_module, _inputs, output):
        seen.append(output.detach().requires_grad_())
        return seen[-1].clone()

    with model.eval().get_submodule(layer).register_forward_hook(cut):
        outputs, _ = call(inputs), call(examples)
    others, own = pool(seen[0].detach()), pool(seen[1].detach())
    found = []
    for k in range(outputs.shape[1]):
        gradient = pool(torch.autograd.grad(outputs[:, k].sum(), seen[0], retain_graph=True)[0])[labels == k].mean(0)
        found.append(float(gradient @ (own.mean(0) - others.mean(0)) / (others @ gradient).std()))
    return pytest.approx(found, abs=2e-3)


def stage(wide_in, wide_out, conv=nn.Conv2d):
    return nn.Sequential(conv(wide_in, wide_out, 3, 2, 1), nn.Tanh())


def test_a_speech_models_padding_is_left_out_at_its_own_rate():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    convolutions = {
        "conv_dim": (8, 8),
        "conv_stride": (5, 2),
        "conv_kernel": (10, 3),
        "num_conv_pos_embedding_groups": 2,
    }
    config = transformers.Wav2Vec2Config(feat_extract_norm="layer", initializer_range=0.3, **sizes, **convolutions)
    model = transformers.Wav2Vec2ForSequenceClassification(config)

    def clips(count, shift):
        waves = [torch.randn(60 + 13 * (index % 9)) + shift for index in range(count)]
        return [
            {"input_values": w, "attention_mask": torch.ones(len(w)).long(), "labels": i % 2}
            for i, w in enumerate(waves)
        ]

    def pad(items):
        padded = {key: pad_sequence([item[key] for item in items], True) for key in ("input_values", "attention_mask")}
        return padded | {"labels": torch.tensor([item["labels"] for item in items])}

    items, named = clips(20, 0), {"c": clips(9, 0.5)}
    options = {"layers": ["wav2vec2.feature_extractor", "wav2vec2.encoder.layers.0"], "random": items}
    alone, padded = (tcav(model, DataLoader(items, size, collate_fn=pad), named, **options) for size in (1, 7))
    assert list(padded.provenance["pooling"].values()) == ["spatial_mean", "token_mean"]
    assert_same(alone, padded)


def test_a_mask_that_cannot_be_derived_is_refused():
    class Fixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = nn.Conv1d(1, 3, 4, 4), nn.Linear(15, 2)

        def forward(self, input_values, attention_mask):
            return self.head(self.conv((input_values * attention_mask)[:, None]).tanh().flatten(1))

    data = {"input_values": torch.randn(20, 20), "attention_mask": torch.ones(20, 20), "labels": torch.arange(20) % 2}
    with pytest.raises(TCAVError, match="does not line up with the mask"):
        tcav(Fixed(), data, {"c": data}, layers=["conv"])


@pytest.mark.parametrize("channels", [11, 12])
def test_a_convolution_with_as_many_channels_as_tokens_is_averaged_over_its_tokens(channels):
    class Sentences(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(20, 6, padding_idx=0), nn.Linear(channels, 2)
            self.conv = nn.Conv1d(6, channels, 1)

        def forward(self, ids):
            return self.head((self.conv(self.embedding(ids).mT).tanh() * (ids > 0)[:, None]).sum(2))

    model, (ids, concept) = Sentences(), torch.randint(1, 20, (2, 40, 12)) * (torch.arange(12) < 7)
    result = tcav(model, (ids, torch.arange(40) % 2), {"c": concept}, layers=["conv"])
    means = [model.conv(model.embedding(rows[:, :7]).mT).mean((0, 2)).detach() for rows in (concept, ids)]
    assert torch.cosine_similarity(result.cav("c", "conv"), means[0] - means[1], dim=0) > 0.9999


class Residual(nn.Module):
    def __init__(self, cut=False):
        super().__init__()
        self.cut, self.branch = cut, nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))
        self.branch[2].weight.data *= 3

    def forward(self, x):
        return x + self.branch(x.detach() if self.cut else x)


@pytest.mark.parametrize("seed", range(5))
def test_ties_in_a_maximum_do_not_pass_for_a_missing_gradient(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv1d(2, 16, 1), nn.ReLU(), nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(16, 2))
    same_everywhere = torch.randn(40, 2, 1).expand(-1, -1, 12)
    result = tcav(model, (same_everywhere, torch.arange(40) % 2), {"c": same_everywhere + 1}, layers=["1"])
    assert result.to_frame()["effect"].notna().all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["int8", "detached"])
def test_a_gradient_that_arrives_only_in_part_is_refused(how):
    model = nn.Sequential(nn.Linear(8, 16), Residual(how == "detached"), Residual(), nn.Tanh(), nn.Linear(16, 3))
    if how == "int8":
        model = torch.ao.quantization.quantize_dynamic(model, {"1", "2"})
    with pytest.raises(TCAVError, match="do not match how the output really changes"):
        tcav(model, table(), concepts(), layers=["0"])
    assert tcav(model, table(), concepts(), layers=["2"]).to_frame()["effect"].notna().all()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sound_gradients_of_a_deep_rough_network_are_not(seed, dtype):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 16), *(Residual() for _ in range(12)), nn.LayerNorm(16), nn.Linear(16, 3))
    assert tcav(model.to(dtype), table(30), {"c": shifted(0)}, layers=["0"], draws=1).to_frame()["effect"].notna().all()


@pytest.mark.parametrize("pooling", ["spatial_mean", "token_mean"])
def test_a_mean_is_over_positions_wherever_the_channels_are(pooling):
    swin = pytest.importorskip("torchvision.models").SwinTransformer([4, 4], 8, [1, 1], [2, 2], [2, 2], num_classes=2)
    x, y, examples = torch.randn(24, 3, 32, 32), torch.arange(24) % 2, torch.randn(10, 3, 32, 32) + 0.5
    result = tcav(swin, (x, y), {"c": examples}, layers=["features.0.0", "features.1"], pooling=pooling)  # All 8x8x8.
    first, last = (
        effects(swin, *case[:1], swin, x, y, examples, case[1])
        for case in (("features.0.0", lambda a: a.mean((2, 3))), ("features.1", lambda a: a.mean((1, 2))))
    )
    assert (result.to_frame()["effect"][:2].tolist(), result.to_frame()["effect"][2:].tolist()) == (first, last)


@pytest.mark.parametrize(("side", "cells"), [(96, 48), (131, 73)])
def test_a_large_map_is_averaged_onto_a_grid(side, cells):
    model = nn.Sequential(
        nn.Conv2d(1, 6, 1), nn.Tanh(), nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(54, 2)
    ).double()
    x, y = torch.randn(12, 1, side, side).double(), torch.arange(12) % 2
    result = tcav(model, (x, y), {"c": x[:6] + 0.3}, audit="examples")
    assert result.provenance["pooling"] == {"0": f"grid of {cells}"}
    cell = torch.arange(side) * cells // side
    move = result.cav("c", "0").view(6, cells, cells)[:, cell][:, :, cell]
    slopes = (model[1:](model[0](x) + 1e-6 * move) - model(x)).detach() / 1e-6
    np.testing.assert_allclose(
        result.to_frame("examples")["sensitivity"], slopes[torch.arange(12), y], rtol=1e-3, atol=1e-7
    )


def test_default_layers_cover_each_input_branch():
    def step(m, b):
        F.cross_entropy(m.head(torch.cat([m.cnn(b["image"]), m.table(b["row"])], 1)), b["y"])

    cnn = nn.Sequential(*(stage(3, 3) for _ in range(5)), nn.Flatten())
    module = Stepper(step, cnn=cnn, table=nn.Linear(8, 4), head=nn.Sequential(nn.Tanh(), nn.Linear(7, 3)))
    del module.net
    data = {"image": torch.randn(120, 3, 8, 8), "row": table()[0], "y": table()[1]}
    layers = tcav(module, data, {"c": Concept(column=lambda b: b["row"][:, 0] > 0)}).provenance["layers"]
    assert {layer.split(".")[0] for layer in layers} == {"cnn", "table"}


def test_a_layer_with_two_names_is_watched_once():
    class Aliased(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = (nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2))
            self.features, self.head = nn.Sequential(self.first), nn.Sequential(nn.Tanh(), nn.Linear(8, 3))

        def forward(self, x):
            return self.head(self.second(self.features(x)))

    assert tcav(Aliased(), table(), concepts()).provenance["layers"] == ["first", "second"]


def test_each_call_of_a_shared_block_is_a_layer():
    transformers = pytest.importorskip("transformers")
    sizes = {"embedding_size": 8, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.AlbertForSequenceClassification(
        transformers.AlbertConfig(vocab_size=30, num_hidden_layers=6, **sizes)
    )
    ids, y, examples = torch.randint(1, 30, (20, 6)), torch.arange(20) % 2, torch.randint(20, 30, (9, 6))
    result = tcav(model, {"input_ids": ids, "labels": y}, {"c": examples})
    assert sum("albert_layer_groups.0#" in layer for layer in result.provenance["layers"]) >= 2

    shared = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    looped = nn.Sequential(shared, shared, shared, nn.Linear(8, 3))
    unrolled = nn.Sequential(*map(copy.deepcopy, looped))
    assert_same(
        *(tcav(m, table(), concepts(), layers=[n]) for m, n in ((looped, "0#1"), (unrolled, "1"))), ignore=["layer"]
    )


def scans(count=24, side=8):
    x = torch.randn(count, 1, side, side, generator=torch.Generator().manual_seed(count))
    masks = (x[:, 0] > 0).long() + (x[:, 0] > 2.2)
    return x, masks


def segmenter(classes=3):
    return nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, classes, 1))


def dice(logits, masks):
    return (logits.softmax(1) * F.one_hot(masks, 3).movedim(-1, 1)).sum()


@pytest.mark.parametrize("how", ["plain", "cross entropy", "recoded", "dice", "monai"])
def test_segmentation_scores_each_class_by_its_mean_logit_over_its_region(how):
    (x, masks), net, examples = scans(), segmenter(), scans(10)[0] + 0.5
    losses = {"cross entropy": F.cross_entropy, "recoded": lambda out, m: F.cross_entropy(out, m - 1), "dice": dice}
    if how == "monai":
        loss = pytest.importorskip("monai.losses").DiceLoss(to_onehot_y=True, softmax=True)
        losses["monai"] = lambda out, m: loss(out, m[:, None])
    model = nn.Sequential() if how == "plain" else Stepper(lambda m, b: losses[how](m.net(b[0]), b[1]))
    model.net = net
    named = {"c": examples, "brighter": Concept(edit=lambda images: images + 0.5)}
    result = tcav(model, (x, masks + (how == "recoded")), named)
    regions = F.one_hot(masks, 3).movedim(-1, 1).float()
    present = regions.flatten(2).any(2)

    def means(values):
        return torch.where(
            present, (values * regions).sum((2, 3)) / regions.sum((2, 3)).clamp(min=1), values.mean((2, 3))
        )

    rows, hidden = result.to_frame().query("concept == 'c'"), net[0](x).detach().requires_grad_()
    assert (result.provenance["output"]["task"], rows["n"].tolist()) == ("segmentation", present.sum(0).tolist())
    for k in range(3):
        gradient = torch.autograd.grad(means(net[1:](hidden))[:, k].sum(), hidden)[0][present[:, k]].mean(0).flatten()
        others = hidden.detach().flatten(1) @ gradient
        assert rows["effect"][k] == pytest.approx(
            ((net[0](examples).flatten(1) @ gradient).mean() - others.mean()).item() / others.std().item(), rel=1e-2
        )
    change = (means(net(x + 0.5).softmax(1)) - means(net(x).softmax(1))).detach()
    assert result.to_frame("reliance")["reliance"][3] == pytest.approx(change[:, 0].mean().item(), abs=1e-4)


def test_binary_volumes_of_unequal_size_one_at_a_time():
    net = nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.Tanh(), nn.Conv3d(4, 1, 1))
    module = Stepper(lambda m, b: F.binary_cross_entropy_with_logits(m.net(b["image"]), b["label"]))
    module.net, volumes = net, [torch.randn(1, 4 + index, 5, 5) for index in range(12)]
    data = DataLoader([{"image": volume, "label": (volume > 0).float()} for volume in volumes], 1)
    examples = [torch.randn(1, 6 + index % 2, 5, 5) + 1 for index in range(8)]
    trainer(callback := TCAVCallback({"c": examples})).validate(module, data, verbose=False)
    means = [torch.stack([net[0](v).mean((1, 2, 3)) for v in group]).mean(0) for group in (examples, volumes)]
    torch.testing.assert_close(callback.result.cav("c", "net.0"), F.normalize(means[0] - means[1], dim=0))
    assert callback.result.to_frame()["n"].tolist() == [12, 12]


@pytest.mark.parametrize("size", [1, 8])
def test_monais_meta_tensors(size):
    monai = pytest.importorskip("monai.data")
    net = nn.Sequential(stage(1, 4, nn.Conv3d), stage(4, 4, nn.Conv3d), nn.Flatten(), nn.Linear(4, 2))
    x, y, examples = torch.randn(24, 1, 4, 4, 4), torch.arange(24) % 2, torch.randn(9, 1, 4, 4, 4) + 0.5
    items = [{"image": monai.MetaTensor(volume), "label": int(label)} for volume, label in zip(x, y, strict=True)]
    named = {"c": [{"image": monai.MetaTensor(volume)} for volume in examples]}
    result = tcav(net, DataLoader(items, size, collate_fn=monai.list_data_collate), named, layers=["0"], audit=True)
    assert result.to_frame()["effect"].tolist() == effects(net, "0", net, x, y, examples)


@pytest.mark.parametrize("size", [1, 20])
@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_a_model_tied_to_one_batch_size(size, sanity_steps):
    class Tied(Module):
        def forward(self, x):
            return self.net(x.view(size, 8))

    named = concepts() | {"edit": Concept(edit=lambda x: x + 1)}
    run = trainer(callback := TCAVCallback(named, audit=True), num_sanity_val_steps=sanity_steps, max_epochs=1)
    run.fit(module := Tied(), loader(20, batch_size=size), loader(40, batch_size=size))
    for name in ("scores", "reliance", "interventions"):
        assert_same(callback.result, tcav(Module(module.net), loader(40), named, audit=True), name)


@pytest.mark.parametrize("time_first", [False, True])
def test_frames_folded_into_the_batch(time_first):
    class Clips(nn.Module):
        def __init__(self):
            super().__init__()
            self.cnn, self.rnn, self.head = stage(3, 4), nn.GRU(16, 8), nn.Linear(8, 2)

        def unfolded(self, frames):
            return frames.unflatten(0, (4, -1)) if time_first else frames.unflatten(0, (-1, 4)).transpose(0, 1)

        def forward(self, clips):
            frames = (clips.transpose(0, 1) if time_first else clips).flatten(0, 1)
            return self.head(self.rnn(self.unfolded(self.cnn(frames)).flatten(2))[0][-1])

    model, x, y, examples = Clips(), torch.randn(20, 4, 3, 4, 4), torch.arange(20) % 2, torch.randn(9, 4, 3, 4, 4) + 0.5
    rows = tcav(model, (x, y), {"c": examples}).to_frame().query("layer == 'cnn'")
    assert rows["effect"].tolist() == effects(
        model, "cnn", model, x, y, examples, lambda a: model.unfolded(a).mean(0).flatten(1)
    )


@pytest.mark.filterwarnings("ignore")
def test_batches_of_graphs():
    pyg = pytest.importorskip("torch_geometric")

    def graphs(count, shift):
        sizes = [5 + index % 7 for index in range(count)]
        return [
            pyg.data.Data(torch.randn(size, 4) + shift, torch.randint(size, (2, 15)), y=torch.tensor([index % 2]))
            for index, size in enumerate(sizes)
        ]

    def logits(m, b):
        return m.head(pyg.nn.global_add_pool(m.gnn(b.x, b.edge_index), b.batch))

    module = Stepper(
        lambda m, b: F.cross_entropy(logits(m, b), b.y), gnn=pyg.nn.GIN(4, 8, 3), head=pyg.nn.MLP([8, 8, 2])
    )
    del module.net
    items, examples = graphs(30, 0), graphs(12, 1)
    trainer(callback := TCAVCallback({"c": examples})).validate(module, pyg.loader.DataLoader(items, 7), verbose=False)
    assert "gnn.convs.0" in callback.result.provenance["layers"]
    means = [
        torch.stack([module.gnn.convs[0](g.x, g.edge_index).mean(0) for g in group]).mean(0)
        for group in (examples, items)
    ]
    torch.testing.assert_close(callback.result.cav("c", "gnn.convs.0"), F.normalize(means[0] - means[1], dim=0))
    assert_same(callback.result, tcav(module, pyg.loader.DataLoader(items, 1), {"c": examples}))


@pytest.mark.filterwarnings("ignore")
def test_torchscript_and_a_frame_with_text_are_named_as_the_obstacle():
    scripted = torch.jit.script(mlp())
    traced = torch.jit.trace(mlp(), table()[0])
    for model, layers in (
        (traced, None),
        (scripted, None),
        (scripted, ["1"]),
        (nn.Sequential(scripted, nn.Linear(3, 3)), None),
    ):
        with pytest.raises(TCAVError, match="TorchScript"):
            tcav(model, table(), concepts(), layers=layers)
    with pytest.raises(TCAVError, match=r"'c' is a DataFrame whose columns \['kind'\] are not numbers"):
        tcav(mlp(), table(), {"c": pd.DataFrame(shifted(0).numpy()).assign(kind="u")})


@pytest.mark.parametrize("scale", [1e-7, 1, 50_000])
def test_fp16_gradients_neither_overflow_nor_vanish(scale):
    class Scaled(nn.Sequential):
        def forward(self, x):
            return super().forward(x).float() * scale

    with torch.autocast("cpu", torch.float16):
        half = tcav(Scaled(*mlp()), table(), concepts(), layers=["1"]).to_frame()
    full = tcav(mlp(), table(), concepts(), layers=["1"]).to_frame()
    np.testing.assert_allclose(half[["score", "effect"]], full[["score", "effect"]], atol=0.03)


def save_pictures(folder, count, seed):
    """With transparent rows and a turn in their EXIF, which decoders treat differently."""
    Path(folder).mkdir(parents=True)
    (exif := Image.Exif())[0x0112] = 6
    for index, pixels in enumerate(np.random.default_rng(seed).integers(0, 256, (count, 8, 8, 4), dtype=np.uint8)):
        Image.fromarray(pixels).save(f"{folder}/{index:02}.png", exif=exif)
    return sorted(map(str, Path(folder).iterdir()))


def test_folders_and_lists_of_paths_are_decoded_by_the_datasets_own_loader():
    datasets = pytest.importorskip("torchvision.datasets")
    files = [save_pictures(folder, 10, seed) for seed, folder in enumerate(["val/a", "val/b", "c"])][2]
    os.symlink(".", "c/loop")
    data = datasets.ImageFolder("val", to_tensor)
    expected = tcav(small_cnn(), data, {"c": [to_tensor(data.loader(file)) for file in files]})
    for source in ("c", files, pd.Series(files)):
        assert_same(tcav(small_cnn(), data, {"c": source}), expected, tolerance=0)
    with pytest.raises(TCAVError, match="no file 'c/99.png'"):  # noqa: RUF043
        tcav(small_cnn(), data, {"c": [*files, "c/99.png"]})


@pytest.mark.filterwarnings("ignore")
def test_albumentations_transforms(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    library = pytest.importorskip("albumentations")
    arrays = np.random.default_rng(0).integers(0, 256, (30, 8, 8, 3), dtype=np.uint8)

    class Arrays(Dataset):
        transforms = library.Compose([library.Normalize(), library.ToTensorV2()])

        def __len__(self):
            return 20

        def __getitem__(self, index):
            return self.transforms(image=arrays[index])["image"], index % 2

    sources = [Image.fromarray(array) for array in arrays[20:]], [Arrays()[index][0] for index in range(20, 30)]
    assert_same(*(tcav(small_cnn(), Arrays(), {"c": source}) for source in sources), tolerance=0)


@pytest.mark.filterwarnings("ignore")
def test_monai_transforms_open_the_files_themselves():
    monai = pytest.importorskip("monai")
    files, own = save_pictures("val", 20, 0), save_pictures("c", 10, 1)
    transform = monai.transforms.Compose(
        [monai.transforms.LoadImaged("image", ensure_channel_first=True), monai.transforms.ScaleIntensityd("image")]
    )
    data = monai.data.DataLoader(
        monai.data.Dataset([{"image": f, "label": i % 2} for i, f in enumerate(files)], transform), batch_size=8
    )
    expected = tcav(small_cnn(4), data, {"c": [transform({"image": file}) for file in own]})
    for source in ("c", own, [{"image": file} for file in own]):
        assert_same(tcav(small_cnn(4), data, {"c": source}), expected, tolerance=0)


def test_a_step_that_tokenises_has_its_mask_found():
    transformers = pytest.importorskip("transformers")
    config = transformers.DistilBertConfig(
        vocab_size=30, n_layers=2, n_heads=2, dim=16, hidden_dim=16, initializer_range=0.3
    )

    def step(m, batch):
        ids = pad_sequence([torch.tensor([ord(letter) - 96 for letter in text]) for text in batch[0]], True)
        m.bert(input_ids=ids, attention_mask=(ids > 0).long(), labels=batch[1])

    module, rng = Stepper(step, bert=transformers.DistilBertForSequenceClassification(config)), np.random.default_rng(0)
    del module.net
    texts = ["".join(rng.choice(list("abcdefgh"), rng.integers(3, 9))) for _ in range(30)]
    items, named = (
        [(text, index % 2) for index, text in enumerate(texts[:20])],
        {"z": [text + "z" for text in texts[20:]]},
    )
    assert_same(*(tcav(module, DataLoader(items, size), named) for size in (1, 7)))


def test_one_tower_of_several_gets_default_layers():
    def step(module, batch):
        return sum(F.cross_entropy(tower(batch[0]), batch[1]) for tower in (module.net, module.second, module.third))

    model = Stepper(step, second=mlp(), third=mlp())
    for head, tower in ((None, "net"), ("third", "third")):
        expected = tcav(getattr(model, tower), table(), concepts())
        assert_same(tcav(model, table(), concepts(), head=head), expected, ignore=["layer"])


def test_a_recurrent_layer_with_a_linear_head_still_gets_its_reliance():
    class Forecaster(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(1, 6, batch_first=True), nn.Linear(6, 1)

        def forward(self, x):
            return self.head(self.lstm(x[..., None])[0][:, -1])

    model, x = Forecaster(), table()[0]
    result = tcav(model, (x, x.sum(1)), {"warm": Concept(edit=lambda days: days + 1)})
    assert result.to_frame()[["layer", "status"]].values.tolist() == [["lstm", "constant gradient"]]
    assert "in standard deviations" in repr(result)
    expected = (model(x + 1) - model(x)).mean() / model(x).std()
    assert result.to_frame("reliance")["reliance"].item() == pytest.approx(expected.item(), rel=1e-3)


@pytest.mark.parametrize("window", [None, 8, 4])
def test_a_residual_unet_with_no_loss_in_its_step_and_sliding_windows(window):
    monai = pytest.importorskip("monai")

    def step(module, batch):
        if window is None:
            return module.net(batch[0])
        return monai.inferers.sliding_window_inference(batch[0], window, 4 if window == 8 else 1, module.net)

    model, named = Stepper(step), {"brighter": Concept(edit=lambda images: images + 0.5)}
    model.net = monai.networks.nets.UNet(2, 1, 3, (4, 8), (2,), num_res_units=2)
    data = DataLoader(list(zip(*scans(), strict=True)), 1)
    expected = tcav(model, data, named, forward=lambda module, batch: module.net(batch[0]))
    assert expected.provenance["output"]["task"] == "segmentation"
    if window == 4:  # The first window must not pass for the whole image at a lower resolution.
        with pytest.raises(TCAVError, match=r"sliding windows.*forward="):
            tcav(model, data, named)
    else:
        assert_same(tcav(model, data, named), expected, "reliance")


@pytest.mark.parametrize("seed", range(4))
def test_a_trained_resnets_sound_gradients_are_accepted(seed, real_data):
    timm = pytest.importorskip("timm")
    model, images = timm.create_model("resnet18.a1_in1k", pretrained=True), torch.zeros(8, 3, 64, 64)
    images[..., 16:48, 16:48] = torch.rand(8, 1, 32, 32, generator=torch.Generator().manual_seed(seed))
    assert tcav(model, (images, torch.arange(8)), {"c": images + 0.2}, draws=1).to_frame()["effect"].notna().all()
