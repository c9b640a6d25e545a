"""The recipes in docs/models.md, on the real libraries' classes, against figures worked out directly."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_tcav import Concept, tcav

TOKENS = [5, 9]


def recipe(name):
    names = {"torch": torch, "TOKENS": TOKENS}
    for snippet in re.findall(
        r"```py\n(.*?)```", (Path(__file__).parents[1] / "docs/models.md").read_text("utf-8"), re.S
    ):
        exec(snippet, names)
    return names[name]


def test_detection():
    from torchvision.models._utils import IntermediateLayerGetter
    from torchvision.models.detection import RetinaNet
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    layers = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.Tanh(), nn.Conv2d(8, 8, 3, 2), nn.Tanh())
    backbone = IntermediateLayerGetter(layers, {"3": "features"})
    backbone.out_channels = 8
    detector = RetinaNet(backbone, 3, 32, 32, anchor_generator=AnchorGenerator(((8,),), ((1.0,),))).eval()
    for parameter in detector.head.parameters():
        nn.init.normal_(parameter, std=0.15)
    images, marked = torch.rand(60, 3, 32, 32), torch.rand(30, 3, 32, 32) ** 0.5
    labels = [torch.tensor([1, 2, 2][: 1 + index % 3]) for index in range(60)]
    items = [
        (image, {"boxes": torch.rand(len(own), 4), "labels": own}) for image, own in zip(images, labels, strict=True)
    ]
    data = DataLoader(items, 8, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))
    forward = recipe("highest_logits")
    result = tcav(detector, data, {"bright": marked}, forward=forward, layers=["backbone.1"], random=images[:30])
    rows = result.to_frame().set_index("target")
    assert rows["n"].to_dict() == {1: 60, 2: 40}

    seen = []
    backbone["1"].register_forward_hook(lambda _module, _inputs, output: seen.append(output))
    logits = forward(detector, tuple(zip(*items, strict=True)))["logits"]
    (gradients,) = torch.autograd.grad(logits[:, 1].sum(), seen)
    along = gradients.flatten(1) @ torch.as_tensor(result.cav("bright", "backbone.1")).flatten()
    assert rows["sensitivity"][1] == pytest.approx(along.mean().item(), rel=1e-3)


def test_a_causal_language_model():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=40, n_positions=16, n_embd=16, n_layer=3, n_head=2, initializer_range=0.3
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    prompts = [torch.randint(2, 40, (4 + index % 6,)) for index in range(80)]

    def collate(items):
        ids = nn.utils.rnn.pad_sequence(items, batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids != 0).long()}

    def greet(ids):
        return torch.cat([torch.ones_like(ids[..., :1]), ids[..., 1:]], dim=-1)

    concepts = {"examples": [greet(prompt) for prompt in prompts[:30]], "edit": Concept(edit=greet)}
    data = DataLoader(prompts, 16, collate_fn=collate)
    result = tcav(model, data, concepts, forward=recipe("next_token"), targets={"yes": 0, "no": 1})
    assert set(result.to_frame()["n"]) == {80}

    def one_by_one(change):
        return torch.stack([model(change(ids)[None]).logits[0, -1].log_softmax(0)[TOKENS].detach() for ids in prompts])

    before, after = one_by_one(lambda ids: ids), one_by_one(greet)
    expected = (after - before).mean(0) / before.std(0)
    reliance = result.to_frame("reliance").query("concept == 'edit'")["reliance"]
    assert reliance.tolist() == pytest.approx(expected.tolist(), abs=1e-3)
