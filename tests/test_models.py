"""Real libraries' classes, checked against finite differences that share no code with the package."""

import numpy as np
import pytest
import torch
from helpers import Known, Module, assert_same, concepts, loader, mlp, shifted, table, trainer
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_tcav import TCAVCallback, TCAVError, tcav


def finite_difference(model, layer, call, shift, step=1e-6):
    """The derivative of `call()` as `shift(output, size)` is applied to the layer's output."""
    sides = []
    for size in (step, -step):
        with model.get_submodule(layer).register_forward_hook(lambda _, __, out, size=size: shift(out, size)):
            sides.append(call().detach())
    return (sides[0] - sides[1]) / (2 * step)


def assert_derivatives(result, layer, derivatives, labels):
    rows = result.to_frame("examples").query("layer == @layer")
    expected = derivatives[torch.arange(len(labels)), labels]
    assert expected.abs().max() > 0
    np.testing.assert_allclose(rows["sensitivity"], expected, rtol=2e-3, atol=2e-3 * float(expected.abs().mean()))


def vision(name):
    if name == "conv3d":
        stages = [nn.Conv3d(3, 4, 3), nn.ReLU(inplace=True), nn.Conv3d(4, 4, 3, 2), nn.GELU(), nn.Conv3d(4, 4, 2)]
        return nn.Sequential(*stages, nn.GELU(), nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(4, 2))
    if name.startswith("timm"):
        small = {"img_size": 32, "patch_size": 8, "depth": 4, "embed_dim": 24} if "vit" in name else {}
        return pytest.importorskip("timm").create_model(name[5:], num_classes=2, **small)
    models = pytest.importorskip("torchvision").models
    if name == "vit":
        model = models.VisionTransformer(32, 8, 3, 2, 16, 32, num_classes=2)
        nn.init.normal_(model.heads.head.weight)
        return model
    return models.resnet18(num_classes=2)


@pytest.mark.parametrize(
    ("name", "layers", "pooling"),
    [
        ("resnet18", ["layer1", "layer2", "layer3"], "flatten"),
        ("resnet18", ["layer1", "layer2", "layer3"], "spatial_mean"),
        ("timm/resnet10t", ["layer1", "layer2", "layer3"], "auto"),
        ("timm/vit_tiny_patch16_224", ["blocks.0", "blocks.1", "blocks.2"], "first_token"),
        ("vit", [f"encoder.layers.encoder_layer_{i}" for i in range(3)], "token_mean"),
        ("conv3d", ["1", "3", "4"], "spatial_mean"),
    ],
)
def test_vision_models(name, layers, pooling):
    model, shape = vision(name).double().eval(), (3, 8, 8, 8) if name == "conv3d" else (3, 32, 32)
    x, y = torch.randn(8, *shape).double(), torch.arange(8) % 2
    result = tcav(model, (x, y), {"c": torch.randn(6, *shape) + 1}, pooling=pooling, audit="examples")
    assert result.provenance["layers"] == layers
    for layer in layers:

        def shift(out, size, cav=result.cav("c", layer)):  # noqa: B008
            if pooling == "first_token":
                return torch.cat([out[:, :1] + size * cav, out[:, 1:]], 1)
            shapes = {"spatial_mean": (-1, *[1] * (out.ndim - 2)), "token_mean": (-1,)}
            return out + size * cav.view(shapes.get(pooling, out.shape[1:]))

        assert_derivatives(result, layer, finite_difference(model, layer, lambda: model(x), shift), y)


def sentences(count, low=1, seed=0):
    rng = np.random.default_rng(seed)
    return [torch.tensor(rng.integers(low, 30, rng.integers(3, 9))) for _ in range(count)]


def pad_dicts(items, extra=0, side="right"):
    def pad(key):
        padded = pad_sequence([item[key] for item in items], batch_first=True, padding_side=side)
        return nn.functional.pad(padded, (0, extra))

    return {key: pad(key) for key in ("input_ids", "attention_mask")} | {
        "labels": torch.tensor([i["labels"] for i in items])
    }


