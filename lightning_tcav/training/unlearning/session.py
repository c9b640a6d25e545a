"""One call of `fit` with unlearning: changing each training batch on its way in, and its loss on the way out."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import cast

import numpy as np
import torch
from pytorch_lightning import Trainer
from torch import Tensor

from lightning_tcav.compat.torch import eager, is_compiled
from lightning_tcav.data.concept import Concept
from lightning_tcav.data.fields import Batch, copy_of
from lightning_tcav.devices import host_by_default, to_device
from lightning_tcav.engine.plan import read_labels
from lightning_tcav.errors import TCAVError
from lightning_tcav.model.interception import Method, intercepting
from lightning_tcav.model.isolation import Reset, replaced, saved_randomness, silenced
from lightning_tcav.model.lineage import StepRecorder
from lightning_tcav.model.readers import as_rows
from lightning_tcav.model.replay import Catcher, run_to
from lightning_tcav.model.route import find_route
from lightning_tcav.training.unlearning.offsets import ColumnOffsets
from lightning_tcav.training.unlearning.pairs import Pairs, paired, penalty
from lightning_tcav.training.unlearning.plan import UnlearningPlan, plan_unlearning

_PATIENCE = 200  # An edit that has changed none of this many examples is a mistake.


@dataclass(frozen=True)
class _Arrival:
    """What is known of a training batch before Lightning moves it."""

    plan: UnlearningPlan
    cells: Mapping[str, Tensor]  # By column.
    pairs: Pairs | None
    rewind: Reset  # Puts the generators back, so that the twin gets the same augmentation and dropout.


class UnlearningSession:
    """It makes no collectives of its own: each rank learns the columns from its own batches."""

    def __init__(
        self, trainer: Trainer, concepts: Mapping[str, Concept], head: str | None, offsets: dict[str, ColumnOffsets]
    ) -> None:
        self._trainer, self._concepts, self._head, self._offsets = trainer, concepts, head, offsets
        self._arrival: _Arrival | None = None
        self._unchanged = {repr(name): 0 for name, concept in concepts.items() if concept.edit}
        self._whole_run, self._one_batch = ExitStack(), ExitStack()
        self._whole_run.enter_context(intercepting(trainer.precision_plugin, "convert_input", self._receive))

    def start_batch(self) -> None:
        """The module holds something of ours only during a batch, so that it can be copied or pickled in between."""
        self.end_batch()
        self._one_batch.enter_context(intercepting(self._trainer.lightning_module, "training_step", self._step))

    def end_batch(self) -> None:
        self._one_batch.close()

    def close(self) -> None:
        self.end_batch()
        self._whole_run.close()

    def _receive(self, convert: Method, batch: Batch) -> Batch:
        if not self._trainer.training:
            return convert(batch)
        with host_by_default():
            plan = (
                self._arrival.plan
                if self._arrival
                else plan_unlearning(self._trainer, batch, self._concepts, self._head)
            )
            cells, pairs = self._cells(plan, batch), self._pairs(plan, batch) if plan.editors else None
        self._arrival = _Arrival(plan, cells, pairs, saved_randomness(self._trainer.strategy.root_device))
        return convert(pairs.trained if pairs else batch)

    def _cells(self, plan: UnlearningPlan, batch: Batch) -> dict[str, Tensor]:
        words: dict[float, str] = {}
        codes, cells = plan.columns.read(batch, np.arange(plan.layout.size_of(batch)), words), {}
        for key, column in zip(plan.columns.sources, codes.T, strict=True):
            state = self._offsets.setdefault(key.concept, ColumnOffsets.empty(len(plan.task.names)))
            cells[key.concept] = state.cells_of(column, any(code in words for code in column.tolist()), str(key))
        return cells

    def _pairs(self, plan: UnlearningPlan, batch: Batch) -> Pairs:
        """Several edits take turns."""
        editor = plan.editors[self._trainer.fit_loop.total_batch_idx % len(plan.editors)]
        if editor.owner in self._unchanged:
            edited, changed = editor(batch, np.zeros(1, dtype=np.uint64))
            count = self._unchanged.pop(editor.owner) + len(changed)
            if not changed.any():
                self._unchanged[editor.owner] = count
                if count >= _PATIENCE:
                    raise TCAVError(
                        f"The `edit` of {editor.owner} changes no training input. It must return them changed."
                    )
        else:
            edited = editor.apply(batch, 0)
        return paired(batch, edited, plan.layout)

    def _step(self, step: Method, batch: Batch, *args: object) -> object:
        assert self._arrival is not None
        arrival, plan, module = self._arrival, self._arrival.plan, self._trainer.lightning_module
        catcher = Catcher(plan.reader.route.trail, stops=False, change=partial(self._offset, arrival))
        penalties: list[Tensor] = []
        with ExitStack() as stack:
            if self._is_compiled:  # Compiled code would skip our hooks.
                stack.enter_context(eager())
            twin = self._twin_logits(arrival, arrival.pairs.twin, step, args) if arrival.pairs else None

            def penalised(loss: Tensor) -> Tensor:
                """The first loss that follows the logits gets the penalty."""
                if penalties or catcher.found is None or twin is None or arrival.pairs is None:
                    return loss
                penalties.append(penalty(catcher.found, twin, arrival.pairs.is_edited, plan.family))
                return loss + penalties[0].to(loss.dtype)

            backward = module.manual_backward
            stack.enter_context(
                replaced(module, "manual_backward", lambda loss, *a, **k: backward(penalised(loss), *a, **k))
            )
            stack.enter_context(catcher.watching(module))
            is_recoded, size = plan.reader.reading.labels_need_a_pass, len(next(iter(arrival.cells.values()), ()))
            record = stack.enter_context(StepRecorder(module, batch).recording()) if size and is_recoded else None
            labels = read_labels(plan.reader.reading, batch, size) if size and not is_recoded else None
            outcome = step(batch, *args)

        if catcher.found is not None:  # A step may skip a batch.
            if record and (sighting := find_route(record, self._head)):
                labels = plan.reader.reading.as_labels(sighting.labels, size)
            if labels is not None:
                self._learn_columns(arrival, labels, catcher.found)
        if outcome is None or not module.automatic_optimization:
            return outcome
        if isinstance(outcome, Mapping):
            return {**outcome, "loss": penalised(outcome["loss"])}
        return penalised(cast(Tensor, outcome))

    def _twin_logits(self, arrival: _Arrival, twin: Batch, step: Method, args: tuple[object, ...]) -> Tensor:
        module, resume = self._trainer.lightning_module, saved_randomness(self._trainer.strategy.root_device)
        arrival.rewind()
        try:
            with silenced(module):
                return run_to(
                    arrival.plan.reader.route.trail, module, partial(step, arrival.plan.transfer(copy_of(twin)), *args)
                )
        finally:
            resume()

    def _offset(self, arrival: _Arrival, logits: Tensor) -> Tensor:
        with host_by_default():
            offsets = [self._offsets[name].offsets(cells, arrival.plan.task) for name, cells in arrival.cells.items()]
        if not offsets:
            return logits
        total = torch.stack(offsets).sum(0)
        if total.numel() != logits.numel():
            raise TCAVError(
                f"For {len(total)} examples the step made logits of shape {tuple(logits.shape)}, so ConceptUnlearning "
                "cannot match the column to them. Give the concept as an `edit`."
            )
        return logits + to_device(total.reshape(logits.shape), logits.device).to(logits.dtype)

    @host_by_default()
    def _learn_columns(self, arrival: _Arrival, labels: Tensor, logits: Tensor) -> None:
        rows = as_rows(logits.detach()).float().cpu()
        with torch.autocast("cpu", enabled=False):
            for name, cells in arrival.cells.items():
                self._offsets[name].update(cells, labels, rows, arrival.plan.task)

    @cached_property
    def _is_compiled(self) -> bool:
        return is_compiled(self._trainer.lightning_module)
