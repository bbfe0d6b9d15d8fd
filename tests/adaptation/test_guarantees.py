"""Refits and guarantees on simulated sites, whose truth is known."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn.linear_model import LogisticRegression

from pdg_jax.adaptation import fitting, refits
from pdg_jax.adaptation.choosing import lost_classes, mean_and_error, step_weights
from pdg_jax.adaptation.conformal import guarantee
from pdg_jax.adaptation.fitting import FitOptions, fit_site
from pdg_jax.adaptation.refits import fit_refit
from pdg_jax.adaptation.site import Site, shuffled_groups
from pdg_jax.adaptation.source import separability
from pdg_jax.inference.predictor import Predictor
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.labels import LabelSpace
from pdg_jax.scoring.calibration import Calibration
from pdg_jax.scoring.table import PredictionTable
from tests.support import TINY

WIDTH = 8
CALIBRATION = Calibration(positive=(1,))


def table_of(logits, features, labels, groups):
    space = LabelSpace(tuple("abc"[: logits.shape[1]]))
    return PredictionTable.of_logits(logits, space, CALIBRATION, features=features, labels=labels, groups=groups)


def served_by(model, features):
    return model.table({"logits": features @ model.params["head.kernel"] + model.params["head.bias"]}).probabilities


class World:
    """Gaussian classes. The model's head is the best one for the source, and the site's means lie elsewhere."""

    def __init__(self, classes, shift):
        self.rng, self.classes = np.random.default_rng(0), classes
        source = 1.5 * np.eye(classes, WIDTH)
        self.means = source + shift * self.rng.normal(size=source.shape)
        params = {"head.kernel": source.T.astype(np.float32), "head.bias": np.zeros(classes, np.float32)}
        predictor = Predictor(TINY, None, tuple("abc"[:classes]), ("all",), "none", "none")
        self.model = TrainedModel(predictor, params, CALIBRATION, 0, None)

    def draw(self, labels):
        return self.means[labels] + self.rng.normal(size=(len(labels), WIDTH))

    def site(self, labels, copies=1):
        features, labels = np.repeat(self.draw(labels), copies, 0), np.repeat(labels, copies)
        groups = (np.arange(len(labels)) // copies).astype(str)
        hashes = self.rng.integers(2**64, size=len(labels), dtype=np.uint64)
        logits = features @ self.model.params["head.kernel"]
        return Site(table_of(logits, features, labels, shuffled_groups(groups, hashes)), SimpleNamespace(files=hashes))

    def probabilities(self, model, labels):
        return served_by(model, self.draw(labels))


@pytest.fixture(autouse=True)
def no_intervals(monkeypatch):
    monkeypatch.setattr(fitting, "scores_before_and_after", lambda *_: {})
    monkeypatch.setattr(fitting, "MANY_FOLDS", 5)


@pytest.mark.parametrize(("share", "needed"), [(0.9, 9), (0.95, 19), (0.8, 4), (0.99, 99), (0.85, 6)])
def test_a_guarantee_needs_enough_groups(share, needed):
    scores = np.linspace(0.1, 0.9, needed)
    assert guarantee(scores, np.arange(needed), share).threshold == 0.1
    twice = guarantee(np.repeat(scores[1:], 2), np.repeat(np.arange(needed - 1), 2), share)
    assert (twice.threshold, twice.groups, twice.needed) == (None, needed - 1, needed)


def test_its_mean_and_interval_are_those_of_a_simulation():
    found = [guarantee(row, np.arange(24), 0.9) for row in np.random.default_rng(0).random((1000, 24))]
    caught = 1 - np.array([each.threshold for each in found])
    assert found[0].expected == pytest.approx(23 / 25) == pytest.approx(caught.mean(), abs=0.005)
    np.testing.assert_allclose(found[0].interval, np.percentile(caught, (2.5, 97.5)), atol=0.02)


@pytest.mark.parametrize(("counts", "shift", "kept"), [((49, 29), 0.0, "bias"), ((49, 39, 29), 0.7, "head")])
def test_sets_and_thresholds_keep_their_guarantee_through_the_choice_of_a_refit(counts, shift, kept):
    world, coverage, sensitivity, steps = World(len(counts), shift), [], [], []
    later = np.repeat(np.arange(len(counts)), 1000)
    for _ in range(60):
        fitted = fit_site(
            world.model, world.site(np.repeat(np.arange(len(counts)), counts)), FitOptions("accuracy", 0.9, 0.9)
        )
        calibration, probabilities = fitted.model.calibration, world.probabilities(fitted.model, later)
        covered = (probabilities >= calibration.set_thresholds)[np.arange(len(later)), later]
        coverage.append(covered.reshape(len(counts), -1).mean(1))
        sensitivity.append(np.mean(probabilities[later == 1, 1] >= calibration.threshold))
        steps.append(fitted.report["refit"]["kept"])
    np.testing.assert_allclose(np.mean(coverage, 0), 0.9, atol=0.02)
    assert np.mean(sensitivity) == pytest.approx(0.9, abs=0.02)
    assert pd.Series(steps).mode()[0] == kept


def test_copies_within_a_group_do_not_favour_the_head():
    world, labels = World(2, 0.0), np.arange(20) % 2
    fits = [fit_site(world.model, world.site(labels, copies=5), FitOptions("auc", 0.9, 0.9)) for _ in range(10)]
    assert sum(each.report["refit"]["kept"] == "head" for each in fits) <= 1
    assert {each.report["threshold"]["groups"] for each in fits} == {10}


def test_the_head_is_scikit_learns_where_the_source_says_nothing(monkeypatch):
    monkeypatch.setattr(refits, "BIAS_DEVIATION", 1e3)
    labels = np.arange(90) % 3
    features, rows = 5 + World(3, 0.5).draw(labels), np.arange(90)
    images = table_of(np.zeros((90, 3)), features, labels, rows)
    theirs = LogisticRegression(C=1 / (refits.KERNEL_PENALTY * features.var(0).sum()), tol=1e-8, max_iter=1000)
    ours = special.softmax(fit_refit("head", images, rows).logits(images, rows), axis=1)
    np.testing.assert_allclose(ours, theirs.fit(features, labels).predict_proba(features), atol=2e-3)


def test_a_bias_and_a_temperature_are_recovered_and_folded_into_the_model():
    world, rng = World(3, 0.0), np.random.default_rng(1)
    features = 2 * rng.normal(size=(8000, WIDTH))
    logits, rows = features @ world.model.params["head.kernel"], np.arange(8000)
    images = table_of(logits, features, (logits / 2 + [1, 0, -1] + rng.gumbel(size=logits.shape)).argmax(1), rows)
    refit = fit_refit("temperature", images, rows)
    np.testing.assert_allclose([refit.scale, *refit.bias], [0.5, 1, 0, -1], atol=0.06)
    for each in (refit, fit_refit("head", images, rows[:200])):
        model = each.applied_to(world.model)
        served = served_by(model, features)
        np.testing.assert_allclose(served, special.softmax(each.logits(images, rows), axis=1), atol=1e-5)


def test_a_class_with_no_label_stays_possible_and_in_every_set():
    world = World(3, 0.3)
    model = fit_site(world.model, world.site(np.arange(60) % 2), FitOptions("accuracy", None, 0.9)).model
    assert model.calibration.set_thresholds[2] == 0
    assert world.probabilities(model, np.full(200, 2))[:, 2].mean() > 0.02


@pytest.mark.parametrize("few", [0, 2])
def test_a_refit_still_predicts_a_class_that_the_labels_barely_have(few):
    world, found = World(3, 0.0), []
    # The site moves the second class half way to the third, so a free refit gains by giving the third up.
    world.means[1] = (world.means[1] + world.means[2]) / 2 - world.means[0] / 2
    later = world.draw(np.full(500, 2))
    site = world.site(np.append(np.arange(100) % 2, np.full(few, 2)))
    fitted = fit_site(world.model, site, FitOptions("accuracy", None, 0.9))
    free = fit_refit("head", site.images, site.labelled).applied_to(world.model)
    for model in (world.model, free, fitted.model):
        found.append(np.mean((later @ model.params["head.kernel"] + model.params["head.bias"]).argmax(1) == 2))
    assert fitted.report["refit"]["held_classes"] == ["c"] and fitted.report["refit"]["kept"] != "nothing"
    assert found[1] < 0.3 * found[0] < 0.8 * found[0] < found[2]


def test_a_step_that_gains_by_giving_up_a_class_is_not_kept():
    labels = np.repeat([0, 1, 2], [50, 44, 6])
    logits = {"nothing": 3 * np.eye(3)[np.where(np.arange(100) < 30, 2, labels)], "bias": 3 * np.eye(3)[labels % 2]}
    tables = {step: table_of(each, each, labels, np.arange(100)) for step, each in logits.items()}
    assert tables["bias"].block()["accuracy"] > tables["nothing"].block()["accuracy"]
    assert lost_classes(*tables.values()) == [2]
    assert step_weights(tables, "accuracy") == {"nothing": 1, "bias": 0}


@pytest.mark.parametrize("shift", [0.0, 0.7])
def test_rounding_moves_no_labelled_image_across_a_threshold(shift):
    world = World(2, shift)
    for _ in range(5):
        site = world.site(np.repeat([0, 1], [20, 9]))
        model = fit_site(world.model, site, FitOptions("auc", 0.9, 0.9)).model
        fitted, scores = model.calibration, served_by(model, site.images.features)
        assert scores[20:, 1].min() > fitted.threshold
        thresholds = special.logit([*fitted.set_thresholds, fitted.threshold])
        assert np.abs(special.logit(scores[:, [0, 1, 1]]) - thresholds).min() > 1e-4


def test_the_standard_error_counts_groups():
    values = np.random.default_rng(0).normal(size=12)
    assert mean_and_error(np.repeat(values, 4), np.repeat(np.arange(12), 4))[1] == pytest.approx(stats.sem(values))


@pytest.mark.parametrize("distance", [0, 1, 3])
def test_separability_is_the_auc_of_two_gaussians(distance):
    sides = np.arange(1200) < 400
    features = np.random.default_rng(0).normal(size=(1200, WIDTH)) + distance * np.outer(sides, np.eye(WIDTH)[0])
    assert separability(features, sides, np.arange(1200)) == pytest.approx(stats.norm.cdf(distance / 2**0.5), abs=0.04)
