"""The table of predictions and its CSV columns, against values worked out by hand or by scikit-learn."""

import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics

from pdg_jax.errors import UserError
from pdg_jax.labels import UNKNOWN, LabelSpace
from pdg_jax.scoring.calibration import Calibration
from pdg_jax.scoring.columns import from_columns, group_columns, to_columns
from pdg_jax.scoring.table import PredictionTable

GRADES = LabelSpace(("none", "mild", "severe"), "grades")
REFERABLE = Calibration(positive=(1, 2), threshold=0.52)
PROBABILITIES = np.array(
    [[0.8, 0.1, 0.1], [0.45, 0.0, 0.55], [0.4, 0.35, 0.25], [0.1, 0.7, 0.2], [0.9, 0.1, 0.0], [0.2, 0.2, 0.6]]
)
ROWS = pd.DataFrame(
    {
        "path": list("uvwxyz"),
        "domain": ["b", "b", "b", "a", "a", "a"],
        "group": ["ann", "ann", "ann", "", "", "ann"],
        "label": ["none", "severe", "none", "mild", "mild", "severe"],
    }
)


def table_of(calibration=REFERABLE, rows=ROWS, **arrays):
    return PredictionTable.of_probabilities(PROBABILITIES, GRADES, calibration, rows, **arrays)


def test_it_needs_no_jax():
    code = "import sys, pdg_jax.scoring.columns; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_raw_outputs_are_calibrated_and_their_features_give_distances():
    calibration = Calibration(2.0, whitening=np.eye(2), centres=np.array([[1.0, 0]]), farthest=1.0)
    outputs = {"logits": np.log([[1, 9], [16, 1]]), "features": np.array([[3.0, 0], [0, 5]])}
    space, rows = LabelSpace(("a", "b")), pd.DataFrame({"label": ["b", "b"]}, index=[7, 3])
    table = PredictionTable.of_outputs(space, calibration, rows, **outputs)
    np.testing.assert_allclose(table.probabilities, [[0.25, 0.75], [0.8, 0.2]])
    np.testing.assert_allclose(table.distances, [0, 2**0.5], atol=1e-5)
    assert table.log_loss() == pytest.approx(-np.log([0.75, 0.2]).mean())
    assert (table.block()["accuracy"], table.block()["unfamiliar"]) == (0.5, 0.5)

    given = PredictionTable.of_outputs(space, calibration, logits=outputs["logits"], distances=np.array([2.0, 0]))
    assert given.unfamiliar.tolist() == [True, False]
    with pytest.raises(UserError, match="not finite"):
        PredictionTable.of_outputs(space, calibration, logits=np.array([[0, np.nan]]))


def test_confident_float32_logits_keep_their_ranks():
    table = PredictionTable.of_logits(np.float32([[0, 20], [0, 25]]), LabelSpace.numbered(2), labels=np.arange(2))
    assert table.probabilities[0, 1] < table.probabilities[1, 1]


def test_scores_follow_the_grade_rule_and_the_threshold():
    table = table_of(Calibration(positive=(1, 2), threshold=0.52, by_expected_grade=True))
    labels, expected = [0, 2, 0, 1, 1, 2], [0, 1, 1, 1, 0, 1]
    assert (table.labels.tolist(), table.predictions.tolist()) == (labels, expected)
    block = table.block()
    assert block["kappa"] == pytest.approx(metrics.cohen_kappa_score(labels, expected, weights="quadratic"))
    assert (block["sensitivity"], block["specificity"], block["unfamiliar"]) == (0.75, 0.5, None)
    unordered = PredictionTable.of_probabilities(PROBABILITIES, LabelSpace(GRADES.names), rows=ROWS).block()
    assert unordered["kappa"] is None and "sensitivity" not in unordered


def test_a_blank_label_is_never_scored_as_the_last_class():
    table = table_of(rows=ROWS.replace("severe", ""))
    assert table.known.tolist() == [True, False, True, True, True, False]
    for use in (table.scores, table.log_loss, table.intervals):
        with pytest.raises(ValueError, match="no label"):
            use()
    assert table.take(table.known).block()["accuracy"] == 0.75


def test_parts_keep_every_array_in_step_and_join_again():
    table = table_of(distances=np.arange(6.0), features=np.arange(12).reshape(6, 2))
    parts = table.by("domain")
    assert {name: "".join(part.rows["path"]) for name, part in parts.items()} == {"a": "xyz", "b": "uvw"}
    joined = PredictionTable.concatenate(list(parts.values()))
    assert (joined.distances.tolist(), joined.features[:, 0].tolist()) == ([3, 4, 5, 0, 1, 2], [6, 8, 10, 0, 2, 4])
    assert (joined.groups.tolist(), joined.labels.tolist()) == ([1, 2, 0, 0, 0, 0], [1, 1, 2, 0, 2, 0])
    np.testing.assert_allclose(joined.positive_probability, [0.9, 0.1, 0.8, 0.2, 0.55, 0.6])
    np.testing.assert_allclose(table.with_logits(np.zeros((6, 3))).positive_probability, 2 / 3)


