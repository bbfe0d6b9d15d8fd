import jax.numpy as jnp
import numpy as np
import optax
import pytest

from pdg_jax.config import OptimConfig
from pdg_jax.methods.base import Method
from pdg_jax.training.optim import create_optimizer, rates_of, schedule
from pdg_jax.training.selection import Valley

NAMES = ["backbone.blocks.0.up.bias", "head.bias", "prompts.tokens", "adapter.layers.0.bias"]


@pytest.mark.parametrize("name", ["adamw", "adam", "sgd"])
def test_each_optimiser_with_four_groups_clipping_and_warm_up(name):
    rates, decays = np.array([0.01, 0.02, 0.03, 0.04]), np.array([0.1, 0.2, 0.3, 0.4])
    groups = ("", "head_", "prompt_", "adapter_")
    keys = {
        group + kind: value
        for kind, values in (("lr", rates), ("weight_decay", decays))
        for group, value in zip(groups, values, strict=True)
    }
    config = OptimConfig(name=name, clip_norm=1.5, warmup_steps=4, **keys)
    optimizer = create_optimizer(config, rates_of(config, NAMES, Method().group, depth=2), steps=110)
    theta, rng, first, second = np.ones(4), np.random.default_rng(0), 0, 0
    params = dict(zip(NAMES, jnp.asarray(theta), strict=True))
    state = optimizer.init(params)
    assert set(state) == ({"trace"} if name == "sgd" else {"count", "mu", "nu"})
    for step in range(6):
        slope = rng.normal(size=4)
        gradients = dict(zip(NAMES, jnp.asarray(slope), strict=True))
        updates, state = optimizer.update(gradients, state, params, step=jnp.int32(step))
        params = optax.apply_updates(params, updates)

        slope = slope * min(1, 1.5 / np.linalg.norm(slope)) + (0 if name == "adamw" else decays * theta)
        if name == "sgd":
            direction = first = 0.9 * first + slope
        else:
            first, second = 0.9 * first + 0.1 * slope, 0.999 * second + 0.001 * slope**2
            direction = first / (1 - 0.9 ** (step + 1)) / (np.sqrt(second / (1 - 0.999 ** (step + 1))) + 1e-8)
        theta = theta - min((step + 1) / 4, 1) * rates * (direction + (decays * theta if name == "adamw" else 0))
    np.testing.assert_allclose([params[each] for each in NAMES], theta, rtol=1e-5)


def test_warm_up_and_cosine():
    factor = schedule(OptimConfig(warmup_steps=10, schedule="cosine"), steps=110)
    assert [float(factor(step)) for step in (0, 9, 10, 60, 110)] == pytest.approx([0.1, 1, 1, 0.5, 0], abs=1e-6)


def test_layer_decay():
    names = [
        "backbone.positions",
        "backbone.blocks.0.up.bias",
        "backbone.blocks.1.up.bias",
        "backbone.norm.bias",
        "head.bias",
    ]
    rates = rates_of(OptimConfig(lr=8, head_lr=3, layer_decay=0.5), names, Method().group, depth=2)
    assert [each.lr for each in rates.values()] == [1, 2, 4, 8, 3]


def swad_by_the_book(losses):
    """The segments that are averaged."""
    start = next((at for at in range(len(losses) - 2) if losses[at] == min(losses[at : at + 3])), None)
    if start is None:
        return [len(losses) - 1]
    threshold = 1.3 * np.mean(losses[start : start + 3])
    return range(
        start, next((at for at in range(start, len(losses)) if min(losses[at : at + 6]) > threshold), len(losses))
    )


def test_swad_on_random_valleys_through_checkpoints():
    rng = np.random.default_rng(0)
    for _ in range(300):
        count = rng.integers(1, 25)
        losses = (1 + 0.02 * (np.arange(count) - rng.integers(12)) ** 2 + rng.random(count) * rng.random()).tolist()
        weights, valley = rng.normal(size=count), Valley(0.3)
        for at in range(count):
            if not valley.ended:
                valley.add(at + 1, {"w": weights[at]}, losses[at])
                assert len(valley.weights) <= 8
                valley = Valley.restored(*valley.stored())
        assert valley.close()[1]["w"] == pytest.approx(weights[list(swad_by_the_book(losses))].mean())
