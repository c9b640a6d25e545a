"""Storing results, and scoring checkpoints."""

import json
import os
import pickle
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import Module, assert_same, concepts, fit, loader, mlp, shifted, table
from test_reliance import every_evidence

from lightning_tcav import TCAVCallback, TCAVError, TCAVResult, compare, tcav, tcav_checkpoints
from lightning_tcav.testing import assert_relies_on

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(scope="module")
def result():
    return tcav(mlp(), table(), concepts() | {"tiny": shifted(0, 2)}, audit=True, subgroups=1)


def test_a_saved_result_comes_back_whole_with_a_line_per_row(result):
    result.save("new/folder/r.json")
    result.save_cavs("cavs.npz")
    loaded = TCAVResult.load("new/folder/r.json", cavs="cavs.npz")
    assert loaded.provenance == result.provenance
    for name in result.tables:
        pd.testing.assert_frame_equal(loaded.to_frame(name), result.to_frame(name), check_exact=True, check_dtype=False)
    assert torch.equal(loaded.cav("first", "1"), result.cav("first", "1"))
    lines = Path("new/folder/r.json").read_text().splitlines()
    assert sum('{"concept"' in line for line in lines) == sum(map(len, result.tables.values()))
    with pytest.raises(TCAVError, match="save_cavs"):
        TCAVResult.load("new/folder/r.json").cav("first", "1")


def test_files_of_every_format_version_still_open():
    stored = TCAVResult.load(FIXTURES / "result-v1.json", cavs=FIXTURES / "cavs-v1.npz")
    row = stored.to_frame().iloc[0]
    assert (row["concept"], row["layer"], row["target"], row["n"], row["score"]) == ("c", "hidden", 0, 3, 1)
    assert set(stored.tables) == {"scores", "cosines", "subgroups", "examples", "extremes", "interventions"}
    assert stored.cav("c", "hidden").argmax() == 0
    stored.save("again.json")
    assert_same(TCAVResult.load("again.json"), stored, tolerance=0)
    with pytest.raises(TCAVError, match="Store a new baseline"):
        compare(stored, tcav(mlp(), table(), concepts()))
    with pytest.raises(TCAVError, match="format version 1"):
        assert_relies_on(stored, "c")
    assert set(TCAVResult.load(FIXTURES / "result-v2.json").to_frame("reliance")["evidence"]) == {*every_evidence()}
    second = TCAVResult.load(FIXTURES / "result-v2.json", cavs=FIXTURES / "cavs-v2.npz")
    assert second.detectors.keys() == second.cavs.keys() != set()
    callback = TCAVCallback(concepts())
    callback.load_state_dict(torch.load(FIXTURES / "state-v1.pt", weights_only=True))
    assert [result.step for result in callback.history] == [4, 8]
    assert len(callback.result.to_frame()) == 12


def test_a_checkpoint_of_the_first_release_resumes_its_history():
    callback = TCAVCallback(concepts(), layers=["net.1"], subgroups=1, audit="interventions")
    fit(callback, max_epochs=3, ckpt_path=FIXTURES / "run-v1.ckpt")
    assert [result.step for result in callback.history] == [4, 8, 12]
    assert set(callback.history[1].tables) == {"scores", "cosines", "subgroups", "interventions", "rotation"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_on_windows(result, encoding):
    result.save("r.json")
    Path("r.json").write_text(Path("r.json").read_text(), encoding=encoding, newline="\r\n")
    assert_same(TCAVResult.load("r.json"), result, tolerance=0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:500], "truncated"),
        (lambda text: b"", "truncated"),
        (lambda text: pickle.dumps({}), "another kind of file"),
        (lambda text: b"[1, 2]", "not a TCAV result"),
        (lambda text: text.replace(b'"version": 2', b'"version": 3'), "version 3.*Upgrade"),
        (lambda text: text.replace(b'"effect": ', b'"efect": ', 1), "damaged"),
        (lambda text: text.replace(b'"norm": ', b'"norm": null, "was": '), "damaged"),
        (lambda text: text.replace(b'"verdict": "', b'"verdict": "un'), "damaged"),
        (lambda text: text.replace(b'"pool": ', b'"pol": '), "damaged"),
    ],
)
def test_bad_files_get_a_clear_error(result, damage, message):
    result.save("r.json")
    Path("r.json").write_bytes(damage(Path("r.json").read_bytes()))
    with pytest.raises(TCAVError, match=message):
        TCAVResult.load("r.json")


def test_a_failed_save_keeps_the_old_file(result, monkeypatch):
    Path("r.json").write_text("old")
    monkeypatch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(OSError("disk full")))
    with pytest.raises(OSError, match="disk full"):
        result.save("r.json")
    assert {file.name: file.read_text() for file in Path().iterdir()} == {"r.json": "old"}


class Reads(list):
    count = 0

    def __getitem__(self, index):
        self.count += 1
        return super().__getitem__(index)


def test_a_folder_of_checkpoints_gives_the_callbacks_history():
    import pytorch_lightning as pl

    callback = TCAVCallback(concepts())
    fit(callback, pl.callbacks.ModelCheckpoint("run", filename="{step}", save_top_k=-1, save_last="link"), max_epochs=3)
    module, counted = Module(), Reads(concepts()["first"])
    history = tcav_checkpoints(module, "run", loader(), concepts() | {"first": counted})
    assert [result.step for result in history] == [4, 8, 12]
    for ours, theirs in zip(history, callback.history, strict=True):
        assert_same(ours, theirs)
    assert_same(history[-1], callback.result, "rotation")
    assert counted.count < 2 * 30
    assert torch.equal(module.net[0].weight, Module().net[0].weight)


def test_plain_state_dicts_go_in_the_order_of_their_numbers():
    for epoch in (10, 9):
        torch.save(torch.compile(mlp(seed=epoch)).state_dict(), f"epoch{epoch}.pt")
    history = tcav_checkpoints(mlp(), ["epoch10.pt", "epoch9.pt"], table(), concepts())
    assert [result.provenance["checkpoint"] for result in history] == ["epoch9.pt", "epoch10.pt"]
    assert_same(history[1], tcav(mlp(seed=10), table(), concepts()))


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_checkpoints_load_safely_and_bad_ones_are_named():
    torch.save({"state_dict": mlp().state_dict(), "extra": Payload()}, "code.ckpt")
    torch.save(mlp(2).state_dict(), "other.pt")
    Path("cut.pt").write_bytes(Path("other.pt").read_bytes()[:300])
    for name, message in (("code.ckpt", "trust=True"), ("other.pt", "another shape"), ("cut.pt", "truncated")):
        with pytest.raises(TCAVError, match=f"{name}.*{message}"):
            tcav_checkpoints(mlp(), name, table(), concepts())
    assert not Path("ran").exists()
    torch.save({"state_dict": mlp().state_dict(), "extra": json.JSONDecodeError}, "code.ckpt")
    assert len(tcav_checkpoints(mlp(), "code.ckpt", table(), concepts(), trust=True)) == 1
