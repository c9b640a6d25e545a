"""Finding out, from the first training batch, where the step's logits and labels are."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pytorch_lightning import Trainer
from pytorch_lightning.utilities import rank_zero_info

from lightning_tcav.data.concept import Concept
from lightning_tcav.data.edits import Editor
from lightning_tcav.data.fields import Batch, copy_of
from lightning_tcav.data.layout import BatchLayout
from lightning_tcav.data.reference import collated
from lightning_tcav.data.validation import ValidationData
from lightning_tcav.engine.annotations import Annotations
from lightning_tcav.engine.runtime import bind_step
from lightning_tcav.errors import TCAVError
from lightning_tcav.model.isolation import isolated
from lightning_tcav.model.readers import StepReader, as_rows, rehearse
from lightning_tcav.model.task import Task
from lightning_tcav.training.trainer import datamodule_of, transfer_of

_FAMILIES = {"multiclass": "softmax", "binary": "sigmoid", "multilabel": "sigmoid", "regression": "regression"}


@dataclass(frozen=True)
class UnlearningPlan:
    reader: StepReader
    transfer: Callable[[Batch], Batch]
    layout: BatchLayout
    task: Task
    family: str
    editors: list[Editor]
    columns: Annotations


def plan_unlearning(
    trainer: Trainer, batch: Batch, concepts: Mapping[str, Concept], head: str | None
) -> UnlearningPlan:
    module, transfer = trainer.lightning_module, transfer_of(trainer, 0)
    step, data = bind_step(module, "training_step", 0, False), ValidationData(trainer.train_dataloader)
    with isolated(module, trainer.strategy.root_device, 0, [datamodule_of(trainer), data.collate]):
        placed = transfer(copy_of(batch))
        with trainer.precision_plugin.forward_context():
            sighting = rehearse(module, step, placed, head)
        if sighting is None or sighting.route.gives_probabilities:
            raise TCAVError(
                "ConceptUnlearning found no logits in `training_step`. Compute the loss from the model's logits."
            )
        reader, item = StepReader(module, step, sighting.route, head), data.sample(batch, 0)[0]
        pair, triple = (
            collated(data.collate, [copy_of(item) for _ in range(size)], "The training data") for size in (2, 3)
        )
    layout, route = BatchLayout.of(pair, triple, reader.reading.roles, None), sighting.route
    labels = reader.reading.as_labels(sighting.labels, len(sighting.outputs))
    if route.segmentation:
        task = Task.infer(route.segmentation.classes, labels, "sigmoid", None, None)
        family = "softmax" if route.segmentation.is_exclusive else "sigmoid"
    else:
        task = Task.infer(as_rows(sighting.outputs).shape[1], labels, route.family, None, None)
        task = task.settled(labels) if len(labels) >= 16 else task  # Fewer may look one-hot by chance.
        family = _FAMILIES[task.kind]
    columns = {name: Concept(column=concept.column) for name, concept in concepts.items() if concept.column is not None}
    if columns and (route.segmentation or task.kind == "regression"):
        raise TCAVError(
            f"ConceptUnlearning can use the column of {next(iter(columns))!r} only where each example has classes. "
            "For a regression or a segmentation, give the concept as an `edit`."
        )
    # An edit draws from the run's own generators, so that it differs from epoch to epoch.
    editors = [
        Editor(repr(name), concept.edit, layout, lambda _: None, one_by_one=False)
        for name, concept in concepts.items()
        if callable(concept.edit)
    ]
    rank_zero_info(f"Unlearning {', '.join(concepts)}. It reads {route.describe()}.")
    return UnlearningPlan(reader, transfer, layout, task, family, editors, Annotations.of(columns, {}))
