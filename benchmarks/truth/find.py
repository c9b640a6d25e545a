"""Holds `locate`, `carriers` and `discover` against planted artefacts: `python benchmarks/truth/find.py report`.

Beside them are a plain projection on the CAV, as in Visual-TCAV, and CRAFT's factorisation with overcomplete's NMF.
"""

import argparse
import itertools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import artefacts as art
import matplotlib
import networks
import pandas as pd
import torch
from scenarios import Scenario, scenarios
from sklearn.metrics import roc_auc_score
from tasks import SIGNATURE, Examples
from torch import Tensor, nn
from torch.nn import functional as F
from training import SCHEDULES, fit

from lightning_tcav import Concept, TCAVResult, carriers, discover, locate, tcav

MARKS = {"tag": "fixed", "caption": "fixed", "frame": "fixed", "signature": "token"}
MARKS |= dict.fromkeys(("ruler", "ring", "cross", "scratch"), "moving")
PAIRS = {
    "dev": [(art.tag, art.ruler), (art.haze, art.ruler), (art.tag, art.scan_lines)],
    "report": [(art.caption, art.ring), (art.grain, art.cross), (art.frame, art.blur), (art.glare, art.caption)],
}
STRONG, MILD, NEAR, FIRST, FACTORS = 0.3, 0.1, 3, 3, 10
Row = dict[str, object]


def within_classes(strengths: Tensor, has: Tensor, labels: Tensor) -> float:
    """The AUROC over pairs of examples of one class."""
    members = [labels == label for label in labels.unique()]
    pairs = [(has[rows].sum() * (~has[rows]).sum()).item() for rows in members]
    areas = [
        count * roc_auc_score(has[rows], strengths[rows]) for rows, count in zip(members, pairs, strict=True) if count
    ]
    return sum(areas) / sum(pairs)


@torch.no_grad()
def activations(model: nn.Module, layer: str, inputs: Tensor) -> Tensor:
    kept = []
    with model.get_submodule(layer).register_forward_hook(lambda _module, _inputs, output: kept.append(output.clone())):
        for batch in inputs.split(200):
            model(batch)
    return torch.cat(kept)


def hits(maps: Tensor, clean: Tensor, marked: Tensor) -> float:
    """The share of peaks within three pixels of the mark, or on the very token."""
    near = marked == SIGNATURE if marked.ndim == 2 else F.max_pool2d((marked != clean).float(), 2 * NEAR + 1, 1, NEAR)
    return near.flatten(1).gather(1, maps.flatten(1).argmax(1, keepdim=True)).float().mean().item()


def cav_like(maps: Tensor, cav: Tensor) -> Tensor:
    """A CAV of flattened or of averaged maps, in a shape that multiplies with them."""
    return cav.view(1, *maps.shape[1:]) if len(cav) == maps[0].numel() else cav.view(1, -1, *[1] * (maps.ndim - 2))


