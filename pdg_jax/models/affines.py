"""A block rewritten so that an accelerator reads and writes its activations as seldom as it can.

Every scale and shift of the activations moves into a neighbouring dense layer, which gives the same function:

    LayerNorm    (u * scale + bias) W + b  =  u (scale * W) + (bias W + b)
    LayerScale   (h W + b) * scale         =  h (W * scale) + b * scale
    the values' bias passes through attention unchanged, since its weights sum to 1, and joins the output's bias
    the keys' bias adds the same to each of a query's scores, which the softmax ignores

The last two have exceptions: a norm after the attention needs the values' bias, and rotary positions need the keys'.

The gradients of the scales and shifts then come from the kernels' gradients, with no pass over the activations. The
backward pass keeps only u, which the dense layer needs anyway, so the matrix products can add to the residual stream
in place.
"""

import functools
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pdg_jax.models.kernels import Kernels, standardise_tokens
from pdg_jax.models.layers import LayerNorm, linear


class Linear(NamedTuple):
    """Stands in for a `Dense` whose weights are computed from the stored ones."""

    kernel: Array
    bias: Array | None

    def __call__(self, x: Array, kernels: Kernels) -> Array:
        return linear(x, self.kernel, self.bias, kernels)


def absorb_affines(block: Any, kernels: Kernels) -> SimpleNamespace:
    """An object with the attributes of `block`, which is a `vit.Block`."""
    norm = functools.partial(_standardise, epsilon=block.norm1.epsilon, dtype=kernels.dtype)
    query, key, value = (_after_norm(block.norm1, layer) for layer in (block.query, block.key, block.value))
    if block.architecture.rotary == "none":
        key = key._replace(bias=None)
    if block.attention_norm is None:
        out = Linear(block.out.kernel[...], _shifted_bias(value.bias, block.out))
        value = value._replace(bias=None)
    else:
        out = _after_norm(block.attention_norm, block.out)
    down = block.down if block.mlp_norm is None else _after_norm(block.mlp_norm, block.down)
    return SimpleNamespace(
        norm1=norm,
        query=query,
        key=key,
        value=value,
        out=_before_scale(out, block.scale1),
        norm2=norm,
        up=_after_norm(block.norm2, block.up),
        down=_before_scale(down, block.scale2),
        gate=None if block.gate is None else _after_norm(block.norm2, block.gate),
        attention_norm=None if block.attention_norm is None else norm,
        mlp_norm=None if block.mlp_norm is None else norm,
        scale1=None,
        scale2=None,
    )


def _shifted_bias(shift: Any, layer: Any) -> Array:
    """The bias b' for which x W + b' = (x + shift) W + b, where W and b are those of `layer`."""
    bias = (shift[:, None] * layer.kernel[...]).sum(0)
    return bias if layer.bias is None else bias + layer.bias[...]


def _after_norm(norm: LayerNorm, layer: Any) -> Linear:
    return Linear(norm.scale[...][:, None] * layer.kernel[...], _shifted_bias(norm.bias[...], layer))


def _before_scale(layer: Any, scale: Any) -> Linear:
    if scale is None:
        return Linear(layer.kernel[...], layer.bias[...])
    return Linear(layer.kernel[...] * scale[...], layer.bias[...] * scale[...])


@functools.partial(jax.custom_jvp, nondiff_argnames=("epsilon", "dtype"))
def _standardise(x: Array, epsilon: float, dtype: str) -> Array:
    return standardise_tokens(x, epsilon, dtype)[0]


@_standardise.defjvp
def _standardise_derivative(epsilon: float, dtype: str, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Needs only the output. Without the barrier, XLA would keep the input and recompute the output from it."""
    unit, inverse = jax.lax.optimization_barrier(standardise_tokens(primals[0], epsilon, dtype))
    wide, change = unit.astype(jnp.float32), tangents[0].astype(jnp.float32)
    change = change - change.mean(-1, keepdims=True) - wide * (wide * change).mean(-1, keepdims=True)
    return unit, (inverse * change).astype(dtype)
