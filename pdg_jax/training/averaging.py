"""The running mean of the weights, which is kept on the device. `swad` chooses among such means."""

import jax.numpy as jnp
from jax import Array

from pdg_jax.config import TrainConfig
from pdg_jax.models.arrays import Params


def updated_average(average: Params, weights: Params, done: Array, config: TrainConfig) -> Params:
    """The uniform mean since `train.average_from` or, for SWAD, since the last evaluation, after `done` updates."""
    since_start, since_evaluation = jnp.maximum(done - config.average_from, 0), (done - 1) % config.eval_every
    earlier = since_evaluation if config.average == "swad" else since_start
    return {
        name: jnp.where(earlier == 0, weights[name], mean + (weights[name] - mean) / (earlier + 1))
        for name, mean in average.items()
    }
