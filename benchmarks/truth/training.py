"""How each architecture is built and trained."""

from collections.abc import Callable
from dataclasses import dataclass

import networks
import torch
import torch.nn.functional as F
from tasks import Examples
from torch import nn


@dataclass(frozen=True)
class Schedule:
    """`build` takes the shape of one input and the number of logits."""

    build: Callable[[torch.Size, int], nn.Module]
    steps: int
    learning_rate: float
    batch_size: int = 64


SCHEDULES = {
    "CNN": Schedule(networks.cnn, 600, 5e-3),
    "transformer": Schedule(networks.PatchTransformer, 600, 5e-3),
    "pretrained": Schedule(networks.resnet, 80, 2e-3, batch_size=32),
    "table": Schedule(networks.mlp, 800, 5e-3),
    "text": Schedule(networks.TextCNN, 120, 5e-3),
}


def fit(model: nn.Module, examples: Examples, schedule: Schedule) -> None:
    """Train in place, on batches drawn with torch's global generator."""
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(weights, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, schedule.learning_rate, total_steps=schedule.steps)
    model.train()
    for rows in torch.randint(len(examples), (schedule.steps, schedule.batch_size)):
        batch = examples[rows]
        logits = model(batch.inputs)
        if logits.shape[1] == 1:
            loss = F.binary_cross_entropy_with_logits(logits[:, 0], batch.labels.float())
        else:
            loss = F.cross_entropy(logits, batch.labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
