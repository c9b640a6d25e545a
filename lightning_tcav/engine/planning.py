"""Building an `EvaluationPlan`. This is where bad configurations fail."""

from collections.abc import Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from lightning_tcav.data import loaders
from lightning_tcav.data.columns import names_a_field, read_field
from lightning_tcav.data.edits import Editor
from lightning_tcav.data.fields import Batch, Item, bytes_of, copy_of, describe, node_at
from lightning_tcav.data.fingerprint import hashes
from lightning_tcav.data.layout import BatchLayout
from lightning_tcav.data.reference import ExampleReader, ExampleSet, Reference, collated, read_reference
from lightning_tcav.data.validation import ValidationData
from lightning_tcav.devices import host_by_default, users_default_device
from lightning_tcav.engine import memory
from lightning_tcav.engine.annotations import Annotations
from lightning_tcav.engine.budget import Budget
from lightning_tcav.engine.options import Options
from lightning_tcav.engine.plan import EvaluationPlan, isolated_run, labels_of
from lightning_tcav.engine.runtime import Runtime
from lightning_tcav.errors import CallFailedError, TCAVError
from lightning_tcav.model.isolation import Reset, seed_everything
from lightning_tcav.model.lineage import StepRecorder
from lightning_tcav.model.probe import Probe
from lightning_tcav.model.readers import AdapterReader, ForwardReader, Reader, StepReader, rehearse
from lightning_tcav.model.route import find_route
from lightning_tcav.model.spec import ModelSpec, Request, Variation, explaining_failure, inspect_model
from lightning_tcav.model.task import Task

_VALIDATION = "The validation data"
_LABELS_FROM_PASSES = 32  # How many labels to check at the start, where each takes a pass through the model.


@host_by_default()
def build_plan(
    model: nn.Module,
    options: Options,
    runtime: Runtime,
    data: ValidationData,
    delivered: Batch | None = None,
    record: StepRecorder | None = None,
) -> EvaluationPlan:
    """Find the output and the labels, read the concepts, and choose the layers. It fails on all ranks or on none.

    Args:
        delivered: A batch that the loader has given, if there has been one.
        record: A recording of the user's real step. Without one, the step is rehearsed.
    """
    with isolated_run(model, options, runtime, data.collate) as reset:
        setting = _Setting(model, options, runtime, data, _shared_sample(data, delivered, options, runtime), reset)
        try:
            return _plan_for(setting, *_find_reader(setting, record))
        except CallFailedError as error:
            # The model may be tied to its batch size, as by `x.view(32, -1)`. If not, the first error stands.
            setting = replace(
                setting, fixed_size=data.batch_size if loaders.collates(data.loader) else len(setting.sample)
            )
            with suppress(CallFailedError):
                return _plan_for(setting, *_find_reader(setting, record))
            raise error


@host_by_default()
def replan(plan: EvaluationPlan, data: ValidationData, delivered: Batch | None) -> EvaluationPlan:
    """Read the concepts again for validation data that has changed. They may share its transform."""
    model, options, runtime = plan.model, plan.options, plan.runtime
    with isolated_run(model, options, runtime, data.collate) as reset:
        sample = _shared_sample(data, delivered, options, runtime)
        setting = _Setting(model, options, runtime, data, sample, reset, plan.spec.template.fixed_size)
        return _plan_for(setting, plan.reader, None, plan.task)


@host_by_default()
def check_step(model: nn.Module, options: Options, runtime: Runtime, lookalike: Batch) -> None:
    """Fail as `build_plan` would if the step's output or labels cannot be told, without any validation data.

    Args:
        lookalike: A batch on the model's device that may be laid out as a validation batch is. If the step fails
            on it, nothing is concluded. Nor is anything from its labels' values, which mixup or smoothing may change.
    """
    if options.forward is not None or runtime.step is None:
        return
    with isolated_run(model, options, runtime, default_collate), suppress(CallFailedError):
        batch = copy_of(lookalike)
        with runtime.ranks.together(), users_default_device(), runtime.precision():
            rehearse(model, runtime.step, batch, options.head)


@dataclass(frozen=True)
class _Setting:
    """What every stage of planning works from."""

    model: nn.Module
    options: Options
    runtime: Runtime
    data: ValidationData
    sample: list[Item]  # Of validation items.
    reset: Reset
    fixed_size: int | None = None

    def batch_of(self, count: int) -> Batch:
        """Batches of any count have the same two examples, and so are padded alike."""
        # A loader that takes one at a time may have examples of all sizes, which cannot share a batch.
        items = self.sample[0], self.sample[-1 if self.data.batch_size > 1 else 0]
        return collated(self.data.collate, [items[index % 2] for index in range(count)], _VALIDATION)

    def model_batch(self, count: int) -> Batch:
        return self.runtime.place(self.batch_of(self.fixed_size or count))


