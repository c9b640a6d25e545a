"""Fitting every concept's CAVs at every layer, on the weights of one validation."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from lightning_tcav.data.concept import corrected_name
from lightning_tcav.data.fields import Batch
from lightning_tcav.data.layout import Rows
from lightning_tcav.data.reference import Chunk, ExampleSet
from lightning_tcav.engine.collector import ValidationSample
from lightning_tcav.engine.passes import run_passes
from lightning_tcav.engine.plan import EvaluationPlan
from lightning_tcav.model.probe import Probe
from lightning_tcav.stats.activations import ActivationMatrix
from lightning_tcav.stats.cavs import ConceptDesign, LayerCAVs
from lightning_tcav.stats.external import as_estimator
from lightning_tcav.stats.resampling import plan_contrast, plan_random_concepts

Progress = Callable[[int], object]  # Is told how many examples each pass has covered.


@dataclass(frozen=True)
class FittedCAVs:
    designs: list[ConceptDesign]
    layers: Mapping[str, LayerCAVs]
    pool: range  # Its rows in the activation matrices.

    @property
    def names(self) -> list[str]:
        return [design.name for design in self.designs]


def fit_cavs(plan: EvaluationPlan, probe: Probe, sample: ValidationSample, progress: Progress) -> FittedCAVs:
    """A collective. The activation matrices hold the validation's pool, if it is needed, and then each set."""
    ranks, device, sets = plan.runtime.ranks, plan.runtime.work_device, plan.reference.sets
    starts = list(accumulate((examples.size for examples in sets), initial=len(sample.pool)))
    rows = {examples: range(start, start + examples.size) for examples, start in zip(sets, starts, strict=False)}
    with ranks.together():
        matrices = {
            name: torch.zeros(starts[-1], width, dtype=plan.spec.dtype, device=device)
            for name, width in plan.spec.widths.items()
        }

    def fill(owner: str, chunks: Iterable[Chunk], destination: Rows) -> None:
        run_passes(plan, chunks, destination >= 0, partial(_store, plan, probe, matrices, owner, destination, progress))

    destination = np.full(len(sample.scored), -1)
    destination[sample.pool] = np.arange(len(sample.pool))
    fill("A validation batch", sample.chunks(), destination)
    for examples, span in rows.items():
        own = np.arange(span.start, span.stop)
        fill(examples.owner, examples.chunks, np.where(own % ranks.size == ranks.rank, own, -1))
    for matrix in matrices.values():
        ranks.add_up(matrix)  # Each row is zero on all ranks but one.

    with ranks.together():
        pool = rows[plan.reference.pool] if plan.reference.pool else range(len(sample.pool))
        designs, estimator = _designs(plan, rows, pool), as_estimator(plan.options.estimator)
        spans = list(dict.fromkeys([pool, *rows.values()]))
        layers = {name: LayerCAVs(ActivationMatrix(a, spans, pool), designs, estimator) for name, a in matrices.items()}
    return FittedCAVs(designs, layers, pool)


def _store(
    plan: EvaluationPlan,
    probe: Probe,
    matrices: Mapping[str, Tensor],
    owner: str,
    destination: Rows,
    progress: Progress,
    batch: Batch,
    ids: Rows,
) -> None:
    activations = probe.activations(batch)
    plan.spec.check_widths(activations, owner)
    wanted = np.flatnonzero(ids >= 0)
    source, target = torch.tensor(np.stack([wanted, destination[ids[wanted]]]), device=plan.runtime.work_device)
    for name, vectors in activations.items():
        vectors = vectors.to(matrices[name])
        matrices[name].index_copy_(0, target, vectors if len(wanted) == len(ids) else vectors[source])
    progress(len(wanted))


def _designs(plan: EvaluationPlan, rows: Mapping[ExampleSet, range], pool: range) -> list[ConceptDesign]:
    reference, options, device = plan.reference, plan.options, plan.runtime.work_device
    groups: dict[range, tuple[Hashable, ...]] = {pool: tuple(("row", row) for row in pool)}
    groups |= {span: examples.groups or tuple(("row", row) for row in span) for examples, span in rows.items()}
    contrasts = {}
    for name, examples in reference.concepts.items():
        spans = (rows[examples], *([rows[negatives] for negatives in reference.negatives[name]] or [pool]))
        ids = tuple(group for span in spans for group in groups[span])
        contrasts[name] = plan_contrast(name, spans, ids, options.draws, options.seed, device)
    baselines = {
        size: plan_random_concepts(pool, size, options.draws, options.seed, device)
        for size in {contrast.size for contrast in contrasts.values()}
    }
    designs = []
    for name, contrast in contrasts.items():
        concept, baseline = options.named[name], baselines[contrast.size]
        designs.append(ConceptDesign(name, contrast, baseline))
        if concept.nuisance:
            designs.append(
                ConceptDesign(corrected_name(name, concept), contrast, baseline, contrasts[concept.nuisance])
            )
    return designs
