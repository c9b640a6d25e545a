"""Does a pretrained ResNet-18 see zebras by their stripes?

The data folder holds `zebra/` and `random/` photos, and `concepts/` with `striped/`, `dotted/` and
`zigzagged/` textures, such as those of the Describable Textures Dataset.
"""

import argparse
from pathlib import Path

import timm
from PIL import Image
from torch.utils.data import DataLoader

from lightning_tcav import Concept, TCAVResult, tcav
from lightning_tcav.plots import plot_depth

ZEBRA = 340
TEXTURES = ("striped", "dotted", "zigzagged")


def main(folder: Path) -> TCAVResult:
    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model.pretrained_cfg))
    files = sorted((folder / "zebra").glob("[!.]*.[jJ][pP]*[gG]"))
    zebras = [(transform(Image.open(file).convert("RGB")), ZEBRA) for file in files]

    concepts: dict[str, object] = {name: folder / "concepts" / name for name in TEXTURES}
    for name in TEXTURES:  # All three are textures. Setting each against the others cancels that.
        concepts[f"{name}, relative"] = Concept(
            concepts[name], negatives=[other for other in TEXTURES if other != name]
        )
    return tcav(
        model,
        DataLoader(zebras, batch_size=25),
        concepts,
        random=folder / "random",
        transform=transform,
        layers=["layer1", "layer2", "layer3", "layer4"],
        targets={"zebra": ZEBRA},
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--figure", default="zebra.png")
    args = parser.parse_args()
    result = main(args.folder)
    print(result, end="\n\n")
    print(result.to_frame()[["concept", "layer", "score", "effect", "significant"]].round(2).to_string(index=False))
    plot_depth(result).savefig(args.figure)
