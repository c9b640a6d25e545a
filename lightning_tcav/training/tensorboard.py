"""What only TensorBoard shows: histograms, charts with intervals, and the card that says what was measured."""

import html
import re
from collections.abc import Mapping

import numpy as np
from pytorch_lightning.loggers import TensorBoardLogger
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from torch.utils.tensorboard import SummaryWriter

from lightning_tcav.compat.lightning import tag_prefix
from lightning_tcav.compat.torch import add_summary
from lightning_tcav.results import display
from lightning_tcav.results.result import TCAVResult
from lightning_tcav.training import spelling, tags


def write(logger: TensorBoardLogger, result: TCAVResult, scalars: Mapping[str, float], prefix: str, step: int) -> None:
    """Write a validation's scalars and histograms as one event, which is many times faster than one each."""
    lead = tag_prefix(logger)
    values = [Summary.Value(tag=lead + tag, simple_value=value) for tag, value in scalars.items()]
    rows = tags.logged_rows(result)
    rows = rows[rows["sensitivity"].notna()]
    for concept, layer, target in zip(*(rows[key].tolist() for key in ("concept", "layer", "target")), strict=True):
        centres, counts = result.histograms[concept, layer]
        tag = f"{lead}{prefix}_sensitivities/{tags.path(concept, layer, target)}"
        values.append(Summary.Value(tag=tag, histo=_histogram(centres, counts[target])))
    add_summary(logger.experiment, Summary(value=values), step)


def introduce(logger: TensorBoardLogger, result: TCAVResult, prefix: str, group: str, step: int) -> None:
    rows = tags.logged_rows(result)
    lead = tag_prefix(logger)
    layout: dict[str, dict[str, list[str | list[str]]]] = {}
    for row, where in zip(rows.itertuples(), tags.row_paths(rows), strict=True):
        series = [f"{lead}{prefix}{kind}/{where}" for kind in ("", "_score_low", "_score_high")]
        title = f"{row.concept} at {row.layer}" + f" ({prefix})" * (prefix != "tcav")
        layout.setdefault(title, {})[f"class {row.target}"] = ["Margin", series]
    # TensorBoard keeps one layout for each run and merges those of all runs, so ours gets a run of its own.
    with SummaryWriter(f"{logger.log_dir}/{lead}{spelling.encodable(prefix, 'ascii')}_layout") as writer:
        # It shows a category's charts last to first.
        writer.add_custom_scalars({name: dict(reversed(charts.items())) for name, charts in layout.items()})
    facts = display.facts(result.provenance)
    facts["Curves"] = f"{len(rows):,} of {len(result.tables['scores']):,} rows. Choose others with targets=[...]."
    lines = ["| | |", "| --- | --- |", *(f"| {name} | {_literal(value)} |" for name, value in facts.items())]
    logger.experiment.add_text(f"{group}/what was measured", "\n".join([*lines, "", display.CAUTION]), step)


def _histogram(centres: np.ndarray, counts: np.ndarray) -> HistogramProto:
    filled = np.flatnonzero(counts)
    # Each filled bin needs the bin before it too, whose limit is where it starts.
    kept = np.union1d(filled, (filled - 1).clip(min=0))
    limits = np.append((centres[:-1] + centres[1:]) / 2, centres[-1])
    return HistogramProto(
        min=limits[kept[0]],
        max=limits[kept[-1]],
        num=counts.sum(),
        sum=counts @ centres,
        sum_squares=counts @ centres**2,
        bucket_limit=limits[kept].tolist(),
        bucket=counts[kept].tolist(),
    )


def _literal(text: str) -> str:
    """Text that Markdown will not read as markup."""
    return re.sub(r"[\\`*_\[\]|\n]", lambda match: f"&#{ord(match[0])};", html.escape(text, quote=False))
