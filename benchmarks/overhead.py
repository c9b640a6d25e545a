"""What a user feels: a validation with the callback, in plain validations, and the extra peak memory.

`python benchmarks/overhead.py [JOB ...]`. Each job has a process of its own, in which it is trained without the
callback and then with it. Options are the defaults, TensorBoard is on, and there are 3 concepts of 50 and 10 classes.
"""

import argparse
import logging
import multiprocessing
import statistics
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from jobs import Classifier, Repeated, peak_gib, timed_fit
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset
from torchvision import models

from lightning_tcav import Concept, TCAVCallback

CLASSES = 10


def by_example(data: Repeated, size: int = 50) -> dict[str, Concept]:
    """Parts of one array, so that the examples themselves do not count as our memory."""
    return {name: Concept(data.inputs[start : start + size]) for start, name in enumerate("abc")}


def by_column(data: Repeated, count: int = 3) -> dict[str, Concept]:
    return {f"column {i}": Concept(column=torch.rand(len(data)) < 0.3) for i in range(count)}


def by_edit(_: Repeated) -> dict[str, Concept]:
    return {f"plus {step}": Concept(edit=partial(torch.add, other=step)) for step in (0.1, 0.2, 0.3)}


@dataclass(frozen=True)
class Case:
    network: Callable[[], nn.Module]
    shape: tuple[int, ...]
    size: int
    batch_size: int
    concepts: Callable[[Repeated], dict[str, Concept]] = by_example
    validations: int = 2  # The median is taken.
    vocabulary: int = 0


def vit() -> nn.Module:
    """ViT-Tiny on 96 px."""
    net = models.VisionTransformer(96, 16, 12, 3, 192, 768, num_classes=CLASSES)
    nn.init.normal_(net.heads.head.weight)
    return net


def bert() -> nn.Module:
    """BERT-Mini."""
    import transformers

    class Logits(transformers.BertForSequenceClassification):
        def forward(self, input_ids: Tensor) -> Tensor:
            return super().forward(input_ids).logits

    sizes = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
    return Logits(transformers.BertConfig(vocab_size=30_000, intermediate_size=1024, num_labels=CLASSES, **sizes))


def volume_net() -> nn.Module:
    blocks = [
        nn.Sequential(nn.Conv3d(a, b, 3, 2, 1), nn.BatchNorm3d(b), nn.ReLU())
        for a, b in ((1, 16), (16, 32), (32, 64), (64, 64))
    ]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(64, CLASSES))


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(30, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, CLASSES))


resnet18, resnet50 = (partial(build, num_classes=CLASSES) for build in (models.resnet18, models.resnet50))
CASES = {
    "resnet18": Case(resnet18, (3, 112, 112), 2000, 64),
    "resnet18-20000": Case(resnet18, (3, 112, 112), 20_000, 64, validations=1),
    "resnet50": Case(resnet50, (3, 224, 224), 500, 32, validations=1),
    "resnet50-1024px": Case(resnet50, (3, 1024, 1024), 20, 2, partial(by_example, size=10), validations=1),
    "volumes": Case(volume_net, (1, 128, 128, 128), 100, 2, validations=1),
    "1-column": Case(resnet18, (3, 64, 64), 2000, 64, partial(by_column, count=1)),
    "20-columns": Case(resnet18, (3, 64, 64), 2000, 64, partial(by_column, count=20)),
    "3-edits": Case(resnet18, (3, 64, 64), 2000, 64, by_edit),
    "vit": Case(vit, (3, 96, 96), 2000, 64, validations=1),
    "text": Case(bert, (48,), 2000, 64, validations=1, vocabulary=30_000),
    "table": Case(mlp, (30,), 5000, 256, validations=5),
}


def run(name: str) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.manual_seed(0)
    case = CASES[name]
    data = Repeated(case.size, case.shape, CLASSES, case.vocabulary)
    callback = TCAVCallback(case.concepts(data))
    train, val = DataLoader(Subset(data, range(2)), 2), DataLoader(data, case.batch_size)
    times, peaks = [], []
    for callbacks in ([], [callback]):
        with tempfile.TemporaryDirectory() as folder:
            settings = {"max_epochs": case.validations, "num_sanity_val_steps": 2}
            watch = timed_fit(Classifier(case.network()), train, val, callbacks, folder, **settings)
        times.append(statistics.median(watch.validations))
        peaks.append(peak_gib())
    assert not any(result.missing for result in callback.history)
    print(
        f"{name}: {times[1]:.2f} s against {times[0]:.2f} s, {times[1] / times[0]:.2f}x. "
        f"Peak memory {1024 * (peaks[1] - peaks[0]):+.0f} MiB.",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(CASES), help=", ".join(CASES))
    for job in parser.parse_args().jobs:
        process = multiprocessing.get_context("spawn").Process(target=run, args=(job,))
        process.start()
        process.join()
