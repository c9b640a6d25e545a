"""Real processes on loopback must give one rank's table."""

import os
import socket
import subprocess
import sys

import psutil
import pytest
import ranks_script
import torch
from helpers import assert_same, concepts

from lightning_tcav import TCAVCallback, TCAVResult, compare


def launch(scenario, ranks, **variables):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    command = [sys.executable, ranks_script.__file__, scenario, str(ranks)]
    nodes = [
        psutil.Popen(command, env=os.environ | variables | {"NODE_RANK": str(node)}, stderr=subprocess.PIPE, text=True)
        for node in range(ranks if scenario == "nodes" else 1)
    ]
    try:
        for node in nodes:
            errors = node.communicate(timeout=240)[1]
            assert node.returncode == 0, errors[-4000:]
    finally:
        for node in (node for node in nodes if node.poll() is None):
            for process in (*node.children(recursive=True), node):
                process.kill()


def check_against_one_rank(ranks):
    weights = torch.load("state-0.pt", map_location="cpu")["weights"]
    full, capped = ranks_script.one_rank(weights)
    assert full.to_frame()["n"][:3].sum() == 61
    for rank in range(ranks):
        theirs = TCAVResult.load(f"full-{rank}.json")
        for table in ("scores", "reliance", "subgroups", "interventions", "examples", "cosines"):
            assert_same(theirs, full, table)
        assert_same(TCAVResult.load(f"capped-{rank}.json"), capped)
        assert not compare(full, theirs).regressed  # It would refuse another pool or validation set.
    return weights


@pytest.mark.parametrize(("scenario", "ranks"), [("ddp", 3), ("nodes", 2)])
def test_ddp(scenario, ranks):
    launch(scenario, ranks)
    weights = check_against_one_rank(ranks)
    (plain,) = ranks_script.one_rank(weights, watchers=[TCAVCallback(concepts())])
    assert_same(TCAVResult.load("repeated-1.json"), plain)
    assert_same(TCAVResult.load("one-sided-1.json"), plain)


def test_ranks_with_unequal_batches_of_graphs_agree_on_when_to_merge():
    pytest.importorskip("torch_geometric")
    launch("graphs", 2)
    ranks_script.graphs(1)
    assert_same(TCAVResult.load("graphs-on-2-1.json"), TCAVResult.load("graphs-on-1-0.json"))


def test_unlearning_under_ddp_and_fsdp2():
    launch("unlearn", 2)


def test_ddp_spawn_returns_the_result_to_the_parent():
    launch("spawn", 2)
    check_against_one_rank(1)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 in torch 2.6 needs a GPU")
def test_fsdp2():
    launch("fsdp", 2)
    weights = check_against_one_rank(2)
    (expected,) = ranks_script.one_rank(weights, ranks_script.validation(multilabel=True), [TCAVCallback(concepts())])
    assert_same(TCAVResult.load("multilabel-1.json"), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("scenario", ["ddp", "fsdp"])
def test_nccl(scenario):
    launch(scenario, 2, ACCELERATOR="cuda")
    check_against_one_rank(2)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_fsdp2_over_nccl_on_one_gpu():
    launch("fsdp", 1, ACCELERATOR="cuda")
    check_against_one_rank(1)
