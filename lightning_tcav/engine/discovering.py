"""Proposing candidates for shortcuts from a model's own activations."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset

from lightning_tcav.data.concept import Concept
from lightning_tcav.data.fields import Batch, Item
from lightning_tcav.data.previews import BLANK
from lightning_tcav.data.reference import Chunk
from lightning_tcav.engine.detectors import Detectors, fit_detectors
from lightning_tcav.engine.memory import host_memory
from lightning_tcav.engine.options import NO_CONCEPTS, Options
from lightning_tcav.engine.overlays import overlays, previews_in
from lightning_tcav.engine.passes import regrouped
from lightning_tcav.engine.plan import labels_of
from lightning_tcav.engine.scanning import Scan, numbered, scanning
from lightning_tcav.engine.store import BatchStore
from lightning_tcav.engine.strata import strata_of
from lightning_tcav.errors import TCAVError, suggest
from lightning_tcav.model.task import Task
from lightning_tcav.results.candidates import PRESENT, Candidates
from lightning_tcav.stats.mixtures import find_mixtures

CANDIDATES, MIN_EXAMPLES, SHOWN = 5, 50, 8
_USUAL = 64  # Examples that maps are held against.
_COPIES = 4  # Of the features, that are alive at once while the mixtures are fitted.


class Discovery(Candidates):
    """Features that some examples of a class have and others lack, and that go with the model's output.

    They have no verdict: a direction taken from the model's own features is relied on by construction. A person must
    look at each and judge whether it is a shortcut, or a fair part of the task.

    Attributes:
        strengths: A row per example, by its index, and a column per candidate, best first. A strength is about 0
            without the feature and 1 with it.
        spread: A row per class and a column per candidate: the share of the class's examples that have it.
        examples: Each candidate's strongest and weakest examples, with pictures and maps for the report.
    """

    def concept(self, candidate: str, *, threshold: float = PRESENT, expect: str | None = None) -> Concept:
        """A candidate as a column concept, for the data that it was found in, unshuffled.

        Args:
            candidate: Its name, such as `"candidate 1"`.
            threshold: The strength above which an example counts as having it.
            expect: See `Concept`.
        """
        if candidate not in self.strengths:
            raise TCAVError(f"There is no {candidate!r}. {suggest(candidate, self.strengths)}")
        strengths = self.strengths[candidate].reindex(range(self.strengths.index.max() + 1))
        return Concept(column=(strengths > threshold).astype(float).where(strengths.notna()).to_numpy(), expect=expect)


class _Seen(NamedTuple):
    """A row for each example."""

    summaries: dict[str, Tensor]
    outputs: Tensor
    labels: Tensor
    batches: BatchStore | None  # Those of a stream, which may not come in the same order twice.


def find_candidates(model: nn.Module, data: object, options: Options, count: int, progress: bool) -> Discovery:
    """Of `options`, only those on how to call the model count."""
    bare = Options(concepts=NO_CONCEPTS, layers=options.layers, head=options.head, forward=options.forward)
    with scanning(model, data, bare, progress=progress) as scan:
        return _discovered(scan, count)


def _discovered(scan: Scan, count: int) -> Discovery:
    seen = _read(scan)
    task = scan.plan.task.settled(seen.labels)
    strata = torch.tensor(pd.factorize(strata_of(task, seen.labels))[0])
    found = find_mixtures(list(seen.summaries.values()), task.probabilities(seen.outputs), strata, count)
    columns = [f"candidate {number}" for number in range(1, found.shape[1] + 1)]
    indices = pd.Index(scan.indices(len(strata)), name="index")
    strengths = pd.DataFrame(found.numpy(), indices, columns)
    examples = _examples(scan, seen, strata, strengths) if columns else pd.DataFrame()
    return Discovery(strengths, _spread(task, seen.labels, strengths), examples)


def _read(scan: Scan) -> _Seen:
    plan = scan.plan
    width = sum(shape.summary_width for shape in plan.spec.shapes.values()) + plan.task.output_width
    limit = host_memory()[1] // (2 * _COPIES * 4 * width)

    def compute(batch: Batch) -> list[Tensor]:
        summaries, outputs = scan.probe.summaries(placed := plan.runtime.place(batch))
        return [values.float().cpu() for values in (*summaries.values(), outputs, labels_of(scan.probe, placed))]

    parts, store = [], BatchStore(plan.layout) if scan.order is None else None
    for batch, ids in scan.chunks:
        if store is not None:
            store.add(Chunk(batch, ids))
            if store.is_due_for_pruning:  # Nothing can be dropped yet, but much goes to a file.
                store.prune(np.ones(ids[-1] + 1, dtype=bool))
        if ids[-1] >= limit:
            raise TCAVError(f"`discover` has memory for {limit:,} examples at these layers. Pass a random `Subset`.")
        parts += [[values[:size] for values in found] for found, size in scan.map(batch, compute)]
    *summaries, outputs, labels = map(torch.cat, zip(*parts, strict=True))
    if len(labels) < MIN_EXAMPLES:
        raise TCAVError(f"`discover` needs {MIN_EXAMPLES} examples or more, and got {len(labels)}. 1,000 work well.")
    if not all(values.isfinite().all() for values in (*summaries, outputs)):
        raise TCAVError("Some activations or outputs are NaN or infinite. Leave out the inputs that cause it.")
    return _Seen(dict(zip(plan.spec.layers, summaries, strict=True)), outputs, labels, store)


def _spread(task: Task, labels: Tensor, strengths: pd.DataFrame) -> pd.DataFrame:
    examples, targets = (part.numpy() for part in task.memberships(labels))
    if task.kind == "regression":
        examples = targets = examples[:0]
    shares = (strengths.iloc[examples] > PRESENT).groupby(targets).mean()
    return shares.set_axis(pd.Index([task.names[target] for target in shares.index], name="target"))


def _examples(scan: Scan, seen: _Seen, strata: Tensor, strengths: pd.DataFrame) -> pd.DataFrame:
    plan, count, rows = scan.plan, len(strengths), []
    for name, values in strengths.items():
        ranked = np.argsort(-values.to_numpy(), kind="stable")
        for end, ids in (("most", ranked[:SHOWN]), ("least", ranked[::-1][:SHOWN])):
            rows += [(name, end, id_, strengths.index[id_], values.iat[id_]) for id_ in ids.tolist()]
    table = pd.DataFrame(rows, columns=["candidate", "end", "id", "index", "strength"])
    usual, wanted = np.random.default_rng(plan.options.seed).permutation(count)[:_USUAL], np.zeros(count, dtype=bool)
    wanted[[*usual, *table["id"]]] = True
    source = _read_again(scan, wanted) if seen.batches is None else seen.batches
    chunks = list(regrouped(plan, source, wanted, plan.budget.forward_batch_size))

    detectors = _detectors(scan, seen, strata, strengths, regrouped(plan, chunks, np.isin(range(count), usual), _USUAL))
    keys = [(name, None, id_) for name, id_ in zip(table["candidate"], table["id"], strict=True)]
    shown = [key for key, end in zip(keys, table["end"], strict=True) if end == "most"]
    maps = overlays(plan, scan.probe, chunks, count, shown, detectors)
    previews = previews_in(plan, chunks, table["id"].tolist())
    pictures = pd.DataFrame([BLANK | previews.get(key[2], {}) | maps.get(key, {}) for key in keys])
    return table.drop(columns="id").join(pictures)


def _read_again(scan: Scan, wanted: np.ndarray) -> Iterator[Chunk]:
    """The wanted examples of a loader that has indices."""
    loader, positions = cast(DataLoader[Item], scan.loader), np.flatnonzero(wanted)
    few = DataLoader(
        Subset(loader.dataset, cast(np.ndarray, scan.order)[positions].tolist()),
        loader.batch_size,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
    )
    for batch, ids in numbered(scan.plan, few):
        yield Chunk(batch, positions[ids])


def _detectors(scan: Scan, seen: _Seen, strata: Tensor, strengths: pd.DataFrame, usual: Iterable[Chunk]) -> Detectors:
    """Each contrasts the examples that have a candidate with those of their class that lack it."""

    def compute(batch: Batch) -> Mapping[str, Tensor]:
        return scan.probe.activations(scan.plan.runtime.place(batch)).pooled

    parts = [(pooled, size) for batch, _ in usual for pooled, size in scan.map(batch, compute)]
    pooled = {name: torch.cat([rows[name][:size].float().cpu() for rows, size in parts]) for name in seen.summaries}
    has = (strengths > PRESENT).astype(float)
    centred = torch.tensor((has - has.groupby(strata.numpy()).transform("mean")).to_numpy().T)
    contrasts = 2 * torch.nn.functional.normalize(centred, p=1)
    return fit_detectors(scan.plan.spec, list(strengths), contrasts, seen.summaries, pooled, range(len(strata)))