@pytest.mark.parametrize("pooling", ["auto", "first_token"])
@pytest.mark.parametrize("family", ["DistilBert", "Bert"])
def test_hugging_face_classifiers_do_not_depend_on_padding(family, pooling):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
        "intermediate_size": 16,
        "hidden_dim": 16,
    }
    config = getattr(transformers, f"{family}Config")(
        vocab_size=30, id2label={0: "bad", 1: "good"}, initializer_range=0.3, **sizes
    )
    model = getattr(transformers, f"{family}ForSequenceClassification")(config).double().eval()
    items = [
        {"input_ids": s, "attention_mask": torch.ones_like(s), "labels": i % 2} for i, s in enumerate(sentences(20))
    ]
    concept = {"c": [{"input_ids": s, "attention_mask": torch.ones_like(s)} for s in sentences(8, 20, 1)]}
    results = [
        tcav(model, DataLoader(items, size, collate_fn=collate), concept, pooling=pooling, audit="examples")
        for size, collate in ((1, pad_dicts), (7, lambda batch: pad_dicts(batch, extra=5)))
    ]
    assert_same(*results)
    assert results[0].provenance["validation"]["sums"] == pytest.approx(
        results[1].provenance["validation"]["sums"], abs=1e-4
    )
    assert results[0].to_frame()["target"][:2].tolist() == ["bad", "good"]
    layers = results[0].provenance["layers"]
    assert [layer.split(".", 2)[2] for layer in layers] == ["layer.0", "layer.1", "layer.2"]

    batch, cav = pad_dicts(items), results[0].cav("c", layers[1])
    where = batch["attention_mask"] if pooling == "auto" else torch.arange(8) == 0

    def shift(out, size):
        step = size * cav * where[..., None]
        return (out[0] + step, *out[1:]) if isinstance(out, tuple) else out + step

    assert_derivatives(
        results[1],
        layers[1],
        finite_difference(model, layers[1], lambda: model(**batch).logits, shift),
        batch["labels"],
    )
    with pytest.raises(TCAVError, match="has no 'attention_mask'"):
        tcav(model, DataLoader(items, 4, collate_fn=pad_dicts), {"c": sentences(8)})


class Encoder(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.batch_first, self.embed = batch_first, nn.Embedding(30, 8, padding_idx=0)
        block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)
        self.encoder, self.head = nn.TransformerEncoder(block, 3, enable_nested_tensor=batch_first), nn.Linear(8, 2)

    def forward(self, ids):
        tokens = self.embed(ids if self.batch_first else ids.T)
        out = self.encoder(tokens, src_key_padding_mask=ids == 0)
        return self.head(out[:, 0] if self.batch_first else out[0])


def text_loader(size, batch_first=True, side="right"):
    def collate(items):
        ids = pad_sequence([ids for ids, _ in items], batch_first=batch_first, padding_side=side)
        return ids, torch.tensor([label for _, label in items])

    return DataLoader([(ids, i % 2) for i, ids in enumerate(sentences(24))], size, collate_fn=collate)


def test_transformer_encoders_agree_in_both_axis_orders():
    first, second, concept = Encoder(True), Encoder(False), {"c": sentences(8, 20, 1)}
    second.load_state_dict(first.state_dict())
    expected = tcav(first, text_loader(1), concept)
    assert expected.provenance["pooling"] == {f"encoder.layers.{i}": "token_mean" for i in range(2)}
    assert_same(expected, tcav(first, text_loader(8), concept))
    assert_same(expected, tcav(second, text_loader(8), concept))
    sequence_first = tcav(second, text_loader(5, batch_first=False), concept, forward=lambda m, b: m(b[0].T))
    assert_same(expected, sequence_first)
    with pytest.raises(TCAVError, match="never called"):
        tcav(first, text_loader(8), concept, layers=["encoder.layers.0.self_attn.out_proj"])
    with pytest.raises(TCAVError, match=r"values per example.*token_mean"):
        tcav(first, text_loader(1), concept, pooling="flatten")


