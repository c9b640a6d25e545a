"""`compare`, the assertions and the pytest fixture."""

import copy

import digits
import pytest
import torch
from helpers import Known, concepts, mlp, shifted, table
from test_reliance import MARK, biased, every_evidence, mark, measured, reader_of_marks
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_tcav import Concept, TCAVError, TCAVResult, compare, tcav
from lightning_tcav.cli import main
from lightning_tcav.testing import assert_does_not_rely_on, assert_no_regression, assert_relies_on


@pytest.fixture(scope="module")
def scored(digit_models):
    images, labels = digits.digits()["val"]
    named = {"stamp": Concept(edit=digits.stamped), "underline": Concept(edit=digits.underlined)}
    data = digits.marked(images, labels, shortcut=True), labels
    return {name: tcav(model, data, named) for name, model in digit_models.items()}


def test_a_shortcut_is_a_regression_and_a_new_seed_is_not(scored):
    assert not compare(scored["honest"], scored["reseeded"]).regressed
    for first, second, verdict in (("honest", "shortcut", "gained"), ("shortcut", "honest", "lost")):
        rows = compare(scored[first], scored[second]).to_frame().query("regressed")
        assert set(rows["concept"]) == {"stamp"}
        assert rows.query("target == 3")["verdict"].item() == verdict
    with pytest.raises(AssertionError, match=r"stamp +3 .* gained") as failure:
        assert_no_regression(scored["honest"], scored["shortcut"])
    assert len(str(failure.value).splitlines()) <= 14
    assert_no_regression(scored["honest"], scored["shortcut"], max_change=1)


def by_weight(weight, **options):
    return measured(reader_of_marks(weight), every_evidence(**options))


def test_every_kind_of_evidence_catches_a_new_shortcut_and_its_spread_to_a_second_class():
    spread = reader_of_marks(2)
    spread.weights.data[1, MARK] = 2
    for baseline, candidate in ((by_weight(0), by_weight(2)), (by_weight(2), measured(spread, every_evidence()))):
        assert set(compare(baseline, candidate).to_frame().query("regressed")["concept"]) == {*every_evidence()}


@pytest.mark.parametrize(
    ("expect", "before", "after", "verdict"),
    [
        (None, 1, -1, "reversed"),
        (None, 1, 1.2, "unchanged"),
        ("ignores", 1, 0, "improved"),
        ("ignores", 0, 1, "gained"),
        ("ignores", 0.1, 0.2, "broke expectation"),
        ("ignores", 1, 1, "unchanged"),
        ("relies", 0, 1, "improved"),
        ("relies", 1, 0, "lost"),
        ("relies", 0.2, 0.1, "broke expectation"),
    ],
)
def test_expectations(expect, before, after, verdict):
    results = (measured(reader_of_marks(w), {"c": Concept(edit=mark, expect=expect)}) for w in (before, after))
    comparison = compare(*results)
    assert comparison.to_frame()["verdict"][0] == verdict
    assert comparison.regressed == (verdict not in ("improved", "unchanged"))


def test_the_command_checks_expectations_without_a_baseline(capsys):
    for weight, expect, code in (
        (0, "ignores", 0),
        (1, "ignores", 1),
        (1, "relies", 0),
        (0, "relies", 1),
        (0, None, 2),
    ):
        measured(reader_of_marks(weight), {"mark": Concept(edit=mark, expect=expect)}).save("r.json")
        assert main(["check", "r.json"]) == code
    assert "The model relies on 'mark'" in capsys.readouterr().out


def test_options_in_the_old_units_are_refused(scored):
    result = scored["honest"]
    for call in (
        lambda: compare(result, result, tolerance=0.9),
        lambda: assert_no_regression(result, result, tolerance=0.9),
        lambda: assert_relies_on(result, "stamp", min_effect=0.5),
        lambda: assert_does_not_rely_on(result, "stamp", max_effect=1),
    ):
        with pytest.raises(TypeError, match="unexpected keyword"):
            call()
    with pytest.raises(SystemExit):
        main(["compare", "a", "b", "--tolerance", "0.9"])


def known(model=None, data=None, **options):
    return tcav(model or Known(), data or table(), **{"concepts": concepts(), "layers": ["hidden"]} | options)


def with_one_replaced(x):
    return torch.cat([x[:-1], torch.randn(1, 8)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"estimator": "ridge", "seed": 1}, "(?s)estimator: 'mean', then 'ridge'.*seed: 0, then 1"),
        (lambda: {"concepts": concepts() | {"idle": with_one_replaced(concepts()["idle"])}}, "examples of 'idle'"),
        (lambda: {"concepts": concepts() | {"idle": Concept(concepts()["idle"], negatives="first")}}, "negatives"),
        (lambda: {"concepts": concepts() | {"idle": Concept(concepts()["idle"], groups=range(30))}}, "other groups"),
        (lambda: {"random": table(120, 9)[0]}, "pool: other contents"),
        (lambda: {"concepts": concepts() | {"idle": Concept(edit=mark)}}, "evidence of 'idle'"),
        (lambda: {"data": table(100)}, "validation examples: 120, then 100"),
        (lambda: {"data": (table()[0], table()[1].roll(1))}, "validation examples: other contents, labels"),
    ],
)
def test_results_that_measured_different_things_are_refused(change, message):
    with pytest.raises(TCAVError, match=message):
        compare(known(), known(**change()))


