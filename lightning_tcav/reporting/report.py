"""One self-contained HTML page for a result, a history or a comparison."""

import base64
import io
from collections.abc import Sequence
from importlib.resources import files

import pandas as pd
from jinja2 import Environment
from matplotlib.figure import Figure

from lightning_tcav.errors import TCAVError
from lightning_tcav.reporting import figures as plots
from lightning_tcav.results import display, storage
from lightning_tcav.results.comparison import Comparison
from lightning_tcav.results.result import KEYS, TCAVResult

MAX_ROWS = 500
_MAX_GALLERIES = 24


def write_report(subject: TCAVResult | Sequence[TCAVResult] | Comparison, path: storage.FilePath) -> None:
    """Write an HTML report that needs no network and holds no script.

    Args:
        subject: A result, a history or a comparison. Tables and audits are those of the latest result.
        path: The file to write.
    """
    comparison = subject if isinstance(subject, Comparison) else None
    if isinstance(subject, Comparison):
        history = [subject.baseline, subject.candidate]
    else:
        history = [subject] if isinstance(subject, TCAVResult) else list(subject or ())
    measured = [result for result in history if not result.missing]
    if not measured:
        raise TCAVError("There is no measured result to report. Run a validation first.")
    latest = measured[-1]
    scores, figures = latest.tables["scores"], {"heatmap": plots.plot_heatmap(latest)}
    figures["sensitivities"] = plots.plot_sensitivities(latest)
    if len(latest.provenance["layers"]) > 1:
        figures["depth"] = plots.plot_depth(latest)
    if comparison:
        figures["baseline"] = plots.plot_heatmap(comparison.baseline)
    elif len(measured) > 1:
        figures |= {"scores": plots.plot_scores(history), "cavs": plots.plot_cavs(history)}
    template = Environment(autoescape=True).from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
    page = template.render(
        heading=display.heading(latest.provenance),
        facts=display.facts(latest.provenance),
        caution=display.CAUTION,
        legend=display.LEGEND,
        failures=[display.heading(result.provenance) for result in history if result.missing],
        comparison=comparison,
        changes=comparison and _table(comparison.readable(MAX_ROWS if comparison.regressed else 10)),
        significant=int(scores["significant"].sum()),
        total=len(scores),
        reliance=_reliance(latest),
        reliance_legend="" if latest.missing else display.reliance_legend(latest.provenance),
        scores=_table(display.readable(display.strongest(scores, MAX_ROWS)), len(scores)),
        figures={name: _png(figure) for name, figure in figures.items()},
        **_audits(latest),
    )
    storage.write_atomically(path, page.encode())


def _reliance(result: TCAVResult) -> dict[str, object] | None:
    rows = result.tables.get("reliance")
    return None if rows is None else _table(display.readable_reliance(display.leading(rows, MAX_ROWS)), len(rows))


def _audits(result: TCAVResult) -> dict[str, object]:
    tables, parts = result.tables, dict[str, object]()
    if len(cosines := tables["cosines"]):
        shown = cosines.sort_values("cosine", key=abs, ascending=False).head(30)
        parts["cosines"] = _table(
            shown.assign(cosine=[display.number(c, "+.2f") for c in shown["cosine"]]), len(cosines)
        )
    if "subgroups" in tables:
        rows = display.strongest(tables["subgroups"], MAX_ROWS).sort_values(KEYS, kind="stable")
        parts["subgroups"] = _table(display.readable(rows), len(tables["subgroups"]))
    if "interventions" in tables:
        rows = tables["interventions"]
        shown = rows.loc[rows["removal_output"].abs().fillna(0).nlargest(MAX_ROWS).index.sort_values()]
        columns = {"predicted": shown["predicted"].map(display.number)}
        for name in (name for name in shown if f"{name}_random" in shown):
            pairs = zip(shown[name], shown[f"{name}_random"], strict=True)
            columns[name.replace("_", " ")] = [f"{display.number(a, '+.2f')} ({display.number(b)})" for a, b in pairs]
        parts["interventions"] = _table(shown[[*KEYS, "n"]].assign(**columns), len(rows))
    if "extremes" in tables:
        groups = list(tables["extremes"].groupby(["concept", "layer"], sort=False))[:_MAX_GALLERIES]
        parts["galleries"] = [(*key, rows.to_dict("records")) for key, rows in groups]
    return parts


def _table(frame: pd.DataFrame, total: int = 0) -> dict[str, object]:
    return {"columns": list(frame.columns), "rows": frame.to_numpy(dtype=object).tolist(), "total": total}


def _png(figure: Figure) -> str:
    figure.savefig(buffer := io.BytesIO(), format="png")
    return base64.b64encode(buffer.getvalue()).decode()