def _shared_sample(data: ValidationData, delivered: Batch | None, options: Options, runtime: Runtime) -> list[Item]:
    """The same items on every rank, so that all make the same passes and reach the same plan."""
    with runtime.ranks.together():
        own = [copy_of(item) for item in data.sample(delivered, options.seed)]
    sample = runtime.ranks.first(own or None)
    if sample is None:
        raise TCAVError("The validation data is empty. Give it at least one example.")
    return sample


def _find_reader(setting: _Setting, record: StepRecorder | None) -> tuple[Reader, Tensor | None]:
    """Also the labels that a real step made, if they would otherwise take more runs of it."""
    model, options, runtime = setting.model, setting.options, setting.runtime
    setting.reset()
    ranks, step = runtime.ranks, runtime.step
    if options.forward is None and step is not None:
        is_recorded = any(ranks.gather(record is not None))
        with ranks.together():
            if is_recorded:
                sighting = find_route(record, options.head) if record else None
            else:
                with users_default_device(), runtime.precision():
                    sighting = rehearse(model, step, copy_of(setting.model_batch(2)), options.head)
        if route := ranks.first(sighting.route if sighting else None):
            reader, labels = StepReader(model, step, route, options.head), None
            if sighting and is_recorded and route.labels_are_recoded:
                labels = reader.reading.as_labels(sighting.labels, len(sighting.outputs))
            return reader, ranks.first(labels)
    if options.head is not None:
        raise TCAVError("`head` chooses among a validation step's outputs, but no step runs the model. Use `forward=`.")
    with ranks.together(), explaining_failure(), users_default_device(), runtime.precision():
        batch = copy_of(setting.model_batch(2))
        if options.forward is not None:
            return AdapterReader.of(model, options.forward, batch), None
        return ForwardReader.of(model, batch, _keys_for_us(options)), None


