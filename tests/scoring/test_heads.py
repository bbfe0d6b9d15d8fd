"""The probe with `train.probe_c` left to it."""

import dataclasses
import logging
import re

import numpy as np
import pytest
from scipy import special
from sklearn.linear_model import LogisticRegression

from pdg_jax.config import AUTO
from pdg_jax.scoring.heads import SCALED_CS, Examples, fit_probe


def examples_of(count=240, signal=1.0, noise=1.0, domains=3, seed=0):
    """The first three of 20 features tell three classes apart. `noise` scales the others."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 3
    features = rng.normal(size=(count, 20)) * np.repeat([1, noise], [3, 17]) + signal * np.eye(20)[labels]
    return Examples(features.astype(np.float32), labels, np.arange(count) * domains // count, np.arange(count))


def answers(head, features):
    return special.softmax(features @ head["head.kernel"] + head["head.bias"], axis=1)


@pytest.mark.parametrize("inherited", [False, True])
def test_the_answers_do_not_depend_on_the_features_scale(inherited):
    large, kernel = examples_of(), np.random.default_rng(1).normal(size=(20, 3)) / 5
    found = []
    for scale in (1, 0.01):
        scaled = dataclasses.replace(large, features=large.features * scale)
        earlier = {"head.kernel": kernel / scale, "head.bias": np.zeros(3)} if inherited else None
        found.append(answers(fit_probe(scaled, 3, AUTO, False, earlier), scaled.features))
    np.testing.assert_allclose(*found, atol=1e-3)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_logged_penalty_gives_the_same_head_and_an_absent_class_is_never_predicted(classes, caplog):
    caplog.set_level(logging.INFO, "pdg_jax")
    examples = examples_of().take(np.arange(240) % 3 < classes)
    found = answers(fit_probe(examples, classes + 1, AUTO, False), examples.features)
    c = float(re.search(r"probe_c=([\d.e-]+)\.", caplog.text)[1])
    assert c == pytest.approx(SCALED_CS[0] / examples.features.var(0).sum(), rel=0.05)
    expected = LogisticRegression(C=c).fit(examples.features, examples.labels).predict_proba(examples.features)
    np.testing.assert_allclose(found, np.c_[expected, np.zeros(len(found))], atol=0.01)


@pytest.mark.parametrize("domains", [1, 3, 40])
def test_the_penalty_is_eased_for_a_signal_that_is_small_beside_the_other_features(domains):
    train, fresh = (examples_of(signal=5, noise=100, domains=domains, seed=seed) for seed in (0, 1))
    fixed = fit_probe(train, 3, SCALED_CS[0] / train.features.var(0).sum(), False)
    assert np.mean(answers(fixed, fresh.features).argmax(1) == fresh.labels) < 0.7
    assert np.mean(answers(fit_probe(train, 3, AUTO, False), fresh.features).argmax(1) == fresh.labels) > 0.95


def test_copies_of_a_picture_do_not_talk_the_penalty_down():
    once = examples_of(18, signal=0, domains=1)
    copies = once.take(np.arange(18).repeat(5))
    tied, untied = (
        np.linalg.norm(fit_probe(each, 3, AUTO, False)["head.kernel"])
        for each in (copies, dataclasses.replace(copies, groups=np.arange(90)))
    )
    assert untied > 2 * tied


@pytest.mark.parametrize("rows", [[0], [0, 1], [0, 3, 6]])
def test_next_to_no_images_still_give_a_head(rows):
    examples = examples_of().take(np.array(rows))
    found = answers(fit_probe(examples, 3, AUTO, True), examples.features)
    assert found.argmax(1).tolist() == examples.labels.tolist()
