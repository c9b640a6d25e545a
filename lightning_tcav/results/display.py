"""A result for people to read in a terminal or a notebook: the findings, their evidence, and what to do next."""

import html
from collections.abc import Iterator, Sequence

from lightning_tcav.results import findings, names, tables
from lightning_tcav.results.findings import Finding
from lightning_tcav.results.storage import Json, Measured

COLUMNS, LINES = 80, 23  # A screen, less the prompt.
_NAME_WIDTH, _MOST_FINDINGS, _NOTEBOOK_ROWS = 32, 6, 40


def heading(provenance: Json) -> str:
    stage, step = provenance.get("stage"), provenance.get("step")
    where = "" if step is None else f" at step {step}"
    if stage in ("validate", "test"):  # A Trainer that has not trained is at step 0, whatever the weights.
        where = f" in {stage}(){where if step else ''}"
    if "weights" in provenance:
        where += f" of {provenance['weights']!r}"
    return f"TCAV result{where} is missing: {provenance['error']}" if "error" in provenance else f"TCAV{where}"


def facts(provenance: Json) -> dict[str, str]:
    """What was measured, in words."""

    def concept(name: str, record: Json) -> str:
        if "examples" not in record:
            return f"{name} ({record['evidence']})"
        against = sum(part["count"] for part in record.get("negatives", ()))
        return f"{name} ({record['examples']['count']} examples{f', against {against} of its own' * bool(against)})"

    scored = provenance.get("scored", provenance["validation"]["count"])
    return {
        "Concepts": "; ".join(concept(*item) for item in provenance["concepts"].items()),
        "Layers": "; ".join(f"{layer} ({pooling})" for layer, pooling in provenance["pooling"].items()),
        "Output": f"{provenance['output']['task']}, {provenance['output']['outputs']} wide",
        "Read": provenance.get("read", "the output of `forward`"),
        "Examples": f"{scored:,} scored, {provenance['pool']['count']:,} in the pool",
        "CAVs": f"{provenance['estimator']}, {provenance['draws']} draws, seed {provenance['seed']}",
        "Test": f"{provenance['test']}, at 0.05, adjusted over the table",
        "Versions": ", ".join(f"{name} {version}" for name, version in provenance["versions"].items()),
    }


def screen(result: Measured) -> str:
    """A result on one screen, with as many findings as fit."""
    if "error" in result.provenance:
        return heading(result.provenance)
    if not (found := findings.findings([result], _NAME_WIDTH)):  # Format version 1 has scores alone.
        shown = tables.strongest_scores(result.tables["scores"], LINES - 4)
        return "\n".join([tables.text(tables.scores(shown), _NAME_WIDTH // 2), "", *_wrap(_where_next(result))])
    for count in range(min(len(found), _MOST_FINDINGS), 0, -1):
        lines = list(_screen_lines(result, found[:count], found[count:]))
        if len(lines) <= LINES:
            break
    return "\n".join(lines)


def closing_words(history: Sequence[Measured]) -> str:
    """The findings alone, for the end of a run."""
    latest = history[-1].provenance
    if "error" in latest:
        return heading(latest)
    found = findings.findings(history, _NAME_WIDTH)
    return "\n".join([f"{heading(latest)} found:", *_statements(found[:_MOST_FINDINGS], found[_MOST_FINDINGS:])])


def notebook(result: Measured) -> str:
    found, scores = findings.findings([result], _NAME_WIDTH), result.tables["scores"]
    shown, parts = found[:_MOST_FINDINGS], []

    def paragraphs(*texts: str) -> str:
        return "".join(f"<p>{html.escape(text)}</p>" for text in texts if text)

    if found:
        parts.append(paragraphs(*map(str, shown), findings.remainder(found[_MOST_FINDINGS:])))
        parts.append(tables.evidence(result, shown).to_html(index=False, border=0))
        parts.append(paragraphs(tables.reliance_legend(result.provenance), _advice(shown)))
    if len(scores):
        strongest = tables.scores(tables.strongest_scores(scores, _NOTEBOOK_ROWS))
        parts.append(f"<details><summary>TCAV scores: the {len(strongest)} strongest of {len(scores):,}</summary>")
        parts += [strongest.to_html(index=False, border=0), paragraphs(tables.SCORE_LEGEND), "</details>"]
    parts.append(paragraphs(heading(result.provenance) if "error" in result.provenance else _where_next(result)))
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'  # Or a notebook typesets `$x$`.


def _screen_lines(result: Measured, shown: Sequence[Finding], left_out: Sequence[Finding]) -> Iterator[str]:
    yield from _statements(shown, left_out)
    yield from ["", *tables.fitted_text(tables.evidence(result, shown), COLUMNS).splitlines()]
    yield from [*_wrap(tables.reliance_legend(result.provenance)), ""]
    yield from _wrap(_advice(shown))
    yield from _wrap(_where_next(result))


def _statements(shown: Sequence[Finding], left_out: Sequence[Finding]) -> Iterator[str]:
    for text in (*map(str, shown), findings.remainder(left_out)):
        yield from ("  " * bool(number) + line for number, line in enumerate(_wrap(text, COLUMNS - 2)))


def _advice(shown: Sequence[Finding]) -> str:
    """That of the strongest finding that has any."""
    first = next((finding for finding in shown if finding.advice), None)
    return f"Next, for {names.shortened([first.concept], _NAME_WIDTH)[first.concept]}: {first.advice}" if first else ""


def _where_next(result: Measured) -> str:
    places = [f"to_frame() has all {len(result.tables['scores']):,} TCAV scores"]
    if "reliance" in result.tables:
        places.append(f"to_frame('reliance') all {len(result.tables['reliance']):,} verdicts")
    return f"{heading(result.provenance)}: {', and '.join(places)}."


def _wrap(text: str, limit: int = COLUMNS) -> list[str]:
    return names.wrapped(text, limit) if text else []
