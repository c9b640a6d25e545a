"""Pictures of chosen examples, and concepts' maps laid over them, for the example audit and for discovery."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from lightning_tcav.data.fields import Batch, node_at
from lightning_tcav.data.layout import Rows, rows_of
from lightning_tcav.data.previews import Tokenizer, highlighted, preview
from lightning_tcav.data.reference import Chunk
from lightning_tcav.engine.detectors import Detectors, concept_maps
from lightning_tcav.engine.passes import run_passes
from lightning_tcav.engine.plan import EvaluationPlan
from lightning_tcav.model.pooling import Positions
from lightning_tcav.model.probe import Probe
from lightning_tcav.results.detectors import mappable

Shown = tuple[str, str | None, int]  # A concept, a layer or `None` for all, and an example's id.


def overlays(
    plan: EvaluationPlan,
    probe: Probe,
    chunks: Iterable[Chunk],
    count: int,
    wanted: Sequence[Shown],
    detectors: Detectors,
) -> dict[Shown, dict[str, str]]:
    """`highlighted` for each of `wanted` that this rank holds, among `count` examples. It is a collective."""
    if plan.layout.axes.get(plan.layout.main) != 0:
        return {}
    used = {
        (concept, layer): {name: one for name, one in mappable(detectors, concept).items() if layer in (name, None)}
        for concept, layer in {key[:2] for key in wanted}
    }
    keys = [key for key in wanted if used[key[:2]]]
    is_wanted, found, tokenizer = np.zeros(count, dtype=bool), {}, tokenizer_of(plan)
    is_wanted[[id_ for *_, id_ in keys]] = True

    def compute(batch: Batch, _: Rows) -> tuple[object, Mapping[str, Positions]]:
        return node_at(batch, plan.layout.main), probe.positions(plan.runtime.place(batch))

    def keep(outcome: tuple[object, Mapping[str, Positions]], ids: Rows) -> None:
        (inputs, positions), rows = outcome, {id_: row for row, id_ in enumerate(ids.tolist())}
        here = [key for key in keys if key[2] in rows]
        maps = {key: concept_maps(positions, used[key], inputs) for key in {key[:2] for key in here}}
        for key in here:
            found[key] = highlighted(inputs[rows[key[2]]], maps[key[:2]][rows[key[2]]], tokenizer)  # type: ignore[index]

    run_passes(plan, chunks, is_wanted, plan.budget.backward_batch_size, compute, keep)
    return found


def previews_in(plan: EvaluationPlan, chunks: Iterable[Chunk], wanted: Sequence[int]) -> dict[int, dict[str, str]]:
    """A `preview` of each wanted example in `chunks`, if their batches can be taken apart."""
    if not plan.layout.is_divisible or any(plan.layout.axes.values()):
        return {}
    found, tokenizer = dict[int, dict[str, str]](), tokenizer_of(plan)
    for batch, ids in chunks:
        if len(rows := np.flatnonzero(np.isin(ids, wanted))):
            items = rows_of(batch)
            found |= {int(ids[row]): preview(items[row], plan.reading.roles, tokenizer) for row in rows}
    return found


def tokenizer_of(plan: EvaluationPlan) -> Tokenizer | None:
    candidates = (getattr(owner, "tokenizer", None) for owner in (plan.collate, plan.runtime.datamodule, plan.model))
    return next((tokenizer for tokenizer in candidates if hasattr(tokenizer, "decode")), None)
