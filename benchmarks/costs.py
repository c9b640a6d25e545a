"""Speed and memory beyond the reference job. Each part compares things that it runs itself, one after another."""

import argparse
import contextlib
import gc
import io
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import psutil
import torch
from jobs import DEVICE, LAYERS, Classifier, Job, floor, make_job, reference_job, seconds, timed_fit
from planted import ARCHITECTURES, digits
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from lightning_tcav import TCAVCallback, compare, plots, tcav, tcav_checkpoints, write_report
from lightning_tcav.engine import memory
from lightning_tcav.engine.offline import prepare
from lightning_tcav.engine.options import Options
from lightning_tcav.reporting import canvas


def tabular(concepts: int = 3, scored: int = 5000, classes: int = 4) -> Job:
    net = nn.Sequential(nn.Linear(30, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, classes))
    return make_job(net, (30,), concepts, 500, scored, classes)


def models() -> None:
    """`tcav()` with default layers and statistics, against the plain loop."""
    import torchvision.models as vision
    import transformers

    def text() -> Job:
        class Logits(transformers.DistilBertForSequenceClassification):
            def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
                return super().forward(input_ids).logits

        job = make_job(Logits(transformers.DistilBertConfig()), (32,), 3, 500, 200, 2)
        for examples in (*job.concepts.values(), job.pool, job.inputs):
            examples.data = torch.randint(1, 30_000, examples.shape)
        return job

    def vit() -> Job:
        nn.init.normal_((net := vision.vit_b_16()).heads.head.weight)
        return make_job(net, (3, 224, 224), 1, 50, 40, 4)

    jobs = {
        "tabular MLP, 5,000 scored": tabular,
        "tabular MLP, 500,000 scored": lambda: tabular(scored=500_000),
        "ResNet-50, 150 reference, 60 scored": lambda: make_job(vision.resnet50(), (3, 224, 224), 1, 100, 60, 4),
        "ViT-B/16, 100 reference, 40 scored": vit,
        "DistilBERT, 32 tokens": text,
        "ResNet-18 at 64 px, 50 concepts, 1,000 classes": lambda: make_job(
            vision.resnet18(), (3, 64, 64), 50, 500, 5000, 1000
        ),
    }
    for name, build in jobs.items():
        job, found = build(), []
        job.model.to(DEVICE)
        size = 1024 if "tabular" in name else 50
        data = list(zip(job.inputs.split(size), job.labels.split(size), strict=True))
        ours = seconds(lambda: found.append(tcav(job.model, data, job.concepts, random=job.pool, progress=False)))
        plain = seconds(lambda: floor(job, found[0].provenance["layers"], size))
        print(f"{name}: {ours:.2f} s, {ours / plain:.2f}x the floor of {plain:.3f} s", flush=True)


