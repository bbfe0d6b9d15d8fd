import jax.numpy as jnp
import numpy as np
import pytest

from pdg_jax.config import OptimConfig
from pdg_jax.methods.base import Method
from pdg_jax.training.optim import Optimizer
from pdg_jax.training.swad import Valley

NAMES = ["backbone.blocks.0.up.bias", "head.bias", "prompts.tokens", "adapter.layers.0.bias"]


def optimizer(names=NAMES, **keys):
    return Optimizer.create(OptimConfig(**keys), names, Method().group, steps=110, depth=2)


def test_adamw_with_four_groups_clipping_and_a_reset():
    rates, decays = np.array([0.01, 0.02, 0.03, 0.04]), np.array([0.1, 0.2, 0.3, 0.4])
    groups = ("", "head_", "prompt_", "adapter_")
    keys = {
        group + kind: value
        for kind, values in (("lr", rates), ("weight_decay", decays))
        for group, value in zip(groups, values, strict=True)
    }
    adam, theta, rng = optimizer(clip_norm=1.5, **keys), np.ones(4), np.random.default_rng(0)
    params = dict(zip(NAMES, jnp.asarray(theta), strict=True))
    state = adam.initial_state(params)
    for step in range(6):
        slope = rng.normal(size=4)
        params, state = adam.update(
            params, dict(zip(NAMES, jnp.asarray(slope), strict=True)), state, step, jnp.array(step == 3)
        )
        if step in (0, 3):
            first, second, count = 0, 0, 0
        slope *= min(1, 1.5 / np.linalg.norm(slope))
        first, second, count = 0.9 * first + 0.1 * slope, 0.999 * second + 0.001 * slope**2, count + 1
        theta = theta * (1 - rates * decays) - rates * first / (1 - 0.9**count) / (
            np.sqrt(second / (1 - 0.999**count)) + 1e-8
        )
    np.testing.assert_allclose([params[name] for name in NAMES], theta, rtol=1e-5)


def test_warm_up_and_cosine():
    schedule = optimizer(warmup_steps=10, schedule="cosine").schedule
    assert [float(schedule(step)) for step in (0, 9, 10, 60, 110)] == pytest.approx([0.1, 1, 1, 0.5, 0], abs=1e-6)


def test_layer_decay():
    names = [
        "backbone.positions",
        "backbone.blocks.0.up.bias",
        "backbone.blocks.1.up.bias",
        "backbone.norm.bias",
        "head.bias",
    ]
    assert [lr for lr, _ in optimizer(names, lr=8, head_lr=3, layer_decay=0.5).rates.values()] == [1, 2, 4, 8, 3]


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
