"""Kim et al.'s caption experiment (section 4.3): does the tag's effect follow how much the model needs tags?

Each digit's class is written into its margin as a tag, which is replaced by a random one with some
probability. The ground truth is how far accuracy falls when the tags are taken away.
"""

import argparse

import pandas as pd
import torch
from digits import DigitNet, digits, train
from matplotlib.figure import Figure
from torch import Tensor

from lightning_tcav import tcav


def tagged(images: Tensor, tags: Tensor) -> Tensor:
    """Tag k is a block at the k-th of ten places along the top and bottom margins."""
    images = images.clone()
    for tag in range(10):
        top, left = 20 * (tag // 5), 2 + 4 * (tag % 5)
        images[tags == tag, :, top : top + 4, left : left + 4] = 1
    return images


def noisy_tags(labels: Tensor, noise: float) -> Tensor:
    return labels.where(torch.rand(len(labels)) >= noise, torch.randint(10, labels.shape))


def main(noises: tuple[float, ...] = (0, 0.1, 0.3, 0.6, 0.8, 1), epochs: int = 10) -> pd.DataFrame:
    torch.manual_seed(0)
    data = digits()
    (images, labels), (val_images, val_labels), (spare, _) = data["train"], data["val"], data["spare"]
    concepts = {f"tag {k}": tagged(spare[torch.randperm(len(spare))[:40]], torch.full((40,), k)) for k in range(10)}
    rows = []
    for noise in noises:
        model = train(DigitNet(), tagged(images, noisy_tags(labels, noise)), labels, epochs)
        shown = tagged(val_images, noisy_tags(val_labels, noise))
        with_tags, without = ((model(x).argmax(1) == val_labels).float().mean().item() for x in (shown, val_images))
        # In this pool tags say nothing about the digit, so a concept differs from it by its tag alone.
        pool = tagged(spare, noisy_tags(data["spare"][1], 1))
        table = tcav(model, (shown, val_labels), concepts, random=pool, layers=["block2"]).to_frame()
        own = table[table["concept"] == "tag " + table["target"].astype(str)]
        rows.append(
            {"noise": noise, "accuracy lost": with_tags - without, **own[["effect", "score", "significant"]].mean()}
        )
    return pd.DataFrame(rows)


def draw(table: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    titles = {"accuracy lost": "Accuracy lost without tags", "effect": "Effect of a class's tag", "score": "Its score"}
    for ax, (column, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        ax.plot(table["noise"], table[column], marker="o")
        ax.set(title=title, xlabel="share of tags replaced at random")
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figure", default="captions.png")
    args = parser.parse_args()
    table = main()
    print(table.round(2).to_string(index=False))
    draw(table).savefig(args.figure)
