"""Everything about a measurement that stays the same from one validation to the next."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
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
from lightning_tcav.data.layout import BatchLayout, Rows
from lightning_tcav.data.reference import ExampleReader, ExampleSet, Reference, collated, read_reference
from lightning_tcav.data.sources import Transform
from lightning_tcav.data.validation import Collate, ValidationData
from lightning_tcav.engine import memory
from lightning_tcav.engine.annotations import Annotations
from lightning_tcav.engine.options import Options
from lightning_tcav.engine.runtime import Runtime
from lightning_tcav.errors import TCAVError
from lightning_tcav.model.isolation import Reset, isolated, seed_everything
from lightning_tcav.model.lineage import StepRecorder
from lightning_tcav.model.probe import Probe
from lightning_tcav.model.readers import AdapterReader, ForwardReader, Reader, Reading, StepReader, rehearse
from lightning_tcav.model.route import find_route
from lightning_tcav.model.spec import ModelSpec, Variation, explaining_failure, inspect_model
from lightning_tcav.model.task import Task

_VALIDATION = "The validation data"
_LABELS_FROM_PASSES = 32  # How many labels to check at the start, where each takes a pass through the model.


@dataclass(frozen=True)
class EvaluationPlan:
    """Built by `build_plan`, where bad configurations fail. It holds for any weights of the model."""

    model: nn.Module
    options: Options
    runtime: Runtime
    spec: ModelSpec
    task: Task
    reference: Reference
    labels: Mapping[str, Tensor]  # Of the examples of each concept that has them.
    editors: Mapping[str, Editor]
    annotations: Annotations
    layout: BatchLayout  # Of batches as the loader gives them.
    collate: Collate
    batch_size: int  # Of our own passes.
    pair: Batch  # Two validation examples, for passes whose contents do not matter.
    sample_hashes: Rows  # Of the validation items that it was planned on.

    @property
    def reader(self) -> Reader:
        return self.spec.template.reader

    @property
    def reading(self) -> Reading:
        return self.reader.reading

    @property
    def example_bytes(self) -> int:
        return max(bytes_of(self.pair) // 2, 1)

    @property
    def needs_all_outputs(self) -> bool:
        """Whether a concept's reliance compares the outputs of validation examples."""
        return bool(self.labels) or any(concept.column is not None for concept in self.options.named.values())

    @cached_property
    def can_join_batches(self) -> bool:
        """A collate_fn may sort a batch by length for an RNN, and two sorted batches do not make one."""
        return self.collate is default_collate or not any(isinstance(part, nn.RNNBase) for part in self.model.modules())

    @contextmanager
    def probing(self) -> Iterator[Probe]:
        """Access to the model that leaves no trace on it."""
        with _isolated(self.model, self.options, self.runtime, self.collate) as reset:
            yield self.spec.probe(reset)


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
    with _isolated(model, options, runtime, data.collate) as reset:
        sample = _shared_sample(data, delivered, options, runtime)
        reader, seen_labels = _find_reader(model, options, runtime, _examples(sample, data, 2), record)
        return _plan_for(model, options, runtime, data, sample, reader, reset, seen_labels=seen_labels)


def replan(plan: EvaluationPlan, data: ValidationData, delivered: Batch | None) -> EvaluationPlan:
    """Read the concepts again for validation data that has changed. They may share its transform."""
    model, options, runtime = plan.model, plan.options, plan.runtime
    with _isolated(model, options, runtime, data.collate) as reset:
        sample = _shared_sample(data, delivered, options, runtime)
        return _plan_for(model, options, runtime, data, sample, plan.reader, reset, earlier_task=plan.task)


def read_labels(reading: Reading, batch: Batch, size: int) -> Tensor:
    """The labels of a batch that has been through the transfer hooks, where they take no pass to find."""
    return reading.as_labels(None if reading.label_path is None else node_at(batch, reading.label_path), size)


def labels_of(probe: Probe, batch: Batch) -> Tensor:
    """The labels of a batch on the model's device, by a pass if need be."""
    reading, size = probe.reader.reading, probe.layout.size_of(batch)
    if reading.labels_need_a_pass:
        return reading.as_labels(probe.labels(batch), size)
    return read_labels(reading, batch, size)


@contextmanager
def _isolated(model: nn.Module, options: Options, runtime: Runtime, collate: Collate) -> Iterator[Reset]:
    edits = [concept.edit for concept in options.named.values()]
    with isolated(model, runtime.device, options.seed, others=[runtime.datamodule, collate, *edits]) as reset:
        yield reset


def _shared_sample(data: ValidationData, delivered: Batch | None, options: Options, runtime: Runtime) -> list[Item]:
    """The same items on every rank, so that all make the same passes and reach the same plan."""
    with runtime.ranks.together():
        own = [copy_of(item) for item in data.sample(delivered, options.seed)]
    sample = runtime.ranks.first(own or None)
    if sample is None:
        raise TCAVError("The validation data is empty. Give it at least one example.")
    return sample


