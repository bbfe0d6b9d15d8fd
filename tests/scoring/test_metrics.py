import numpy as np
import pytest
from scipy import special
from sklearn import metrics

from pdg_jax.scoring.calibration import Calibration, fit_familiarity, fit_temperature, fit_threshold
from pdg_jax.scoring.metrics import Decision, Scores


def answers(classes, count=300, seed=0):
    """Rounded, so that there are ties."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=count)
    return labels, special.softmax(np.round(rng.normal(size=(count, classes)) + np.eye(classes)[labels]), axis=1)


@pytest.mark.parametrize("classes", [2, 5])
def test_scores_are_scikit_learns(classes):
    labels, chances = answers(classes)
    block, guesses = Scores(labels, chances).block(), chances.argmax(1)
    expected = {
        "accuracy": metrics.accuracy_score(labels, guesses),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, guesses),
        "macro_f1": metrics.f1_score(labels, guesses, average="macro"),
        "auc": metrics.roc_auc_score(labels, chances if classes > 2 else chances[:, 1], multi_class="ovr"),
        "kappa": metrics.cohen_kappa_score(labels, guesses, weights="quadratic"),
        "majority_rate": np.bincount(labels).max() / 300,
    }
    assert {name: block[name] for name in expected} == pytest.approx(expected)


def test_calibration_error_sensitivity_and_specificity():
    chances = np.array([0.9, 0.9, 0.9, 0.3, 0.3])
    block = Scores(np.array([1, 1, 0, 0, 1]), np.c_[1 - chances, chances], Decision((1,), chances, 0.9)).block()
    assert block["calibration_error"] == pytest.approx(0.6 * (0.9 - 2 / 3) + 0.4 * (0.7 - 0.5))
    assert (block["sensitivity"], block["specificity"]) == pytest.approx((2 / 3, 0.5))


def test_what_one_class_leaves_undefined_is_none():
    block = Scores(np.zeros(1, int), np.array([[0.8, 0.2]]), Decision((1,), np.array([0.2]), 0.5)).block()
    assert (block["accuracy"], block["auc"], block["kappa"], block["sensitivity"]) == (1, None, None, None)


def test_the_majority_rate_has_no_interval():
    labels = np.arange(70) % 7
    assert Scores(labels, np.eye(7)[labels]).intervals(np.arange(70))["majority_rate"] is None


def test_intervals_resample_groups():
    labels, chances = answers(2, 400)
    single = Scores(labels, chances).intervals(np.arange(400))["accuracy"]
    accuracy = np.mean(chances.argmax(1) == labels)
    assert np.ptp(single) == pytest.approx(2 * 1.96 * np.sqrt(accuracy * (1 - accuracy) / 400), rel=0.1)
    # Ten copies of each image are no more evidence.
    copies = Scores(labels.repeat(10), chances.repeat(10, 0))
    assert copies.intervals(np.arange(400).repeat(10))["accuracy"] == pytest.approx(single)


def test_the_temperature_undoes_overconfidence():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(20_000, 3))
    assert fit_temperature(3 * logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)) == pytest.approx(3, rel=0.03)


def test_thresholds():
    scores, ill = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7]), np.array([0, 1, 0, 0, 1, 1, 1], bool)
    assert [fit_threshold(scores, ill, wanted) for wanted in (0, 0.5, 0.9)] == pytest.approx([0.45, 0.55, 0.15])
    assert fit_threshold(scores, ill | True, 0) is None


def test_far_features_are_flagged_and_a_twentieth_of_near_ones():
    rng = np.random.default_rng(0)
    labels = np.arange(2000) % 2
    train, validation, fresh = (rng.normal(size=(2000, 16)) + 10 * np.eye(16)[labels] for _ in range(3))
    fitted = Calibration(**fit_familiarity(train, labels, validation))
    assert np.mean(fitted.distances(fresh) > fitted.farthest) == pytest.approx(0.05, abs=0.02)
    assert np.mean(fitted.distances(np.roll(fresh, 5, axis=1)) > fitted.farthest) == 1
