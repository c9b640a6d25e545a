"""The reference job, against Captum and against a plain loop of the unavoidable passes, in one run."""

import argparse
import statistics
import tempfile
import warnings
from collections import defaultdict
from functools import partial

import torch
from captum.concept import TCAV, Classifier, Concept
from jobs import AS_CAPTUM, DEVICE, LAYERS, Job, floor, reference_job, seconds, timed_fit
from jobs import Classifier as Module
from torch.utils.data import DataLoader, TensorDataset

from lightning_tcav import TCAVCallback, tcav
from lightning_tcav.captum import CAVClassifier


class MeanDifference(Classifier):
    """The cheapest classifier that Captum can be given."""

    def __init__(self) -> None:
        self.ids, self.vector = [], torch.empty(0)

    def train_and_eval(self, dataloader: DataLoader, **kwargs: object) -> None:
        x, y = map(torch.cat, zip(*dataloader, strict=True))
        self.ids = y.unique().tolist()
        self.vector = x[y == self.ids[1]].mean(0) - x[y == self.ids[0]].mean(0)

    def weights(self) -> torch.Tensor:
        return torch.stack([-self.vector, self.vector])

    def classes(self) -> list[int]:
        return self.ids


def captum(job: Job, classifier: Classifier | None) -> None:
    """30 concept-against-random and 10 random-against-random sets. With a classifier, at its fastest."""
    parts = [*job.concepts.values(), *job.pool.split(50)]
    named = [Concept(i, f"c{i}", DataLoader(part.to(DEVICE), batch_size=50)) for i, part in enumerate(parts)]
    concepts, randoms = named[:3], named[3:]
    sets = [[concept, random] for concept in concepts for random in randoms]
    sets += [[random, randoms[i - 1]] for i, random in enumerate(randoms)]
    with tempfile.TemporaryDirectory() as folder:
        explainer = TCAV(job.model, LAYERS, classifier=classifier, save_path=folder)
        if classifier:
            explainer.compute_cavs(sets, force_train=True)
        for target in job.labels.unique().tolist():
            explainer.interpret(job.inputs[job.labels == target].to(DEVICE), sets, target=target)


def second_validation(job: Job, **options: object) -> float:
    layers = [f"net.{layer}" for layer in LAYERS]
    callback = TCAVCallback(job.concepts, random=job.pool, layers=layers, **{"draws": 10} | AS_CAPTUM | options)
    train = DataLoader(TensorDataset(job.inputs[:2], job.labels[:2]), 2)
    weights = {name: value.clone() for name, value in job.model.state_dict().items()}
    with tempfile.TemporaryDirectory() as folder:
        watch = timed_fit(Module(job.model.train(), validates=False), train, job.loader(), [callback], folder)
    assert not callback.result.missing
    job.model.to(DEVICE).eval().load_state_dict(weights)
    return watch.validations[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="of the first three rows; the median is shown")
    parser.add_argument("--quick", action="store_true", help="only those and tuned Captum")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    job = reference_job()
    job.model.to(DEVICE)(job.inputs[:50].to(DEVICE)).sum().backward()  # Warm up.

    def ours(**options: object) -> float:
        options = {"draws": 10, "random": job.pool, "layers": LAYERS, "progress": False} | AS_CAPTUM | options
        return seconds(lambda: tcav(job.model, job.loader(), job.concepts, **options))

    runs = [
        ("floor", lambda: seconds(lambda: floor(job, LAYERS))),
        ("tcav()", ours),
        ("callback, second validation", lambda: second_validation(job)),
    ] * args.repeats
    runs += [("Captum, tuned", lambda: seconds(lambda: captum(job, MeanDifference())))]
    if not args.quick:
        runs += [(f"tcav(), {name}", partial(ours, estimator=name)) for name in ("ridge", "logistic", "svm")]
        runs += [
            ("tcav(), 500 draws", partial(ours, draws=500)),
            ("Captum, with our svm", lambda: seconds(lambda: captum(job, CAVClassifier("svm")))),
            ("Captum, defaults", lambda: seconds(lambda: captum(job, None))),
        ]
    times = defaultdict(list)
    for name, run in runs:
        times[name].append(run())
        print(f"  {name}: {times[name][-1]:.2f} s", flush=True)
    medians = {name: statistics.median(values) for name, values in times.items()}
    print(f"\n{'':30}{'seconds':>9}{'/ floor':>9}{'/ tcav()':>10}{'/ callback':>12}")
    for name, time in medians.items():
        ratios = [time / medians[base] for base in ("floor", "tcav()", "callback, second validation")]
        print(f"{name:30}{time:9.2f}{ratios[0]:9.2f}{ratios[1]:10.2f}{ratios[2]:12.2f}")


if __name__ == "__main__":
    main()
