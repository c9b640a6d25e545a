"""The record of what a result measured."""

import zlib
from functools import cache
from importlib.metadata import version

import torch

from lightning_tcav.data.concept import corrected_name
from lightning_tcav.data.fingerprint import Fingerprint, fingerprint
from lightning_tcav.data.reference import ExampleSet
from lightning_tcav.engine.collector import ValidationSample
from lightning_tcav.engine.plan import EvaluationPlan
from lightning_tcav.version import VERSION


def describe(plan: EvaluationPlan, sample: ValidationSample) -> dict[str, object]:
    """Plain data only. The front that asked for the result adds the step."""
    options, reference, task, forward = plan.options, plan.reference, plan.task, plan.options.forward
    concepts: dict[str, dict[str, object]] = {}
    for name, concept in options.named.items():
        concepts[name] = {"examples": _mark(reference.concepts[name])}
        if reference.negatives[name]:
            concepts[name]["negatives"] = [_mark(examples) for examples in reference.negatives[name]]
        if concept.nuisance:
            concepts[corrected_name(name, concept)] = concepts[name] | {"nuisance": concept.nuisance}
    return {
        "layers": list(plan.spec.layers),
        "pooling": {name: layer.pooling for name, layer in plan.spec.layers.items()},
        "output": {
            "task": task.kind,
            "outputs": task.width,
            "forward": None if forward is None else getattr(forward, "__name__", type(forward).__name__),
        },
        "read": plan.reading.description,
        "targets": dict(zip(map(str, task.names), task.classes, strict=True)) if task.explicit else None,
        "estimator": options.estimator_name,
        "draws": options.draws,
        "test": options.test,
        "seed": options.seed,
        "max_per_class": options.max_per_class,
        "concepts": concepts,
        "pool": _mark(reference.pool) if reference.pool else fingerprint(sample.lines.sketches[sample.pool].sum(0)),
        "validation": sample.fingerprint,
        "scored": int(sample.scored.sum()),
        "versions": dict(_versions()),
        "step": None,
        "epoch": None,
    }


def _mark(examples: ExampleSet) -> Fingerprint:
    groups = {"groups": f"{zlib.crc32(ascii(list(examples.groups)).encode()):08x}"} if examples.groups else {}
    return examples.fingerprint | groups


@cache
def _versions() -> dict[str, str]:
    return {
        "lightning_tcav": VERSION,
        "torch": str(torch.__version__),
        "numpy": version("numpy"),
        "pytorch_lightning": version("pytorch-lightning"),
    }
