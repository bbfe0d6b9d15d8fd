"""`explain` answers as `predict` does, draws each image's own map, and touches nobody else's files."""

import re

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import pdg_jax
from pdg_jax.inference.heat_maps import heat_maps
from pdg_jax.inference.image_files import Loaded
from pdg_jax.main import main
from pdg_jax.reporting import explanations
from pdg_jax.reporting.overlays import overlay
from pdg_jax.scoring.calibration import Calibration
from pdg_jax.scoring.table import PredictionTable
from tests.support import picture


@pytest.fixture(scope="module")
def model(clinic):
    return pdg_jax.load_model(clinic[0])


@pytest.fixture(autouse=True)
def one_model(model, monkeypatch):
    """So that it is compiled once."""
    monkeypatch.setattr("pdg_jax.inference.image_files.load_model", lambda *_, **__: model)


@pytest.fixture
def photos(tmp_path):
    """Two share a name, one is a sliver, and one is no image."""
    picture(tmp_path / "photos/a/scan.png", 1)
    (tmp_path / "photos/a/torn.jpg").write_text("<html>")
    picture(tmp_path / "photos/b/<script>.png", 2, size=(2000, 1))
    picture(tmp_path / "photos/b/scan.png", 3)
    return tmp_path / "photos"


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_each_image_gets_predicts_answer_and_its_own_map(clinic, model, photos, tmp_path, caplog):
    page = pdg_jax.explain(clinic[0], photos, tmp_path / "out").read_text()
    table = pd.read_csv(tmp_path / "out/heat_maps.csv")
    predicted = pd.read_csv(pdg_jax.predict(clinic[0], photos, tmp_path / "answers.csv"))
    pd.testing.assert_frame_equal(table[list(predicted)], predicted)
    assert table["heat_map"].isna().tolist() == [False, True, False, False]
    assert table["quality"][2] == "too little contrast" and table["prediction"][2] == "cannot be judged"
    assert table["explained_class"].drop(2).equals(table["prediction"].drop(2))
    for row in table[table["path"].str.endswith("scan.png")].itertuples():
        pixels = np.round(255 * model.pixels([row.path])).astype(np.uint8)
        (heat,) = heat_maps(model, pixels, np.array([model.classes.index(row.prediction)]))
        expected = overlay(Image.open(row.path).resize((384, 307), Image.BILINEAR), heat)
        drawn = np.asarray(Image.open(tmp_path / "out" / row.heat_map), int)
        assert np.abs(drawn - np.asarray(expected)).mean() < 0.1
        assert f"Prediction: <b>{row.prediction}</b>" in page
    assert page.count("<figure>") == 3
    assert page.count("above the threshold for ill") == table["above_threshold"].sum()
    assert page.count("unfamiliar") == table["unfamiliar"].sum()
    assert "<script>" not in page
    assert "&lt;script&gt;.png" in page
    assert "torn.jpg" in page
    assert "torn.jpg" in caplog.text


