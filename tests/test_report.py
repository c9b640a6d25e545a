"""The report, in a real browser."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import Known, shifted, table
from test_search import marked_images, marked_net
from torch import nn

from lightning_tcav import Concept, TCAVResult, compare, discover, tcav, write_report

QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
HOSTILE = "</script><img src=x onerror=\"document.title='ran'\">"
NAMES = ["定規が写っている画像", "a long name " * 12, HOSTILE, "mark", "mark 2", "f", "g", "h"]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=[*QUIET.split(), "--disable-sync"])


@pytest.fixture
def show(browser):
    """Opens a report at a phone's width. No error may occur, and nothing else may be loaded."""
    page, trouble = browser.new_page(viewport={"width": 375, "height": 700}), []
    page.on("pageerror", trouble.append)
    page.on("console", trouble.append)
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or trouble.append(request))

    def show(subject):
        write_report(subject, "report.html")
        page.goto(Path("report.html").resolve().as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(part => part.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        return page

    yield show
    assert not trouble
    page.close()


def cells(page, name):
    return [row.split("\t") for row in page.locator(f"#{name}-table tbody tr").all_inner_texts()]


def test_every_row_of_a_large_history_can_be_found(show):
    def measured(step):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4)), nn.Linear(8, 100))
        result = tcav(model, data, named, layers=list("0123"), draws=2, audit="examples")
        return TCAVResult(result.tables, result.provenance | {"epoch": step})

    data = torch.randn(500, 8), torch.arange(500) % 100
    named = {name: shifted(k, seed=k) for k, name in enumerate(NAMES)}
    page = show(history := [measured(0), measured(1)])
    scores = history[-1].to_frame()
    assert page.title() == "TCAV report"
    assert page.locator(".statement").count() == page.locator(".cards img").count() == 8
    assert HOSTILE in "".join(page.locator(".statement").all_inner_texts())
    assert page.inner_text("#scores-table .count") == "Rows 1 to 20 of 3200"

    page.fill("#scores-table input", "定規 class:97 layer:2")
    (row,) = cells(page, "scores")
    expected = scores.set_index(["concept", "layer", "target"]).loc[NAMES[0], "2", 97]
    assert row[:3] == [NAMES[0], "2", "97"]
    assert [float(row[3]), float(row[7])] == pytest.approx([expected["score"], expected["effect"]], abs=0.006)

    page.fill("#scores-table input", "")
    for extreme in (scores["effect"].max(), scores["effect"].min()):
        page.locator("#scores-table th", has_text="effect").click()
        assert float(cells(page, "scores")[0][7]) == pytest.approx(extreme, abs=0.006)
    page.click("#scores-table .next")
    assert page.inner_text("#scores-table .count") == "Rows 21 to 40 of 3200"

    finding = page.locator("article", has=page.locator("a[data-concept='mark']"))
    finding.get_by_text("All its classes").click()
    assert page.inner_text("#reliance-table .count") == "Rows 1 to 20 of 100 that match, among 800"
    for link in ("Over training", "Examples"):
        finding.get_by_role("link", name=link).click()
        assert page.inner_text(":target") == "mark"


def test_a_comparison_shows_before_and_after_and_nothing_in_place_of_a_failure(show):
    named = {"first": Concept(edit=lambda x: x + 2 * torch.eye(8)[0], expect="ignores")}
    before, after = (
        tcav(Known(weights), table(), named, layers=["hidden"])
        for weights in (None, torch.eye(3, 8) * (torch.arange(8) > 0))
    )
    before.save("main.json")
    points = f"{100 * before.to_frame('reliance')['reliance'][0]:+.0f}"
    page = show(compare("main.json", after))
    assert page.inner_text(".banner").startswith("The candidate passes")
    assert "main.json" in page.inner_text(".facts")
    assert page.locator(".bar b").all_inner_texts() == [points, "0"]

    page = show(compare("main.json", TCAVResult.failed("out of memory")))
    assert "out of memory" in page.inner_text(".banner")
    assert page.locator(".bar b").all_inner_texts() == [points, "not measured"]
    assert {row[4] for row in cells(page, "changes")} == {"\N{EN DASH}"}
    assert page.locator(".table").count() == 1


def test_a_tiny_p_value_is_not_shown_as_zero(show):
    result = tcav(Known(), table(), {"first": Concept(edit=lambda x: x + 2 * torch.eye(8)[0])}, layers=["hidden"])
    assert result.to_frame("reliance")["p_adjusted"][0] < 1e-6
    assert cells(show(result), "reliance")[0][7] == "<0.001"


def test_a_discovery_shows_each_candidates_examples_and_maps(show):
    page = show(discover(marked_net(), marked_images(300)[:2], candidates=2))
    assert page.inner_text(".statement").startswith("Candidate 1 is in")
    assert page.locator("article").first.locator("img").count() == 8 + 8 + 8
    assert len(cells(page, "spread")) == 2


def test_a_result_of_the_first_release_has_a_report(show):
    page = show(TCAVResult.load(Path(__file__).parent / "fixtures/result-v1.json"))
    assert cells(page, "scores")[0][:2] == ["c", "hidden"]