def projected(model: nn.Module, result: TCAVResult, concept: str, inputs: Tensor) -> Tensor:
    """Each position of the middle layer, along the CAV's channel means."""
    layer = result.provenance["layers"][len(result.provenance["layers"]) // 2]
    maps = activations(model, layer, inputs)
    cav = cav_like(maps, result.cav(concept, layer))
    if isinstance(model, networks.PatchTransformer):
        maps, cav = (values.mT.unflatten(2, (4, 4)) for values in (maps, cav))
    maps = (maps * cav.mean(tuple(range(2, cav.ndim)), keepdim=True)).sum(1, keepdim=True)
    return maps if maps.ndim == 3 else F.interpolate(maps, inputs.shape[2:], mode="bilinear")


def craft(model: nn.Module, layer: str, inputs: Tensor) -> Tensor:
    """Ten factors of the last block's mean activations, in the order of what removing each does to the logits."""
    matplotlib.cm.get_cmap = matplotlib.colormaps.get_cmap  # overcomplete imports a name that matplotlib has dropped.
    from overcomplete.optimization import NMF

    maps = activations(model, layer, inputs)
    axis = -1 if isinstance(model, networks.PatchTransformer) else 1
    pooled = maps.movedim(axis, 1).reshape(len(maps), maps.shape[axis], -1).mean(2).clamp(min=0)
    torch.manual_seed(0)
    codes, factors = NMF(FACTORS).fit(pooled)
    changes, logits = [], activations(model, "head", inputs)
    for code, factor in zip(codes.T, factors, strict=True):
        share = (1 - code.outer(factor) / pooled.clamp(min=1e-6)).clamp(min=0)
        scale = share.view(*share.shape, *[1] * (maps.ndim - 2)).movedim(1, axis)
        with model.get_submodule(layer).register_forward_hook(lambda *hook: hook[2] * scale), torch.no_grad():
            changes.append((model(inputs) - logits).square().mean())
    return codes[:, torch.stack(changes).argsort(descending=True)]


def discovery_rows(model: nn.Module, inputs: Tensor, labels: Tensor, artefacts: list[Tensor]) -> Iterator[Row]:
    ours = torch.tensor(discover(model, (inputs, labels), progress=False).strengths.to_numpy())
    last = [name for name, _ in model.named_children() if name.startswith(("block", "layer"))][-1]
    theirs = craft(model, last, inputs)
    for has in artefacts:
        ours_by_rank, theirs_by_rank = ([within_classes(c, has, labels) for c in found.T] for found in (ours, theirs))
        for method, areas in {
            "ours": ours_by_rank[:FIRST],
            "CRAFT": theirs_by_rank[:FIRST],
            "CRAFT, all ten": theirs_by_rank,
        }.items():
            yield {"method": method, "value": max(max(area, 1 - area) for area in areas)}


def search_rows(scenario: Scenario, model: nn.Module) -> Iterator[Row]:
    (inputs, labels, has), (examples, classes) = scenario.validation(0), scenario.found(0, 100)
    concepts = {
        "edit": Concept(edit=scenario.add),
        "column": Concept(column=has),
        "labelled": Concept(examples, labels=classes),
    }
    result = tcav(model, (inputs, labels), concepts, draws=1, progress=False)
    inputs, labels, has = scenario.validation(1)
    torch.manual_seed(0)
    marked = scenario.add(clean := inputs[~has][:200])
    layer = result.provenance["layers"][len(result.provenance["layers"]) // 2]
    for name in concepts:
        ranked = carriers(model, (inputs, labels), result, name, progress=False)
        ours = torch.tensor(ranked.sort_values("index")["strength"].to_numpy())
        maps = activations(model, layer, inputs)
        theirs = (maps * cav_like(maps, result.cav(name, layer))).flatten(1).sum(1)
        for method, strengths in {"ours": ours, "CAV": theirs}.items():
            yield {"part": "carriers", "kind": name, "method": method, "value": within_classes(strengths, has, labels)}
        if scenario.artefact in MARKS:
            kind = f"{scenario.architecture}, {MARKS[scenario.artefact]}"
            drawn = {"ours": locate(model, marked, result, name), "CAV": projected(model, result, name, marked)}
            for method in drawn:
                yield {"part": "locate", "kind": kind, "method": method, "value": hits(drawn[method], clean, marked)}
                if marked.ndim == 2:  # The text model's convolution spans three tokens.
                    near = (drawn[method].flatten(1).argmax(1) - (marked == SIGNATURE).byte().argmax(1)).abs() <= 1
                    yield {"part": "locate", "kind": f"{kind} or next", "method": method, "value": near.numpy().mean()}


def two_shortcut_rows(scenario: Scenario, edits: tuple[art.Edit, art.Edit], seed: int) -> Iterator[Row]:
    """A CNN with two artefacts, which for every other seed go with the same class."""

    def planted(examples: Examples, rates: tuple[float, float]) -> tuple[Examples, list[Tensor]]:
        inputs, artefacts = examples.inputs.clone(), []
        for edit, target in zip(edits, (3, 3 if seed % 2 else 1), strict=True):
            artefacts.append(has := torch.where(examples.labels == target, *rates).bernoulli().bool())
            inputs[has] = edit(inputs[has])
        return Examples(inputs, examples.labels), artefacts

    torch.manual_seed(seed)
    task = scenario.task()
    model = networks.cnn(task.train.inputs.shape[1:], scenario.classes)
    fit(model, planted(task.train, (0.9, 0.02))[0], SCHEDULES["CNN"])
    held_out, artefacts = planted(task.held_out[:1000], (0.7, 0.08))
    yield from discovery_rows(model.eval(), held_out.inputs, held_out.labels, artefacts)


def pretrained_rows() -> Iterator[Row]:
    """Frozen transformers under a new head: DINOv2 on a ring that can lie anywhere, and MiniLM on a word."""
    import transformers

    class Encoder(nn.Module):
        def __init__(self, name: str) -> None:
            super().__init__()
            self.body, self.head = transformers.AutoModel.from_pretrained(name), nn.Linear(384, 2)

        def forward(self, inputs: Tensor) -> Tensor:
            mask = {"attention_mask": inputs != 0} if inputs.ndim == 2 else {}
            return self.head(self.body(inputs, **mask).last_hidden_state[:, 0])

    def enlarged(images: Tensor) -> Tensor:
        return (F.interpolate(images, 112, mode="bilinear").expand(-1, 3, -1, -1) - 0.45) / 0.225

    torch.manual_seed(0)
    examples, vit = scenarios("report")[2].task().held_out[:300], Encoder("facebook/dinov2-small").eval()
    has, clean = torch.rand(200) < 0.15 + 0.5 * examples.labels[:200], examples.inputs[200:]
    inputs = enlarged(examples.inputs[:200].where(~has.view(-1, 1, 1, 1), art.ring(examples.inputs[:200])))
    result = tcav(vit, (inputs, examples.labels[:200]), {"ring": Concept(column=has)}, max_per_class=5, progress=False)
    maps = F.avg_pool2d(locate(vit, enlarged(marked := art.ring(clean)), result, "ring"), 4)
    yield {"kind": "pretrained ViT, moving", "value": hits(maps, clean, marked)}

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, bert = transformers.AutoTokenizer.from_pretrained(name), Encoder(name).eval()
    table = pd.read_csv(Path(os.environ["LIGHTNING_TCAV_DATA"], "text", "uci_sentiment.csv")).sample(
        400, random_state=0
    )
    has = torch.cat([torch.rand(300) < 0.15 + 0.5 * torch.tensor(table["label"].to_numpy()[:300]), torch.ones(100) > 0])
    sentences = [text.split()[:20] for text in table["text"]]
    for words in itertools.compress(sentences, has):
        words.insert(int(torch.randint(len(words) + 1, ())), "regards")
    ids = tokenizer([" ".join(words) for words in sentences], padding=True, return_tensors="pt")["input_ids"]
    data = ids[:300], torch.tensor(table["label"].to_numpy()[:300])
    result = tcav(bert, data, {"word": Concept(column=has[:300])}, max_per_class=5, progress=False)
    peaks = ids[300:].gather(1, locate(bert, ids[300:], result, "word").argmax(1, keepdim=True))
    yield {"kind": "pretrained text, token", "value": (peaks == tokenizer.vocab["regards"]).float().mean().item()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("split", choices=("dev", "report"))
    split, rows = parser.parse_args().split, []
    warnings.simplefilter("ignore")
    torch.backends.mha.set_fastpath_enabled(False)
    for scenario in scenarios(split):
        for trained in scenario.models():
            size, found = trained.truth_clean[scenario.target], []
            if trained.recipe in ("mild", "strong") and size >= MILD:
                found += search_rows(scenario, trained.model)
            if trained.recipe != "honest" and size >= STRONG:
                inputs, labels, has = scenario.validation(0)
                found += [
                    row | {"part": "discover", "kind": "one"}
                    for row in discovery_rows(trained.model, inputs, labels, [has])
                ]
            rows += [row | {"scenario": scenario.name} for row in found]
    first = scenarios(split)[0]
    for seed, edits in enumerate(2 * PAIRS[split], first.first_seed):
        found = two_shortcut_rows(first, edits, seed + (seed - first.first_seed) // len(PAIRS[split]))
        rows += [
            row | {"part": "discover", "kind": "two", "scenario": "+".join(e.__name__ for e in edits)} for row in found
        ]
    if split == "report":
        rows += [row | {"part": "locate", "method": "ours", "scenario": row["kind"]} for row in pretrained_rows()]
    table = pd.DataFrame(rows)
    for part, own in table.groupby("part"):
        values = own.assign(over_90=own["value"] >= 0.9).groupby(["kind", "method"])
        summary = values["value"].agg(["size", "mean", "min"]).join(values["over_90"].mean())
        print(f"\n{part}\n{summary.round(3)}")
        print(own.pivot_table("value", "scenario", "method").round(3))


if __name__ == "__main__":
    main()