def fitting() -> None:
    """Fitting CAVs for 3 concepts and their random baseline at 100,352 features, against SGD as Captum calls it."""
    from captum.concept._utils.classifier import DefaultClassifier
    from sklearn.linear_model import SGDClassifier

    from lightning_tcav.stats.activations import ActivationMatrix
    from lightning_tcav.stats.cavs import ConceptDesign, fit_layers
    from lightning_tcav.stats.resampling import plan_contrast, plan_random_concepts

    activations = (torch.randn(650, 64) @ torch.randn(64, 100_352) / 8 + torch.randn(650, 100_352)).relu()
    pool, concepts = range(500), [range(start, start + 50) for start in (500, 550, 600)]
    for rows in concepts:
        activations[rows.start : rows.stop] += 0.3 * torch.randn(100_352)
    pair = [(activations[450:550], torch.arange(100) // 50)]
    for estimator, loss in (("svm", "hinge"), ("logistic", "log_loss")):
        theirs = DefaultClassifier()
        theirs.lm.construct_kwargs["loss"] = loss
        each = statistics.median(seconds(lambda: theirs.train_and_eval(pair)) for _ in range(5))
        bare = seconds(lambda: SGDClassifier(loss, alpha=0.01).fit(pair[0][0][17:84], pair[0][1][17:84]))
        for draws in (10, 50, 500):
            baseline = plan_random_concepts(pool, 50, draws, 0)
            questions = [
                ConceptDesign("c", plan_contrast("c", [rows, pool], range(550), draws, 0), baseline)
                for rows in concepts
            ]
            copy = activations.clone()
            ours = seconds(
                lambda: fit_layers({"": ActivationMatrix(copy, [pool, *concepts], pool)}, questions, estimator)
            )
            fits = sum(len(question.contrast.fits.weights) for question in questions) + draws
            print(
                f"{estimator}, {draws} draws: {ours:.2f} s for {fits} fits. Captum's SGD takes {each:.2f} s each "
                f"({bare:.2f} s bare): {4 * draws * each / ours:.0f}x for the draws alone, "
                f"{fits * each / ours:.0f}x for all."
            )


class Repeated(Dataset):
    """`size` examples that take the memory of a few."""

    def __init__(self, size: int, shape: tuple[int, ...], classes: int) -> None:
        self.size, self.classes, self.images = size, classes, torch.randn(997, *shape)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.images[index % 997], index % self.classes


def epoch() -> None:
    """Added to an epoch of ResNet-18: 50,000 training examples at 224 px on a GPU, 20,000 at 32 px on the CPU."""
    from torchvision.models import resnet18

    size, shape = (50_000, (3, 224, 224)) if DEVICE.type == "cuda" else (20_000, (3, 32, 32))
    concepts = {name: torch.randn(50, *shape) + 0.5 for name in "abc"}
    train, val = (DataLoader(Repeated(count, shape, 10), 128) for count in (size, size // 10))
    plain = timed_fit(Classifier(resnet18(num_classes=10)), train, val, [], ".", max_epochs=1)
    print(f"an epoch takes {plain.epochs[0]:.1f} s, of which validation {plain.validations[0]:.2f} s")
    for options in ({}, {"max_per_class": 50}):
        # The callback does nothing during training, so only the validations are timed again.
        module, callbacks = Classifier(resnet18(num_classes=10)), [TCAVCallback(concepts, **options)]
        watch = timed_fit(module, train, val, callbacks, ".", limit_train_batches=1, max_epochs=4)
        added = statistics.median(watch.validations[1:]) - plain.validations[0]
        print(f"TCAVCallback({options}) adds {added:.2f} s, {added / plain.epochs[0]:.1%}")


def quickstart() -> None:
    """The quick start with and without the callback, figures included."""
    import quickstart

    with contextlib.redirect_stdout(io.StringIO()):
        runs = [[seconds(lambda: quickstart.main(watch=watch)) for watch in (False, True)] for _ in range(4)]
    plain, watched = (statistics.median(column) for column in zip(*runs[1:], strict=True))
    print(f"training takes {plain:.2f} s, and the callback adds {(watched - plain) / plain:.2f} times that")


def ranks() -> None:
    """The reference job's second validation on two ranks against one, with a core each."""
    times = [float(_child("_ranks", str(count), OMP_NUM_THREADS="1")) for count in (1, 2)]
    print(f"one rank {times[0]:.1f} s, two {times[1]:.1f} s: {times[0] / times[1]:.2f}x")


def _ranks(count: str) -> None:
    job = reference_job()
    callback = TCAVCallback(job.concepts, random=job.pool, layers=[f"net.{layer}" for layer in LAYERS], draws=10)
    train, strategy = DataLoader(TensorDataset(job.inputs[:4], job.labels[:4]), 2), "ddp" if int(count) > 1 else "auto"
    watch = timed_fit(
        Classifier(job.model.train(), False),
        train,
        job.loader(),
        [callback],
        ".",
        devices=int(count),
        strategy=strategy,
    )
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(watch.validations[-1])


def scaling() -> None:
    """Ten times the validation data, each in a process of its own."""
    (time, peak), (time10, peak10) = (map(float, _child("_scaling", str(size)).split()) for size in (20_000, 200_000))
    print(
        f"{time:.1f} s and {peak:.2f} GiB, then {time10 / time:.1f}x the time and {peak10 / peak:.2f}x the peak memory"
    )


def _scaling(size: str) -> None:
    data, concepts = DataLoader(Repeated(int(size), (1, 24, 24), 10), 256), {"c": torch.randn(50, 1, 24, 24) + 0.5}
    print(seconds(lambda: tcav(digits.DigitNet().to(DEVICE), data, concepts, progress=False)), _peak())


def large() -> None:
    """ResNet-50's layer1 with 5,000 concept and pool examples."""
    from torchvision.models import resnet50

    images = torch.randn(500, 3, 224, 224)
    concepts = {f"concept {i}": images[8 * i : 8 * i + 90] for i in range(50)}
    options = Options(concepts=concepts, random=images, layers=["layer1"])
    prepared = prepare(resnet50().to(DEVICE), DataLoader(TensorDataset(images[:64], torch.arange(64) % 4), 32), options)
    time = seconds(prepared.score)
    plan = prepared.plan
    needed = memory.Job.of(plan, 64).needed_bytes
    total = torch.cuda.mem_get_info()[1] if DEVICE.type == "cuda" else psutil.virtual_memory().total
    print(f"{time:.0f} s; formula {needed / 2**30:.1f} GiB, peak {_peak():.1f} of {total / 2**30:.1f} GiB")


def growth() -> None:
    """Resident memory over 200 epochs, with TensorBoard on."""
    import pytorch_lightning as pl

    sizes = {}

    class Gauge(pl.Callback):
        def on_train_epoch_end(self, trainer: pl.Trainer, module: nn.Module) -> None:
            if trainer.current_epoch % 50 == 49:
                gc.collect()
                sizes[trainer.current_epoch + 1] = round(psutil.Process().memory_info().rss / 2**20)

    job = make_job(ARCHITECTURES["CNN"](), (1, 24, 24), 3, 500, 200, 10)
    callback = TCAVCallback(job.concepts, random=job.pool)
    timed_fit(Classifier(job.model.train()), job.loader(), job.loader(), [callback, Gauge()], ".", max_epochs=200)
    tables = sum(table.memory_usage(deep=True).sum() for result in callback.history for table in result.tables.values())
    state = sum(map(len, callback.state_dict()["history"]))
    print(f"MiB by epoch: {sizes}; tables {tables / 2**20:.1f} MiB; checkpoint state {state / 2**20:.2f} MiB")


def fronts() -> None:
    """Everything downstream of a result, on a small table and on 50 concepts by 1,000 classes."""
    for job in (tabular(), tabular(50, 5000, 1000)):
        data, found = job.loader(1024), []
        timings = {"tcav()": seconds(lambda: found.append(tcav(job.model, data, job.concepts, progress=False)))}
        (result,), paths = found, [f"{step}.pt" for step in range(3)]
        for path in paths:
            torch.save(job.model.state_dict(), path)
        command = [sys.executable, "-m", "lightning_tcav"]
        work = {
            "sweep of 3": lambda: tcav_checkpoints(job.model, paths, data, job.concepts, progress=False),
            "save": lambda: result.save("r.json"),
            "load": lambda: result.load("r.json"),
            "compare": lambda: compare(result, result),
            "heat map": lambda: canvas.pixels(plots.plot_heatmap(result)),
            "report": lambda: write_report(result, "r.html"),
            "--help": lambda: subprocess.check_output([*command, "--help"]),
            "compare command": lambda: subprocess.check_output([*command, "compare", "r.json", "r.json"]),
        }
        timings |= {name: seconds(run) for name, run in work.items()}
        print(f"{len(result.to_frame()):,} rows:", ", ".join(f"{name} {time:.2f} s" for name, time in timings.items()))


def _peak() -> float:
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _child(*arguments: str, **variables: str) -> str:
    command = [sys.executable, str(SCRIPT), *arguments]
    return subprocess.check_output(command, env=os.environ | variables, text=True).splitlines()[-1]


SCRIPT = Path(__file__).resolve()
PARTS = (models, fitting, epoch, quickstart, ranks, scaling, large, growth, fronts)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", help=", ".join(part.__name__ for part in PARTS))
    parser.add_argument("arguments", nargs="*", help=argparse.SUPPRESS)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        globals()[args.part](*args.arguments)
