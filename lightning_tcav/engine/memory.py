"""What an evaluation will hold in memory, and refusing one that cannot fit."""

from collections.abc import Mapping
from dataclasses import dataclass

import psutil
import torch

from lightning_tcav.data.reference import Reference
from lightning_tcav.engine.options import Options
from lightning_tcav.engine.selection import PAIRS, PER_VALUE, POOL_SIZE
from lightning_tcav.errors import TCAVError
from lightning_tcav.model.spec import ModelSpec
from lightning_tcav.model.task import Task
from lightning_tcav.stats import distribution
from lightning_tcav.stats.resampling import BOOTSTRAPS, FOLDS

MAX_SHARE = 0.75


@dataclass(frozen=True)
class Job:
    """The sizes that an evaluation's memory depends on."""

    widths: Mapping[str, int]
    itemsize: int
    examples: int  # Concept, negative and pool examples.
    contrasts: tuple[int, ...]  # How many of those each concept is fitted on.
    targets: int
    draws: int
    is_external: bool  # Whether a Captum classifier does the fitting.

    @classmethod
    def of(cls, spec: ModelSpec, task: Task, reference: Reference, options: Options, validation: int | None) -> "Job":
        pool = reference.pool.size if reference.pool else min(validation or POOL_SIZE, POOL_SIZE)
        contrasts = []
        total = pool + sum(examples.size for examples in reference.sets if examples is not reference.pool)
        for name, concept in options.named.items():
            if examples := reference.concepts.get(name):
                size = examples.size + (sum(negatives.size for negatives in reference.negatives[name]) or pool)
            else:
                size, total = (2 * PAIRS, total + PAIRS) if concept.edit else (pool + PER_VALUE, total + PER_VALUE)
            contrasts += [size] * (2 if concept.nuisance else 1)
        is_external = not isinstance(options.estimator, str)
        return cls(
            spec.widths, spec.dtype.itemsize, total, tuple(contrasts), len(task.names), options.draws, is_external
        )

    @property
    def needed_bytes(self) -> int:
        """The formula in docs/performance.md."""
        concepts, longest = len(self.contrasts), max(self.contrasts)
        cavs = concepts * (1 + self.draws + BOOTSTRAPS) + self.draws
        total = 32 * longest * min(longest, 2 * max(self.widths.values()))
        total += 16 * sum(self.contrasts) * (1 + self.draws + BOOTSTRAPS + FOLDS)
        for width in self.widths.values():
            vectors = cavs if self.is_external or width <= self.examples else concepts
            total += self.itemsize * width * (self.examples + 2 * vectors + (longest if self.is_external else 0))
            total += self.targets * (12 * cavs + 8 * min(width, self.examples) + 4 * concepts * distribution.BINS)
        return total


def check_fits(job: Job, device: torch.device) -> None:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    else:
        host = psutil.virtual_memory()
        free, total = host.available, host.total
    if job.needed_bytes > (allowed := min(MAX_SHARE * total, free)):
        widest = max(job.widths, key=job.widths.__getitem__)
        raise TCAVError(
            f"TCAV would need {job.needed_bytes / 2**30:.1f} GiB on {device} and may use {allowed / 2**30:.1f} GiB: "
            f"{job.examples:,} concept and pool examples, with {job.widths[widest]:,} values each at {widest!r}. "
            "Use pooling='spatial_mean' or 'token_mean', deeper or fewer layers, fewer examples or fewer `targets`."
        )
