import html
import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

import pdg_jax
from pdg_jax.labels import LabelSpace
from pdg_jax.reporting.mistakes import worst_mistakes
from pdg_jax.scoring.table import PredictionTable
from tests.support import shapes_copy, tiny_config

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
SCRIPT, FORMULA = "<script>alert(1)<", "=1+1 $x^$"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("page")
    data = shapes_copy(root)
    for domain in data.iterdir():
        (domain / "disc").rename(domain / SCRIPT)
    (data / "ink").rename(data / FORMULA)
    keys = {"data.path": data, "train.track_clusters": True, "model.test_flips": "horizontal"}
    pdg_jax.train(tiny_config("pldg", keys), root / "run")
    pdg_jax.report(root / "run")
    return root / "run"


def test_every_figure_is_drawn_and_every_table_has_three_forms(run):
    charts = {"curves", "confusion", "roc", "reliability", "nmi", "distances", "frechet", "tsne"}
    tables = {"scores", "sources", "clusterings", "distances", "adapter", "prompts"}
    tables |= {"flow", "characteristics", "shortcuts", "shortcut1", "shortcut1-against"}
    found = {suffix: {each.stem for each in (run / "report").glob(f"*.{suffix}")} for suffix in ("png", "csv", "tex")}
    assert found == {"png": charts, "csv": tables, "tex": tables}
    assert (run / "report/tables.md").read_text().count("\n| --- ") == len(tables)
    assert f"\n'{FORMULA}," in (run / "report/adapter.csv").read_text()
    assert "without flips" in (run / "report/prompts.csv").read_text()


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_a_browser_finds_no_error_and_no_outside_request(run):
    errors, address = [], (run / "report.html").as_uri()
    with sync_playwright() as driver:
        quiet = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        page = driver.chromium.launch(executable_path=CHROMIUM, args=quiet).new_page()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda error: errors.append(error))
        page.on("request", lambda request: request.url.startswith((address, "data:")) or errors.append(request.url))
        page.goto(address)
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) > 20
        assert all(widths)
        assert page.locator("script").count() == 0
        assert SCRIPT in page.inner_text("body")
        assert re.match(r"(?s)(Adapt|Before|Do not|To judge) .*\nOn poster \(", page.inner_text("h1 + .summary"))
        picture = page.locator(".gallery img").first
        picture.click()
        assert picture.bounding_box()["width"] > 400
        page.mouse.click(5, 5)
        assert picture.bounding_box()["width"] < 200
        for width in (1280, 390):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == width
    assert not errors


def test_without_its_images_a_report_says_what_is_missing(run, tmp_path):
    moved = shutil.copytree(run, tmp_path / "run")
    (moved / "config.json").write_text((run / "config.json").read_text().replace("/shapes", "/gone"))
    assert "figures that need the images or the model are missing" in pdg_jax.report(moved).read_text()


def test_after_the_data_move_the_gallery_shows_the_same_mistakes(run, tmp_path):
    moved, record = shutil.copytree(run, tmp_path / "run"), json.loads((run / "config.json").read_text())
    record["data"]["path"] = str(shutil.copytree(record["data"]["path"], tmp_path / "elsewhere"))
    (moved / "config.json").write_text(json.dumps(record))
    now, before = (shown_mistakes(page) for page in (pdg_jax.report(moved, analyses=False), run / "report.html"))
    assert now
    # Without the analyses, an image has no heat map beside it.
    assert now == [(images[:1], words) for images, words in before]


def shown_mistakes(page):
    entries = re.findall(
        r"<span>(<img .*?)</span>([^<]*The model said [^<]*)</div>",
        page.read_text().partition(">Mistakes</h2>")[2],
        re.DOTALL,
    )
    return [(re.findall(r'src="([^"]+)"', images), html.unescape(words)) for images, words in entries]


def test_a_mistake_has_its_file_name_and_a_heat_map(run):
    rows = pd.read_csv(run / "predictions.csv").query("label != prediction")
    shown = shown_mistakes(run / "report.html")
    assert len(shown) == min(len(rows), 16) > 0
    for images, words in shown:
        verdict, file = words.split("\n")
        (row,) = rows[rows["path"].str.endswith(f"/{file}")].itertuples()
        assert verdict.startswith(f"Labelled {row.label}. The model said {row.prediction}, with a probability of ")
        assert len(set(images)) == 2


def test_a_model_that_does_not_open_costs_the_mistakes_only_their_heat_maps(run, tmp_path):
    shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    page = pdg_jax.report(tmp_path / "run")
    assert "The heat maps and the analyses are missing" in page.read_text()
    assert {len(images) for images, _ in shown_mistakes(page)} == {1}


def test_the_worst_mistake_misses_by_most_grades_and_then_is_the_most_confident():
    probabilities = np.array([[0, 0.9, 0.1], [0.2, 0.3, 0.5], [1, 0, 0], [0.1, 0.2, 0.7], [0.01, 0.99, 0]])
    for kind, order in (("grades", [3, 1, 4, 0]), ("classes", [4, 0, 3, 1])):
        table = PredictionTable.of_probabilities(probabilities, LabelSpace(tuple("abc"), kind), labels=np.zeros(5, int))
        assert worst_mistakes(table).rows.tolist() == order
