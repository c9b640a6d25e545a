import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import yaml
from helpers import Known, Module, assert_same, concepts, loader, shifted, table
from pytorch_lightning.cli import LightningCLI
from torch.utils.data import DataLoader, Dataset, TensorDataset

from lightning_tcav import TCAVResult, tcav
from lightning_tcav.cli import main


class Net(Module):
    def __init__(self, scale: float = 1.0):
        super().__init__()
        self.scale = scale

    def forward(self, x):
        return self.net(x * self.scale)


class Data(pl.LightningDataModule):
    def __init__(self, batch_size: int = 8):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        return loader(seed=5, batch_size=self.batch_size)

    def val_dataloader(self):
        x, y = table()
        return DataLoader(TensorDataset(x, y, x[:, 4] > 0), self.batch_size)


class Shifted(Dataset):
    def __init__(self, feature: int):
        self.x = shifted(feature)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index]


def pushed(x):
    return x + 1


CONFIG = """
seed_everything: 1
model: {scale: 2.0}
data: {batch_size: 40}
trainer:
  max_epochs: 2
  accelerator: cpu
  enable_progress_bar: false
  logger: {class_path: CSVLogger, init_args: {save_dir: logs}}
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {dirpath: run, save_top_k: -1}
    - class_path: lightning_tcav.TCAVCallback
      init_args:
        concepts:
          =first: {class_path: test_cli.Shifted, init_args: {feature: 0}}
          idle:
            class_path: lightning_tcav.Concept
            init_args:
              examples: {class_path: test_cli.Shifted, init_args: {feature: 7}}
              negatives: =first
          sign: {class_path: lightning_tcav.Concept, init_args: {column: 2, expect: ignores}}
          push: {class_path: lightning_tcav.Concept, init_args: {edit: test_cli.pushed}}
        layers: [net.1]
        estimator: ridge
        draws: 7
"""


@pytest.mark.filterwarnings("ignore:LightningCLI's args")
def test_the_command_scores_a_lightning_cli_run_from_its_yaml(capsys):
    Path("config.yaml").write_text(CONFIG)
    history = LightningCLI(Net, Data, args=["fit", "-c", "config.yaml"]).trainer.callbacks[0].history
    assert history[-1].provenance["draws"] == 7
    capsys.readouterr()

    saved = str(next(Path("logs").rglob("config.yaml")))
    classes = ["--model", "test_cli.Net", "--data", "test_cli.Data", "--device", "cpu"]
    assert main(["score", "run", "-c", saved, *classes, "-o", "out", "--format", "csv"]) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert (len(rows), rows[0]["concept"], rows[-1]["step"]) == (24, "'=first", "6")
    for file, expected in zip(sorted(Path("out").iterdir()), history, strict=True):
        assert_same(TCAVResult.load(file), expected)
        assert_same(TCAVResult.load(file), expected, "reliance")
    assert main(["report", "out", "-o", "report.html"]) == 0
    assert "Over training" in Path("report.html").read_text()

    config = yaml.safe_load(CONFIG)
    config |= {
        name: {"class_path": f"test_cli.{cls}", "init_args": config[name]}
        for name, cls in (("model", "Net"), ("data", "Data"))
    }
    Path("subclass.yaml").write_text(yaml.safe_dump(config))
    assert main(["score", "run", "-c", "subclass.yaml", "--device", "cpu"]) == 0
    assert "TCAV at step 6" in capsys.readouterr().out
    assert main(["score", "run", "-c", "config.yaml"]) == 2
    assert "Pass --model" in capsys.readouterr().err


@pytest.fixture
def _stored():
    for name, sign in (("old", 1), ("new", -1)):
        tcav(Known(sign * torch.eye(3, 8)), table(), concepts(), layers=["hidden"]).save(f"{name}.json")


@pytest.mark.usefixtures("_stored")
def test_compare_has_an_exit_code_for_each_outcome(capsys):
    assert main(["compare", "old.json", "old.json"]) == 0
    assert "No regression" in capsys.readouterr().out
    assert main(["compare", "old.json", "new.json", "--format", "json"]) == 1
    output = json.loads(capsys.readouterr().out)
    assert (output["regressed"], output["rows"][0]["verdict"]) == (True, "reversed")
    assert main(["compare", "old.json", "new.json", "--max-change", "2"]) == 0
    assert main(["compare", "old.json", "absent.json"]) == 2
    assert "absent.json" in capsys.readouterr().err


@pytest.mark.usefixtures("_stored")
def test_compare_imports_nothing_heavy():
    code = "from lightning_tcav.cli import main; import sys; main(sys.argv[1:]); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code, "compare", "old.json", "new.json"], text=True)
    assert "reversed" in output
    assert not {"torch", "matplotlib", "scipy"} & set(output.split())