def test_a_table_a_chosen_map_and_class_and_the_pages_limit(clinic, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(explanations, "MOST_SHOWN", 2)
    monkeypatch.setattr("pdg_jax.main._start_logging", lambda: None)
    (photos / "list.csv").write_text("path\nb/scan.png\nb/scan.png\nlost.png\na/scan.png\n")
    flags = ["--workdir", clinic[0], "--data", photos / "list.csv", "--out", tmp_path / "out"]
    assert main(["explain", *map(str, flags), "--map", "occlusion", "--class", "Ill"]) == 0
    drawn = pd.read_csv(tmp_path / "out/heat_maps.csv").dropna(subset="heat_map")
    assert drawn[["explained_class", "map"]].to_numpy().tolist() == [["ill", "occlusion"]] * 3
    assert len(list((tmp_path / "out/heat_maps").iterdir())) == 3
    page = (tmp_path / "out/explain.html").read_text()
    assert page.count("<figure>") == 2
    assert "the first 2 of 3 images" in page


def test_a_card_tells_the_threshold_the_set_and_an_unfamiliar_image(model, tmp_path):
    calibration = Calibration(positive=(1,), threshold=0.2, farthest=3.0, set_thresholds=np.array([0.2, 0.2]))
    probabilities, rows = np.array([[0.7, 0.3], [0.9, 0.1]]), pd.DataFrame({"path": ["a", "b"], "error": ""})
    table = PredictionTable.of_probabilities(
        probabilities, model.predictor.space, calibration, rows, distances=np.array([4.0, 1.0])
    )
    pixels = np.zeros(model.pixels([np.zeros((8, 8, 3), np.uint8)]).shape[1:], np.uint8)
    written = explanations.Explanations(tmp_path, model, "gradcam", None)
    with written.writing() as file:
        written.add(file, [Loaded(path, pixels, preview=Image.fromarray(pixels)) for path in "ab"], table)
    captions = re.findall(r"<figcaption>(.*?)</figcaption>", (tmp_path / "explain.html").read_text(), re.DOTALL)
    first, second = (re.findall(r"^Its? .*", caption, re.MULTILINE) for caption in captions)
    assert first == [
        "It is above the threshold for ill.",
        "Its prediction set is healthy, ill.",
        "It is unfamiliar: unlike the training images.",
    ]
    assert second == ["Its prediction set is healthy."]


def test_with_no_readable_image_the_page_says_so(clinic, photos, tmp_path):
    assert "No image could be read" in pdg_jax.explain(clinic[0], photos / "a/torn.jpg", tmp_path / "out").read_text()


def test_only_its_own_files_are_replaced_and_only_by_whole_ones(clinic, photos, tmp_path, monkeypatch):
    out = tmp_path / "out"
    pdg_jax.explain(clinic[0], photos, out)
    picture(out / "heat_maps/000009-mine.png")
    before = contents(out)
    with monkeypatch.context() as patch:
        patch.setattr(explanations.Explanations, "page", lambda _: 1 / 0)
        for folder in (out, tmp_path / "new"):
            with pytest.raises(ZeroDivisionError):
                pdg_jax.explain(clinic[0], photos / "b", folder)
    assert contents(out) == before
    assert not (tmp_path / "new").exists()
    pdg_jax.explain(clinic[0], photos / "b/scan.png", out)
    assert sorted(each.name for each in (out / "heat_maps").iterdir()) == ["000001-scan.png", "000009-mine.png"]


@pytest.mark.parametrize("name", ["explain.html", "heat_maps.csv", "heat_maps/000001-scan.png", "heat_maps"])
def test_somebody_elses_file_is_refused_by_name(name, clinic, photos, tmp_path):
    theirs = tmp_path / "out" / name
    theirs.parent.mkdir(parents=True)
    theirs.write_text("path,prediction,error\n")
    with pytest.raises(pdg_jax.UserError, match=re.escape(str(theirs))):
        pdg_jax.explain(clinic[0], photos, tmp_path / "out")
    assert [each for each in contents(tmp_path / "out") if each != ".lock"] == [name]
    assert theirs.read_text() == "path,prediction,error\n"


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("photos/maps", {}, "Choose an --out outside the data"),
        ("out", {"for_class": "il"}, "Unknown class 'il'. Did you mean ill"),
        ("out", {"kind": "lime"}, "Choose from: auto, "),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(out, options, message, clinic, photos, tmp_path):
    with pytest.raises(pdg_jax.UserError, match=message):
        pdg_jax.explain(clinic[0], photos, tmp_path / out, **options)
    assert not (tmp_path / out).exists()


def test_an_overlay_is_brightest_where_the_map_is_and_cold_where_nothing_is_positive():
    grey, heat = np.full((20, 40, 3), 128, np.uint8), np.array([[0, 1e-9], [-1, 0]])
    brightness = np.asarray(overlay(grey, heat)).sum(2)
    assert brightness[0, -1] == brightness.max() > brightness[-1, 0] == brightness.min()
    assert np.asarray(overlay(grey, -abs(heat))).sum(2).max() == brightness.min()
