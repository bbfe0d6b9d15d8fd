"""The offset of `train.debias`, on shapes that carry a mark which tells their label, but not at the target."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from safetensors.numpy import load_file

import pdg_jax
from pdg_jax.config import FLOAT32
from pdg_jax.devices.hardware import choose_layout
from pdg_jax.discovery.shortcuts import look_alikes
from pdg_jax.errors import UserError
from pdg_jax.labels import LabelSpace
from pdg_jax.scoring.cues import Cue
from tests.support import losses_of, losses_until, record_of, tiny_config, train_until, weights_of


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """Ill images are a little redder. A bright corner goes with them in the sources, and against them in `new`."""
    root, rng, rows = tmp_path_factory.mktemp("marked"), np.random.default_rng(0), []
    for index in range(360):
        ill, site = index % 2, ("a", "b", "new")[index % 3]
        ruler = ill if rng.random() < (0.1 if site == "new" else 0.9) else 1 - ill
        pixels = rng.normal(110, 12, (12, 12, 3)) + rng.normal(0, 5, 3) + (7 * ill, 0, 0)
        pixels[:4, :4] += 120 * ruler
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / f"{index}.png")
        rows.append((f"{index}.png", ("no", "yes")[ill], site, ruler, index % 7, "same", f"id{index}", "ab"[ill]))
    columns = ["path", "label", "domain", "ruler", "weekday", "constant", "serial", "code"]
    pd.DataFrame(rows, columns=columns).to_csv(root / "labels.csv", index=False)
    return {"data.path": root / "labels.csv", "data.target": "new", "data.near_copies": False, "data.flips": "none"}


def test_a_cells_shares_are_its_counts_and_ten_images_at_the_overall_shares():
    labels, cells = np.repeat([0, 1, 0, 1], [30, 10, 10, 30]), np.repeat([0, 1], 40)
    space = LabelSpace.numbered(2)
    found = space.probabilities(Cue(cells).logits(space, labels, np.arange(80), np.ones(80)))
    np.testing.assert_allclose(found, [[35 / 50, 15 / 50], [15 / 50, 35 / 50]], atol=1e-4)


def test_the_offset_removes_a_named_shortcut_which_the_report_shows(marked, tmp_path):
    def reliance(name, keys):
        """How far the mark moves the logit at the target, within a class."""
        pdg_jax.train(tiny_config("probe", marked | keys), tmp_path / name)
        rows = pd.read_csv(tmp_path / name / "predictions.csv").merge(pd.read_csv(marked["data.path"]))
        design = np.c_[rows["ruler"], rows["label"] == "yes", np.ones(len(rows))]
        return np.linalg.lstsq(design, np.log(rows["p_yes"] / rows["p_no"]))[0][0]

    plain = reliance("plain", {"data.subgroups": "ruler"})
    assert abs(reliance("named", {"data.confounders": "ruler"})) < plain / 2
    assert reliance("idle", {"data.confounders": "weekday"}) == plain
    chosen = [record_of(tmp_path / name)["train"]["debias"] for name in ("plain", "named", "idle")]
    assert chosen == ["off", "confounders", "off"]
    assert len(pdg_jax.load_model(tmp_path / "named").decide([marked["data.path"].parent / "0.png"])) == 1

    page = pdg_jax.report(tmp_path / "plain").read_text()
    assert "Typical training images of cluster" in page and "Typical training images of ruler 1" in page
    cues = pd.read_csv(tmp_path / "plain/report/shortcuts.csv", index_col=0)["ROC-AUC"]
    assert cues["ruler"] > 80 > 60 > cues["domain"]
    sides = pd.read_csv(tmp_path / "plain/report/shortcut1-against.csv")["accuracy"]
    rows = pd.read_csv(tmp_path / "plain/predictions.csv").merge(pd.read_csv(marked["data.path"]))
    right = (rows["prediction"] == rows["label"]).groupby(rows["ruler"] != (rows["label"] == "yes")).mean()
    assert sides.tolist() == pytest.approx((100 * right).tolist(), abs=0.051)


def test_clusters_find_an_artifact_that_varies_within_the_classes():
    rng = np.random.default_rng(0)
    labels = np.arange(800) % 2
    artifact = rng.random(800) < np.where(labels, 0.7, 0.3)
    features = rng.normal(size=(800, 8)) + np.c_[8 * artifact, 3 * labels, np.zeros((800, 6))]
    clusters = look_alikes(features.astype(np.float32), labels, 0, choose_layout(FLOAT32))[0]
    shares = pd.Series(artifact).groupby(clusters).mean()
    assert len(shares) == 8 and np.minimum(shares, 1 - shares).max() < 0.05


def test_the_audit_shows_a_shortcut_before_training(marked):
    found = pdg_jax.audit(tiny_config("probe", marked | {"data.subgroups": "ruler,weekday"}))["shortcuts"]
    aucs = {each["name"]: each["auc"] for each in found}
    assert aucs["ruler"] > 0.8 > 0.6 > aucs["weekday"]


@pytest.mark.parametrize(
    ("column", "words"),
    [
        ("rular", "ruler"),
        ("constant", "the same for all"),
        ("serial", "unique to nearly"),
        ("code", "copy of the label"),
    ],
)
def test_a_useless_confounder_is_refused(marked, tmp_path, column, words):
    with pytest.raises(UserError, match=words):
        pdg_jax.train(tiny_config("probe", marked | {"data.confounders": column}), tmp_path / "run")


def test_a_method_of_your_own_must_say_that_it_adds_the_offsets(marked, tmp_path):
    (tmp_path / "own.py").write_text(
        "import dataclasses, pdg_jax\n@dataclasses.dataclass(frozen=True)\nclass Own(pdg_jax.methods.erm.ERM): ..."
    )
    with pytest.raises(UserError, match="adds_offsets = True"):
        pdg_jax.train(tiny_config(f"{tmp_path}/own.py:Own", marked | {"data.confounders": "ruler"}), tmp_path / "run")


@pytest.mark.usefixtures("quick_runs")
def test_a_run_with_offsets_resumes_exactly_and_agrees_on_eight_devices(marked, tmp_path, use_devices):
    config = tiny_config(
        "erm",
        marked | {"train.debias": "clusters", "data.confounders": "ruler", "train.batch_size": 16, "train.steps": 6},
    )
    pdg_jax.train(config, tmp_path / "whole")
    offsets = load_file(tmp_path / "whole/offsets.safetensors")["sampled"]
    assert len(offsets) > 8 and np.ptp(offsets) > 1.5
    train_until(3, config, tmp_path / "stopped")
    pdg_jax.train(config, tmp_path / "stopped")
    assert weights_of(tmp_path / "stopped") == weights_of(tmp_path / "whole")
    use_devices(8)
    np.testing.assert_allclose(
        losses_until(3, config, tmp_path / "eight"), losses_of(tmp_path / "whole")[:3], rtol=1e-4
    )
