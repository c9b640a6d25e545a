"""The record of what a result measured."""

import zlib
from collections import Counter
from functools import cache
from importlib.metadata import version

import numpy as np
import torch

from lightning_tcav.data.fingerprint import Fingerprint, fingerprint
from lightning_tcav.data.forms import form_of
from lightning_tcav.data.reference import ExampleSet
from lightning_tcav.engine.analyses.protocol import Context
from lightning_tcav.stats.cavs import ConceptDesign
from lightning_tcav.version import VERSION


def describe(context: Context) -> dict[str, object]:
    """Plain data only. The front that asked for the result adds the step."""
    plan, sample, task = context.plan, context.sample, context.task
    options, reference, forward = plan.options, plan.reference, plan.options.forward
    return {
        "layers": list(plan.spec.layers),
        "pooling": {name: layer.pooling for name, layer in plan.spec.layers.items()},
        "output": {
            "task": task.name,
            "outputs": task.width,
            "forward": None if forward is None else getattr(forward, "__name__", type(forward).__name__),
        },
        "read": plan.reading.description,
        "call": {"head": options.head, "pooling": options.pooling, "batch": form_of(plan.filler, plan.layout)},
        "targets": dict(zip(map(str, task.names), task.classes, strict=True)) if task.explicit else None,
        "estimator": options.estimator_name,
        "draws": options.draws,
        "test": options.test,
        "seed": options.seed,
        "max_per_class": options.max_per_class,
        "concepts": {design.name: _concept(context, design) for design in context.cavs.designs},
        "pool": _mark(reference.pool) if reference.pool else fingerprint(sample.lines.sketches[sample.pool].sum(0)),
        "pool_is_given": reference.pool is not None,
        "validation": sample.fingerprint,
        "scored": int(sample.scored.sum()),
        "versions": dict(_versions()),
        "step": None,
        "epoch": None,
    }


def _concept(context: Context, design: ConceptDesign) -> dict[str, object]:
    plan, sample, name = context.plan, context.sample, design.source
    concept = plan.options.named[name]
    record: dict[str, object] = {"evidence": design.evidence, "source": name, "expect": concept.expect}
    if examples := plan.reference.concepts.get(name):
        record["examples"] = _mark(examples)
        if negatives := plan.reference.negatives[name]:
            record["negatives"] = [_mark(part) for part in negatives]
    if name in plan.labels:
        record["labels"] = _checksum(sorted(plan.labels[name].round(decimals=3).tolist()))
    if concept.edit:
        record["edit"] = getattr(concept.edit, "__name__", type(concept.edit).__name__)
    for amounts in sample.columns.get(name, ()):
        if amounts.name == design.name:  # The inputs' sums, weighted by the column, tell which examples have it.
            known = np.isfinite(amounts.values)
            weighted = sample.lines.sketches[known].clone()
            weighted[:, 2:] *= torch.tensor(amounts.values[known])[:, None]
            record |= {"column": fingerprint(weighted.sum(0)), "is_amount": not amounts.is_presence}
    if design.nuisance:
        record["nuisance"] = concept.nuisance
    return record


def _mark(examples: ExampleSet) -> Fingerprint:
    """Groups are known by their sizes, which neither the examples' order nor the ids' spelling changes."""
    groups = {"groups": _checksum(sorted(Counter(examples.groups).values()))} if examples.groups else {}
    return examples.fingerprint | groups


def _checksum(value: object) -> str:
    return f"{zlib.crc32(repr(value).encode()):08x}"


@cache
def _versions() -> dict[str, str]:
    return {
        "lightning_tcav": VERSION,
        "torch": str(torch.__version__),
        "numpy": version("numpy"),
        "pytorch_lightning": version("pytorch-lightning"),
    }
