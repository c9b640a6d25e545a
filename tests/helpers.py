"""Small models and data that many tests share."""

import pandas as pd
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset


def table(size=120, seed=0, classes=3):
    """Eight features, of which the largest of the first `classes` is the label."""
    x = torch.randn(size, 8, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :classes].argmax(1)


def shifted(feature, size=30, seed=1, by=2.5):
    x = table(size, seed)[0]
    x[:, feature] += by
    return x


def concepts():
    return {"first": shifted(0), "idle": shifted(7, seed=2)}


def loader(size=120, seed=0, batch_size=32, **kwargs):
    return DataLoader(TensorDataset(*table(size, seed)), batch_size=batch_size, **kwargs)


def mlp(outputs=3, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 12), nn.Tanh(), nn.Linear(12, outputs))


class Known(nn.Module):
    """The logits are the first three features, bent a little. `hidden` is the input itself."""

    def __init__(self, weights=None):
        super().__init__()
        self.hidden = nn.Identity()
        self.weights = nn.Parameter(torch.eye(3, 8) if weights is None else weights)

    def forward(self, x):
        hidden = self.hidden(x)
        return (hidden + 0.2 * torch.sin(hidden)) @ self.weights.T


class Steps:
    """Lightning's hooks, for a module of either class tree."""

    def __init__(self, net=None):
        super().__init__()
        self.net = mlp() if net is None else net

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self(batch[0])

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


class Module(Steps, pl.LightningModule):
    pass


def trainer(*callbacks, package=pl, **kwargs):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    checkpoints = any("Checkpoint" in type(callback).__name__ for callback in callbacks)
    defaults = quiet | {"max_epochs": 2, "accelerator": "cpu", "devices": 1, "enable_checkpointing": checkpoints}
    return package.Trainer(callbacks=list(callbacks), **defaults | kwargs)


def fit(*callbacks, module=None, val=None, ckpt_path=None, **kwargs):
    module, run = module or Module(), trainer(*callbacks, **kwargs)
    run.fit(module, loader(seed=5), loader() if val is None else val, ckpt_path=ckpt_path)
    return run


def assert_same(a, b, table="scores", ignore=(), tolerance=2e-3):
    """Equal up to rounding, which may flip a sign that was all but zero or move a quantile by one bin."""
    a, b = (result.to_frame(table) for result in (a, b))
    columns = [name for name in a if not name.startswith("sensitivity_q") and name not in ignore]
    assert len(a)
    pd.testing.assert_frame_equal(a[columns], b[columns], atol=tolerance, rtol=1e-3)
