"""From the gradients' statistics to the columns of the result table."""

import math
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from lightning_tcav.devices import to_host
from lightning_tcav.stats import distribution, status
from lightning_tcav.stats.cavs import LayerCAVs
from lightning_tcav.stats.gradients import GradientStats
from lightning_tcav.stats.metric import shares
from lightning_tcav.stats.resampling import BOOTSTRAPS, PERMUTATIONS, Array, Contrast
from lightning_tcav.stats.significance import TIES, Pool, measure_effect, p_value

Columns = dict[str, Array]
LEVEL = 0.05
_Z = 1.959964
_SCORES = ("score", "score_low", "score_high", "random_score")
_QUANTILES = tuple(f"sensitivity_q{q:02}" for q in distribution.QUANTILES)
_SIZES = ("sensitivity", "effect", "effect_low", "effect_high", "p_value", *_QUANTILES)


def tabulate(parts: Sequence[tuple[LayerCAVs, GradientStats]], pool: range, draws: int, test: str) -> list[Columns]:
    """Columns of shape `(designs, targets)` for each part, with p-values adjusted over all the parts."""
    largest = torch.zeros(PERMUTATIONS, dtype=torch.float64)
    # Unmeasurable rows divide by zero on the way to being blanked.
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tables = [_measure(cavs, stats, pool, draws, test, largest) for cavs, stats in parts]
    tested = sum(int(np.isfinite(table["p_value"]).sum()) for table in tables)
    null = np.sort(largest.numpy())
    for table in tables:
        if test == "t-test":
            adjusted = np.minimum(table["p_value"] * tested, 1)
        else:
            adjusted = (1 + PERMUTATIONS - np.searchsorted(null, table["statistic"] * TIES)) / (1 + PERMUTATIONS)
        table["p_adjusted"] = np.where(np.isnan(table["p_value"]), np.nan, adjusted)
        table["significant"] = table["p_adjusted"] <= LEVEL
        opposed = table["significant"] & (table["effect"] * (table["score"] - table.pop("chance")) < 0)
        table["status"] = np.select(
            [table["status"] != status.OK, opposed, ~table["learnable"]],
            [table["status"], status.CONFLICT, status.NOT_LEARNABLE],
            status.OK,
        )
        del table["statistic"]
    return tables


