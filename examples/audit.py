"""A worked audit, from the first score to the intervention.

Handwritten digits stand in for scans, and "has a closed loop" (0, 6, 8, 9) for the diagnosis. Three things
are planted. Most positive cases carry an annotation mark. Most were taken on scanner B, whose background is
brighter. And all examples of "underline", which means nothing, were collected on scanner B.
"""

import argparse

import torch
from digits import DigitNet, digits, stamped, train, underlined
from torch import Tensor

from lightning_tcav import Concept, TCAVResult, tcav, write_report
from lightning_tcav.plots import plot_extremes

LOOPS = torch.tensor([0, 6, 8, 9])


def scanned(images: Tensor, on_b: Tensor) -> Tensor:
    return images + 0.25 * on_b.view(-1, 1, 1, 1) + 0.05 * torch.randn_like(images)


def clinic(images: Tensor, digit: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Images, diagnoses and scanners, as the clinic recorded them."""
    positive, luck = torch.isin(digit, LOOPS), torch.rand(3, len(images))
    on_b = luck[0] < torch.where(positive, 0.85, 0.15)
    images = underlined(stamped(images, luck[1] < torch.where(positive, 0.7, 0.02)), luck[2] < 0.1)
    return scanned(images, on_b), positive.long(), on_b


def main() -> TCAVResult:
    torch.manual_seed(0)
    data = digits()
    model = train(DigitNet(classes=2), *clinic(*data["train"])[:2], epochs=8)

    spare, digit = data["spare"]

    def some(count: int, among: Tensor | None = None) -> Tensor:
        images = spare if among is None else spare[among]
        return images[torch.randperm(len(images))[:count]]

    def on_either(images: Tensor) -> Tensor:
        return scanned(images, torch.arange(len(images)) % 2)

    on_b = torch.ones(60)
    concepts = {
        "loop": on_either(some(60, torch.isin(digit, LOOPS))),
        "mark": on_either(stamped(some(60))),
        "scanner": scanned(some(60), on_b),
        "underline": Concept(scanned(underlined(some(60)), on_b), nuisance="scanner"),
    }
    return tcav(
        model,
        clinic(*data["val"]),
        concepts,
        random=on_either(spare),
        layers=["block2"],
        targets={"positive": 1},
        subgroups=lambda batch: ["scanner B" if b else "scanner A" for b in batch[2]],
        audit=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", default="audit.html")
    parser.add_argument("--figure", default="audit.png")
    args = parser.parse_args()
    result = main()
    print(result)
    shown = {
        "scores": ["concept", "score", "effect", "significant"],
        "cosines": ["concept", "other", "cosine"],
        "subgroups": ["concept", "subgroup", "n", "score", "effect"],
        "interventions": [
            "concept",
            "removal_output",
            "removal_output_random",
            "removal_flipped",
            "removal_flipped_random",
        ],
    }
    for name, columns in shown.items():
        print(f"\n{result.to_frame(name)[columns].round(2).to_string(index=False)}")
    plot_extremes(result, "mark", "block2").savefig(args.figure)
    write_report(result, args.report)
