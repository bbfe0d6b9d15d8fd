"""The default heat map passes three checks, on tiny ViTs that have learnt a shortcut: a blue square on noise."""

import jax
import jax.flatten_util
import numpy as np
import optax
import pytest

from check_heat_maps import fall, likeness, marks_found, randomised, with_marks
from pdg_jax.devices.mesh import Layout
from pdg_jax.inference.heat_maps import choose_map, heat_maps
from pdg_jax.inference.predictor import Predictor
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.models.architecture import Architecture
from pdg_jax.scoring.calibration import Calibration
from tests.support import random_params


def noise(count, rng):
    return rng.integers(256, size=(count, 16, 16, 3), dtype=np.uint8)


MARKED, INSIDE = with_marks(noise(32, np.random.default_rng(1)), np.random.default_rng(2))
ILL = np.ones(32, int)


@pytest.fixture(scope="module", params=["class", "mean"])
def trained(request):
    """The two poolings have different defaults."""
    has_class = request.param == "class"
    architecture = Architecture(
        16, 2, 2, 32, 4, 16, placed_tokens=int(has_class), class_token=has_class, pooling=request.param
    )
    predictor = Predictor(architecture, None, ("well", "ill"), ("site",), "none", "none")
    optimizer, labels, rng = optax.adam(1e-2), np.repeat([0, 1], 8), np.random.default_rng(0)
    flat, unflatten = jax.flatten_util.ravel_pytree(random_params(predictor.spec.shapes))

    @jax.jit
    def step(flat, state, images):
        def loss(flat):
            logits = predictor(unflatten(flat), images).logits
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        value, gradient = jax.value_and_grad(loss)(flat)
        updates, state = optimizer.update(gradient, state)
        return flat + updates, state, value

    state = optimizer.init(flat)
    for _ in range(80):
        flat, state, value = step(flat, state, np.concatenate([noise(8, rng), with_marks(noise(8, rng), rng)[0]]))
    assert value < 0.1
    return TrainedModel(predictor, jax.device_get(unflatten(flat)), Calibration(), 0, Layout.create())


@pytest.fixture(scope="module")
def maps(trained):
    return heat_maps(trained, MARKED, ILL)


def test_a_planted_shortcut_is_found(trained):
    assert marks_found(trained, MARKED, INSIDE, choose_map(trained)) >= 0.9


def test_the_map_changes_as_the_weights_are_randomised(trained, maps):
    models = [randomised(trained, 2, np.random.default_rng(seed)) for seed in range(4)]
    assert np.mean([likeness(maps, heat_maps(each, MARKED, ILL)) for each in models]) < 0.3
    assert np.mean([marks_found(each, MARKED, INSIDE, choose_map(trained)) for each in models]) < 0.3


def test_removing_the_hottest_patches_lowers_y_more_than_removing_random_ones(trained, maps):
    hottest, random = (fall(trained, MARKED, ILL, each) for each in (maps, np.random.default_rng(0).random(maps.shape)))
    assert hottest.mean() > 2 * abs(random.mean())