def test_another_column_is_refused():
    with pytest.raises(TCAVError, match="column of 'c': other contents"):
        compare(*(measured(Known(), {"c": Concept(column=biased()[2].roll(shift))}) for shift in (0, 1)))


def test_results_that_measured_the_same_thing_are_accepted():
    (x, y), order, groups = table(900), torch.randperm(900), [i // 3 for i in range(30)]
    named = {"a": Concept(shifted(0), groups=groups), "tiny": shifted(1, 4)}
    turned = {"a": Concept(shifted(0).flip(0) * (1 + 1e-6), groups=groups[::-1]), "tiny": shifted(1, 4)}
    baseline = tcav(mlp(), (x, y), named, targets=[0, 1])
    for model, data, sets, targets in (
        (mlp(), (x, y), named, [0, 1]),
        (mlp(), (x[order] * (1 + 1e-6), y[order]), turned, [1, 0]),
        (copy.deepcopy(mlp()).bfloat16(), list(DataLoader(TensorDataset(x, y), 7)), named, [0, 1]),
    ):
        assert not compare(baseline, tcav(model, data, sets, targets=targets)).regressed


@pytest.mark.parametrize(
    ("candidate", "verdict"),
    [
        (lambda: known(concepts={"first": concepts()["first"]}), "missing"),
        (lambda: known(targets=[0, 1]), "missing"),
        (lambda: known(Known(torch.full((3, 8), torch.nan))), "unmeasured"),
        (lambda: TCAVResult.failed("out of memory"), "missing"),
    ],
)
def test_rows_that_are_no_longer_measured_never_pass(candidate, verdict):
    comparison = compare(known(), candidate())
    assert set(comparison.to_frame().query("regressed")["verdict"]) == {verdict}
    assert verdict in repr(comparison)


def passes(assertion, *args, **options):
    try:
        assertion(*args, **options)
    except AssertionError:
        return False
    return True


def test_reliance_assertions():
    honest, cheat = by_weight(0), by_weight(1)
    assert_relies_on(cheat, "column", target=0, min_reliance=0.2)
    assert_does_not_rely_on(honest, "edit")
    assert not passes(assert_relies_on, cheat, "column", target=1)
    assert_relies_on(honest, "examples", target=0, accept_associated=True)
    with pytest.raises(AssertionError, match="accept_associated=True"):
        assert_relies_on(cheat, "examples")
    with pytest.raises(AssertionError, match=r"(?s)relies on 'edit'.*edit +0"):
        assert_does_not_rely_on(cheat, "edit")
    with pytest.raises(TCAVError, match="Did you mean 'edit'"):
        assert_does_not_rely_on(cheat, "edti")


@pytest.mark.parametrize("weight", [0, 0.05, 0.1, 0.15, 0.2, 0.5])
def test_no_result_passes_both_assertions(weight):
    result = by_weight(weight)
    for name in every_evidence():
        assert not (
            passes(assert_relies_on, result, name, accept_associated=True)
            and passes(assert_does_not_rely_on, result, name)
        )


def test_too_little_data_or_a_blind_layer_does_not_show_non_reliance():
    blind = nn.Sequential(nn.ConstantPad1d((0, -1), 0), Known(torch.eye(3, 7)))
    for result in (
        known(concepts={"c": shifted(7, 5)}),
        known(concepts={"c": shifted(7, 2)}),
        known(concepts={"c": Concept(column=table(30)[0][:, 7] > 0)}, data=table(30)),
        tcav(blind, table(), {"c": Concept(edit=mark)}, layers=["0"]),
    ):
        with pytest.raises(AssertionError, match="Cannot rule out"):
            assert_does_not_rely_on(result, "c")


def test_the_pytest_fixture_creates_checks_and_updates_a_baseline(pytester, scored):
    pytest.importorskip("pytest_regressions")
    pytester.makepyfile("""
        from lightning_tcav import TCAVResult
        def test_model(tcav_regression):
            tcav_regression(TCAVResult.load("current.json"))
    """)

    def passes(name, *arguments):
        scored[name].save(pytester.path / "current.json")
        return pytester.runpytest_inprocess(*arguments).ret == 0

    steps = [("honest",), ("reseeded",), ("shortcut",), ("shortcut", "--force-regen"), ("shortcut",)]
    assert [passes(*step) for step in steps] == [False, True, False, False, True]
