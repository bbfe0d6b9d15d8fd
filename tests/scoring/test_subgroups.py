import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn import metrics

from pdg_jax.data.covariates import Covariate, split_edges
from pdg_jax.errors import UserError
from pdg_jax.labels import UNKNOWN, LabelSpace
from pdg_jax.reporting.verdicts import Measured
from pdg_jax.scoring.calibration import Calibration
from pdg_jax.scoring.label_errors import likely_wrong_labels
from pdg_jax.scoring.metrics import net_benefit
from pdg_jax.scoring.subgroups import subgroup_scores
from pdg_jax.scoring.table import PredictionTable

DECIDES = Calibration(positive=(1,), threshold=0.5, by_threshold=True)


def patients(rng, count, separation):
    """Two images each, which share half of their noise. `separation` is each patient's, in standard deviations."""
    labels = np.repeat(rng.random(count) < 0.3, 2).astype(int)
    noise = (np.repeat(rng.normal(size=count), 2) + rng.normal(size=2 * count)) / np.sqrt(2)
    risk = special.expit(noise + np.repeat(separation, 2) * (labels - 0.5))
    arrays = {"labels": labels, "groups": np.repeat(np.arange(count), 2)}
    return PredictionTable.of_probabilities(np.c_[1 - risk, risk], LabelSpace(("no", "yes")), DECIDES, **arrays)


def several_labels(rng, count=300):
    labels = (rng.random((count, 3)) < (0.4, 0.2, 0.0)).astype(np.int8)
    labels[:2, 2], logits = 1, rng.normal(size=labels.shape) + 2 * labels - 1
    labels[rng.random(labels.shape) < 0.1] = UNKNOWN
    calibration = Calibration(threshold=np.array([0.5, 0.4, 0.5]), by_threshold=True)
    return PredictionTable.of_logits(logits, LabelSpace.numbered(3, multilabel=True), calibration, labels=labels)


