"""Small layers, initialised as the papers' code initialises them."""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from pdg_jax.models.kernels import FULL_PRECISION, Kernels, standardise_tokens


def normal(rngs: nnx.Rngs, shape: tuple[int, ...], std: float = 0.02) -> nnx.Param:
    return nnx.Param(std * jax.random.normal(rngs.params(), shape))


def linear(x: Array, kernel: Array, bias: Array | None, kernels: Kernels) -> Array:
    # As one 2-D product, XLA's CPU backend needs no transposed copy for the kernel's gradient.
    y = kernels.dense(x.reshape(-1, x.shape[-1]), kernel)
    if bias is not None:
        y = y + bias.astype(y.dtype)
    return y.reshape(*x.shape[:-1], y.shape[-1])


class Dense(nnx.Module):
    """A linear layer whose kernel, (inputs, outputs), and bias start uniform in +-1/sqrt(inputs)."""

    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs, bias: bool = True) -> None:
        bound = 1 / math.sqrt(inputs)
        drawn = jax.random.uniform(rngs.params(), (inputs + 1, outputs), minval=-bound, maxval=bound)
        self.kernel = nnx.Param(drawn[:-1])
        self.bias = nnx.Param(drawn[-1]) if bias else None

    def __call__(self, x: Array, kernels: Kernels = FULL_PRECISION) -> Array:
        return linear(x, self.kernel[...], None if self.bias is None else self.bias[...], kernels)


class LayerNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float) -> None:
        self.scale = nnx.Param(jnp.ones(width))
        self.bias = nnx.Param(jnp.zeros(width))
        self.epsilon = epsilon

    def __call__(self, x: Array) -> Array:
        return standardise_tokens(x, self.epsilon)[0] * self.scale[...] + self.bias[...]


class Perceptron(nnx.Module):
    """Linear layers of the given sizes with ReLU between them."""

    def __init__(self, sizes: Sequence[int], rngs: nnx.Rngs) -> None:
        self.layers = nnx.List([Dense(inputs, outputs, rngs) for inputs, outputs in itertools.pairwise(sizes)])

    def __call__(self, x: Array, dropout_rate: float = 0.0, keys: Array | None = None) -> Array:
        *hidden, last = self.layers
        for index, layer in enumerate(hidden):
            x = jax.nn.relu(layer(x))
            if keys is not None:
                x = dropout(x, dropout_rate, keys, draw=100 + index)
        return last(x)


def dropout(x: Array, rate: float, keys: Array, draw: int) -> Array:
    """Draws each row's mask from that row's key, so that slicing or sharding the batch changes nothing.

    Calls with the same keys get different masks if their `draw` differs.
    """
    if rate == 0:
        return x
    keep = jax.vmap(lambda key: jax.random.bernoulli(jax.random.fold_in(key, draw), 1 - rate, x.shape[1:]))(keys)
    return jnp.where(keep, x / (1 - rate), 0)