def _plan_for(
    setting: _Setting, reader: Reader, seen_labels: Tensor | None, earlier_task: Task | None = None
) -> EvaluationPlan:
    model, options, runtime, data, sample = (
        setting.model,
        setting.options,
        setting.runtime,
        setting.data,
        setting.sample,
    )
    roles, padding_id = reader.reading.roles, _padding_id(model)
    with runtime.ranks.together():  # No model pass is in this block, since one may be a collective too.
        _check_audits(options, data)
        pair, triple = setting.batch_of(2), setting.batch_of(3)
        layout = BatchLayout.of(pair, triple, roles, padding_id)
        placed_layout = BatchLayout.of(runtime.place(pair), runtime.place(triple), roles, padding_id)
        if options.subgroups is not None:
            read_field(options.subgroups, runtime.place(pair), 2, "`subgroups`")
        names = [str(name) for name in _class_names(model, data, is_recoded=False) or ()]
        examples = ExampleReader(sample, data, roles, layout, options.transform, names, checks_size=not earlier_task)
        reference = read_reference(options.named, options.random, examples)
        labelled = _labelled(options, reference)
        annotations = Annotations.of(options.named, labelled)
        annotations.check(data, runtime.ranks.size)
        annotations.read(pair, np.zeros(2, dtype=np.int64), {})
        steps = range(0, len(sample), data.batch_size)
        batches = [collated(data.collate, sample[start : start + data.batch_size], _VALIDATION) for start in steps]
        editors = _editors(options, layout, batches)

    with runtime.ranks.together():
        probe = Probe(reader, placed_layout, runtime.precision, setting.reset, {}, setting.fixed_size)
        sizes = {getattr(node_at(item, roles.main_path(item)), "shape", None) for item in sample}
        variations = _variations(reference, reader, layout, runtime)
        request = Request(options.layer_names, options.pooling, len(sizes) > 1, variations, runtime.ranks.size > 1)
        spec = inspect_model(model, probe, (setting.model_batch(2), setting.model_batch(3)), request)
        probe = spec.probe(setting.reset)
        task = earlier_task or _task(
            setting, spec, _sample_labels(batches, probe, runtime) if seen_labels is None else seen_labels
        )
        plan = EvaluationPlan(
            model,
            options,
            runtime,
            spec,
            task,
            reference,
            {name: _concept_labels(examples, task, probe, runtime) for name, examples in labelled.items()},
            editors,
            annotations,
            layout,
            data.collate,
            Budget.of(spec, bytes_of(pair) // 2, data.batch_size, runtime.device),
            filler=setting.batch_of(setting.fixed_size or 2),
            sample_hashes=torch.cat([hashes(batch, layout) for batch in batches]).numpy(),
        )
        _check_example_sizes(plan, probe)
        if options.named:
            memory.check_fits(memory.Job.of(plan, data.size), runtime.work_device)
    return plan


def _task(setting: _Setting, spec: ModelSpec, labels: Tensor) -> Task:
    reading, targets = spec.template.reader.reading, setting.options.chosen_targets
    names = _class_names(setting.model, setting.data, reading.labels_need_a_pass and bool(reading.roles.labels))
    if reading.segmentation:
        return replace(
            Task.infer(reading.segmentation.classes, labels, "sigmoid", names, targets), is_segmentation=True
        )
    return Task.infer(spec.output_width, labels, reading.family, names, targets)


def _editors(options: Options, layout: BatchLayout, batches: Sequence[Batch]) -> dict[str, Editor]:
    seed_with = partial(seed_everything, device=torch.device("cpu"))
    edits = {name: concept.edit for name, concept in options.named.items() if callable(concept.edit)}
    return {name: Editor.of(repr(name), edit, layout, seed_with, batches) for name, edit in edits.items()}


def _check_audits(options: Options, data: ValidationData) -> None:
    if "examples" in options.audits and loaders.is_indexed(data.loader) and loaders.fixed_order(data.loader) is None:
        raise TCAVError(
            "`audit` must know which example is which, but the validation loader shuffles. Build it with shuffle=False."
        )


def _padding_id(model: nn.Module) -> int | None:
    ids = {part.padding_idx for part in model.modules() if isinstance(part, nn.Embedding)} - {None}
    return ids.pop() if len(ids) == 1 else None


def _variations(reference: Reference, reader: Reader, layout: BatchLayout, runtime: Runtime) -> list[Variation]:
    """One for each set of fields that some concept lacks and the model might read."""
    lacking = {examples.borrowed: examples for examples in reference.sets}
    reads_one_field = isinstance(reader, ForwardReader) and layout.inputs == ((0,),) and not runtime.has_transfer_hooks
    return [
        Variation(
            (runtime.place(examples.variations[0]), runtime.place(examples.variations[1])),
            f"{examples.owner} lacks the fields {', '.join(sorted(map(describe, fields)))} of validation items, and "
            "the watched layers read at least one of them. Give its items every field, or watch earlier layers.",
        )
        for fields, examples in lacking.items()
        if examples.variations and not reads_one_field
    ]


def _sample_labels(batches: Sequence[Batch], probe: Probe, runtime: Runtime) -> Tensor:
    found: list[Tensor] = []
    for batch in batches:
        if not probe.reader.reading.labels_need_a_pass or sum(map(len, found)) < _LABELS_FROM_PASSES:
            found.append(labels_of(probe, runtime.place(batch)))
    if len({labels.shape[1] for labels in found}) > 1:
        raise TCAVError("The labels differ in shape from batch to batch. Pass `forward=` and return 'labels' from it.")
    return torch.cat(found)


def _concept_labels(examples: ExampleSet, task: Task, probe: Probe, runtime: Runtime) -> Tensor:
    """As the loss would get them, in the order of the examples."""
    labels = torch.empty(examples.size, task.label_width)
    for batch, ids in examples.chunks:
        try:
            labels[ids] = labels_of(probe, runtime.place(batch))
            task.check_range(labels[ids])
        except TCAVError as error:
            raise TCAVError(f"{examples.owner} has labels that are not the task's. {error}") from error
    return labels


def _labelled(options: Options, reference: Reference) -> dict[str, ExampleSet]:
    """The concepts to compare within classes. One with negatives or a nuisance has asked for another comparison."""
    concepts = options.named
    nuisances = {concept.nuisance for concept in concepts.values()}
    return {
        name: examples
        for name, examples in reference.concepts.items()
        if examples.is_labelled
        and concepts[name].negatives is concepts[name].nuisance is None
        and name not in nuisances
    }


def _keys_for_us(options: Options) -> list[object]:
    sources = [source for concept in options.named.values() for source in (concept.column, concept.groups)]
    return [source for source in (options.subgroups, *sources) if names_a_field(source)]


def _class_names(model: nn.Module, data: ValidationData, is_recoded: bool) -> Sequence[object] | None:
    """The dataset's names fit only labels that reach the loss as the dataset numbers them."""
    if data.attribute("target_transform") is not None:
        return None
    classes = data.attribute("classes")
    if isinstance(classes, Sized) and not is_recoded:
        return list(cast(Sequence[object], classes))
    for module in (model, *model.children()):
        names = getattr(getattr(module, "config", None), "id2label", None)
        if names and names.get(0) != "LABEL_0":
            return [names[index] for index in sorted(names)]
    return None


def _check_example_sizes(plan: EvaluationPlan, probe: Probe) -> None:
    """Run examples of the first few forms, so that none fails after an epoch of training."""
    layout, seen = plan.layout, {plan.layout.form_of(plan.filler)}
    for examples in plan.reference.sets:
        for batch, _ in (examples.chunks[0], examples.chunks[-1]):
            if layout.is_divisible and (form := layout.form_of(batch)) not in seen and len(seen) <= 4:
                seen.add(form)
                two = plan.runtime.place(layout.filled(batch, layout.size_of(plan.filler)))
                plan.spec.check_widths(probe.activations(two).pooled, examples.owner)
