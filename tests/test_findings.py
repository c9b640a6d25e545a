"""The sentences that every view opens with."""

import logging
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Known, concepts, fit, mlp, shifted, table
from lightning_utilities.core import rank_zero

from lightning_tcav import Concept, TCAVCallback, TCAVResult, compare, tcav
from lightning_tcav.results import findings, names, verdicts


def push(feature, by=1.0, **options):
    return Concept(edit=lambda x: x + by * torch.eye(8)[feature], **options)


def stated(rows, epoch=0, task="binary", **records):
    """A result with the given concept, target, reliance, margin and p-value in each row."""
    frame = pd.DataFrame(rows, columns=["concept", "target", "reliance", "margin", "p_adjusted"])
    frame = frame.assign(
        reliance_low=frame["reliance"] - frame["margin"], reliance_high=frame["reliance"] + frame["margin"]
    )
    fixed = {"evidence": "column", "n": 400, "flips": np.nan, "layer_effect": 0, "visible": True, "across_labels": 0}
    known = {name: {"expect": None} | records.get(name, {}) for name in frame["concept"]}
    provenance = {"output": {"task": task, "outputs": 3}, "concepts": known, "epoch": epoch, "stage": "fit"}
    return TCAVResult({"reliance": verdicts.judged(frame.assign(**fixed, obstacle=""))}, provenance)


def test_each_verdict_has_its_sentence_and_the_strongest_is_first():
    def clinic(epoch, ruler):
        rows = [("scanner", "malignant", 0.01, 0.02, 1), ("age", "malignant", 0.02, 0.042, 1)]
        rows += [("ruler", "benign", -ruler, 0.05, 1e-3), ("ruler", "malignant", ruler, 0.05, 1e-3)]
        return stated(rows, epoch)

    history = [clinic(epoch, ruler) for epoch, ruler in enumerate([0, 0.3, 0, 0, 0.2, 0.4, 0.53])]
    history.insert(6, TCAVResult.failed("out of memory", stage="fit"))
    assert list(map(str, findings.findings(history))) == [
        "The model relies on ruler for malignant: it adds 53 points of probability (48 to 58), since epoch 4.",
        "It is unclear whether the model relies on age for malignant. "
        "About 400 more validation examples would settle it.",
        "The model ignores scanner.",
    ]


def test_units_directions_and_expectations_are_said():
    (amount,) = stated([("age", 0, -0.3, 0.1, 1e-3)], task="regression", age={"is_amount": True}).findings
    assert "age for output 0: each standard deviation of it takes away 0.30 standard deviations (0.20 to 0.40)" in str(
        amount
    )
    rows = [("c", 0, -0.4, 0.1, 1e-3), ("c", 1, 0.3, 0.1, 1e-3), ("c", 2, 0, 0.01, 1)]
    (gain,) = stated(rows, task="multiclass", c={"expect": "ignores"}).findings
    assert (gain.target, gain.evidence.endswith("It also moves 1 other class.")) == (1, True)
    assert str(gain).endswith("You expected it not to be relied on.")
    assert stated(rows, task="multiclass", c={"expect": "relies"}).findings[0].advice == ""


def test_a_narrow_interval_across_the_threshold_is_no_verdict():
    rows = [("near", 1, 0.055, 0.01, 1e-9), ("past", 1, 0.065, 0.01, 1e-9), ("wide", 1, 0.07, 0.04, 0.01)]
    assert stated(rows).to_frame("reliance")["verdict"].tolist() == ["unclear", "relies", "relies"]


@pytest.mark.parametrize(
    ("count", "classes", "name"), [(1, 2, "c"), (3, 10, "縞" * 90), (40, 200, "a long name " * 20)]
)
def test_a_printed_result_or_comparison_fits_a_screen_and_accounts_for_every_concept(count, classes, name):
    data = torch.randn(5 * classes, 8), torch.arange(5 * classes) % classes
    named = {f"{name}{k}": shifted(k % 8, seed=k) for k in range(count)}
    result = tcav(mlp(classes), data, named, draws=2, layers=["1"], targets={f"{name}{k}": k for k in range(classes)})
    lines = repr(result).splitlines()
    assert len(lines) < 24
    assert max(map(names.width, lines)) <= 80
    assert lines[0].startswith(result.findings[0].statement[:9])
    shown = sum(" examples  " in line for line in lines)
    assert shown == count or f"And {count - shown} more concept" in " ".join(lines)
    other = tcav(mlp(classes, seed=1), data, named, draws=2, layers=["1"], targets=result.provenance["targets"])
    assert len(repr(compare(result, other)).splitlines()) < 24


def test_shortened_names_fit_and_stay_distinct():
    rng = np.random.default_rng(0)
    for _ in range(200):
        texts = {"".join(rng.choice(list("ab縞 \n"), rng.integers(1, 30))) for _ in range(20)}
        short = names.shortened(texts, limit := int(rng.integers(8, 20)))
        assert len(set(short.values())) == len(texts)
        assert all(names.width(text) <= limit and text.isprintable() for text in short.values())


def test_fit_ends_with_the_findings(caplog, monkeypatch):
    monkeypatch.setattr(rank_zero.log, "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO, rank_zero.log.name):
        fit(TCAVCallback({"first": push(0)}), max_epochs=3)
    assert caplog.messages[-1].startswith("TCAV at step 12 found:\nThe model relies on first for class 0: it adds")
    assert "since epoch" in " ".join(caplog.messages[-1].split())


def test_a_comparison_names_its_sides_and_says_when_a_fix_worked():
    named, deaf = {"first": push(0, 2, expect="ignores")}, torch.eye(3, 8) * (torch.arange(8) > 0)
    tcav(Known(), table(), named, layers=["hidden"]).save("before.json")
    fixed = tcav(Known(deaf), table(), named, layers=["hidden"])
    text = " ".join(repr(compare("before.json", replace(fixed, provenance=fixed.provenance | {"step": 7}))).split())
    assert text.startswith("The candidate passes.")
    assert "relies less on first for class 0: from 3" in text
    assert text.endswith("Baseline: before.json. Candidate: step 7.")


def test_a_notebook_shows_the_findings_and_folds_the_scores():
    page = tcav(Known(), table(), concepts(), layers=["hidden"])._repr_html_()
    assert page.index("The model responds") < page.index("<table") < page.index("<details><summary>TCAV scores")
