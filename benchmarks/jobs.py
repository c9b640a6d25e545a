"""Synthetic inputs of real sizes, and a timer. Speed does not depend on what the pictures show."""

import resource
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LAYERS = ["layer2", "layer3", "layer4"]
AS_CAPTUM = {"pooling": "flatten", "max_per_class": None}  # The same work: every value of every example.


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], Any]) -> float:
    start = now()
    work()
    return now() - start


def peak_gib() -> float:
    """The most memory that this process has held so far, on the GPU if there is one."""
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


class Repeated(Dataset):
    """`size` different examples that take the memory of a few. With a `vocabulary`, they are tokens."""

    def __init__(self, size: int, shape: tuple[int, ...], classes: int, vocabulary: int = 0) -> None:
        self.size, self.classes = size, classes
        self.inputs = torch.randint(1, vocabulary, (53, *shape)) if vocabulary else torch.randn(53, *shape)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        shift, row = divmod(index, len(self.inputs))  # Exact repeats would be counted once.
        example = self.inputs[row].clone()
        example.view(-1)[0] = shift + 1 if not example.is_floating_point() else shift / self.size
        return example, index % self.classes


@dataclass
class Job:
    model: nn.Module
    concepts: dict[str, Tensor]
    pool: Tensor
    inputs: Tensor
    labels: Tensor

    def loader(self, batch_size: int = 50) -> DataLoader:
        return DataLoader(TensorDataset(self.inputs, self.labels), batch_size, pin_memory=DEVICE.type == "cuda")


def make_job(model: nn.Module, shape: tuple[int, ...], concepts: int, pool: int, scored: int, classes: int) -> Job:
    examples = {f"concept {i}": torch.randn(50, *shape) + 0.5 * torch.randn(shape) for i in range(concepts)}
    labels = torch.arange(scored) * classes // scored
    return Job(model.eval(), examples, torch.randn(pool, *shape), torch.randn(scored, *shape), labels)


def reference_job() -> Job:
    """224 px, 3 concepts of 50, a pool of 500, 4 classes of 50. ResNet-18 on the CPU, ResNet-50 on a GPU."""
    from torchvision import models

    torch.manual_seed(0)
    return make_job((models.resnet50 if DEVICE.type == "cuda" else models.resnet18)(), (3, 224, 224), 3, 500, 200, 4)


def floor(job: Job, layers: list[str], batch_size: int = 50) -> None:
    """The unavoidable passes as a plain loop: forward for the reference examples, and backward too for the scored."""
    with torch.no_grad():
        for examples in (*job.concepts.values(), job.pool):
            for batch in examples.split(batch_size):
                with outputs_of(job.model, layers, stop=True):
                    job.model(batch.to(DEVICE))
    job.model.requires_grad_(False)
    for batch, labels in zip(job.inputs.split(batch_size), job.labels.split(batch_size), strict=True):
        with outputs_of(job.model, layers, stop=False) as outputs:
            logits = job.model(batch.to(DEVICE))
        torch.autograd.grad(logits.gather(1, labels[:, None].to(DEVICE)).sum(), outputs)
    job.model.requires_grad_(True)


@contextmanager
def outputs_of(model: nn.Module, layers: list[str], stop: bool) -> Iterator[list[Tensor]]:
    outputs: list[Tensor] = []

    def keep(_module: nn.Module, _inputs: Any, output: Tensor) -> None:
        outputs.append(output if stop else output.requires_grad_())
        if stop and len(outputs) == len(layers):
            raise StopIteration

    hooks = [model.get_submodule(layer).register_forward_hook(keep) for layer in layers]
    try:
        yield outputs
    except StopIteration:
        pass
    finally:
        for hook in hooks:
            hook.remove()


class Classifier(pl.LightningModule):
    """With `validates=False` the validation step is empty, so a validation's time is the callback's."""

    def __init__(self, net: nn.Module, validates: bool = True) -> None:
        super().__init__()
        self.net, self.validates = net, validates

    def forward(self, inputs: Tensor) -> Tensor:
        return self.net(inputs)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        if self.validates:
            self.log("val_loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-4)


class Stopwatch(pl.Callback):
    """Times each epoch, with its validation and logging."""

    def __init__(self) -> None:
        self.epochs: list[float] = []
        self.validations: list[float] = []

    def on_train_epoch_start(self, *_: Any) -> None:
        self._epoch = now()

    def on_validation_start(self, *_: Any) -> None:
        self._validation = now()

    def on_train_epoch_end(self, *_: Any) -> None:
        self.epochs.append(now() - self._epoch)
        self.validations.append(now() - self._validation)


def timed_fit(
    module: Classifier, train: DataLoader, val: DataLoader, callbacks: list, folder: str, **settings: Any
) -> Stopwatch:
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    settings = {"max_epochs": 2, "devices": 1, "num_sanity_val_steps": 0} | quiet | settings
    watch = Stopwatch()
    pl.Trainer(callbacks=[watch, *callbacks], default_root_dir=folder, **settings).fit(module, train, val)
    return watch
