"""What an evaluation will hold in memory, and refusing one that cannot fit."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from lightning_tcav.engine.options import ESTIMATORS
from lightning_tcav.engine.plan import EvaluationPlan
from lightning_tcav.engine.selection import PAIRS, PER_VALUE
from lightning_tcav.errors import TCAVError
from lightning_tcav.stats import distribution
from lightning_tcav.stats.gradients import MAX_PENDING, PENDING_VALUES, PROJECTED_VALUES
from lightning_tcav.stats.resampling import BOOTSTRAPS, FOLDS
from lightning_tcav.stats.solving import BATCH_VALUES, GRAM_EXAMPLES

MAX_SHARE = 0.75
CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclass(frozen=True)
class Job:
    """The sizes that an evaluation's memory depends on."""

    widths: Mapping[str, int]
    itemsize: int
    examples: int  # Concept, negative and pool examples.
    contrasts: tuple[int, ...]  # How many of those each concept is fitted on.
    targets: int
    draws: int
    estimator: str
    batch_size: int
    summary_width: int = 0  # Over all layers.
    ranks: int = 1

    @classmethod
    def of(cls, plan: EvaluationPlan, validation_size: int | None) -> "Job":
        spec, task, reference, options = plan.spec, plan.task, plan.reference, plan.options
        pool = reference.pool.size if reference.pool else min(validation_size or plan.budget.pool, plan.budget.pool)
        contrasts = []
        total = pool + sum(examples.size for examples in reference.sets if examples is not reference.pool)
        for name, concept in options.named.items():
            if examples := reference.concepts.get(name):
                size = examples.size + (sum(negatives.size for negatives in reference.negatives[name]) or pool)
            else:
                size, total = (2 * PAIRS, total + PAIRS) if concept.edit else (pool + PER_VALUE, total + PER_VALUE)
            contrasts += [size] * (2 if concept.nuisance else 1)
        return cls(
            spec.widths,
            spec.dtype.itemsize,
            total,
            tuple(contrasts),
            len(task.names),
            options.draws,
            options.estimator_name,
            plan.budget.forward_batch_size,
            sum(shape.summary_width for shape in spec.shapes.values()),
            plan.runtime.ranks.size,
        )

    @property
    def is_external(self) -> bool:
        """Whether a Captum classifier does the fitting."""
        return self.estimator not in ESTIMATORS

    @property
    def needed_bytes(self) -> int:
        """What is held throughout, and the largest of three stages' buffers."""
        concepts, longest, widest = len(self.contrasts), max(self.contrasts), max(self.widths.values())
        fits = 1 + self.draws + BOOTSTRAPS + FOLDS
        cavs = concepts * fits + self.draws
        held = self.itemsize * self.summary_width * self.examples
        for width in self.widths.values():
            is_narrow = self.is_external or width <= self.examples
            held += self.itemsize * (
                width * self.examples + (2 * cavs * width if is_narrow else fits * sum(self.contrasts))
            )
            held += 4 * self.targets * (12 * cavs + 8 * min(width, self.examples) + 4 * concepts * distribution.BINS)
        merging = 3 * self.itemsize * min(self.batch_size * self.ranks, self.examples) * sum(self.widths.values())
        is_direct = self.is_external or (self.estimator == "mean" and longest > GRAM_EXAMPLES)
        kernel = self.itemsize * widest * (longest + fits) if is_direct else 24 * longest * min(longest, 2 * widest)
        together = min((concepts + 1) * len(self.widths), BATCH_VALUES // (longest * (longest + fits)))
        solved = 1 if self.estimator == "mean" else max(together, 1)
        fitting = 8 * fits * sum(self.contrasts) + solved * (kernel + 64 * fits * longest)
        waiting = max(
            min(PENDING_VALUES, MAX_PENDING * sum(self.widths.values())), self.batch_size * sum(self.widths.values())
        )
        projected = min(max(PROJECTED_VALUES // cavs, 64), MAX_PENDING) * (32 * cavs + 24 * min(widest, self.examples))
        return held + max(merging, fitting, 4 * self.itemsize * waiting + projected)


def check_fits(job: Job, device: torch.device) -> None:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    else:
        free, total = host_memory()
    if job.needed_bytes > (allowed := min(MAX_SHARE * total, free)):
        widest = max(job.widths, key=job.widths.__getitem__)
        raise TCAVError(
            f"TCAV would need {job.needed_bytes / 2**30:.1f} GiB on {device} and may use {allowed / 2**30:.1f} GiB: "
            f"{job.examples:,} concept and pool examples, with {job.widths[widest]:,} values each at {widest!r}. "
            "Use pooling='spatial_mean' or 'token_mean', deeper or fewer layers, fewer examples or fewer `targets`."
        )


def host_memory() -> tuple[int, int]:
    """The bytes that are free, and all there are, within the limit of any container."""
    host = psutil.virtual_memory()
    limits = [path.read_text().strip() for path in CGROUP_LIMITS if path.exists()]
    total = min([host.total, *(int(limit) for limit in limits if limit.isdigit())])
    # A container's own figure for its use counts the file cache, which gives way. This process's memory does not.
    return (
        host.available if total == host.total else min(host.available, total - psutil.Process().memory_info().rss)
    ), total
