"""What each concept's CAVs contrast, and where those examples lie in the activation matrices."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch

from lightning_tcav.data.concept import corrected_name
from lightning_tcav.data.layout import Rows
from lightning_tcav.data.reference import ExampleSet
from lightning_tcav.engine.collector import ValidationSample
from lightning_tcav.engine.plan import EvaluationPlan
from lightning_tcav.engine.strata import strata_of
from lightning_tcav.stats.cavs import ConceptDesign
from lightning_tcav.stats.resampling import Contrast, plan_contrast, plan_random_concepts
from lightning_tcav.stats.stratified import plan_stratified

_BASELINE_SIZE = 50  # Of the random concepts beside a column or an edit.


@dataclass(frozen=True)
class MatrixLayout:
    """The rows of each block of an activation matrix."""

    drawn: range  # The sample's `pool`.
    rare: range  # The sample's `rare` examples.
    sets: Mapping[ExampleSet, range]
    edited: Mapping[str, range]
    pairs: Mapping[str, Rows]  # For each edit, the positions in `drawn` of the examples that it changed.
    pool: range  # `drawn`, or the set given as `random`.

    @classmethod
    def of(cls, plan: EvaluationPlan, sample: ValidationSample, pairs: Mapping[str, Rows]) -> "MatrixLayout":
        end = 0

        def block(size: int) -> range:
            nonlocal end
            end += size
            return range(end - size, end)

        drawn, rare = block(len(sample.pool)), block(len(sample.rare))
        sets = {examples: block(examples.size) for examples in plan.reference.sets}
        edited = {name: block(len(positions)) for name, positions in pairs.items()}
        return cls(drawn, rare, sets, edited, pairs, sets[plan.reference.pool] if plan.reference.pool else drawn)

    @property
    def blocks(self) -> list[range]:
        return [rows for rows in (self.drawn, self.rare, *self.sets.values(), *self.edited.values()) if rows]


def concept_designs(plan: EvaluationPlan, sample: ValidationSample, layout: MatrixLayout) -> list[ConceptDesign]:
    options = plan.options
    by_concept = {name: dict(_contrasts(plan, sample, layout, name)) for name in options.named}
    baselines, designs = {}, []
    for name, contrasts in by_concept.items():
        concept, evidence = options.named[name], evidence_for(plan, name)
        for row_name, contrast in contrasts.items():
            size = contrast.size if concept.examples is not None else _BASELINE_SIZE
            if size not in baselines:
                baselines[size] = plan_random_concepts(layout.pool, size, options.draws, options.seed)
            design = partial(ConceptDesign, contrast=contrast, baseline=baselines[size], source=name, evidence=evidence)
            designs.append(design(row_name))
            if concept.nuisance:
                nuisance = by_concept[concept.nuisance][concept.nuisance]
                designs.append(design(corrected_name(name, concept), nuisance=nuisance))
    return designs


def evidence_for(plan: EvaluationPlan, name: str) -> str:
    concept = plan.options.named[name]
    if concept.examples is None:
        return "edit" if concept.edit else "column"
    return "labelled" if name in plan.labels else "examples"


def joint_groups(plan: EvaluationPlan, sample: ValidationSample, name: str, rows: Rows) -> Rows:
    """Group numbers for a labelled concept's examples, followed by the validation examples at `rows`."""
    position = plan.annotations.position(name, "groups")
    theirs: Sequence[Hashable] = [("validation", group) for group in sample.groups(None)[rows].tolist()]
    if position is not None:
        theirs = sample.lines.annotations[rows, position].tolist()
    ids = pd.Series([*plan.reference.concepts[name].group_ids, *theirs], dtype=object)
    return pd.factorize(ids, use_na_sentinel=False)[0]


def _contrasts(
    plan: EvaluationPlan, sample: ValidationSample, layout: MatrixLayout, name: str
) -> Iterator[tuple[str, Contrast]]:
    """A concept's contrast, or one for each category of a column."""
    options, labels = plan.options, sample.lines.labels
    stratified = partial(plan_stratified, draws=options.draws, seed=options.seed)
    evidence, position = evidence_for(plan, name), plan.annotations.position(name, "groups")
    if evidence == "edit":
        # Each group is a stratum, which holds its examples as they are and edited. The others take no part.
        positions, groups = layout.pairs[name], sample.groups(position)[sample.pool]
        amounts = np.concatenate([np.ones(len(positions)), np.where(np.isin(layout.drawn, positions), 0, np.nan)])
        groups = np.concatenate([groups[positions], groups])
        yield name, stratified(name, [layout.edited[name], layout.drawn], amounts, groups, groups)
    elif evidence == "column":
        rows, blocks = np.concatenate([sample.pool, sample.rare]), [b for b in (layout.drawn, layout.rare) if b]
        strata, groups = strata_of(sample.task, labels[rows]), sample.groups(position)[rows]
        for row_name, values, _ in sample.columns[name]:
            yield row_name, stratified(row_name, blocks, np.where(strata >= 0, values[rows], np.nan), strata, groups)
    elif evidence == "labelled":
        own = layout.sets[plan.reference.concepts[name]]
        strata = strata_of(sample.task, torch.cat([plan.labels[name], labels[sample.pool]]))
        amounts = np.where(strata >= 0, np.arange(len(strata)) < len(own), np.nan)
        groups = joint_groups(plan, sample, name, sample.pool)
        yield name, stratified(name, [own, layout.drawn], amounts, strata, groups)
    else:
        given_pool = [plan.reference.pool] if plan.reference.pool else []
        sets = [plan.reference.concepts[name], *(plan.reference.negatives[name] or given_pool)]
        spans, ids = [layout.sets[examples] for examples in sets], [id_ for s in sets for id_ in s.group_ids]
        if len(sets) == 1:
            spans.append(layout.drawn)
            ids += [("validation", code) for code in sample.lines.hashes[sample.pool].tolist()]
        elif sets[0] is sets[1] and not sets[0].groups:  # The same examples on both sides are still no pairs.
            ids[sets[0].size :] = [("again", id_) for id_ in ids[sets[0].size :]]
        yield name, plan_contrast(name, spans, ids, options.draws, options.seed)
