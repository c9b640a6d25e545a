"""Fitting every concept's CAVs at every layer, on the weights of one validation."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_tcav.data.edits import Editor
from lightning_tcav.data.layout import Rows
from lightning_tcav.data.reference import Chunk
from lightning_tcav.devices import to_device
from lightning_tcav.engine.collector import ValidationSample
from lightning_tcav.engine.designs import MatrixLayout, concept_designs
from lightning_tcav.engine.detectors import Detectors, fit_detectors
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
    ranks, device = plan.runtime.ranks, plan.runtime.work_device
    edited = {name: _edited_pool(plan, sample, editor) for name, editor in plan.editors.items()}
    with ranks.together():
        layout = MatrixLayout.of(plan, sample, {name: positions for name, (_, positions) in edited.items()})
        matrices = {
            name: torch.zeros(layout.blocks[-1].stop, width, dtype=plan.spec.dtype, device=device)
            for name, width in plan.spec.widths.items()
        }
        summaries = {
            name: matrix.new_zeros(len(matrix), plan.spec.shapes[name].summary_width)
            for name, matrix in matrices.items()
        }
        outputs = torch.zeros(layout.blocks[-1].stop, plan.task.output_width, device=device)

    def fill(owner: str, chunks: Iterable[Chunk], ids: Rows, rows: Iterable[int], count: int) -> None:
        """Put the activations of the examples `ids`, which are among `count`, into `rows`."""
        destination = np.full(count, -1)
        destination[ids] = list(rows)

        def store(found: Activations, ids: Rows) -> None:
            plan.spec.check_widths(found.pooled, owner)
            pairs = [(outputs, found.outputs), *((matrices[name], rows) for name, rows in found.pooled.items())]
            pairs += [(summaries[name], rows) for name, rows in found.summaries.items()]
            _store(pairs, np.where(ids >= 0, destination[ids], -1))
            progress(int((ids >= 0).sum()))

        compute = lambda batch, _: probe.activations(plan.runtime.place(batch))  # noqa: E731
        run_passes(plan, chunks, destination >= 0, plan.budget.forward_batch_size, compute, store)

    validated = np.concatenate([sample.pool, sample.rare])
    fill("A validation batch", sample.chunks(), validated, range(len(validated)), len(sample.keys))
    for examples, rows in layout.sets.items():
        own = np.flatnonzero(np.array(rows) % ranks.size == ranks.rank)
        fill(examples.owner, examples.chunks, own, np.array(rows)[own], examples.size)
    for name, (chunks, positions) in edited.items():
        fill(f"The edit of {name!r}", chunks, sample.pool[positions], layout.edited[name], len(sample.keys))
    for matrix in (outputs, *matrices.values(), *summaries.values()):
        ranks.add_up(matrix)  # Each row is zero on all ranks but one.

    with ranks.together():
        designs, estimator = concept_designs(plan, sample, layout), as_estimator(plan.options.estimator)
        detectors = _detectors(plan, designs, summaries, matrices, layout.pool)
        centred = {name: ActivationMatrix(matrix, layout.blocks, layout.pool) for name, matrix in matrices.items()}
        layers = fit_layers(centred, designs, estimator)
    return FittedCAVs(designs, layers, outputs.cpu(), layout, detectors)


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


def _store(pairs: Sequence[tuple[Tensor, Tensor]], rows: Rows) -> None:
    """Copy each pair's vectors into `rows` of its matrix, except where that is -1."""
    wanted = np.flatnonzero(rows >= 0)
    source, target = to_device(np.stack([wanted, rows[wanted]]), pairs[0][0].device)
    for matrix, vectors in pairs:
        vectors = vectors.to(matrix.device).to(matrix.dtype)
        matrix.index_copy_(0, target, vectors if len(wanted) == len(rows) else vectors[source])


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
