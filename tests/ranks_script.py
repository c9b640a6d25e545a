"""Run by test_distributed.py in real processes: `python ranks_script.py SCENARIO RANKS`."""

import os
import sys

import numpy as np
import pytorch_lightning as pl
import torch
from helpers import Module, concepts, mlp, table, trainer
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lightning_tcav import Concept, ConceptUnlearning, TCAVCallback
from lightning_tcav.engine import matrices
from lightning_tcav.engine.ranks import Ranks
from lightning_tcav.model.probe import Probe


def validation(multilabel=False):
    """61 examples, which no rank count divides, and a class that only rank 0 of two or three sees."""
    x, y = table(61, classes=2)
    y[[0, 6, 12]] = 2
    return DataLoader(TensorDataset(x, (x[:, :3] > 0).long() if multilabel else y, torch.arange(61) % 5 // 3), 8)


def roughened(x):
    return x + torch.rand(8)


def site(batch):
    return ["ab"[number] for number in batch[2]]


def callbacks():
    corrected = concepts() | {"idle": Concept(concepts()["idle"], nuisance="first")}
    corrected |= {
        "edit": Concept(edit=roughened, groups=[i // 2 for i in range(61)]),
        "column": Concept(column=site),
        "labelled": Concept(concepts()["first"], labels=[0, 1] * 15),
    }
    return [
        TCAVCallback(corrected, estimator="ridge", subgroups=2, audit=True),
        TCAVCallback(concepts(), max_per_class=9),
    ]


class Gathering(Module):
    """Its forward pass is a collective that needs equal batches on all ranks, as CLIP's is."""

    def forward(self, x):
        self.all_gather(x.detach())
        return self.net(x)


def count_our_examples(module):
    """A list that gets the size of each of our passes, which are those with frozen weights."""
    sizes, layer = [], module.net[0]
    layer.register_forward_pre_hook(lambda _, x: None if layer.bias.requires_grad else sizes.append(len(x[0])))
    return sizes


class OnRankZero(IterableDataset):
    def __init__(self, rank):
        self.items = validation().dataset if rank == 0 else []

    def __iter__(self):
        return iter(self.items)


class Sharded(Module):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        for part in (self.net[0], self.net[2], self.net):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


def fit(watchers, module, val=None, **settings):
    run = trainer(*watchers, **settings)
    run.fit(module, DataLoader(TensorDataset(*table(48, 5)), 8), val or validation())
    return run


def save(run, name, result):
    result.save(f"{name}-{run.global_rank}.json")


def merge_unequal_batches(rank, size):
    """Every row arrives exactly, although each rank brings another number of rows to a merge."""
    whole = torch.arange(20.0 * size * size).repeat(10, 1).T
    shared = matrices.SharedMatrices(Ranks(rank, size), len(whole), [10], whole.dtype, whole.device)
    own = np.flatnonzero(np.sqrt(np.arange(len(whole)) // 20).astype(int) == rank)
    for rows in np.array_split(own, 10):
        shared.add(rows, [whole[rows]])
        shared.merge_if_due(len(whole) // 10)
    assert torch.equal(shared.finish()[0], whole)


def ddp(ranks, **settings):
    settings = {"devices": ranks, "strategy": "ddp"} | settings
    watchers, module = callbacks(), Gathering()
    run = fit(watchers, module, **settings)
    for name, watcher in zip(("full", "capped"), watchers, strict=True):
        save(run, name, watcher.result)
    torch.save({"weights": module.net.state_dict()}, f"state-{run.global_rank}.pt")

    if run.strategy.root_device.type == "cpu":
        merge_unequal_batches(run.global_rank, run.world_size)

    watcher, sizes = TCAVCallback(concepts()), count_our_examples(module)
    run = trainer(watcher, use_distributed_sampler=False, **settings)
    run.validate(module, validation(), verbose=False)
    save(run, "repeated", watcher.result)
    # The ranks share 60 concept, 61 pool and 61 scored examples. The passes that set up have 8 at most.
    assert 0 < sum(size for size in sizes if size > 8) <= 182 / run.world_size + 3, sizes

    watcher = TCAVCallback(concepts())
    trainer(watcher, **settings).validate(Module(module.net), DataLoader(OnRankZero(run.global_rank), 8), verbose=False)
    save(run, "one-sided", watcher.result)

    for method in ("activations", "gradients"):
        module, original = Module(), getattr(Probe, method)

        def flaky(*args, module=module, original=original, **kwargs):
            if module.current_epoch == 1 and module.global_rank == 1:
                raise torch.OutOfMemoryError("out of memory")
            return original(*args, **kwargs)

        setattr(Probe, method, flaky)
        watcher, tag = TCAVCallback(concepts()), "tcav/first/net.1/0"
        others = pl.callbacks.ModelCheckpoint(monitor=tag), pl.callbacks.EarlyStopping(tag)
        fit([watcher, *others], module, max_epochs=3, **settings)
        setattr(Probe, method, original)
        assert [result.missing for result in watcher.history] == [False, True, False]


def fsdp(ranks, **settings):
    def train(watchers, val=None):
        module = Sharded()
        strategy = pl.strategies.ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1)
        run = fit(watchers, module, val, devices=ranks, strategy=strategy, **settings)
        return run, {name: value.full_tensor().cpu() for name, value in module.net.state_dict().items()}

    watchers, several = callbacks(), TCAVCallback(concepts())
    run, weights = train(watchers)
    for others in (train([])[1], train([several], validation(multilabel=True))[1]):
        assert all(torch.equal(weights[name], others[name]) for name in weights)
    for name, watcher in zip(("full", "capped", "multilabel"), [*watchers, several], strict=True):
        save(run, name, watcher.result)
    torch.save({"weights": weights}, f"state-{run.global_rank}.pt")


def spawn(ranks):
    watchers, module = callbacks(), Module()
    run = fit(watchers, module, devices=ranks, strategy="ddp_spawn")
    assert len(watchers[0].history) == 2
    assert watchers[0].result.cav("first", "net.1").shape == (16,)
    for name, watcher in zip(("full", "capped"), watchers, strict=True):
        save(run, name, watcher.result)
    torch.save({"weights": module.net.state_dict()}, "state-0.pt")


def unlearn(ranks, **settings):
    from test_unlearning import WAYS, Manual, Plain, batches, judged

    class ShardedPlain(Plain):
        def configure_model(self):
            from torch.distributed.fsdp import fully_shard

            for part in (self.net[0], self.net):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    for build, way in ((Plain, "edit"), (Plain, "column"), (Manual, "edit"), (ShardedPlain, "edit")):
        sharding = pl.strategies.ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1)
        strategy, module = sharding if build is ShardedPlain else "ddp", build()
        run = trainer(
            ConceptUnlearning({"flag": WAYS[way]}), devices=ranks, strategy=strategy, max_epochs=10, **settings
        )
        run.fit(module, batches())
        weights = {
            name: getattr(value, "full_tensor", value.clone)().cpu() for name, value in module.state_dict().items()
        }
        (whole := Plain()).load_state_dict(weights)
        reliance, accuracy = judged(whole)
        assert abs(reliance) < 0.12 and accuracy > 0.74, (build, way, reliance, accuracy)
        assert run.strategy.broadcast(reliance) == reliance


def graphs(ranks):
    """Batches of graphs cannot be filled up, so the ranks bring unequal numbers of rows to each merge."""
    import torch_geometric as pyg

    class OnGraphs(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.gnn, self.head = pyg.nn.GIN(4, 8, 3), pyg.nn.MLP([8, 8, 2])

        def validation_step(self, batch):
            pooled = pyg.nn.global_add_pool(self.gnn(batch.x, batch.edge_index), batch.batch)
            torch.nn.functional.cross_entropy(self.head(pooled), batch.y)

    def graph(index, shift=0):
        size = 5 + index % 7
        return pyg.data.Data(torch.randn(size, 4) + shift, torch.randint(size, (2, 15)), y=torch.tensor([index % 2]))

    torch.manual_seed(0)
    module, items = OnGraphs(), [graph(index) for index in range(48)]
    watcher = TCAVCallback({"c": [graph(index, 1) for index in range(12)]})
    run = trainer(watcher, devices=ranks, strategy="ddp" if ranks > 1 else "auto")
    run.validate(module, pyg.loader.DataLoader(items, 3 + 8 * run.global_rank), verbose=False)
    save(run, f"graphs-on-{ranks}", watcher.result)


def one_rank(weights, val=None, watchers=None):
    net, watchers = mlp(), watchers or callbacks()
    net.load_state_dict(weights)
    trainer(*watchers).validate(Module(net), val or validation(), verbose=False)
    return [watcher.result for watcher in watchers]


if __name__ == "__main__":
    matrices._MERGE_BYTES = 2000  # So that activations are merged in several parts, as a large model's are.
    scenario, count = sys.argv[1], int(sys.argv[2])
    device = {"accelerator": os.environ["ACCELERATOR"]} if "ACCELERATOR" in os.environ else {}
    if scenario == "nodes":
        ddp(1, num_nodes=count)
    else:
        globals()[scenario](count, **device)
