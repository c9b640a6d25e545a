"""The docs' snippets and the examples run, and find what the docs say they find."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import digits
import pytest
import torch
from PIL import Image
from test_inputs import to_tensor
from torch.utils.data import DataLoader, TensorDataset

ROOT = Path(__file__).parents[1]
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run(page, digit_models):
    (images, labels), spare = digits.digits()["val"], digits.digits()["spare"][0]
    dataset = TensorDataset(digits.marked(images, labels, shortcut=True), labels)
    dataset.transform = to_tensor
    model = digits.DigitNet((8, 16))
    model.load_state_dict(digit_models["shortcut"].state_dict())
    stamps, underlines = digits.concepts(spare).values()
    for folder in ("concepts/underline", "checkpoints"):
        Path(folder).mkdir(parents=True)
    for index, image in enumerate(underlines):
        Image.fromarray((image[0] * 255).byte().numpy()).save(f"concepts/underline/{index}.png")
    torch.save(model.state_dict(), "checkpoints/1.pt")
    names = {"model": model, "stamps": stamps, "underlines": underlines, "plain": spare[-40:]}
    names |= {name: DataLoader(dataset, 64) for name in ("train_loader", "val_loader")}
    for snippet in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(snippet, names)
    results = [value for value in names.values() if type(value).__name__ in ("TCAVResult", "TCAVCallback")]
    assert any(getattr(value, "result", value).to_frame()["significant"].any() for value in results)


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE) if anchor else [""]
            anchors = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
            assert anchor in anchors, f"{page.name}: {target}#{anchor}"


def test_the_api_reference_is_up_to_date():
    assert runpy.run_path(str(ROOT / "docs/build_api.py"))["render"]() == (ROOT / "docs/api.md").read_text("utf-8")


def test_quick_start_shows_a_shortcut_being_picked_up():
    import quickstart

    history = quickstart.main().history
    curve = [result.to_frame("reliance").set_index(["concept", "target"])["reliance"]["stamp", 3] for result in history]
    assert curve[0] < 0.1 < curve[2] < 0.9 < curve[-1]
    assert str(history[-1].findings[0]).startswith("The model relies on stamp for class 3: it adds")
    assert history[-1].to_frame("reliance").query("concept == 'underline'")["reliance"].abs().max() < 0.1
    assert list(Path("lightning_logs").rglob("events.*"))


def test_the_worked_path_ends_with_the_shortcut_gone():
    import fix_a_shortcut

    (row,) = fix_a_shortcut.main().leading_rows.itertuples()
    assert (row.target, row.verdict) == (3, "improved")
    assert row.reliance_baseline > 0.2 > 0.05 > abs(row.reliance_candidate)


def test_captions():
    import captions

    table = captions.main((0, 0.3, 1), epochs=5)
    assert table["accuracy lost"].is_monotonic_decreasing
    assert table["effect"].is_monotonic_decreasing
    assert table["effect"][0] > 1.5 > 0.3 > abs(table["effect"][2])
    assert len(captions.draw(table).axes) == 3


def test_audit():
    import audit

    significant = audit.main().to_frame().set_index("concept")["significant"]
    assert significant.index[~significant].tolist() == ["underline without scanner"]


@pytest.mark.parametrize("shortcut", [False, True])
def test_the_regression_test_example(shortcut):
    variables = os.environ | ({"SHORTCUT": "1"} if shortcut else {})
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(ROOT / "examples/test_concepts.py")]
    output = subprocess.run(command, env=variables, capture_output=True, text=True, check=False).stdout
    assert ("2 failed, 1 passed" if shortcut else "3 passed") in output
    assert bool(re.search(r"stamp +3 .* gained", output)) == shortcut


def test_weather(real_data):
    import weather

    rows = weather.main(next((real_data / "weather").glob("*.csv")), "hot", "plane.png").to_frame()
    assert rows["score"].tolist() == pytest.approx([1, 0], abs=0.05)
    assert rows["significant"].all()


def test_weather_windows_never_span_a_gap():
    import weather

    days = [f"2020-01-{day:02}T00:00+00:00,3805,{day},0,-1" for day in range(1, 15) if day != 8]
    Path("station.csv").write_text("\n".join(["time,station,tlmax,tlmin,rr", *days]))
    runs, _ = weather.windows(Path("station.csv"))
    assert runs[:, 0].tolist() == [[1, 0, 0], [2, 0, 0], [9, 0, 0]]


def test_zebra(real_data):
    import zebra

    rows = zebra.main(real_data / "images").to_frame().query("layer == 'layer3'").set_index("concept")
    assert rows["score"]["striped"] > rows["score"]["zigzagged"] > 0.5 > rows["score"]["dotted"]
    assert rows["significant"]["striped, relative"]


def test_sentiment(real_data):
    import sentiment

    rows = sentiment.main(real_data / "text/uci_sentiment.csv", scored=120).to_frame()
    deepest = rows[rows["layer"].str.endswith("4") & (rows["target"] == "POSITIVE")].set_index("concept")
    assert deepest["significant"].to_dict() == {"praise": True, "complaint": True, "food": False}
    assert deepest["score"]["praise"] > 0.9 > 0.1 > deepest["score"]["complaint"]
