"""What each release stored must open, whole, in every later one. The folders under `stored/` never change."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import pdg_jax
from pdg_jax.pretrained.weights import Weights
from pdg_jax.runs.run_folder import VERSION
from pdg_jax.sweeps.plan import read_listing
from pdg_jax.sweeps.resuming import gate_of_earlier_runs
from tests.families import weights_of_family
from tests.scans import scan
from tests.support import ROOT, losses_of


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/1", tmp_path / "1"))
    return tmp_path / "1"


@pytest.mark.parametrize("folder", ["sweep/pldg--b--seed0", "bundle"])
def test_a_run_and_a_bundle_give_the_answers_that_they_gave(stored, folder):
    found = pd.read_csv(pdg_jax.predict(folder, "labels.csv", "now.csv"))
    pd.testing.assert_frame_equal(found, pd.read_csv("answers.csv"), atol=1e-4, rtol=1e-2)


@pytest.mark.parametrize("folder", ["sweep/pldg--b--seed0", "bundle"])
def test_they_warn_of_images_that_their_release_decoded_differently(stored, folder, caplog):
    (stored / "scans").mkdir()
    for name, slope in (("same", 1), ("negative", -1)):
        tags = {"RescaleSlope": slope, "RescaleIntercept": 0, "WindowCenter": 0, "WindowWidth": 40}
        (stored / f"scans/{name}.dcm").write_bytes(scan(np.arange(16).reshape(4, 4), **tags))
    assert pd.read_csv(pdg_jax.predict(folder, "scans", "now.csv"))["prediction"].count() == 2
    assert f"decoded 1 of these images differently: {stored}/scans/negative.dcm." in caplog.text


def test_a_broken_run_resumes_from_its_converted_weights_and_a_sweep_reports(stored, caplog):
    """The recipe's command now asks for a gate too."""
    requested = json.loads((stored / "broken/config.json").read_text())["requested"]
    pdg_jax.train(requested | {"method": requested["method"] | {"gate": True}}, "broken")
    assert "began before method.gate existed, and stays without" in caplog.text
    assert gate_of_earlier_runs(stored / "sweep") == {"method.gate": False}
    np.testing.assert_allclose(losses_of(stored / "broken"), losses_of(stored / "sweep/pldg--b--seed0"), rtol=1e-3)
    assert json.loads((stored / "broken/config.json").read_text())["format_version"] == VERSION
    assert "1 of 1 runs have finished" in pdg_jax.report("sweep", analyses=False).read_text()


@pytest.mark.parametrize(
    ("file", "opening"),
    [
        ("broken/config.json", lambda: pdg_jax.evaluate("broken")),
        ("bundle/bundle.json", lambda: pdg_jax.predict("bundle", "labels.csv", "now.csv")),
        ("weights/backbone.json", lambda: Weights.load("weights")),
        ("sweep/sweep.json", lambda: pdg_jax.report("sweep")),
    ],
)
def test_a_newer_version_is_refused(stored, file, opening):
    (stored / file).write_text(json.dumps(json.loads((stored / file).read_text()) | {"format_version": 99}))
    with pytest.raises(pdg_jax.UserError, match=r"format version 99.*Upgrade"):
        opening()


@pytest.fixture
def second(stored):
    """Version 2's runs and bundle, in place of version 1's. They share its images and its converted weights."""
    for name in ("broken", "bundle"):
        shutil.rmtree(stored / name)
    return shutil.copytree(ROOT / "tests/stored/2", stored, dirs_exist_ok=True)


@pytest.mark.parametrize("folder", ["run", "bundle"])
def test_version_2_gives_the_answers_that_it_gave(second, folder):
    found = pd.read_csv(pdg_jax.predict(folder, "labels.csv", "now.csv"))
    pd.testing.assert_frame_equal(found, pd.read_csv("answers.csv"), atol=1e-4, rtol=1e-2)


def test_a_broken_run_of_version_2_resumes(second):
    pdg_jax.train(json.loads((second / "broken/config.json").read_text())["requested"], "broken")
    np.testing.assert_allclose(losses_of(second / "broken"), losses_of(second / "run"), rtol=1e-3)


@pytest.fixture
def third(stored):
    """Version 3's runs and adapted bundle, and version 2's sweep and converted weights, on version 1's images."""
    for name in ("broken", "bundle", "sweep"):
        shutil.rmtree(stored / name)
    return shutil.copytree(ROOT / "tests/stored/3", stored, dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("folder", "answers"), [("sweep/sd--b--seed0", "sweep-answers.csv"), ("bundle", "answers.csv")]
)
def test_version_3_gives_the_answers_that_it_gave(third, folder, answers):
    found = pd.read_csv(pdg_jax.predict(folder, "labels.csv", "now.csv"))
    pd.testing.assert_frame_equal(found, pd.read_csv(answers), atol=1e-4, rtol=1e-2)


def test_a_broken_run_of_version_3_resumes_and_its_sweep_and_weights_open(third):
    pdg_jax.train(json.loads((third / "broken/config.json").read_text())["requested"], "broken")
    np.testing.assert_allclose(losses_of(third / "broken"), losses_of(third / "sweep/sd--b--seed0"), rtol=1e-3)
    assert [job.folder for job in read_listing(third / "sweep")[1]] == ["sd--b--seed0"]
    assert Weights.load("eva02").architecture == weights_of_family("eva02").architecture
