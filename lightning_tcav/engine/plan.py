"""Everything about a measurement that stays the same from one validation to the next."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lightning_tcav.data.batches import extent, has_positions, labels_of, main_input, map_tensors
from lightning_tcav.data.concept import corrected_name
from lightning_tcav.data.conforming import complete
from lightning_tcav.data.fingerprint import SKETCH_SIZE, fingerprint, sketch
from lightning_tcav.data.reference import POOL_SIZE, ExampleSet, Reference
from lightning_tcav.data.validation import ValidationData
from lightning_tcav.engine import memory
from lightning_tcav.engine.feed import Feed, collated
from lightning_tcav.engine.options import Options
from lightning_tcav.engine.runtime import Runtime
from lightning_tcav.engine.selection import capped, subgroup_reader
from lightning_tcav.errors import TCAVError
from lightning_tcav.model.calling import ADAPTER_HINT, Answer, Caller
from lightning_tcav.model.isolation import Isolation, is_sharded
from lightning_tcav.model.probe import Probe
from lightning_tcav.model.spec import Survey
from lightning_tcav.model.task import Task
from lightning_tcav.stats.cavs import ConceptDesign
from lightning_tcav.stats.resampling import plan_contrast, plan_random_concepts

_SAMPLE_SIZE = 128  # Enough to tell the task and the inputs' range, when the pool is given.


class Study:
    """Reads the examples, surveys the model and plans the resampling. Bad configurations fail here."""

    def __init__(self, model: nn.Module, data: ValidationData, options: Options, runtime: Runtime) -> None:
        self.model, self.data, self.options, self.runtime = model, data, options, runtime
        self.sharded = is_sharded(model)
        self.probe = Probe(Caller(model, options.forward, options.subgroups), runtime.precision)
        self.subgroups_of = subgroup_reader(options.subgroups)
        self._isolation = self.isolation()
        with self._isolation():
            sample = data.sample(POOL_SIZE if options.random is None else _SAMPLE_SIZE, options.seed)
            # Reading comes before any model pass, since those of a sharded model are collectives too.
            with runtime.ranks.together():
                self.reference = Reference(options, data, list(sample))
            with runtime.ranks.together():
                self._plan(sample)
            runtime.ranks.add_up([self._sketches])
        self.passes = max(runtime.ranks.gather(len(self.feed.parts)))
        self.fingerprints = dict(zip(self.reference.sets, map(fingerprint, self._sketches), strict=True))

    def isolation(self) -> Isolation:
        return Isolation(self.model, self.runtime.device, self.options.seed)

    def batch_of(self, items: list[Any], examples: ExampleSet | None = None) -> Any:
        """Validation items, or those of `examples`, as a batch on the device."""
        examples = examples or ExampleSet("The validation data", 0, 0, [], [], self.data.collate)
        return self.runtime.place(map_tensors(collated(examples, items), Tensor.clone))

    def check_widths(self, activations: Mapping[str, Tensor], owner: str) -> None:
        for name, vectors in activations.items():
            if vectors.shape[1] != self.survey.widths[name]:
                raise TCAVError(
                    f"{owner} gives {vectors.shape[1]:,} values per example at {name!r}, where other inputs gave "
                    f"{self.survey.widths[name]:,}. Make the inputs one size, or pass pooling='token_mean' or "
                    "'spatial_mean'. Padding is skipped given an attention_mask or an Embedding's padding_idx."
                )

    def _plan(self, sample: list[Any]) -> None:
        options, data, device = self.options, self.data, self.runtime.device
        self.survey = Survey(self.model, self.probe, options, sample, self.batch_of)
        self.batch_size = self.survey.cpu_batch_size if device.type == "cpu" else max(data.batch_size, 32)
        self.task = Task(self.survey.answer.outputs, self._sample_labels(sample), self._class_names(), options.targets)
        self.designs = self._designs()
        self.needed_bytes = memory.needed_bytes(
            self.survey.widths,
            self.reference.size,
            self.designs,
            len(self.task.names),
            self.survey.dtype.itemsize,
            external=not isinstance(options.estimator, str),
        )
        if self.subgroups_of:
            self.subgroups_of(self.batch_of(sample[:2]), len(sample[:2]))
        self._check_examples(sample)
        self.feed = Feed(self.reference, self.batch_size, self.runtime)
        # After the feed, whose batches take their share of a CPU's free memory.
        memory.check_fits(self.needed_bytes, self.runtime.work_device, self.survey.widths, self.reference.size)
        self._sketches = self._sketch_sets()
        if "examples" in options.audits:
            _ = data.order  # Fails now if the loader shuffles.
        self.chosen: NDArray[np.bool_] | None = None
        if options.max_per_class is not None:
            self.chosen = capped(data, options.max_per_class, options.seed, self._members)

    def _labels(self, batch: Any) -> Any:
        return self.probe.run(batch).labels if self.survey.answer.labels_are_explicit else labels_of(batch)

    def _members(self, batch: Any) -> Tensor:
        batch = self.runtime.place(batch)
        return self.task.members(self._labels(batch), self.survey.size_of(batch))

    def _sample_labels(self, sample: list[Any]) -> Tensor | None:
        answer: Answer = self.survey.answer
        if not answer.labels_are_explicit:
            if self.options.forward and has_positions(sample[0]) and len(sample[0]) > 2:
                raise TCAVError("A batch has over two fields, so `forward` must return {'logits': ..., 'labels': ...}.")
            if answer.labels is None and answer.outputs.shape[1] > 1:
                raise TCAVError(
                    f"Found no labels in the validation batches, which should be (x, y) or have a 'labels' key. "
                    f"{ADAPTER_HINT} With 'labels': None, every example counts for every output."
                )
        if answer.labels is None:
            return None
        sample, step = sample[:_SAMPLE_SIZE], self.batch_size
        labels = [self._labels(self.batch_of(sample[start : start + step])) for start in range(0, len(sample), step)]
        try:
            return torch.cat([torch.as_tensor(part) for part in labels]).reshape(len(sample), -1)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TCAVError(f"The labels are not numbers of one shape per example ({error}). {ADAPTER_HINT}") from error

    def _class_names(self) -> Sequence[Any] | None:
        if self.data.attribute("target_transform") is not None:  # Then labels no longer index `classes`.
            return None
        if (classes := self.data.attribute("classes")) is not None and hasattr(classes, "__len__"):
            return list(classes)
        for module in (self.model, *self.model.children()):
            names = getattr(getattr(module, "config", None), "id2label", None)
            if names and names.get(0) != "LABEL_0":
                return [names[index] for index in sorted(names)]
        return None

    def _designs(self) -> list[ConceptDesign]:
        reference, options, device = self.reference, self.options, self.runtime.work_device
        contrasts = {}
        for name, examples in reference.concepts.items():
            sets = [examples, *reference.negatives[name]]
            groups = [group for part in sets for group in part.groups]
            contrasts[name] = plan_contrast(name, [s.rows for s in sets], groups, options.draws, options.seed, device)
        baselines = {
            size: plan_random_concepts(reference.pool.rows, size, options.draws, options.seed, device)
            for size in {contrast.size for contrast in contrasts.values()}
        }
        designs = []
        for name, contrast in contrasts.items():
            concept, baseline = options.named[name], baselines[contrast.size]
            designs.append(ConceptDesign(name, contrast, baseline))
            if concept.nuisance:
                designs.append(
                    ConceptDesign(corrected_name(name, concept), contrast, baseline, contrasts[concept.nuisance])
                )
        return designs

    def _check_examples(self, sample: list[Any]) -> None:
        """Run examples of the first few sizes, so that none fails after an epoch of training."""
        flattens = any(layer.pooling == "flatten" for layer in self.probe.layers.values())
        seen: set[int] = set()
        for examples in self.reference.sets:
            for item in examples.items if flattens else examples.items[:1]:
                if (size := extent(main_input(item))) not in seen and len(seen) < 4:
                    seen.add(size)
                    self.check_widths(self.probe.activations(self.batch_of([item] * 2, examples)), examples.owner)
        plain = self.options.forward is None and has_positions(sample[0]) and not isinstance(sample[0][0], Mapping)
        borrowers = {frozenset(examples.borrowed): examples for examples in self.reference.sets if examples.borrowed}
        for examples in () if plain else borrowers.values():
            if examples.collate is self.data.collate:
                self._check_borrowed_fields(examples, sample[:16])

    def _check_borrowed_fields(self, examples: ExampleSet, donors: list[Any]) -> None:
        """Fields that were filled in from a validation item must not reach the layers."""
        outcomes = []
        for likes in ([donors[0]] * len(donors), donors):
            with self._isolation():  # Reseeds, for models that sample in eval mode.
                items = [complete(examples.first, like, examples.owner, set()) for like in likes]
                outcomes.append(torch.cat(list(self.probe.activations(self.batch_of(items)).values()), dim=1))
        if not torch.allclose(outcomes[0], outcomes[1], rtol=1e-3, atol=1e-5, equal_nan=True):
            raise TCAVError(
                f"{examples.owner} lacks the fields {sorted(examples.borrowed, key=str)} of validation items, "
                "and the model reads at least one of them. Give its items every field."
            )

    def _sketch_sets(self) -> Tensor:
        sets, device = self.reference.sets, self.runtime.work_device
        sketches = torch.zeros(len(sets), SKETCH_SIZE, dtype=torch.float64, device=device)
        for examples, rows, batch in self.feed:
            rows_sketch = sketch(batch, len(rows), self.probe.batch_axis, self.probe.mask(batch, None))
            sketches[sets.index(examples)] += rows_sketch.to(device).double().sum(0)
        return sketches
