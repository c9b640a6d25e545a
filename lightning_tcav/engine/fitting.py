"""Fitting every concept's CAVs at every layer, on the weights of one validation."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_tcav.data.edits import Editor
from lightning_tcav.data.layout import Rows
from lightning_tcav.data.reference import Chunk
from lightning_tcav.engine.collector import ValidationSample
from lightning_tcav.engine.designs import MatrixLayout, concept_designs
from lightning_tcav.engine.detectors import Detectors, fit_detectors
from lightning_tcav.engine.matrices import SharedMatrices
from lightning_tcav.engine.passes import regrouped, run_passes
from lightning_tcav.engine.plan import EvaluationPlan
from lightning_tcav.engine.selection import PAIRS
from lightning_tcav.model.probe import Activations, Probe
from lightning_tcav.stats.activations import ActivationMatrix
from lightning_tcav.stats.cavs import ConceptDesign, LayerCAVs, fit_layers
from lightning_tcav.stats.external import as_estimator

Progress = Callable[[int], object]  # Is told how many examples each pass has covered.


@dataclass(frozen=True)
class FittedCAVs:
    designs: list[ConceptDesign]
    layers: Mapping[str, LayerCAVs]
    outputs: Tensor  # The model's, on the host, in the same rows as the activation matrices.
    layout: MatrixLayout
    detectors: Detectors

    @property
    def names(self) -> list[str]:
        return [design.name for design in self.designs]


def fit_cavs(plan: EvaluationPlan, probe: Probe, sample: ValidationSample, progress: Progress) -> FittedCAVs:
    """A collective: each rank passes its share of the examples, and all get all the activations."""
    ranks, spec, names = plan.runtime.ranks, plan.spec, list(plan.spec.layers)
    edited = {name: _edited_pool(plan, sample, editor) for name, editor in plan.editors.items()}
    with ranks.together():
        layout = MatrixLayout.of(plan, sample, {name: positions for name, (_, positions) in edited.items()})
        widths = [plan.task.output_width, *(spec.widths[name] for name in names)]
        widths += [spec.shapes[name].summary_width for name in names]
        shared = SharedMatrices(ranks, layout.blocks[-1].stop, widths, spec.dtype, plan.runtime.work_device)

    def fill(owner: str, chunks: Iterable[Chunk], ids: Rows, rows: Iterable[int], count: int) -> None:
        """Put the activations of the examples `ids`, which are among `count`, into `rows`."""
        destination = np.full(count, -1)
        destination[ids] = list(rows)

        def keep(found: Activations, ids: Rows) -> None:
            spec.check_widths(found.pooled, owner)
            vectors = [found.outputs, *found.pooled.values(), *found.summaries.values()]
            shared.add(np.where(ids >= 0, destination[ids], -1), vectors)
            progress(int((ids >= 0).sum()))

        compute = lambda batch, _: probe.activations(plan.runtime.place(batch))  # noqa: E731
        run_passes(plan, chunks, destination >= 0, plan.budget.forward_batch_size, compute, keep, shared.merge_if_due)

    validated = np.concatenate([sample.pool, sample.rare])
    fill("A validation batch", sample.chunks(), validated, range(len(validated)), len(sample.keys))
    for examples, rows in layout.sets.items():
        own = np.flatnonzero(np.array(rows) % ranks.size == ranks.rank)
        fill(examples.owner, examples.chunks, own, np.array(rows)[own], examples.size)
    for name, (chunks, positions) in edited.items():
        fill(f"The edit of {name!r}", chunks, sample.pool[positions], layout.edited[name], len(sample.keys))
    outputs, *by_layer = shared.finish()
    matrices = dict(zip(names, by_layer[: len(names)], strict=True))
    summaries = dict(zip(names, by_layer[len(names) :], strict=True))

    with ranks.together():
        designs, estimator = concept_designs(plan, sample, layout), as_estimator(plan.options.estimator)
        detectors = _detectors(plan, designs, summaries, matrices, layout.pool)
        centred = {name: ActivationMatrix(matrix, layout.blocks, layout.pool) for name, matrix in matrices.items()}
        layers = fit_layers(centred, designs, estimator)
    return FittedCAVs(designs, layers, outputs.float().cpu(), layout, detectors)


def _detectors(
    plan: EvaluationPlan,
    designs: Sequence[ConceptDesign],
    summaries: Mapping[str, Tensor],
    matrices: Mapping[str, Tensor],
    pool: range,
) -> Detectors:
    """They contrast the same examples as the main CAVs do."""
    designs = [design for design in designs if design.nuisance is None]
    contrasts = torch.zeros(len(designs), len(next(iter(matrices.values()))), dtype=torch.float64)
    for row, design in zip(contrasts, designs, strict=True):
        row.index_add_(0, design.contrast.fits.rows, 2 * design.contrast.fits.weights[0].double())
    usual = {name: matrix[pool.start : pool.stop] for name, matrix in matrices.items()}
    return fit_detectors(plan.spec, [design.name for design in designs], contrasts, summaries, usual, pool)


def _edited_pool(plan: EvaluationPlan, sample: ValidationSample, editor: Editor) -> tuple[list[Chunk], Rows]:
    """This rank's edited batches, and the positions in the pool of the first examples that the edit changes."""
    ranks, position_of = plan.runtime.ranks, np.full(len(sample.keys), -1)
    position_of[sample.pool] = np.arange(len(sample.pool))
    chunks: list[Chunk] = []
    changed: list[int] = []
    for start in range(0, len(sample.pool), 2 * PAIRS):  # Most edits change enough of the first few.
        with ranks.together():
            wanted = (position_of >= start) & (position_of < start + 2 * PAIRS)
            for batch, ids in regrouped(plan, sample.chunks(), wanted, plan.budget.forward_batch_size):
                edited = editor(batch, sample.keys[ids])
                chunks.append(Chunk(edited.batch, np.where(edited.changed, ids, -1)))
        own = [position_of[id_] for chunk in chunks for id_ in chunk.ids if id_ >= 0]
        changed = sorted(position for positions in ranks.gather(own) for position in positions)
        if len(changed) >= PAIRS:
            break
    if not changed:
        raise editor.changes_nothing()
    return chunks, np.array(changed[:PAIRS])
