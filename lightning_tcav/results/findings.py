"""What was found, in plain words. Every view takes its sentences from here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from lightning_tcav.results import verdicts
from lightning_tcav.results.names import class_name, shortened
from lightning_tcav.results.storage import Json, Measured

_EVIDENCE = {
    "edit": "Measured by editing {n:,} validation examples.",
    "column": "Measured by comparing {n:,} validation examples within their classes.",
    "labelled": "Measured by comparing its {n:,} examples with validation examples of the same classes.",
    "examples": "Estimated from its {n:,} examples alone.",
}
CANDIDATE_ADVICE = (
    "Candidates get no verdict, since a model relies on its own features by construction. If the pictures in the "
    "report show one that should not matter to the task, measure it as discovery.concept('candidate 1')."
)
NO_CANDIDATES = "Found no feature that splits the classes' examples and goes with the output."
_REMOVE = "If it should not, find it with locate() and carriers(), and train it out with ConceptUnlearning."
_SHARPEN = "Give it `labels`, a `column` or an `edit`, to tell the concept from the class."
_GUARD = "To keep it so, give it expect='ignores' and save this result as a baseline."


@dataclass(frozen=True)
class Finding:
    """The answer for one concept. `str(finding)` is its `statement`.

    Attributes:
        concept: The concept's name.
        target: The class that the statement is about.
        verdict: That class's verdict, which is the concept's weightiest.
        statement: The answer.
        evidence: What it rests on.
        advice: What to do next, or "" if nothing need be done.
    """

    concept: str
    target: int | str
    verdict: str
    statement: str
    evidence: str
    advice: str

    def __str__(self) -> str:
        return self.statement


def findings(history: Sequence[Measured], name_width: int | None = None) -> list[Finding]:
    """A finding for each concept of the last result, strongest first. The earlier results tell since when.

    Args:
        name_width: Shorten names to so many columns.
    """
    latest = history[-1]
    table = latest.tables.get("reliance")
    if table is None or table.empty:
        return []
    rows = by_importance(table, latest.provenance)
    leads = ranked(rows.drop_duplicates("concept"))
    agrees = rows["verdict"] == rows["concept"].map(leads.set_index("concept")["verdict"])
    counts = agrees.groupby(rows["concept"]).sum()
    # With two classes, one row is the mirror image of the other.
    is_mirrored = class_count(latest.provenance) == 2 and latest.provenance["output"]["task"] != "multilabel"
    names = shortened(leads["concept"], name_width)
    classes = shortened(leads["target"].unique(), name_width)
    return [
        _finding(row, names[row["concept"]], classes[row["target"]], 0 if is_mirrored else count - 1, history)
        for row, count in zip(leads.to_dict("records"), counts[leads["concept"]], strict=True)
    ]


def ranked(reliance: pd.DataFrame) -> pd.DataFrame:
    """The rows by verdict and then by size. Of two that mirror each other, the positive one is first."""
    weight = reliance["verdict"].map({verdicts.RELIES: 3, verdicts.ASSOCIATED: 2, verdicts.UNCLEAR: 1}).fillna(0)
    value = reliance["reliance"].astype(float)
    keys = pd.DataFrame({"weight": weight, "size": value.abs().round(3), "value": value})
    return reliance.loc[keys.sort_values(list(keys), ascending=False, kind="stable").index]


def by_importance(reliance: pd.DataFrame, provenance: Json) -> pd.DataFrame:
    """Like `ranked`. But where classes compete, the one that gains matters more than those that pay for it."""
    value = reliance["reliance"].astype(float)
    weighted = value.where(value > 0, value / 2) if provenance["output"]["task"] == "multiclass" else value
    return reliance.loc[ranked(reliance.assign(reliance=weighted)).index]


def class_count(provenance: Json) -> int:
    output = provenance["output"]
    return 2 if output["task"] == "binary" else int(output["outputs"])


def is_regression(provenance: Json) -> bool:
    return bool(provenance["output"]["task"] == "regression")


def scale(provenance: Json) -> tuple[int, int]:
    """The decimals that a reliance is shown with, and the factor that turns it into its `unit`."""
    return (2, 1) if is_regression(provenance) else (0, 100)


def figure(value: float, provenance: Json, signed: bool = False) -> str:
    """A reliance as people read it: in whole points of probability or, for a regression, in standard deviations."""
    if value != value:
        return "-"
    digits, factor = scale(provenance)
    rounded = round(factor * value, digits) + 0.0  # Adding zero turns -0 into 0.
    return f"{rounded:{'+' if signed and rounded else ''}.{digits}f}"


def unit(provenance: Json) -> str:
    return "standard deviations" if is_regression(provenance) else "points of probability"


def remainder(left_out: Sequence[Finding]) -> str:
    """Accounts for the findings that a small view has no room for."""
    words = {verdicts.RELIES: "relied on", verdicts.IGNORES: "ignored"}
    counts = pd.Series([words.get(finding.verdict, finding.verdict) for finding in left_out]).value_counts(sort=False)
    kinds = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    return f"And {_count(len(left_out), 'more concept')}: {kinds}." if left_out else ""


def moment(provenance: Json) -> str:
    """When a result was measured, as well as it knows."""
    if provenance.get("stage") in ("validate", "test"):
        return f"{provenance['stage']}()"
    if provenance.get("epoch") is not None:
        return f"epoch {provenance['epoch']}"
    if provenance.get("step") is not None:
        return f"step {provenance['step']}"
    return str(provenance.get("checkpoint", ""))


def change_statement(row: Json, provenance: Json) -> str:
    """One row of a comparison."""
    what = f"{row['concept']} for {_target(row['target'], str(row['target']), provenance)}"
    before, after = (figure(row[f"reliance_{side}"], provenance) for side in ("baseline", "candidate"))
    move = f"from {before} to {after} {unit(provenance)}"
    is_weaker = abs(row["reliance_candidate"]) < abs(row["reliance_baseline"])
    statements = {
        "missing": f"The candidate has no figure for {what}.",
        "unmeasured": f"The candidate has no figure for {what}. {row['note']}",
        "new": f"The baseline has no figure for {what}.",
        "unchanged": f"The reliance on {what} has not changed beyond noise: {move}.",
        "reversed": f"The reliance on {what} has changed direction: {move}.",
    }
    verb = "responds {} to" if row["evidence"] == "examples" else "relies {} on"
    moved = f"The candidate {verb.format('less' if is_weaker else 'more')} {what}: {move}."
    endings = {
        "improved": " That is what its `expect` asks for.",
        "broke expectation": " It no longer meets its `expect`.",
        "lost": " If that was the aim, give the concept expect='ignores'.",
    }
    return statements.get(row["verdict"], moved + endings.get(row["verdict"], "")).strip()


def candidate_statement(name: str, has: pd.Series, shares: pd.Series) -> str:
    """`has` says which examples have a discovered candidate, and `shares` how much of each class does."""
    start = f"{name.capitalize()} is in {has.mean():.0%} of the examples"
    if len(shares) < 2:
        return f"{start}."
    top, others = shares.idxmax(), shares.drop(shares.idxmax())
    rest = "the other class" if len(others) == 1 else "any other class"
    label = class_name(top, shortened([top], 40)[top])
    return f"{start}: {shares[top]:.0%} of {label}, and {'at most ' * (len(others) > 1)}{others.max():.0%} of {rest}."


def _finding(row: Json, name: str, label: str, others: int, history: Sequence[Measured]) -> Finding:
    """`others` counts the further targets that have the same verdict."""
    provenance, verdict = history[-1].provenance, row["verdict"]
    record = provenance["concepts"][row["concept"]]
    target = _target(row["target"], label, provenance)
    noun = "other output" if is_regression(provenance) else "other class"
    evidence = " ".join(_evidence(row, verdict, others, noun))
    if verdict == verdicts.RELIES:
        statement = f"The model relies on {name} for {target}: {_effect(row, provenance)}{_since(row, history)}."
        advice = "" if record["expect"] == verdicts.RELIES else _REMOVE
    elif verdict == verdicts.ASSOCIATED:
        against = " (against it)" if (row["layer_effect"] if _is_small(row) else row["reliance"]) < 0 else ""
        statement = (
            f"The model responds to the examples of {name} for {target}{against}{_since(row, history)}. "
            "That may be the concept, or only the class that they come from."
        )
        advice = _SHARPEN
    elif verdict == verdicts.IGNORES:
        statement, advice = f"The model ignores {name}.", "" if record["expect"] else _GUARD
    else:
        where = target + f" and {_count(others, noun)}" * bool(others)
        statement, advice = f"It is unclear whether the model relies on {name} for {where}. {row['reason']}", ""
    if record["expect"] and verdict != verdicts.UNCLEAR and (record["expect"] == "ignores") != (verdict == "ignores"):
        statement += f" You expected it {'not ' * (record['expect'] == verdicts.IGNORES)}to be relied on."
    return Finding(row["concept"], row["target"], verdict, statement, evidence, advice)


def _effect(row: Json, provenance: Json) -> str:
    sign = 1 if row["reliance"] > 0 else -1
    low, high = sorted(sign * row[f"reliance_{end}"] for end in ("low", "high"))
    size, low, high = (figure(value, provenance) for value in (sign * row["reliance"], low, high))
    subject = "each standard deviation of it" if provenance["concepts"][row["concept"]].get("is_amount") else "it"
    return f"{subject} {'adds' if sign > 0 else 'takes away'} {size} {unit(provenance)} ({low} to {high})"


def _since(row: Json, history: Sequence[Measured]) -> str:
    """The start of the unbroken run of this verdict. Results that are missing do not break it."""
    stage = history[-1].provenance.get("stage")
    comparable = [r for r in history if r.provenance.get("stage") == stage and len(r.tables.get("reliance", ()))]
    if len(comparable) < 2 or stage in ("validate", "test"):
        return ""
    start = comparable[-1]
    for earlier in reversed(comparable):
        table = earlier.tables["reliance"]
        same = (table["concept"].to_numpy() == row["concept"]) & (table["target"].to_numpy() == row["target"])
        if not (table["verdict"].to_numpy()[same] == row["verdict"]).any():
            break
        start = earlier
    return f", since {when}" if (when := moment(start.provenance)) else ""


def _evidence(row: Json, verdict: str, others: int, noun: str) -> Iterator[str]:
    yield _EVIDENCE[row["evidence"]].format(n=row["n"])
    if verdict == verdicts.RELIES and row["flips"] == row["flips"]:
        yield f"It changes {row['flips']:.0%} of the predictions."
    if verdict in (verdicts.RELIES, verdicts.ASSOCIATED) and others:
        yield f"It also moves {_count(others, noun)}."


def _is_small(row: Json) -> bool:
    return not abs(row["reliance"]) >= verdicts.THRESHOLD


def _target(target: int | str, label: str, provenance: Json) -> str:
    return class_name(target, label, "output" if is_regression(provenance) else "class")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"
