import numpy as np
import pytest
from scipy import linalg, stats

from pdg_jax.reporting import statistics
from pdg_jax.reporting.runs import Answered
from pdg_jax.scoring.metrics import Scores


def test_standard_errors_and_students_interval():
    assert statistics.standard_error([1, 2, 3]) == pytest.approx(1 / np.sqrt(3))
    assert statistics.standard_error([1, 2, 3], domainbed=True) == pytest.approx(np.sqrt(2) / 3)
    assert statistics.t_interval([1, 2, 3]) == pytest.approx(
        [2 - 4.3027 / np.sqrt(3), 2 + 4.3027 / np.sqrt(3)], abs=1e-3
    )


def test_pairing_removes_what_two_runs_share():
    def answered(right):
        return Answered(None, np.arange(1000), Scores(np.ones(1000, int), np.eye(2)[right * 1]))

    first, second = answered(np.arange(1000) < 550), answered(np.arange(1000) < 500)
    # They differ on 50 images, all one way, so the difference is as good as a share.
    exact = stats.binomtest(50, 1000).proportion_ci()
    assert statistics.paired_interval([[(first, second)]], "accuracy") == pytest.approx(list(exact), abs=2e-3)
    # Agreeing on 1,000 images does not show that two runs agree on all.
    most = stats.binomtest(0, 1000).proportion_ci().high
    assert statistics.paired_interval([[(first, first)]], "accuracy") == pytest.approx([-most, most], abs=1e-3)


def test_domain_and_class_distances():
    def fan(*degrees):
        return np.c_[np.cos(np.radians(degrees)), np.sin(np.radians(degrees))]

    expected = (1 - np.cos(np.radians(60))) / (1 - np.cos(np.radians(10)))
    assert statistics.domain_distance(fan(-10, 10), fan(50, 70)) == pytest.approx(expected)
    labels = np.array([0, 0, 1])
    assert statistics.class_distance(fan(-10, 10, 99), labels, fan(50, 70, 5), labels) == pytest.approx(expected)


def test_frechet_distance_is_the_matrix_root_form_and_takes_singular_covariances():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(50, 4)), rng.normal(size=(70, 4)) @ rng.normal(size=(4, 4)) + 1
    a, b = np.cov(first.T), np.cov(second.T)
    expected = np.square(first.mean(0) - second.mean(0)).sum() + np.trace(a + b - 2 * linalg.sqrtm(a @ b).real)
    assert statistics.frechet_distance(first, second) == pytest.approx(expected)
    assert statistics.frechet_distance(first[:3], first[:3] + 2) == pytest.approx(16)