def test_a_subgroups_scores_are_scikit_learns():
    table = patients(np.random.default_rng(0), 200, np.full(200, 1.5))
    sex = pd.Categorical(np.where(table.groups % 3, "f", "m"))
    found = subgroup_scores(table, "sex", sex)
    for name, block in found.items():
        truth, risk, called = (
            each[sex == name] for each in (table.labels, table.probabilities[:, 1], table.predictions)
        )
        assert block["auc"] == pytest.approx(metrics.roc_auc_score(truth, risk))
        assert block["sensitivity"] == pytest.approx(metrics.recall_score(truth, called))
        assert block["specificity"] == pytest.approx(metrics.recall_score(truth, called, pos_label=0))
        assert (block["n"], block["groups"]) == (len(truth), len(truth) // 2)
    assert found["f"]["gaps"]["auc"] == pytest.approx(found["f"]["auc"] - found["m"]["auc"])


def test_the_intervals_of_subgroups_and_their_gaps_cover():
    rng, separation = np.random.default_rng(1), np.where(np.arange(160) < 60, 1.0, 2.0)
    site = pd.Categorical(np.repeat(np.where(separation == 1, "hard", "easy"), 2))
    truths = {"auc": stats.norm.cdf(np.array([1, 2]) / np.sqrt(2)), "sensitivity": stats.norm.cdf([0.5, 1])}
    covered = []
    for _ in range(300):
        block = subgroup_scores(patients(rng, 160, separation), "site", site)["hard"]
        wanted = [(block["intervals"][name], hard) for name, (hard, _) in truths.items()]
        wanted += [(block["gap_intervals"][name], hard - easy) for name, (hard, easy) in truths.items()]
        covered.append([low <= truth <= high for (low, high), truth in wanted])
    assert np.mean(covered, 0).min() >= 0.93


def test_a_small_subgroup_has_a_reason_and_no_number():
    table = patients(np.random.default_rng(0), 50, np.ones(50))
    small = subgroup_scores(table, "scanner", pd.Categorical(np.where(table.groups < 4, "old", "new")))["old"]
    assert (small["n"], small["auc"], small["gaps"]["auc"]) == (8, None, None)
    assert "4 group" in small["reason"]


def test_each_label_is_scored_on_its_known_cells_and_a_rare_one_is_not():
    table = several_labels(np.random.default_rng(2))
    block, aucs = table.block(), []
    for at, name in enumerate("01"):
        known = table.labels[:, at] != UNKNOWN
        truth, risk = table.labels[known, at], table.probabilities[known, at]
        called, own = risk >= table.calibration.threshold[at], block["labels"][name]
        aucs.append(metrics.roc_auc_score(truth, risk))
        assert (own["auc"], own["ppv"]) == pytest.approx((aucs[-1], metrics.precision_score(truth, called)))
        assert own["npv"] == pytest.approx(metrics.precision_score(truth, called, pos_label=0))
        counts = [own[key] for key in ("true_negatives", "false_positives", "false_negatives", "true_positives")]
        assert counts == metrics.confusion_matrix(truth, called).ravel().tolist()
    assert block["auc"] == pytest.approx(np.mean(aucs))
    assert block["labels"]["2"]["auc"] is None and "need 5" in block["labels"]["2"]["reason"]


def test_the_interval_of_the_labels_mean_covers(monkeypatch):
    monkeypatch.setattr("pdg_jax.scoring.label_scores.resamples_for", lambda _: 200)
    rng, truth = np.random.default_rng(3), stats.norm.cdf(np.sqrt(2))
    found = np.array([several_labels(rng, 80).intervals()["auc"] for _ in range(100)])
    assert np.mean((found[:, 0] <= truth) & (truth <= found[:, 1])) >= 0.92


def test_a_share_of_single_images_has_scipys_exact_interval():
    table = patients(np.random.default_rng(0), 60, np.ones(60)).take(np.arange(0, 120, 2))
    block = table.block()
    exact = stats.binomtest(block["true_positives"], block["true_positives"] + block["false_positives"]).proportion_ci()
    assert table.intervals()["ppv"] == pytest.approx(list(exact))


def test_net_benefit_is_the_formula():
    truth, risk = np.array([1, 1, 0, 0, 0], bool), np.array([0.9, 0.2, 0.6, 0.2, 0.1])
    assert net_benefit(truth, risk, np.array([0.2, 0.5])) == pytest.approx([2 / 5 - 2 / 5 * 0.25, 1 / 5 - 1 / 5])


def test_flipped_labels_are_the_likely_wrong_ones():
    rng = np.random.default_rng(0)
    truth = rng.integers(3, size=300)
    labels = np.where(np.arange(300) < 10, (truth + 1) % 3, truth)
    table = PredictionTable.of_logits(
        5 * np.eye(3)[truth] + rng.normal(0, 0.3, (300, 3)), LabelSpace(tuple("abc")), labels=labels
    )
    found = likely_wrong_labels(table)
    assert sorted(found["position"]) == list(range(10))
    assert found["suggested"].tolist() == ["abc"[each] for each in truth[found["position"]]]


def test_numbers_are_cut_at_quartiles_or_at_given_edges():
    age = Covariate.of("age", pd.Series([*map(str, range(20, 61)), "", "NA"]))
    assert age.categories().value_counts().to_dict() == {
        "under 30": 10, "30 to under 40": 10, "40 to under 50": 10, "50 or more": 11, "not given": 2,
    }  # fmt: skip
    assert list(age.categories(split_edges("age:45")[1]).categories) == ["under 45", "45 or more", "not given"]
    with pytest.raises(UserError, match="has numbers, and also '90\\+'"):
        Covariate.of("age", pd.Series([*map(str, range(20, 61)), "90+"]))


def test_many_rare_labels_together_beat_chance():
    rng = np.random.default_rng(0)
    labels = (rng.random((125, 10)) < 0.08).astype(np.int8)
    table = PredictionTable.of_logits(
        rng.normal(size=labels.shape) + 0.6 * labels, LabelSpace.numbered(10, True), labels=labels
    )
    assert table.block()["auc"] < 0.7
    assert Measured("site", table.block(), table.intervals(), 125).against_chance("auc") == 1
