"""One evaluation: fit the CAVs, update with each validation batch, compute the result."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_tcav.data.batches import take_rows
from lightning_tcav.data.fingerprint import SKETCH_SIZE, fingerprint, sketch, with_labels
from lightning_tcav.engine import frames
from lightning_tcav.engine.audit import ExampleLog, Interventions
from lightning_tcav.engine.plan import Study
from lightning_tcav.engine.provenance import describe
from lightning_tcav.errors import TCAVError
from lightning_tcav.results.result import TCAVResult
from lightning_tcav.stats.activations import ActivationMatrix
from lightning_tcav.stats.cavs import Classifier, LayerCAVs
from lightning_tcav.stats.gradients import GradientStats

MAX_SUBGROUPS = 100
# Gradients wait until they amount to this many values, since each projection reads all the activations.
_PENDING_VALUES = 2**23
_CACHED_VALUES = 2**19


class Evaluation:
    """The model's weights must not change between construction and `compute`.

    Construction and `compute` are collectives, and fail on all ranks or on none. `update` is local.

    Args:
        advance: Called with the number of reference examples that each pass has covered.
    """

    def __init__(self, study: Study, advance: Callable[[int], Any] = lambda _: None) -> None:
        self.study, self._isolation = study, study.isolation()
        self._device, ranks = study.runtime.work_device, study.runtime.ranks
        with self._isolation():
            with ranks.together():
                activations = self._activations(advance)
            for matrix in activations.values():
                for rank, share in enumerate(study.feed.shares):
                    ranks.broadcast(matrix[share], rank)
            with ranks.together():
                sets, pool = [examples.rows for examples in study.reference.sets], study.reference.pool.rows
                self.cavs = {
                    name: LayerCAVs(
                        ActivationMatrix(matrix, sets, pool), study.designs, _estimator(study.options.estimator)
                    )
                    for name, matrix in activations.items()
                }
                self.tallies: dict[str | None, dict[str, GradientStats]] = {None: self._new_tallies()}
                audits = study.options.audits
                self._examples = ExampleLog(study, self.cavs) if "examples" in audits else None
                self._interventions = Interventions(study, self.cavs) if "interventions" in audits else None
                self._sketch = torch.zeros(SKETCH_SIZE, dtype=torch.float64, device=self._device)
        self._enough = min(max(_PENDING_VALUES // max(study.survey.widths.values()), 32), 4096)
        self._pending: list[tuple[dict[str, Tensor], Tensor, Any]] = []
        self._waiting = self._position = self._batches = 0

    def update(self, batch: Any) -> None:
        """Score a validation batch that is on the model's device."""
        with self._isolation():
            for part, counted, indices in self._parts(batch):
                self._score(part, counted, indices)

    def compute(self, failure: Exception | None = None, **context: Any) -> TCAVResult:
        """The result over all ranks. `failure` is what went wrong on this rank, if anything did."""
        study, ranks = self.study, self.study.runtime.ranks
        with self._isolation():
            with ranks.together():
                if failure is not None:
                    raise failure
                self._flush()
            names = sorted({name for known in ranks.gather(list(self.tallies)) for name in known if name is not None})
            with ranks.together():
                subgroups = {name: self._subgroup(name) for name in names}
            tallies = [tally for group in (self.tallies[None], *subgroups.values()) for tally in group.values()]
            ranks.add_up([self._sketch, *(state for tally in tallies for state in tally.sums())])
            if self._interventions:
                ranks.add_up([self._interventions.sums])
            records = ranks.gather(self._examples.records) if self._examples else []
            with ranks.together():
                if not (self._sketch[0] or study.task.explicit):
                    raise TCAVError("No validation example has a label that counts. Check the labels and `targets`.")
                scores, histograms = frames.scores(study, self.cavs, self.tallies[None])
                tables = {"scores": scores, "cosines": frames.cosines(study, self.cavs)}
                if subgroups:
                    tables["subgroups"] = frames.subgroups(study, self.cavs, subgroups)
                if self._examples:
                    tables |= self._examples.tables([record for part in records for record in part])
                if self._interventions:
                    tables["interventions"] = self._interventions.table()
                provenance = describe(study, fingerprint(self._sketch)) | context
                return TCAVResult(tables, provenance, frames.main_cavs(study, self.cavs), histograms)

    def _activations(self, advance: Callable[[int], Any]) -> dict[str, Tensor]:
        study = self.study
        matrices = {
            name: torch.empty(study.reference.size, width, dtype=study.survey.dtype, device=self._device)
            for name, width in study.survey.widths.items()
        }
        for examples, rows, batch in study.feed:
            activations = study.probe.activations(batch)
            study.check_widths(activations, examples.owner)
            for name, vectors in activations.items():
                matrices[name].index_copy_(0, rows, vectors.to(matrices[name]))
            advance(len(rows))
        if study.sharded:  # Keep the ranks that have more batches company.
            for _ in range(study.passes - len(study.feed.parts)):
                study.probe.activations(study.batch_of(study.reference.pool.items[:2], study.reference.pool))
        return matrices

    def _parts(self, batch: Any) -> Iterator[tuple[Any, NDArray[np.bool_], NDArray[np.int64]]]:
        """The pieces of `batch` worth a pass, with which of their examples count, and their indices."""
        study = self.study
        size = study.survey.size_of(batch)
        counted = study.data.counted(self._position, size, self._batches)
        indices = np.arange(self._position, self._position + size)
        self._position, self._batches = self._position + size, self._batches + 1
        if (study.chosen is not None or self._examples) and study.data.order is not None:
            indices = study.data.order[indices]
        if study.chosen is not None:
            counted &= study.chosen[indices]
        whole = counted.all() and (size <= study.batch_size or study.runtime.device.type != "cpu")
        if study.sharded or (counted.any() and (whole or not study.survey.can_split)):
            yield batch, counted, indices
        elif counted.any():
            wanted = np.flatnonzero(counted)
            for rows in np.array_split(wanted, -(-len(wanted) // study.batch_size)):
                yield take_rows(batch, rows), counted[rows], indices[rows]

    def _score(self, batch: Any, counted: NDArray[np.bool_], indices: NDArray[np.int64]) -> None:
        study, probe, task = self.study, self.study.probe, self.study.task
        subgroups = study.subgroups_of(batch, len(counted)) if study.subgroups_of else None
        with probe.trace(batch) as trace:
            members = task.members(trace.answer.labels, len(counted))
            if not counted.all():
                members = members & torch.from_numpy(counted).to(members.device, non_blocking=True)[:, None]
            rounds = task.rounds(members, fixed=study.sharded)
            gradients = [probe.gradients(trace, task.weights(t), again=t is not rounds[-1]) for t in rounds]
        if self._examples or self._interventions:
            activations = probe.pool(trace.values, trace.mask)
            if self._examples:
                self._examples.add(activations, rounds, gradients, indices)
            if self._interventions:
                self._interventions.add(batch, trace, activations, rounds)
        if rounds:
            rows = sketch(batch, len(counted), probe.batch_axis, trace.mask).to(self._device)
            self._sketch += with_labels(rows, rounds[0].to(self._device)).sum(0)
        for target, by_layer in zip(rounds, gradients, strict=True):
            study.check_widths(by_layer, "A validation batch")
            self._pending.append((by_layer, target, subgroups))
            self._waiting += len(target)
        if self._waiting >= self._enough:
            self._flush()

    def _flush(self) -> None:
        pending, self._pending, self._waiting = self._pending, [], 0
        if not pending:
            return
        gradients, targets, subgroups = zip(*pending, strict=True)
        target = torch.cat(targets).to(self._device)
        names = np.concatenate(subgroups) if self.study.subgroups_of else np.array([])
        for layer, cavs in self.cavs.items():
            waiting = torch.cat([by_layer.pop(layer) for by_layer in gradients]).to(self._device)
            # A CPU is several times faster if the sensitivities stay in its cache.
            step = max(_CACHED_VALUES // cavs.count, 64) if self._device.type == "cpu" else len(waiting)
            for part in (slice(start, start + step) for start in range(0, len(waiting), step)):
                found = (*cavs.project(waiting[part]), target[part])
                self.tallies[None][layer].add(*found)
                for name in np.unique(names[part]):
                    self._subgroup(str(name))[layer].add(*take_rows(found, np.flatnonzero(names[part] == name)))

    def _subgroup(self, name: str) -> dict[str, GradientStats]:
        if name not in self.tallies:
            if len(self.tallies) > MAX_SUBGROUPS:
                raise TCAVError(f"`subgroups` has more than {MAX_SUBGROUPS} values. Pass a function that bins them.")
            self.tallies[name] = self._new_tallies()
        return self.tallies[name]

    def _new_tallies(self) -> dict[str, GradientStats]:
        return {name: GradientStats(cavs, len(self.study.task.names)) for name, cavs in self.cavs.items()}


def _estimator(estimator: Any) -> str | Classifier:
    if isinstance(estimator, str):
        return estimator
    from lightning_tcav.captum import as_estimator  # Captum is slow to import.

    return as_estimator(estimator)
