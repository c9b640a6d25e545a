"""Each private name that `lightning_tcav.compat` touches. One of these fails if torch or Lightning drops it."""

import dataclasses
import re
import threading
from pathlib import Path

import pytorch_lightning as pl
import torch
from helpers import Module, fit, loader, mlp, trainer
from lightning_fabric.utilities.distributed import DistributedSamplerWrapper
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import lightning_tcav
from lightning_tcav.compat import lightning
from lightning_tcav.compat import torch as compat
from lightning_tcav.engine.options import OptionKeywords, Options


def test_wrappers_and_compilation():
    net = mlp()
    for wrapped in (torch.compile(net, backend="eager"), checkpoint_wrapper(net)):
        assert {compat.plain_name(name) for name, _ in wrapped.named_parameters()} == dict(
            net.named_parameters()
        ).keys()
    assert compat.uncompiled(torch.compile(net, backend="eager")) is net
    assert not compat.is_compiled(net)
    net[0].compile(backend="eager")
    assert compat.is_compiled(net)
    trainer().validate(torch.compile(module := Module(), backend="eager"), loader(), verbose=False)
    assert compat.is_compiled(module)
    assert compat.parameter_table(net[0])["weight"] is net[0].weight


def test_reentrant_checkpointing_is_off_for_our_thread_alone():
    def node():
        return checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=True).grad_fn.name()

    others = []
    with compat.without_reentrant_checkpointing():
        assert node() == "SinBackward0"
        (thread := threading.Thread(target=lambda: others.append(node()))).start()
        thread.join()
    assert others == [node()] == ["CheckpointFunctionBackward"]


def test_the_tensorboard_writer():
    logger = pl.loggers.TensorBoardLogger(".", prefix="run")
    assert lightning.tag_prefix(logger) == "run-"
    compat.add_summary(logger.experiment, Summary(value=[Summary.Value(tag="a", simple_value=2)]), 7)
    logger.finalize("success")
    assert [(event.step, event.value) for event in EventAccumulator(logger.log_dir).Reload().Scalars("a")] == [(7, 2)]


def test_the_trainers_loops_and_samplers():
    run = fit(val=(val := loader()))
    assert lightning.request_validation_loaders(run) is val
    assert lightning.logging_step(run) == 8
    assert not lightning.is_spawned(run)
    assert lightning.is_spawned(trainer(devices=2, strategy="ddp_spawn"))
    assert lightning.wrapped_sampler(DistributedSamplerWrapper(val.sampler, num_replicas=2, rank=0)) is val.sampler


def test_no_other_module_touches_a_private_name():
    private = re.compile(
        r"(?<!self)(?<!cls)\._(?!_|fields\b|asdict\b|replace\b)\w+|\b(?:getattr|hasattr)\(\w+, \"_(?!_|fields)"
    )
    files = [path for path in Path(lightning_tcav.__file__).parent.rglob("*.py") if path.parent.name != "compat"]
    assert {path.name: found for path in files if (found := private.findall(path.read_text("utf-8")))} == {}


def test_the_keywords_that_editors_see_are_the_options():
    fields = {field.name: field.type for field in dataclasses.fields(Options) if field.name != "concepts"}
    assert OptionKeywords.__annotations__ == fields