class Recurrent(nn.Module):
    def __init__(self, kind, packed):
        super().__init__()
        self.packed, self.embed = packed, nn.Embedding(30, 6, padding_idx=0)
        self.rnn, self.head = kind(6, 5, batch_first=True), nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 2))

    def forward(self, ids):
        lengths = (ids != 0).sum(1).cpu()
        if self.packed:
            state = self.rnn(pack_padded_sequence(self.embed(ids), lengths, True, enforce_sorted=False))[1]
            return self.head((state[0] if isinstance(state, tuple) else state)[-1])
        return self.head(self.rnn(self.embed(ids))[0][torch.arange(len(ids)), lengths - 1])


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_recurrent_models(kind):
    padded, packed, concept = Recurrent(kind, False), Recurrent(kind, True), {"c": sentences(8, 20, 1)}
    packed.load_state_dict(padded.state_dict())
    assert tcav(padded, text_loader(6), concept).provenance["layers"][:2] == ["embed", "rnn"]
    assert tcav(packed, text_loader(6), concept).provenance["layers"][:2] == ["embed", "rnn:1"]
    assert_same(*(tcav(m, text_loader(size), concept, layers=["embed"]) for m, size in ((padded, 1), (packed, 7))))
    with pytest.raises(TCAVError, match="'rnn:1'"):
        tcav(packed, text_loader(6), concept, layers=["rnn"])

    result = tcav(padded.double(), text_loader(6), concept, layers=["rnn"], audit="examples")
    ids, labels = next(iter(text_loader(24)))
    derivatives = finite_difference(
        padded, "rnn", lambda: padded(ids), lambda out, h: (out[0] + h * result.cav("c", "rnn"), out[1])
    )
    assert_derivatives(result, "rnn", derivatives, labels)


def test_packed_sequences_are_pooled_by_their_lengths():
    class Averaging(Recurrent):
        def forward(self, ids):
            tokens, real = self.embed(ids), ids != 0
            if self.packed:
                out = self.rnn(pack_padded_sequence(tokens, real.sum(1), True, enforce_sorted=False))[0]
                return self.head(nn.utils.rnn.pad_packed_sequence(out, True)[0].sum(1))
            return self.head((self.rnn(tokens)[0] * real[..., None]).sum(1))

    padded, packed = Averaging(nn.GRU, False), Averaging(nn.GRU, True)
    packed.load_state_dict(padded.state_dict())
    results = [
        tcav(m, text_loader(7), {"c": sentences(8, 20, 1)}, layers=["rnn"], audit=True) for m in (padded, packed)
    ]
    assert_same(*results)
    assert_same(*results, table="interventions")