def test_intervals_count_groups_and_not_images():
    copies = table_of(rows=ROWS.assign(group=ROWS["path"])).take(np.arange(1, 6).repeat(3))
    assert copies.intervals()["accuracy"] == pytest.approx(list(stats.binomtest(4, 5).proportion_ci()))


@pytest.mark.parametrize(
    ("rule", "label", "probabilities", "positive"),
    [("mean", "none", [0.55, 0.15, 0.3], 0.45), ("worst", "severe", [0.45, 0, 0.55], 0.6)],
)
def test_each_group_of_each_domain_is_pooled_by_the_rule(rule, label, probabilities, positive):
    pooled = table_of(Calibration(positive=(1, 2), set_thresholds=np.zeros(3))).pooled(rule)
    assert pooled.rows[["domain", "group", "label", "images", "mixed"]].to_numpy().tolist() == [
        ["a", "ann", "severe", 1, False],
        ["a", "", "mild", 1, False],
        ["a", "", "mild", 1, False],
        ["b", "ann", label, 3, True],
    ]
    np.testing.assert_allclose(pooled.probabilities, [*PROBABILITIES[[5, 3, 4]], probabilities])
    assert pooled.positive_probability[3] == pytest.approx(positive)
    assert pooled.prediction_sets is None


@pytest.mark.parametrize("rule", ["mean", "worst"])
def test_a_groups_label_comes_from_its_labelled_images(rule):
    pooled = table_of(rows=ROWS.assign(label=["", "none", "", "", "", ""])).pooled(rule)
    assert (pooled.labels.tolist(), pooled.rows["mixed"].any()) == ([UNKNOWN] * 3 + [0], False)


def test_pooling_needs_a_rule_that_fits_the_classes():
    table = PredictionTable.of_probabilities(PROBABILITIES, LabelSpace(GRADES.names), rows=ROWS)
    for rule, message in (("none", "group_rule=mean"), ("worst", "data.classes or data.positive")):
        with pytest.raises(UserError, match=message):
            table.pooled(rule)


def test_the_columns_are_written_and_read_back():
    calibration = Calibration(positive=(1, 2), threshold=0.52, farthest=2.5, set_thresholds=np.full(3, 0.3))
    table = table_of(calibration, distances=np.arange(6.0), domain_weights=np.full((6, 2), 0.5))
    text = to_columns(table, ("path", "label"), ("ink", "chalk")).to_csv(index=False, float_format="%g")
    assert text.splitlines()[:3] == [
        "path,label,prediction,p_none,p_mild,p_severe,expected_grade,positive_probability,above_threshold,"
        "prediction_set,set_size,weight_ink,weight_chalk,distance,unfamiliar",
        "u,none,none,0.8,0.1,0.1,0.3,0.2,False,none,1,0.5,0.5,0,False",
        "v,severe,severe,0.45,0,0.55,1.1,0.55,True,none|severe,2,0.5,0.5,1,False",
    ]
    frame = pd.read_csv(io.StringIO(text), dtype=str)
    assert from_columns(frame, GRADES, calibration).scores().block() == table.scores().block()
    for edit in ({"p_mild": "high"}, {"p_mild": "1.5"}, {"label": "moderate"}):
        with pytest.raises(ValueError, match="is not"):
            from_columns(frame.assign(**edit), GRADES, calibration)
    assert list(to_columns(table.take(np.arange(0)), ("path", "label"), ("ink", "chalk"))) == list(frame)


@pytest.mark.parametrize("rule", ["mean", "worst"])
def test_the_table_of_groups_counts_unreadable_images_and_leaves_them_out(rule):
    table = table_of(Calibration(positive=(1, 2), threshold=0.52, farthest=2.5), distances=np.arange(6.0))
    errors = pd.Series(["torn", "", "torn", "", "torn", ""], name="error")
    images = pd.concat([ROWS["path"], to_columns(table)[errors == ""], errors], axis=1)
    groups = group_columns(ROWS[["group", "domain"]], images, GRADES, table.calibration, rule)
    shown = ["group", "images", "unreadable_images", "unfamiliar_images", "p_severe", "above_threshold", "error"]
    assert groups[shown].to_csv(index=False, header=False).splitlines() == [
        "ann,3,2,0,0.55,True,",
        "x,1,0,1,0.2,True,",
        "y,1,1,0,,,none of its images can be read",
        "ann,1,0,1,0.6,True,",
    ]
    none = group_columns(ROWS[["group"]], images.assign(error="torn"), GRADES, table.calibration, rule)
    assert none["prediction"].isna().all() and none["images"].tolist() == [4, 1, 1]


def test_the_losses_of_a_label_space():
    labels, logits = np.array([0, 2, 1]), np.random.default_rng(0).normal(size=(3, 3))
    probabilities, (losses, gradient) = GRADES.probabilities(logits), GRADES.log_loss_and_gradient(logits, labels)
    assert losses.mean() == pytest.approx(metrics.log_loss(labels, probabilities))
    steps = [GRADES.log_loss(logits + 1e-6 * each, labels) - losses for each in np.eye(3)]
    np.testing.assert_allclose(gradient, np.transpose(steps) / 1e-6, atol=1e-5)
    assert GRADES.brier_score(PROBABILITIES[:2], labels[:2]) == pytest.approx([0.06, 0.405])
