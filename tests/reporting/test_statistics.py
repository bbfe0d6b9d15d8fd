import numpy as np
import pytest
from scipy import linalg, stats

from pdg_jax.labels import LabelSpace
from pdg_jax.reporting import analyses
from pdg_jax.reporting.comparison import Gap
from pdg_jax.scoring.paired import paired_interval
from pdg_jax.scoring.table import PredictionTable


def test_students_interval():
    half = 4.3027 / np.sqrt(3)
    assert Gap(None, [1, 2, 3], {}).over_seeds == pytest.approx([2 - half, 2 + half], abs=1e-3)


def test_pairing_removes_what_two_runs_share():
    def table(right):
        return PredictionTable.of_probabilities(np.eye(2)[right * 1], LabelSpace.numbered(2), labels=np.ones(1000, int))

    first, second = table(np.arange(1000) < 550), table(np.arange(1000) < 500)
    # They differ on 50 images, all one way, so the difference is as good as a share.
    exact = stats.binomtest(50, 1000).proportion_ci()
    assert paired_interval([[(first, second)]], "accuracy") == pytest.approx(list(exact), abs=2e-3)
    # Agreeing on 1,000 images does not show that two runs agree on all.
    most = stats.binomtest(0, 1000).proportion_ci().high
    assert paired_interval([[(first, first)]], "accuracy") == pytest.approx([-most, most], abs=1e-3)


def test_domain_and_class_distances():
    def fan(*degrees):
        return np.c_[np.cos(np.radians(degrees)), np.sin(np.radians(degrees))]

    expected = (1 - np.cos(np.radians(60))) / (1 - np.cos(np.radians(10)))
    assert analyses.domain_distance(fan(-10, 10), fan(50, 70)) == pytest.approx(expected)
    labels = np.array([0, 0, 1])
    assert analyses.class_distance(fan(-10, 10, 99), labels, fan(50, 70, 5), labels) == pytest.approx(expected)


def test_frechet_distance_is_the_matrix_root_form_and_takes_singular_covariances():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(50, 4)), rng.normal(size=(70, 4)) @ rng.normal(size=(4, 4)) + 1
    a, b = np.cov(first.T), np.cov(second.T)
    expected = np.square(first.mean(0) - second.mean(0)).sum() + np.trace(a + b - 2 * linalg.sqrtm(a @ b).real)
    assert analyses.frechet_distance(first, second) == pytest.approx(expected)
    assert analyses.frechet_distance(first[:3], first[:3] + 2) == pytest.approx(16)
