"""What a step prints, logs or writes before its output happens as often with the callback as without."""

import builtins
import csv
import io
import logging
import os
import sys
import tempfile
import threading
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from helpers import Module, assert_same, concepts, fit, loader, mlp, trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn import functional as F
from torch.utils.tensorboard import SummaryWriter

from lightning_tcav import Concept, ConceptUnlearning, TCAVCallback, tcav
from lightning_tcav.model.muting import muted
from lightning_tcav.model.outlets import watching_outlets

HELPERS_FILE, CALLS = None, 0


def log_in_a_helper(folder, total):
    global HELPERS_FILE, CALLS
    if HELPERS_FILE is None:
        HELPERS_FILE = open(folder / "helper.txt", "a")  # noqa: SIM115
        print("header", file=HELPERS_FILE)
    CALLS += 1
    print(CALLS, total, file=HELPERS_FILE, flush=True)


class Chatty(Module):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.writer = folder, SummaryWriter(folder / "own")
        self.file = (folder / "held.csv").open("w")
        self.rows, self.named_rows = csv.writer(self.file), csv.DictWriter(self.file, ["sum"])
        self.net[0].arrays = (folder / "held.bin").open("wb")

    def report(self, x, batch_idx):
        folder, total = self.folder, round(x.sum().item(), 3)
        print("out", total)
        print("err", total, file=sys.stderr)
        logging.getLogger("chatty").warning("log %s", total)
        self.logger.experiment.add_scalar("direct", total)
        self.logger.log_metrics({"through": total})
        self.writer.add_scalar("held", total)
        print(total, file=self.file)
        self.rows.writerow([total])
        self.named_rows.writerow({"sum": total})
        with open(folder / "appended.txt", "a") as file:
            file.write(f"{total}\n")
        pd.DataFrame({"sum": [total]}).to_csv(path := folder / "frame.csv", mode="a", header=not path.exists())
        (folder / f"size-{len(x)}.txt").write_text(str(total))
        np.save(folder / f"{batch_idx}.npy", x.numpy())
        torch.save(x.clone(), folder / f"{batch_idx}.pt")
        with open(folder / "appended.bin", "ab") as file:
            np.save(file, x.numpy())
        x.numpy().tofile(self.net[0].arrays)
        torch.save(x.clone(), folder / "unfinished")
        os.replace(folder / "unfinished", folder / "last.pt")
        with tempfile.NamedTemporaryFile(dir=folder, suffix=".tmp") as scratch:
            torch.save(x, scratch.name)
        log_in_a_helper(folder, total)
        os.makedirs(folder / "batches" / f"{self.trainer.sanity_checking}-{self.current_epoch}-{batch_idx}")

    def validation_step(self, batch, batch_idx):
        self.report(batch[0], batch_idx)
        logits = self.net(batch[0])
        self.report(batch[0] + 1, batch_idx + 10)  # A rehearsal gets this far.
        F.cross_entropy(logits, batch[1] * 1)


def traces(name, callbacks, capfd, caplog, **settings):
    global HELPERS_FILE, CALLS
    HELPERS_FILE, CALLS = None, 0
    (folder := Path(name)).mkdir()
    module, logger = Chatty(folder), pl.loggers.TensorBoardLogger(folder)
    capfd.readouterr(), caplog.clear()
    fit(*callbacks, module=module, logger=logger, **settings)
    module.file.close(), module.writer.close(), module.net[0].arrays.close(), HELPERS_FILE.close()
    printed = [line for text in capfd.readouterr() for line in text.splitlines() if line[:4] in ("out ", "err ")]
    logged = [record.getMessage() for record in caplog.records if record.name == "chatty"]
    places = {"direct": logger.log_dir, "through": logger.log_dir, "held": str(folder / "own")}
    scalars = {tag: [e.value for e in EventAccumulator(place).Reload().Scalars(tag)] for tag, place in places.items()}
    files = {p.name: torch.load(p).tolist() if p.suffix == ".pt" else p.read_bytes() for p in folder.glob("*.*")}
    assert printed and logged and len(files) > 10
    return printed, logged, scalars, files, sorted(os.listdir(folder / "batches"))


@pytest.mark.parametrize("sanity_steps", [2, 0])
def test_a_run_prints_logs_and_writes_the_same_with_the_callback(sanity_steps, capfd, caplog):
    without = traces("without", [], capfd, caplog, num_sanity_val_steps=sanity_steps)
    callback = TCAVCallback(concepts() | {"edit": Concept(edit=torch.abs)})
    assert traces("with", [callback], capfd, caplog, num_sanity_val_steps=sanity_steps) == without
    assert len(callback.history) == 2


