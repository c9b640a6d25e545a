"""What only TensorBoard shows: histograms, charts with intervals, and text."""

import html
import re
from collections.abc import Collection, Mapping

import numpy as np
from pytorch_lightning.loggers import TensorBoardLogger
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from torch.utils.tensorboard import SummaryWriter

from lightning_tcav.compat.lightning import tag_prefix
from lightning_tcav.compat.torch import add_summary
from lightning_tcav.results import display, tables
from lightning_tcav.results.findings import findings
from lightning_tcav.results.result import TCAVResult
from lightning_tcav.training import spelling, tags


def write(
    logger: TensorBoardLogger, scalars: Mapping[str, float], histograms: Mapping[str, HistogramProto], step: int
) -> None:
    """Write them all as one event, which is many times faster than one each."""
    lead = tag_prefix(logger)
    values = [Summary.Value(tag=lead + tag, simple_value=value) for tag, value in scalars.items()]
    values += [Summary.Value(tag=lead + tag, histo=histogram) for tag, histogram in histograms.items()]
    add_summary(logger.experiment, Summary(value=values), step)


def histograms(result: TCAVResult, prefix: str) -> dict[str, HistogramProto]:
    rows, found = tags.logged_rows(result).dropna(subset="sensitivity"), {}
    for concept, layer, target in zip(*(rows[key].tolist() for key in ("concept", "layer", "target")), strict=True):
        centres, counts = result.histograms[concept, layer]
        found[f"{prefix}_sensitivities/{tags.path(concept, layer, target)}"] = _histogram(centres, counts[target])
    return found


def findings_text(history: list[TCAVResult]) -> str:
    """Every concept's finding, in Markdown."""
    return "\n\n".join(
        f"**{_literal(finding.statement)}** {_literal(finding.evidence)} {_literal(finding.advice)}"
        for finding in findings(history)
    )


def facts_text(result: TCAVResult) -> str:
    facts, counts = display.facts(result.provenance), (len(tags.logged_rows(result)), len(result.tables["scores"]))
    facts["Curves"] = "{:,} of {:,} rows. Choose others with targets=[...], and more kinds with tags=.".format(*counts)
    lines = ["| | |", "| --- | --- |", *(f"| {name} | {_literal(value)} |" for name, value in facts.items())]
    return "\n".join([*lines, "", tables.reliance_legend(result.provenance), tables.SCORE_LEGEND])


def add_interval_charts(logger: TensorBoardLogger, result: TCAVResult, prefix: str, kinds: Collection[str]) -> None:
    """Lay out the Custom Scalars tab, for whichever intervals are logged."""
    rows, lead, owner = tags.logged_rows(result), tag_prefix(logger) + prefix, f" ({prefix})" * (prefix != "tcav")
    layout: dict[str, dict[str, list[str | list[str]]]] = {}
    for concept, layer, target in rows[["concept", "layer", "target"]].itertuples(index=False):
        charts = {
            "reliance": (f"reliance on {concept}", "_reliance", tags.path(concept, target)),
            "score": (f"{concept} at {layer}", "", tags.path(concept, layer, target)),
        }
        for kind, (title, middle, where) in charts.items():
            if f"{kind}_low" in kinds and f"{kind}_high" in kinds:
                series = [f"{lead}{head}/{where}" for head in (middle, f"_{kind}_low", f"_{kind}_high")]
                layout.setdefault(title + owner, {})[f"class {target}"] = ["Margin", series]
    if layout:
        # TensorBoard keeps one layout for each run and merges those of all runs, so ours gets a run of its own.
        with SummaryWriter(f"{logger.log_dir}/{spelling.encodable(lead, 'ascii')}_layout") as writer:
            # It shows a category's charts last to first.
            writer.add_custom_scalars({name: dict(reversed(charts.items())) for name, charts in layout.items()})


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
