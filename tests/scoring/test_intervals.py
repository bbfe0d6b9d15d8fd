"""How often the 95% intervals hold the true score, by simulation, with ten positives."""

import numpy as np
import pytest
from scipy import special, stats

from pdg_jax.labels import LabelSpace
from pdg_jax.scoring import metrics
from pdg_jax.scoring.bootstrap import interval_of_mean
from pdg_jax.scoring.metrics import Decision, Scores
from pdg_jax.scoring.paired import paired_interval
from pdg_jax.scoring.table import PredictionTable

NAMES = ("sensitivity", "specificity", "accuracy", "balanced_accuracy", "auc", "macro_f1", "kappa")
TRIALS = 100
# An interval that covers 95% of the time misses more often than this in one simulation of a hundred.
MOST_MISSES = stats.binom.ppf(0.99, TRIALS, 0.05)


def two_models(rng, patients, skill, most_images):
    """A tenth of the patients are positive. A patient's images share most of their noise."""
    groups = np.arange(patients).repeat(rng.integers(1, most_images + 1, patients))
    labels, shared = (groups % 10 == 0).astype(int), 0.8 * rng.normal(size=patients)[groups]
    logits = (shared + 0.6 * rng.normal(size=len(groups)) + each * (2 * labels - 1) for each in (skill, skill - 0.4))
    chances = map(special.expit, logits)
    return *(Scores(labels, np.c_[1 - each, each], Decision((1,), each, 0.5)) for each in chances), groups


@pytest.mark.parametrize(("skill", "most_images"), [(0.7, 1), (2, 1), (1.5, 5)])
def test_the_intervals_cover(skill, most_images, monkeypatch):
    monkeypatch.setattr(metrics, "resamples_for", lambda images: 200)
    rng, misses = np.random.default_rng(0), []
    true, other = (each.block() for each in two_models(rng, 50_000, skill, most_images)[:2])
    for _ in range(TRIALS):
        first, second, groups = two_models(rng, 100, skill, most_images)
        intervals, block = first.intervals(groups), first.block()
        assert all(intervals[name][0] <= block[name] <= intervals[name][1] for name in NAMES)
        ahead, behind = (each.resampled("auc", groups, 100, 200, seed=0) for each in (first, second))
        pairs = [(true[name], intervals[name]) for name in NAMES]
        pairs.append((true["auc"] - other["auc"], interval_of_mean([ahead.minus(behind)])))
        misses.append([not low <= value <= high for value, (low, high) in pairs])
    assert np.sum(misses, axis=0).max() <= MOST_MISSES


def test_a_perfect_score_has_room_below_it_and_the_calibration_error_has_no_interval():
    labels = (np.arange(100) < 10).astype(int)
    intervals = Scores(labels, np.eye(2)[labels], Decision((1,), labels, 0.5)).intervals(np.arange(100))
    assert intervals["sensitivity"] == pytest.approx(list(stats.binomtest(10, 10).proportion_ci()))
    assert all(0.6 < intervals[name][0] < 0.97 and intervals[name][1] == pytest.approx(1) for name in NAMES)
    assert intervals["calibration_error"] is None


def test_a_paired_interval_matches_groups_by_name(monkeypatch):
    """If the second model is never right alone, the difference is a share, with Clopper and Pearson's interval."""
    monkeypatch.setattr("pdg_jax.scoring.paired.resamples_for", lambda images: 4000)
    names, space = np.array([f"image {index}" for index in range(1000)]), LabelSpace.numbered(2)
    first, second = (
        PredictionTable.of_probabilities(np.eye(2)[right * 1], space, labels=np.ones(1000, int), groups=names)
        for right in (np.arange(1000) < 600, np.arange(1000) < 500)
    )
    interval = paired_interval([[(first, second.take(np.arange(1000)[::-1]))]], "accuracy")
    assert interval == pytest.approx(list(stats.binomtest(100, 1000).proportion_ci()), abs=2e-3)
