import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import yaml
from helpers import Known, Module, assert_same, concepts, loader, shifted, table, trainer
from pytorch_lightning.cli import LightningCLI
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from lightning_tcav import Concept, TCAVCallback, TCAVResult, tcav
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


@pytest.mark.usefixtures("_stored")
def test_a_reader_that_stops_early_costs_neither_the_report_nor_the_exit_code():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "lightning_tcav", "compare", "old.json", "old.json", "--report", "x.html"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert (done.returncode, "BrokenPipe" in done.stderr) == (0, False)
    assert "What has changed?" in Path("x.html").read_text("utf-8")


class Stream(IterableDataset):
    def __iter__(self):
        while True:
            yield from TensorDataset(*table())


class Varied(Data):
    def __init__(self, kind: str, batch_size: int = 10):
        super().__init__(batch_size)
        self.kind = kind

    def val_dataloader(self):
        x, y = table()
        if self.kind == "shuffled":
            return DataLoader(TensorDataset(x[y.argsort()], y.sort().values), self.batch_size, shuffle=True)
        dataset = Stream() if self.kind == "stream" else TensorDataset(x, y, x[:, 1] > 0, torch.arange(120) // 2)
        return DataLoader(dataset, self.batch_size)


def add_first(x):
    return x + torch.eye(8)[0]


class Add(torch.nn.Module):
    def __init__(self, feature: int):
        super().__init__()
        self.feature = feature

    def forward(self, x):
        return x + torch.eye(8)[self.feature]


SMALL = """
seed_everything: 1
model: {class_path: test_cli.Net, init_args: {scale: 1.0}}
data: {class_path: test_cli.Varied, init_args: {kind: plain, batch_size: 10}}
trainer:
  precision: 32
  limit_val_batches: 1.0
  callbacks:
    - class_path: lightning_tcav.TCAVCallback
      init_args:
        concepts:
          first: {class_path: test_cli.Shifted, init_args: {feature: 0}}
        layers: [net.1]
        name: tcav
        draws: 3
"""


def score(config, *more):
    """The exit code of `score` on two checkpoints, whose results go to `out`."""
    Path("config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    for name in ("1.pt", "2.pt"):
        torch.save(Net().state_dict(), name)
    return main(["score", "1.pt", "2.pt", "-c", "config.yaml", "--device", "cpu", "-o", "out", *more])


def small(kind="plain", **trainer):
    config = yaml.safe_load(SMALL)
    config["data"]["init_args"]["kind"] = kind
    config["trainer"] |= trainer
    return config


@pytest.mark.parametrize(
    ("kind", "limit", "count"),
    [("plain", 5, 50), ("plain", 0.45, 50), ("plain", 1, 10), ("plain", 1.0, 120), ("stream", 6, 60)],
)
def test_score_reads_the_batches_that_the_trainer_would(kind, limit, count):
    config = small(kind, limit_val_batches=limit)
    column = {"class_path": "lightning_tcav.Concept", "init_args": {"column": 2}}
    named = {"first": shifted(0)}
    if kind == "plain":  # A column makes each checkpoint read the data again.
        config["trainer"]["callbacks"][0]["init_args"]["concepts"]["column"] = column
        named["column"] = Concept(column=2)
    assert score(config) == 0
    callback = TCAVCallback(named, layers=["net.1"], draws=3)
    trainer(callback, limit_val_batches=limit).validate(Net(), Varied(kind), verbose=False)
    for name in ("1", "2"):
        result = TCAVResult.load(f"out/{name}.json")
        assert result.provenance["validation"]["count"] == count
        assert_same(result, callback.result)


def test_discover_needs_no_callback_and_writes_a_report_and_the_strengths(capsys):
    config = small("plain")
    score(config)  # Makes the checkpoints.
    del config["trainer"]["callbacks"]
    Path("bare.yaml").write_text(yaml.safe_dump(config))
    checkpoint = next(Path().rglob("1.*t"))
    assert main(["discover", str(checkpoint), "-c", "bare.yaml", "-o", "strengths.csv"]) == 0
    assert "Candidate 1 is in" in capsys.readouterr().out
    assert "Candidate 1 is in" in Path("discovery.html").read_text()
    assert Path("strengths.csv").read_text().startswith("index,candidate 1,")
    assert main(["discover", str(checkpoint.parent), "-c", "bare.yaml"]) == 2


@pytest.mark.parametrize(("kind", "devices", "count"), [("shuffled", 1, 30), ("plain", 2, 60), ("plain", [0, 1], 60)])
def test_a_limit_is_a_draw_from_a_shuffled_loader_and_holds_for_each_rank(kind, devices, count):
    assert score(small(kind, limit_val_batches=3, devices=devices)) == 0
    counts = TCAVResult.load("out/1.json").to_frame()["n"]
    assert (counts.sum(), (counts > 0).sum()) == (count, 3)


@pytest.mark.parametrize(
    ("kind", "limit"), [("stream", 0.5), *(("plain", limit) for limit in (0, 0.01, -1, 2.5, "half", [1]))]
)
def test_a_limit_that_leaves_nothing_or_means_nothing_is_refused(kind, limit, capsys):
    assert score(small(kind, limit_val_batches=limit)) == 2
    assert capsys.readouterr().err.startswith("error: `trainer.limit_val_batches` is")


def key_paths(value, path=()):
    for key, entry in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield (*path, key)
        yield from key_paths(entry, (*path, key))


@pytest.mark.parametrize("change", ["empty", "missing"])
@pytest.mark.parametrize("path", list(key_paths(small())), ids=lambda path: ".".join(map(str, path)))
def test_an_empty_value_or_a_missing_key_works_or_is_explained(path, change, capsys):
    parent = config = small()
    for key in path[:-1]:
        parent = parent[key]
    if change == "empty":
        parent[path[-1]] = None
    else:
        del parent[path[-1]]
    code, error = score(config), capsys.readouterr().err
    has_default = {"scale", "batch_size", "name", "draws"} if change == "missing" else set()
    is_optional = path[-1] in {"seed_everything", "precision", "limit_val_batches", "layers", *has_default}
    assert code == (0 if is_optional or (path, change) == (("model", "init_args"), "missing") else 2)
    assert not any(raw in error for raw in ("Traceback", "NoneType"))


def test_a_yaml_gives_every_kind_of_concept(capsys):
    def concept(**arguments):
        return {"class_path": "lightning_tcav.Concept", "init_args": arguments}

    config, labels = small(), [index % 3 for index in range(30)]
    arguments = config["trainer"]["callbacks"][0]["init_args"]
    arguments["head"] = "net.4"
    arguments["concepts"] = {
        "column": concept(column=2, groups=3, expect="ignores"),
        "function": concept(edit="test_cli.add_first", expect="relies"),
        "object": concept(edit={"class_path": "test_cli.Add", "init_args": {"feature": 1}}),
        "labelled": concept(examples=arguments["concepts"]["first"], labels=labels, groups=list(range(30))),
    }
    assert score(config) == 0
    named = {
        "column": Concept(column=2, groups=3, expect="ignores"),
        "function": Concept(edit=add_first, expect="relies"),
        "object": Concept(edit=Add(1)),
        "labelled": Concept(shifted(0), labels=labels, groups=list(range(30))),
    }
    expected = tcav(Net(), Varied("plain"), named, layers=["net.1"], draws=3, head="net.4")
    assert_same(result := TCAVResult.load("out/1.json"), expected, "reliance")
    assert result.provenance["concepts"]["function"]["expect"] == "relies"
    assert result.provenance["read"] == expected.provenance["read"]
    arguments["concepts"]["function"] = concept(edit="test_cli.absent")
    assert score(config) == 2
    assert "Cannot import the `edit` 'test_cli.absent'" in capsys.readouterr().err


def test_the_command_expands_the_home_folder_and_takes_a_choice_of_weights(tmp_path, monkeypatch, capsys):
    (home := tmp_path / "home").mkdir()
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    (home / "c.yaml").write_text(SMALL)
    average = {name: 2 * value for name, value in Net().state_dict().items()}
    torch.save({"state_dict": Net().state_dict(), "ema": average}, home / "a.pt")
    command = ["score", "~/a.pt", "-c", "~/c.yaml", "--device", "cpu", "-o", "~/out"]
    assert main(command) == 2
    assert "--weights" in capsys.readouterr().err
    assert main([*command, "--weights", "ema"]) == main(["report", "~/out", "-o", "~/r.html"]) == 0
    assert "TCAV of 'ema':" in capsys.readouterr().out
    assert (home / "r.html").exists()
    assert not Path("~").exists()
