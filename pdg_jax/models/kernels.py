"""The arithmetic of a transformer block, in the forms that suit each kind of device.

Weights, the residual stream, LayerNorm and softmax are always float32. Only the large products take `dtype`.
"""

import math
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float


@dataclass(frozen=True)
class Kernels:
    """Choices that change speed and memory, and results by rounding only."""

    dtype: Literal["float32", "bfloat16"] = "float32"
    # "xla" takes the padded route of "cudnn" on any device.
    attention: Literal["matmul", "cudnn", "xla"] = "matmul"
    remat: bool = False

    def product(self, equation: str, left: Array, right: Array) -> Array:
        precision = jax.lax.Precision.HIGHEST if self.dtype == "float32" else None
        return jnp.einsum(equation, left.astype(self.dtype), right.astype(self.dtype), precision=precision)

    def padded_length(self, tokens: int) -> int:
        """cuDNN's backward pass refuses odd lengths, such as 197 and 201."""
        return tokens if self.attention == "matmul" else math.ceil(tokens / 8) * 8


FULL_PRECISION = Kernels()


def attend(
    query: Float[Array, "batch queries heads size"],
    key: Float[Array, "batch keys heads size"],
    value: Float[Array, "batch keys heads size"],
    length: int,
    kernels: Kernels,
) -> Float[Array, "batch queries heads size"]:
    """Unmasked attention over the first `length` keys; the others are padding."""
    if kernels.attention != "matmul" and query.shape[1] > 1:
        # The selection also zeroes the padding's gradient, which a fused kernel need not write.
        real = (jnp.arange(key.shape[1]) < length)[:, None, None]
        return jax.nn.dot_product_attention(
            query,
            jnp.where(real, key, 0),
            jnp.where(real, value, 0),
            key_value_seq_lengths=jnp.full(len(key), length, jnp.int32),
            implementation=kernels.attention,
        )
    query, key, value = (x.swapaxes(1, 2) for x in (query, key[:, :length], value[:, :length]))
    scores = kernels.product("bhqd,bhkd->bhqk", query / math.sqrt(query.shape[-1]), key)
    weights = jax.nn.softmax(scores.astype(jnp.float32))
    return kernels.product("bhqk,bhkd->bhqd", weights, value).swapaxes(1, 2)


def activate(x: Array, name: str) -> Array:
    wide = x.astype(jnp.float32)
    if name == "quick_gelu":
        return (wide * jax.nn.sigmoid(1.702 * wide)).astype(x.dtype)
    if name == "gelu_tanh":
        return jax.nn.gelu(wide, approximate=True).astype(x.dtype)
    # `jax.nn.gelu` writes the exact form with erfc, which is several times slower on a CPU.
    return (0.5 * wide * (1 + jax.lax.erf(wide / math.sqrt(2)))).astype(x.dtype)


def normalise(x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
    """LayerNorm with the two-pass variance; Flax's default formula loses digits on large activations."""
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + epsilon) * scale + bias