def _measure(
    cavs: LayerCAVs, stats: GradientStats, pool: range, draws: int, test: str, largest: torch.Tensor
) -> Columns:
    """One layer's columns. Raises `largest`, each relabelling's greatest statistic in the table, in place."""
    products = cavs.values(stats.gradient / stats.count.clamp(min=1)[:, None])
    states = {name: torch.as_tensor(state) for name, state in stats.metric_state.items() if name != "gradient"}
    host = to_host(states | {"values": products})  # The rest is small, and would wait for the device many times.
    sums, values = {name: state.numpy() for name, state in host.items()}, host["values"]
    n, exists = sums["count"], cavs.exists.numpy()
    counts = host["positive"].double(), host["count"], host["zero"], host["non_finite"]
    scores = np.where(exists, shares(*counts).numpy(), np.nan)
    means = sums["total"] / n[:, None]
    variation = 1 - np.square(means).sum(1) / (sums["squares"] / n)
    yardstick = Pool(len(pool), values[:, pool.start : pool.stop].std(1))
    quantiles = distribution.quantiles(host["histogram"]).numpy()
    accuracies = cavs.accuracy.tolist()

    rows = []
    for index, design in enumerate(cavs.designs):
        start, contrast = cavs.starts[index], design.contrast
        drawn, baseline = slice(start + 1, start + 1 + draws), cavs.baseline_starts[index]
        random_scores = scores[:, baseline : baseline + draws]
        score = np.nanmean(scores[:, drawn], axis=1)
        resampled = scores[:, drawn.stop : drawn.stop + BOOTSTRAPS][:, exists[drawn.stop : drawn.stop + BOOTSTRAPS]]
        effect = measure_effect(values, contrast, yardstick, cavs.matrix, cavs.erasures[index])
        size, margin, statistic = effect.size.numpy(), effect.margin.numpy(), effect.statistics[:, 0].numpy()
        p = p_value(effect.statistics[:, 0], effect.statistics[:, 1:]).numpy()
        unfit = {
            status.NO_VARIATION: not contrast.size,
            status.TOO_FEW: not (contrast.testable and (design.nuisance or contrast).testable) or len(pool) < 2,
            status.NON_FINITE_ACTIVATIONS: cavs.is_broken(index),
            status.NO_DIRECTION: not (exists[start] and exists[drawn].any()),
        }
        reasons = {
            status.NO_EXAMPLES: n == 0,
            **{reason: np.full(len(n), applies) for reason, applies in unfit.items()},
            status.NON_FINITE_GRADIENTS: sums["non_finite"] > 0,
            status.ZERO_GRADIENTS: sums["zero"] == n,
            status.CONSTANT_GRADIENT: (n > 1) & (variation < 1e-9),
        }
        state = np.select(list(reasons.values()), list(reasons), status.OK)
        accuracy = math.nan if any(unfit.values()) else accuracies[index]
        row = {
            "n": n,
            "score": score,
            **_interval(score, resampled, n),
            "random_score": np.nanmean(random_scores, axis=1),
            "sensitivity": means[:, drawn][:, exists[drawn]].mean(1),
            "effect": size,
            "effect_low": size - margin,
            "effect_high": size + margin,
            "cav_accuracy": np.full(len(n), accuracy),
            "learnable": np.full(len(n), accuracy > _chance_ceiling(contrast)),
            "p_value": _t_test(scores[:, drawn], random_scores) if test == "t-test" else p,
            "status": state,
            **dict(zip(_QUANTILES, quantiles[:, index].T, strict=True)),
            "statistic": statistic,
            "chance": (1 - sums["zero"] / n) / 2,
        }
        measured = np.isin(state, (status.OK, status.CONSTANT_GRADIENT))
        row |= {name: np.where(state == status.OK, row[name], np.nan) for name in _SCORES}
        row |= {name: np.where(measured, row[name], np.nan) for name in _SIZES}
        counted = torch.as_tensor(measured)[:, None]
        torch.maximum(largest, (effect.statistics[:, 1:] * counted).amax(0), out=largest)
        rows.append(row)
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def _interval(score: Array, resampled: Array, n: Array) -> Mapping[str, Array]:
    """The bootstrap's percentile interval, widened in quadrature by Wilson's for the examples scored."""
    low, high = np.quantile(resampled, [0.025, 0.975], axis=1, method="weibull") if resampled.size else (0.0, 1.0)
    middle = (score + _Z**2 / (2 * n)) / (1 + _Z**2 / n)
    half = _Z * np.sqrt(score * (1 - score) / n + _Z**2 / (4 * n**2)) / (1 + _Z**2 / n)
    return {
        "score_low": (score - np.hypot(np.maximum(score - low, 0), score - (middle - half))).clip(0, 1),
        "score_high": (score + np.hypot(np.maximum(high - score, 0), middle + half - score)).clip(0, 1),
    }


def _chance_ceiling(contrast: Contrast) -> float:
    """Two and a half standard errors above one half. Cross-validation varies more than coin flips do."""
    return min(
        0.5
        + 2.5 * math.sqrt(sum(1 / max(units, 1) for units in (contrast.concept_units, contrast.negative_units))) / 4,
        0.99,
    )


def _t_test(scores: Array, random_scores: Array) -> Array:
    from scipy.stats import ttest_ind  # Slow to import, and seldom asked for.

    # Two equal constants give NaN, and do not differ.
    return np.nan_to_num(np.asarray(ttest_ind(scores, random_scores, axis=1, nan_policy="omit").pvalue), nan=1.0)
