"""One self-contained HTML page for a result, a history, a comparison or a discovery."""

from collections.abc import Sequence

from lightning_tcav.errors import TCAVError
from lightning_tcav.reporting import cards, figures, page, report_tables
from lightning_tcav.results import display, findings, storage, tables
from lightning_tcav.results.candidates import Candidates
from lightning_tcav.results.comparison import Comparison
from lightning_tcav.results.result import TCAVResult, as_history, history_frame
from lightning_tcav.results.storage import Json


def write_report(subject: TCAVResult | Sequence[TCAVResult] | Comparison | Candidates, path: storage.FilePath) -> None:
    """Write an HTML report: one file that needs no network, with the findings first and every row searchable.

    Args:
        subject: A result, a history, a comparison or a discovery. Tables and audits are those of the latest result.
        path: The file to write.
    """
    if isinstance(subject, Candidates):
        page.write(path, "discovery.html", _candidates(subject))
        return
    if isinstance(subject, Comparison):
        parts = _comparison(subject)
        parts |= {} if subject.candidate.missing else _result([subject.candidate])
    else:
        parts = _history(as_history(subject or ()))
    page.write(path, "report.html", parts)


def _candidates(discovery: Candidates) -> dict[str, object]:
    return {
        "statements": discovery.statements,
        "examples": storage.records(discovery.examples),
        "spread": report_tables.of_spread(discovery.spread),
        "advice": findings.CANDIDATE_ADVICE,
        "nothing": findings.NO_CANDIDATES,
    }


def _history(history: list[TCAVResult]) -> dict[str, object]:
    measured = [position for position, result in enumerate(history) if not result.missing]
    if not measured:
        raise TCAVError("There is no measured result to report. Run a validation first.")
    failures = [display.heading(result.provenance) for result in history if result.missing]
    return _result(history[: measured[-1] + 1]) | {"failures": failures}


def _result(history: list[TCAVResult]) -> dict[str, object]:
    """The parts for the last result of `history`, which was measured."""
    latest, provenance = history[-1], history[-1].provenance
    found, drawn = findings.findings(history), {"heatmap": figures.plot_heatmap(latest)}
    drawn["sensitivities"] = figures.plot_sensitivities(latest)
    if len(provenance["layers"]) > 1:
        drawn["depth"] = figures.plot_depth(latest)
    if history_frame(history)["position"].nunique() > 1:
        drawn |= {"scores": figures.plot_scores(history), "cavs": figures.plot_cavs(history)}
    return {
        "heading": ", ".join(filter(None, [display.heading(provenance), provenance.get("checkpoint")])),
        "findings": found,
        "curves": _curves(history, [finding.concept for finding in found]),
        "galleries": _galleries(latest),
        "unit": findings.unit(provenance),
        "reliance_legend": tables.reliance_legend(provenance),
        "score_legend": tables.SCORE_LEGEND,
        "tables": report_tables.of_result(latest),
        "figures": {name: page.embedded(figure) for name, figure in drawn.items()},
        "facts": display.facts(provenance),
    }


def _curves(history: list[TCAVResult], concepts: list[str]) -> dict[str, str]:
    if not concepts or (frame := history_frame(history, "reliance"))["position"].nunique() < 2:
        return {}
    provenance, plotted = history[frame["position"].iat[-1]].provenance, set(frame["concept"])
    return {name: page.embedded(cards.reliance_card(frame, name, provenance)) for name in concepts if name in plotted}


def _galleries(result: TCAVResult) -> dict[str, dict[str, list[Json]]]:
    """The extreme examples, by concept and layer."""
    galleries: dict[str, dict[str, list[Json]]] = {}
    for row in storage.records(result.tables["extremes"]) if "extremes" in result.tables else ():
        galleries.setdefault(row["concept"], {}).setdefault(row["layer"], []).append(row)
    return galleries


def _comparison(comparison: Comparison) -> dict[str, object]:
    provenance, leads = comparison.baseline.provenance, comparison.leading_rows
    ends = leads[["reliance_baseline", "reliance_candidate"]].astype(float).fillna(0).to_numpy()
    low, high = min(ends.min(), 0), max(ends.max(), 0.3)  # On a shorter scale, noise would look large.

    def bar(value: float) -> dict[str, object]:
        start, stop = sorted(100 * (end - low) / (high - low) for end in (0, value if value == value else 0))
        text = findings.figure(value, provenance, signed=True) if value == value else "not measured"
        return {"start": round(start, 1), "width": round(stop - start, 1), "text": text}

    changes = [
        {
            **row,
            "statement": findings.change_statement(row, provenance),
            "bars": {side: bar(row[f"reliance_{side}"]) for side in ("baseline", "candidate")},
        }
        for row in leads.to_dict("records")
    ]
    return {
        "comparison": comparison,
        "changes": changes,
        "change_table": report_tables.of_comparison(comparison),
        "unit": findings.unit(provenance),
    }
