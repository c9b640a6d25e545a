"""What an evaluation will hold in memory, and refusing one that cannot fit."""

from collections.abc import Mapping, Sequence

import psutil
import torch

from lightning_tcav.errors import TCAVError
from lightning_tcav.stats import distribution
from lightning_tcav.stats.cavs import ConceptDesign

MAX_SHARE = 0.75


def needed_bytes(
    widths: Mapping[str, int],
    examples: int,
    designs: Sequence[ConceptDesign],
    targets: int,
    itemsize: int,
    external: bool,
) -> int:
    """The formula in docs/performance.md."""
    fits = [q.contrast.fits for q in designs] + list({design.baseline for design in designs})
    cavs = sum(part.cav_count for part in fits)
    longest = max(len(part.rows) for part in fits)
    total = 0
    for width in widths.values():
        vectors = cavs if external or width <= examples else len(designs)
        total += itemsize * width * (examples + 2 * vectors + (longest if external else 0))
        total += targets * (12 * cavs + 8 * min(width, examples) + 4 * len(designs) * distribution.BINS)
    return total + 32 * longest * min(longest, 2 * max(widths.values())) + 16 * sum(p.weights.numel() for p in fits)


def check_fits(needed: int, device: torch.device, widths: Mapping[str, int], examples: int) -> None:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    else:
        host = psutil.virtual_memory()
        free, total = host.available, host.total
    if needed > (allowed := min(MAX_SHARE * total, free)):
        widest = max(widths, key=widths.__getitem__)
        raise TCAVError(
            f"TCAV would need {needed / 2**30:.1f} GiB on {device} and may use {allowed / 2**30:.1f} GiB: "
            f"{examples:,} concept and pool examples, with {widths[widest]:,} values each at {widest!r}. "
            "Use pooling='spatial_mean' or 'token_mean', deeper or fewer layers, fewer examples or fewer `targets`."
        )
