"""The audit of single examples: each one's sensitivity and alignment, and the extremes to look at."""

from collections import ChainMap
from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_tcav.data import loaders
from lightning_tcav.data.previews import BLANK, preview
from lightning_tcav.engine import frames
from lightning_tcav.engine.analyses.protocol import Context, ScoredBatch, own_output
from lightning_tcav.engine.overlays import overlays, previews_in, tokenizer_of
from lightning_tcav.engine.ranks import Ranks
from lightning_tcav.stats.states import Records

EXTREMES = 6


class ExampleAudit:
    """The tables "examples" and "extremes"."""

    def __init__(self, context: Context) -> None:
        self._context, self.examples, self.objective = context, context.sample.scored, own_output
        shape, device = (len(context.cavs.designs), len(context.cavs.layers)), context.plan.runtime.work_device
        numbers, values = torch.empty(0, dtype=torch.int64), torch.empty(0, *shape, dtype=context.plan.spec.dtype)
        self._records = Records(device, id=numbers, target=numbers, sensitivity=values, alignment=values)
        self._tables: dict[str, pd.DataFrame] = {}

    def update(self, scored: ScoredBatch) -> None:
        layers = self._context.cavs.layers

        def along(vectors: Mapping[str, Tensor]) -> Tensor:
            return torch.stack([vectors[name].to(cavs.main) @ cavs.main.T for name, cavs in layers.items()], dim=2)

        centred = {name: scored.activations[name].to(cavs.main) - cavs.matrix.centre for name, cavs in layers.items()}
        alignment = along({name: torch.nn.functional.normalize(vectors) for name, vectors in centred.items()})
        ids = torch.tensor(scored.ids)
        for target, gradients in zip(scored.rounds, scored.gradients[self.objective], strict=True):
            self._records.update(id=ids, target=target, sensitivity=along(gradients), alignment=alignment)

    def merge(self, ranks: Ranks) -> None:
        """The tables are made here, since each rank must contribute the pictures of the examples that it holds."""
        ranks.merge(self._records)
        with ranks.together():
            examples = self._examples()
            extremes = _extremes(examples)
            own = self._previews(sorted(set(extremes["id"])))
        shown = {id_: found for previews in ranks.gather(own) for id_, found in previews.items()}
        most = extremes[extremes["end"] == "most"]
        wanted = list(zip(most["concept"], most["layer"], most["id"].tolist(), strict=True))
        context, sample = self._context, self._context.sample
        own_maps = overlays(
            context.plan, context.probe, sample.chunks(), len(sample.keys), wanted, context.cavs.detectors
        )
        maps = dict(ChainMap(*ranks.gather(own_maps)))
        self._tables = {"examples": examples.drop(columns="id")}
        if len(extremes):
            keys = zip(extremes["concept"], extremes["layer"], extremes.pop("id"), strict=True)
            previews = [BLANK | shown.get(key[2], {}) | maps.get(key, {}) for key in keys]
            self._tables["extremes"] = extremes.join(pd.DataFrame(previews))

    def tables(self) -> dict[str, pd.DataFrame]:
        return self._tables

    def _examples(self) -> pd.DataFrame:
        cavs, records = self._context.cavs, self._records.columns()
        counted = (records["target"] >= 0).numpy()
        ids, target, sensitivity, alignment = (values.numpy()[counted] for values in records.values())
        for values in (sensitivity, alignment):
            values[:, ~frames.usable(cavs)] = np.nan
        index = self._context.sample.lines.indices.numpy()[ids]
        order = np.lexsort((target, index))
        concept, layer, example = (axis.ravel() for axis in np.indices((*alignment.shape[1:], len(order))))
        example = order[example]
        return frames.frame_of(
            concept=np.array(cavs.names, dtype=object)[concept],
            layer=np.array(list(cavs.layers), dtype=object)[layer],
            target=np.array(self._context.task.names)[target[example]],
            index=index[example],
            sensitivity=sensitivity[example, concept, layer],
            alignment=alignment[example, concept, layer],
            id=ids[example],
        )

    def _previews(self, ids: list[int]) -> dict[int, dict[str, str]]:
        plan, sample = self._context.plan, self._context.sample
        if not loaders.is_indexed(sample.data.loader):
            return previews_in(plan, sample.chunks(), ids)
        # Items still hold the text that a collate_fn turns into tokens.
        own, tokenizer = [id_ for id_ in ids if id_ in sample.row_of], tokenizer_of(plan)
        items = sample.data.items_at(sample.lines.indices[own].tolist())
        return {id_: preview(item, plan.reading.roles, tokenizer) for id_, item in zip(own, items, strict=True)}


def _extremes(examples: pd.DataFrame) -> pd.DataFrame:
    ends = [examples.iloc[:0].assign(end="")]
    for _, rows in examples.dropna().groupby(["concept", "layer"], sort=False):
        rows = rows.drop_duplicates("id").sort_values("alignment", ascending=False, kind="stable")
        ends += [rows.head(EXTREMES).assign(end="most"), rows.tail(EXTREMES)[::-1].assign(end="least")]
    return pd.concat(ends, ignore_index=True)
