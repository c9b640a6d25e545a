"""The record of what a result measured."""

import zlib
from functools import cache
from importlib.metadata import version
from typing import Any

import torch

import lightning_tcav
from lightning_tcav.data.concept import corrected_name
from lightning_tcav.data.reference import ExampleSet
from lightning_tcav.engine.plan import Study


def describe(study: Study, validation: dict[str, Any]) -> dict[str, Any]:
    """Plain data only. The front that asked for the result adds the step."""
    options, reference = study.options, study.reference

    def mark(examples: ExampleSet) -> dict[str, Any]:
        ids = [group for group in examples.groups if not isinstance(group, tuple)]
        return study.fingerprints[examples] | ({"groups": f"{zlib.crc32(repr(ids).encode()):08x}"} if ids else {})

    concepts: dict[str, dict[str, Any]] = {}
    for name, concept in options.named.items():
        concepts[name] = {"examples": mark(reference.concepts[name])}
        if concept.negatives is not None:
            concepts[name]["negatives"] = [mark(examples) for examples in reference.negatives[name]]
        if concept.nuisance:
            concepts[corrected_name(name, concept)] = concepts[name] | {"nuisance": concept.nuisance}
    task, forward = study.task, options.forward
    return {
        "layers": list(study.probe.layers),
        "pooling": {name: layer.pooling for name, layer in study.probe.layers.items()},
        "output": {
            "task": task.kind,
            "outputs": task.width,
            "forward": None if forward is None else getattr(forward, "__name__", type(forward).__name__),
        },
        "targets": dict(zip(map(str, task.names), task.classes, strict=True)) if task.explicit else None,
        "estimator": options.estimator_name,
        "draws": options.draws,
        "test": options.test,
        "seed": options.seed,
        "max_per_class": options.max_per_class,
        "concepts": concepts,
        "pool": mark(reference.pool),
        "validation": validation,
        "versions": dict(_versions()),
        "step": None,
        "epoch": None,
    }


@cache
def _versions() -> dict[str, str]:
    return {
        "lightning_tcav": lightning_tcav.__version__,
        "torch": str(torch.__version__),
        "numpy": version("numpy"),
        "pytorch_lightning": version("pytorch-lightning"),
    }
