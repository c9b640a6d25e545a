"""The two guards that keep a run as it would be without us: the throw-away worker and the snapshot."""

import collections
import multiprocessing
import random
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from lightning_tcav import TCAVError
from lightning_tcav.data.worker import Reading, read_apart
from lightning_tcav.model.snapshot import preserved


def read(dataset, indices=None, limit=100, **options):
    return read_apart(Reading(dataset, indices, **options), "The data", lambda _: limit)


class Noisy(Dataset):
    def __init__(self):
        self.rng, self.cache = np.random.default_rng(0), {}

    def __getitem__(self, index):
        return self.cache.setdefault(index, index + self.rng.random())


@pytest.mark.parametrize("platform", ["linux", "win32"])
def test_reading_leaves_a_dataset_as_it_was(platform, monkeypatch):
    monkeypatch.setattr(sys, "platform", platform)
    dataset = Noisy()
    assert read(dataset, [3, 1]) == pytest.approx(np.array([3, 1]) + np.random.default_rng(0).random(2))
    assert (dataset.cache, dataset.rng.random()) == ({}, np.random.default_rng(0).random())


@pytest.mark.skipif(sys.platform != "linux", reason="needs a fork")
class TestInAFork:
    def test_an_open_file_keeps_its_position(self):
        Path("lines").write_bytes(b"a\nb\nc\n")
        with open("lines", "rb", buffering=0) as file:
            file.readline()
            assert read(file) == [b"b\n", b"c\n"]
            assert file.read() == b"b\nc\n"

    def test_a_pipe_is_not_drained(self):
        receiver, sender = multiprocessing.Pipe(duplex=False)
        sender.send("the user's example")

        class Piped(IterableDataset):
            def __deepcopy__(self, memo):
                raise TypeError("cannot copy a connection")

            def __iter__(self):
                yield receiver.recv()

        with pytest.raises(TCAVError, match=r"(?s)cannot be read without changing it.*as a list"):
            read(Piped())
        assert receiver.poll()

    def test_a_stream_gets_its_worker_set_up(self):
        class Sharded(IterableDataset):
            def __iter__(self):
                return iter(range(self.start, 10**9, get_worker_info().num_workers))

        def set_up(_):
            get_worker_info().dataset.start = 5

        assert read(Sharded(), limit=3, worker_init=set_up) == [5, 6, 7]


class Meter:
    total = 0


CALLS = []


class Stateful(nn.Module):
    shared = collections.Counter()  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(5000, 4, max_norm=0.1), nn.Linear(2, 2)
        self.register_buffer("queue", torch.zeros(100_000))
        self.register_buffer("load", torch.zeros(2))
        self.log, self.meter, self.counts = {"seen": collections.deque([1])}, Meter(), np.zeros(2)
        self.noise = types.SimpleNamespace(a=np.random.default_rng(0), b=random.Random(0), c=torch.Generator())

    def forward(self):
        self.table(torch.arange(9))
        self.layer.weight.data = self.layer.weight.data * 2
        self.layer.register_forward_hook(print)
        self.queue += 1
        self.load = self.load + 1
        self.log["seen"].append(2)
        self.meter.total += 1
        self.counts += 1
        self.shared["calls"] += 1
        self.cache = self.noise.a.random(), self.noise.b.random(), torch.rand(1, generator=self.noise.c)
        CALLS.append(1)

    def state(self):
        tensors = {name: value.tolist() for name, value in self.state_dict().items()}
        noise = self.noise.a.bit_generator.state, self.noise.b.getstate(), self.noise.c.get_state().tolist()
        plain = list(self.log["seen"]), self.meter.total, self.counts.tolist(), dict(self.shared), list(CALLS)
        return tensors, noise, plain, sorted(vars(self)), len(self.layer._forward_hooks), self.queue.data_ptr()


def test_a_snapshot_undoes_every_kind_of_change():
    module = Stateful()
    before = module.state()
    with pytest.raises(KeyboardInterrupt), preserved(module) as reset:
        module()
        first = module.cache
        reset()
        module()
        assert (module.cache, module.load.tolist(), module.meter.total) == (first, [1, 1], 1)
        raise KeyboardInterrupt
    assert module.state() == before


def test_a_dict_that_builds_its_entries_on_lookup_keeps_what_it_stores():
    class Factory(collections.OrderedDict):
        def __getitem__(self, key):
            return super().__getitem__(key)()

    model = nn.Linear(1, 1)
    model.activations = Factory(relu=nn.ReLU)
    with preserved(model):
        model.activations["tanh"] = nn.Tanh
    assert dict.items(model.activations) == {"relu": nn.ReLU}.items()