def test_first_token_skips_left_padding():
    class Bag(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(30, 6, padding_idx=0), nn.Linear(6, 2)

        def forward(self, ids):
            return self.head(self.embed(ids).sin().sum(1))

    model, concept = Bag(), {"c": sentences(8, 20, 1)}
    assert_same(*(tcav(model, text_loader(6, side=side), concept, pooling="first_token") for side in ("left", "right")))


class Wrapped(nn.Module):
    """`mlp()`, run in an awkward way."""

    def __init__(self, how):
        super().__init__()
        self.how, self.net, self.cache = how, mlp(), None

    def forward(self, x):
        if self.how == "frozen":
            with torch.no_grad():
                x = self.net[:3](x)
            return self.net[3:](x)
        if self.how == "cached":
            self.cache = torch.ones(3) if self.cache is None else self.cache
            return self.net(x) * self.cache
        if self.how == "tuple":
            return self.net(x), None
        return checkpoint(self.net[1:], self.net[0](x), use_reentrant=self.how == "reentrant")


@pytest.mark.parametrize("how", ["frozen", "cached", "tuple", "reentrant", "checkpointed"])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_awkward_models_give_the_plain_models_table_in_inference_mode(how):
    callback = TCAVCallback(concepts(), layers=["net.net.1", "net.net.2"])
    module = Module(Wrapped(how))
    with torch.inference_mode():
        module(torch.zeros(2, 8))
    trainer(callback).validate(module, loader(), verbose=False)
    assert_same(callback.result, tcav(mlp(), loader(), concepts(), layers=["1", "2"]), ignore=["layer"])


def test_an_in_place_relu_after_the_layer():
    def net(inplace):
        model = mlp()
        model[1] = nn.ReLU(inplace)
        return model

    assert_same(*(tcav(net(inplace), table(), concepts(), layers=["0", "2"]) for inplace in (True, False)))


def test_compiled_models():
    expected, compiled = tcav(mlp(), table(), concepts()), torch.compile(mlp(), backend="eager")
    compiled(table()[0])
    assert_same(expected, tcav(compiled, table(), concepts()))
    callback = TCAVCallback(concepts(), layers=["net.1", "net.2"])
    trainer(callback).validate(torch.compile(Module(), backend="eager"), loader(), verbose=False)
    assert_same(expected, callback.result, ignore=["layer"])


def test_a_model_that_needs_the_plain_memory_layout():
    class Viewing(nn.Sequential):
        def forward(self, x):
            return self[2](self[1](self[0](x)).view(len(x), -1))

    layers = nn.Conv2d(3, 2, 8, 8), nn.Tanh(), nn.Linear(32, 2)
    data, concept = (torch.randn(20, 3, 32, 32), torch.arange(20) % 2), {"c": torch.randn(8, 3, 32, 32) + 1}
    plain = nn.Sequential(*layers[:2], nn.Flatten(), layers[2])
    assert_same(*(tcav(model, data, concept, layers=["0"]) for model in (plain, Viewing(*layers))))


def test_tiny_half_precision_gradients_keep_their_signs():
    def net():
        model = mlp()
        model[2].weight.data *= 3e-4
        model[4].weight.data *= 3e-4
        return model

    half, full = (tcav(model, table(), concepts(), layers=["0"]).to_frame() for model in (net().half(), net()))
    np.testing.assert_allclose(half["score"], full["score"], atol=0.03)


@pytest.mark.parametrize(
    ("model", "layers", "message"),
    [
        (nn.Sequential(nn.Linear(8, 8), relu := nn.ReLU(), nn.Linear(8, 3), relu), ["1"], "runs 2 times"),
        (nn.Sequential(nn.Linear(8, 3), nn.BatchNorm1d(3, track_running_stats=False)), ["0"], "mixes the examples"),
        (nn.Sequential(nn.Linear(8, 3)), None, "no default"),
        (nn.Sequential(nn.Linear(8, 8), nn.Unflatten(1, (2, 4))), ["0"], "one differentiable number"),
        (nn.Sequential(nn.Linear(9, 3)), ["0"], "Calling the model.*forward="),
        (mlp(2), None, "label is 2, but the model has 2 outputs"),
    ],
)
def test_what_would_be_wrong_is_refused(model, layers, message):
    with pytest.raises(TCAVError, match=message):
        tcav(model, table(), concepts(), layers=layers)


def slope(x, rows, feature):
    return pytest.approx(float((1 + 0.2 * x[rows, feature].cos()).mean()), rel=1e-4)


def along(feature, model, data, **options):
    """The table for a concept whose CAV is exactly one axis."""
    pool = table(30, 1)[0]
    return tcav(model, data, {"c": shifted(feature)}, random=pool, layers=["hidden"], **options).to_frame()


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_a_single_logit_is_class_one_and_its_negative_class_zero(shape):
    x = table()[0]
    frame = along(0, Known(torch.eye(1, 8)), (x, (x[:, 0] > 0).float().view(shape)))
    assert frame["score"].tolist() == [0, 1]
    assert [-frame["sensitivity"][0], frame["sensitivity"][1]] == [slope(x, x[:, 0] <= 0, 0), slope(x, x[:, 0] > 0, 0)]


def test_multi_label_examples_count_for_each_of_their_labels():
    x = table()[0]
    frame = along(1, Known(), (x, (x[:, :3] > 0).float()))
    assert frame["n"].tolist() == (x[:, :3] > 0).sum(0).tolist()
    assert frame["sensitivity"][1] == slope(x, x[:, 1] > 0, 1)


def test_regression_scores_every_example_for_every_output():
    x = table()[0]
    frame = along(2, Known(), (x, x[:, :3]), targets={"price": 2, "size": 0})
    assert frame[["target", "n"]].to_numpy().tolist() == [["price", 120], ["size", 120]]
    assert frame["sensitivity"][0] == slope(x, slice(None), 2)


def test_a_users_own_scalar():
    x, masks = table()[0], torch.ones(120, 4, 4)
    frame = along(0, Known(), (x, masks), forward=lambda m, b: {"logits": 2 * m(b[0])[:, 0], "labels": None})
    assert frame["sensitivity"][0] / 2 == slope(x, slice(None), 0)
    with pytest.raises(TCAVError, match="'labels': None"):
        along(0, Known(), (x, masks))
    with pytest.raises(TCAVError, match="Found no labels"):
        along(0, Known(), x)


def test_ignored_labels_are_left_out():
    x, y = table()
    assert along(0, Known(), (x, y.where(y > 0, -100)))["target"].tolist() == [1, 2]