def _examples(sample: list[Item], data: ValidationData, count: int) -> Batch:
    """A batch of two or three examples. Both have the same ones, and so are padded alike."""
    return collated(data.collate, [sample[0], sample[-1], sample[0]][:count], _VALIDATION)


def _find_reader(
    model: nn.Module, options: Options, runtime: Runtime, pair: Batch, record: StepRecorder | None
) -> tuple[Reader, Tensor | None]:
    """Also the labels that a real step made, if they would otherwise take more runs of it."""
    ranks, step = runtime.ranks, runtime.step
    if options.forward is None and step is not None:
        is_recorded = any(ranks.gather(record is not None))
        with ranks.together():
            if is_recorded:
                sighting = find_route(record, options.head) if record else None
            else:
                with runtime.precision():
                    sighting = rehearse(model, step, copy_of(runtime.place(pair)), options.head)
        if route := ranks.first(sighting.route if sighting else None):
            reader, labels = StepReader(model, step, route, options.head), None
            if sighting and is_recorded and route.labels_are_recoded:
                labels = reader.reading.as_labels(sighting.labels, len(sighting.outputs))
            return reader, ranks.first(labels)
    if options.head is not None:
        raise TCAVError("`head` chooses among a validation step's outputs, but no step runs the model. Use `forward=`.")
    with ranks.together(), explaining_failure(), runtime.precision():
        batch = copy_of(runtime.place(pair))
        if options.forward is not None:
            return AdapterReader.of(model, options.forward, batch), None
        return ForwardReader.of(model, batch, _keys_for_us(options)), None


def _plan_for(
    model: nn.Module,
    options: Options,
    runtime: Runtime,
    data: ValidationData,
    sample: list[Item],
    reader: Reader,
    reset: Reset,
    *,
    seen_labels: Tensor | None = None,
    earlier_task: Task | None = None,
) -> EvaluationPlan:
    roles, padding_id = reader.reading.roles, _padding_id(model)
    with runtime.ranks.together():  # No model pass is in this block, since one may be a collective too.
        _check_audits(options, data)
        pair, triple = _examples(sample, data, 2), _examples(sample, data, 3)
        placed = runtime.place(pair), runtime.place(triple)
        layout = BatchLayout.of(pair, triple, roles, padding_id)
        transform = options.transform or cast(Transform | None, data.attribute("transform"))
        names = [str(name) for name in _class_names(model, data, is_recoded=False) or ()]
        examples = ExampleReader(
            sample, data.collate, roles, layout, data.batch_size, transform, data.dataset, names, not earlier_task
        )
        reference = read_reference(options.named, options.random, examples)
        steps = range(0, len(sample), data.batch_size)
        batches = [collated(data.collate, sample[start : start + data.batch_size], _VALIDATION) for start in steps]
        if options.subgroups is not None:
            read_field(options.subgroups, placed[0], 2, "`subgroups`")
        labelled = _labelled(options, reference)
        annotations = Annotations.of(options.named, labelled)
        annotations.check(data, runtime.ranks.size)
        annotations.read(pair, np.zeros(2, dtype=np.int64), {})
        seed_with = partial(seed_everything, device=torch.device("cpu"))
        editors = {
            name: Editor.of(repr(name), concept.edit, layout, seed_with, batches)
            for name, concept in options.named.items()
            if concept.edit is not None
        }

    with runtime.ranks.together():
        probe = Probe(reader, BatchLayout.of(*placed, roles, padding_id), runtime.precision, reset, layers={})
        variations = _variations(reference, reader, layout, runtime)
        spec = inspect_model(model, probe, placed, options.layer_names, options.pooling, variations)
        task = earlier_task or Task.infer(
            spec.output_width,
            _sample_labels(batches, probe, runtime) if seen_labels is None else seen_labels,
            reader.reading.family,
            _class_names(model, data, reader.reading.labels_need_a_pass and bool(roles.labels)),
            options.chosen_targets,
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
            batch_size=spec.cpu_batch_size if runtime.device.type == "cpu" else data.batch_size,
            pair=pair,
            sample_hashes=torch.cat([hashes(batch, layout) for batch in batches]).numpy(),
        )
        _check_example_sizes(plan, spec.probe(reset))
        memory.check_fits(memory.Job.of(spec, task, reference, options, data.size), runtime.work_device)
    return plan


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
    layout, seen = plan.layout, {plan.layout.form_of(plan.pair)}
    for examples in plan.reference.sets:
        for batch, _ in (examples.chunks[0], examples.chunks[-1]):
            if layout.is_divisible and (form := layout.form_of(batch)) not in seen and len(seen) <= 4:
                seen.add(form)
                two = plan.runtime.place(layout.take(batch, np.zeros(2, dtype=np.int64)))
                plan.spec.check_widths(probe.activations(two)[0], examples.owner)
