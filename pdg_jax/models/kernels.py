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
    # bfloat16 for a CPU: `dtype` stays float32, and only a dense layer's two inputs are rounded.
    narrow_inputs: bool = False

    def dense(self, rows: Float[Array, "rows inputs"], kernel: Float[Array, "inputs outputs"]) -> Array:
        return _narrow_dense(rows, kernel) if self.narrow_inputs else self.product("ni,io->no", rows, kernel)

    def product(self, equation: str, left: Array, right: Array) -> Array:
        precision = jax.lax.Precision.HIGHEST if self.dtype == "float32" else None
        return jnp.einsum(equation, left.astype(self.dtype), right.astype(self.dtype), precision=precision)

    def padded_length(self, tokens: int) -> int:
        """cuDNN's backward pass refuses odd lengths, such as 197 and 201."""
        return tokens if self.attention == "matmul" else math.ceil(tokens / 8) * 8


FULL_PRECISION = Kernels()


def _narrow_product(equation: str, left: Array, right: Array) -> Array:
    """XLA uses a CPU's bfloat16 instructions only for a float32 result of two bfloat16 inputs."""
    narrowed = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
    return jnp.einsum(equation, *narrowed, preferred_element_type=jnp.float32)


@jax.custom_vjp
def _narrow_dense(rows: Array, kernel: Array) -> Array:
    return _narrow_product("ni,io->no", rows, kernel)


def _narrow_gradients(inputs: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    rows, kernel = inputs
    # Those instructions cannot sum over a leading axis. Flattening forces a real transposition.
    columns = jax.lax.optimization_barrier(rows.T.astype(jnp.bfloat16).ravel()).reshape(rows.shape[::-1])
    return _narrow_product("no,io->ni", gradient, kernel), _narrow_product("in,no->io", columns, gradient)


_narrow_dense.defvjp(lambda rows, kernel: (_narrow_dense(rows, kernel), (rows, kernel)), _narrow_gradients)


def attend(
    query: Float[Array, "batch queries heads size"],
    key: Float[Array, "batch keys heads size"],
    value: Float[Array, "batch keys heads size"],
    length: int,
    kernels: Kernels,
) -> Float[Array, "batch queries heads size"]:
    """Unmasked attention over the first `length` keys; the others are padding."""
    if kernels.attention != "matmul":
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


def attend_once(
    query: Float[Array, "batch heads size"],
    tokens: Float[Array, "batch tokens width"],
    key_kernel: Float[Array, "width width"],
    value_kernel: Float[Array, "width width"],
    kernels: Kernels,
) -> Float[Array, "batch heads size"]:
    """Attention for one query, without the values' bias. The keys' bias would cancel in the softmax.

    The kernels multiply the query and the pooled tokens, so no token's key or value is ever computed.
    """
    key_kernel, value_kernel = (each.reshape(-1, *query.shape[1:]) for each in (key_kernel, value_kernel))
    sought = kernels.product("bhd,ihd->bhi", query / math.sqrt(query.shape[-1]), key_kernel)
    weights = jax.nn.softmax(kernels.product("bhi,bki->bhk", sought, tokens).astype(jnp.float32))
    return kernels.product("bhi,ihd->bhd", kernels.product("bhk,bki->bhi", weights, tokens), value_kernel)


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
