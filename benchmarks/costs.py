"""Speed and memory beyond the reference job. Each part compares things that it runs itself, one after another."""

import argparse
import contextlib
import gc
import io
import os
import statistics
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import psutil
import pytorch_lightning as pl
import torch
from jobs import (
    AS_CAPTUM,
    DEVICE,
    LAYERS,
    Classifier,
    Job,
    Repeated,
    make_job,
    peak_gib,
    reference_job,
    seconds,
    timed_fit,
)
from planted import ARCHITECTURES, digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_tcav import (
    Concept,
    ConceptUnlearning,
    TCAVCallback,
    carriers,
    compare,
    discover,
    locate,
    plots,
    tcav,
    tcav_checkpoints,
    write_report,
)
from lightning_tcav.reporting import canvas


def tabular(concepts: int = 3, scored: int = 5000, classes: int = 4) -> Job:
    net = nn.Sequential(nn.Linear(30, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, classes))
    return make_job(net, (30,), concepts, 500, scored, classes)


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
    callback = TCAVCallback(
        job.concepts, random=job.pool, layers=[f"net.{layer}" for layer in LAYERS], draws=10, **AS_CAPTUM
    )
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
    print(seconds(lambda: tcav(digits.DigitNet().to(DEVICE), data, concepts, progress=False)), peak_gib())


def growth() -> None:
    """Resident memory over 200 epochs, with TensorBoard on."""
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


def loop() -> None:
    """Finding and unlearning, against a plain loop of forward passes and a plain epoch."""
    from torchvision import models

    jobs = {"digits": (digits.DigitNet, (1, 24, 24), 1000), "digits, many": (digits.DigitNet, (1, 24, 24), 50_000)}
    jobs["ResNet-18"] = (lambda: models.resnet18(num_classes=10), (3, 112, 112), 1000)
    for name, (build, shape, size) in jobs.items():
        model, data = build().to(DEVICE).eval(), DataLoader(Repeated(size, shape, 10), 64)
        result = tcav(model, data, {"c": data.dataset.inputs[:50] + 0.5}, progress=False)
        with torch.no_grad():
            plain = seconds(lambda: [model(inputs.to(DEVICE)) for inputs, _ in data])
        work = {
            "locate": lambda: locate(model, data, result, "c"),
            "carriers": lambda: carriers(model, data, result, "c", progress=False),
            "discover": lambda: discover(model, data, progress=False),
        }
        print(
            f"{name}: plain {plain:.2f} s;",
            ", ".join(f"{key} {seconds(run) / plain:.2f}x" for key, run in work.items()),
        )
        few = DataLoader(Repeated(min(size, 10_000), shape, 10), 64)
        ways = {"edit": Concept(edit=lambda x: x + 0.5), "column": Concept(column=lambda batch: batch[1] % 2)}

        def epoch(*callbacks: ConceptUnlearning) -> float:
            trainer = pl.Trainer(
                max_epochs=1,
                callbacks=list(callbacks),
                logger=False,
                enable_progress_bar=False,
                enable_checkpointing=False,
            )
            return seconds(lambda: trainer.fit(Classifier(build()), few))

        plain = min(epoch(), epoch())
        ratios = (f"{key} {epoch(ConceptUnlearning({key: concept})) / plain:.2f}x" for key, concept in ways.items())
        print(f"  an epoch {plain:.2f} s; unlearning by", ", ".join(ratios))


def _child(*arguments: str, **variables: str) -> str:
    command = [sys.executable, str(SCRIPT), *arguments]
    return subprocess.check_output(command, env=os.environ | variables, text=True).splitlines()[-1]


SCRIPT = Path(__file__).resolve()
PARTS = (fitting, quickstart, ranks, scaling, growth, fronts, loop)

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
