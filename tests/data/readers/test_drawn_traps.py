"""The drawn trap sets have the correlations that they claim, in their names and in their pixels."""

import numpy as np
import pytest
from PIL import Image
from sklearn.linear_model import LogisticRegression

import pdg_jax
from pdg_jax.config import DataConfig
from pdg_jax.data.readers.sources import read_manifest
from pdg_jax.sweeps import resuming


def rows_of(bias, count=50, **keys):
    rows = read_manifest(DataConfig(path=f"synthetic:traps:{count}", trap_bias=bias, **keys)).rows
    return rows.assign(artifact=rows["file"].str.extract(r"-(\w+)\.png$")[0], target=rows["domain"] == "reversed")


def pixels(rows):
    return np.stack([np.asarray(Image.open(file), float) for file in rows["file"]])


@pytest.mark.parametrize("bias", [0.0, 0.5, 1.0])
def test_the_artifacts_correlate_with_the_class_by_the_bias_and_the_other_way_at_the_target(bias):
    rows = rows_of(bias)
    sources = rows[~rows["target"]]
    assert (sources["domain"] == sources["artifact"]).all()
    assert sources["domain"].value_counts().tolist() == [20] * 5
    for in_target, part in rows.groupby("target"):
        assert part["label"].value_counts().tolist() == [50, 50]
        assert part["label"][part["artifact"] == "clean"].value_counts().tolist() == [10, 10]
        marked = part[part["artifact"] != "clean"]
        correlation = np.corrcoef(marked["artifact"].isin(["dark_corner", "ruler"]), marked["label"] == "lobed")[0, 1]
        assert correlation == pytest.approx(-bias if in_target else bias)


def test_a_linear_model_on_pixels_beats_chance_without_the_bias_and_loses_to_it_with():
    def target_accuracy(rows):
        images, target = pixels(rows).reshape(len(rows), -1) / 255, rows["target"].to_numpy()
        fitted = LogisticRegression(max_iter=1000).fit(images[~target], rows["label"][~target])
        return fitted.score(images[target], rows["label"][target])

    # Chance is 0.5, with a standard error of 0.05.
    assert target_accuracy(rows_of(0.0)) > 0.6
    assert target_accuracy(rows_of(1.0)) < 0.4


def test_the_outline_tells_the_class():
    clean = rows_of(0.0).query("artifact == 'clean'")
    spots = pixels(clean)[..., 0] < 158
    edges = sum(np.diff(spots, axis=axis).sum((1, 2)) for axis in (1, 2))
    raggedness, lobed = edges**2 / spots.sum((1, 2)), (clean["label"] == "lobed").to_numpy()
    assert raggedness[lobed].min() > raggedness[~lobed].max()


def test_a_repeat_has_its_own_spots_and_the_same_at_every_bias():
    first, biased, second = (
        pixels(rows_of(bias, 10, trap_repeat=repeat).query("artifact == 'clean'"))
        for bias, repeat in ((0.0, 1), (1.0, 1), (0.0, 2))
    )
    np.testing.assert_array_equal(first, biased)
    assert (first != second).any((1, 2, 3)).all()


@pytest.mark.parametrize(("bias", "count", "message"), [(90, 50, "from 0 to 1"), (0, 0, "10 or"), (0, "x", "10 or")])
def test_mistakes_are_named(bias, count, message):
    with pytest.raises(pdg_jax.UserError, match=message):
        rows_of(bias, count)


def test_the_study_gives_each_method_the_same_sets_and_each_seed_its_own(tmp_path, monkeypatch):
    planned = {}
    monkeypatch.setattr(resuming, "unfinished", lambda folder, experiments, configs: planned.update(experiments) or [])
    with pytest.raises(pdg_jax.UserError, match="36 run"):
        pdg_jax.sweep(
            "drawn_traps", tmp_path, study="trap_sets", seeds=[0, 1], overrides={"data.path": "synthetic:traps:30"}
        )
    found = {
        (each.method_name, each.settings.data.trap_bias, each.settings.data.trap_repeat) for each in planned.values()
    }
    biases = (0, 0.3, 0.5, 0.7, 0.9, 1)
    assert found == {
        (method, bias, repeat) for method in ("erm", "epvt", "pldg") for bias in biases for repeat in (1, 2)
    }