def test_unlearning_leaves_a_training_step_its_one_time_output(capfd):
    class Once(Module):
        has_said = False

        def training_step(self, batch):
            if not self.has_said:
                print("the first batch")
                self.has_said = True
            return F.cross_entropy(self(batch[0]), batch[1])

    fit(ConceptUnlearning({"sign": Concept(edit=torch.abs)}), module=Once())
    assert capfd.readouterr().out.count("the first batch") == 1


def test_files_that_a_stopped_step_leaves_open_are_put_back():
    class Unfinished(Module):
        kept = None

        def validation_step(self, batch, batch_idx):
            self.kept = self.kept or open("all.txt", "w")  # noqa: SIM115
            file = open(f"{batch_idx}.txt", "w")  # noqa: SIM115
            print(len(batch[0]), file=file), print(len(batch[0]), file=self.kept)
            F.cross_entropy(self(batch[0]), batch[1])
            file.close()

    trainer(TCAVCallback(concepts())).validate(module := Unfinished(), loader(), verbose=False)
    module.kept = module.kept.close()
    tcav(module, loader(), concepts())
    assert (Path("1.txt").read_text(), Path("all.txt").read_text().split()) == ("32\n", ["32", "32", "32", "24"])


def test_counters_in_a_class_or_a_closure_count_only_the_real_steps():
    steps = 0

    class Counting(Module):
        total = 0

        def validation_step(self, batch):
            nonlocal steps
            steps += 1
            type(self).total += 1
            F.cross_entropy(self(batch[0]), batch[1])

    trainer(TCAVCallback(concepts())).validate(Counting(), loader(), verbose=False)
    assert (steps, Counting.total) == (4, 4)


def test_a_handler_that_the_step_adds_is_added_once():
    class Logging(Module):
        handler = None

        def validation_step(self, batch):
            if self.handler is None:
                self.handler = logging.NullHandler()
                logging.getLogger("added_once").addHandler(self.handler)
            self(batch[0])

    fit(TCAVCallback(concepts()), module=(module := Logging()), num_sanity_val_steps=0)
    assert logging.getLogger("added_once").handlers == [module.handler]


def test_a_step_can_read_back_the_file_that_it_wrote():
    class ThroughAFile(Module):
        def validation_step(self, batch):
            np.save("scratch.npy", batch[0].numpy())
            F.cross_entropy(self.net(batch[0] * 0 + torch.from_numpy(np.load("scratch.npy"))), batch[1])

    Path("scratch.npy").write_text("the user's")
    written = Path("scratch.npy").stat().st_mtime_ns
    result = tcav(ThroughAFile(), loader(), concepts(), layers=["net.1"])
    assert_same(result, tcav(mlp(), loader(), concepts(), layers=["1"]), ignore=["layer"])
    assert (Path("scratch.npy").read_text(), Path("scratch.npy").stat().st_mtime_ns) == ("the user's", written)


@pytest.mark.parametrize("mode", ["w", "a"])
def test_a_file_that_the_step_keeps_open_goes_on_working(mode):
    with watching_outlets(Module()), muted():
        file = open("kept.txt", mode)  # noqa: SIM115
    with file:
        file.write("later")
    assert Path("kept.txt").read_text() == "later"


def test_other_threads_and_warnings_are_not_muted(capfd, monkeypatch):
    def elsewhere():
        print("elsewhere")
        Path("elsewhere.txt").write_text("kept")

    monkeypatch.setattr(warnings, "showwarning", lambda message, *_: print(message))
    with watching_outlets(Module()), muted():
        print("here")
        warnings.warn("a warning", stacklevel=1)
        (thread := threading.Thread(target=elsewhere)).start()
        thread.join()
    assert (capfd.readouterr().out, Path("elsewhere.txt").read_text()) == ("a warning\nelsewhere\n", "kept")


def test_everything_is_put_back_after_a_failure():
    def outlets():
        return builtins.open, io.open, vars(Path)["open"], torch.save, logging.Logger.handle, dict(vars(sys.stdout))

    before = outlets()
    with pytest.raises(KeyboardInterrupt), watching_outlets(Module()), muted():
        Path("new.txt").write_text("ours")
        raise KeyboardInterrupt
    assert (outlets(), os.listdir()) == (before, [])
