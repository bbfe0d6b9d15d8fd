"""A convolution with the same padding on both sides, in the forms that suit each kind of device."""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from pdg_jax.models.kernels import Kernels, gathered, split_by_rows
from pdg_jax.models.layers import linear

FeatureMap = Float[Array, "batch height width channels"]
Kernel = Float[Array, "side side inputs_per_group outputs"]
# On a map this small, XLA's CPU backend convolves in a plain loop, several times slower than its matrix product.
SMALL_MAP = 4


def convolve(x: FeatureMap, kernel: Kernel, bias: Array, stride: int, kernels: Kernels) -> FeatureMap:
    """If the kernel has fewer inputs than the map has channels, those are convolved in groups."""
    if kernel.shape[2] == x.shape[3] and (len(kernel) == 1 or x.shape[1] <= SMALL_MAP):
        windows = jnp.concatenate(_windows(x, len(kernel), stride), axis=-1)
        return linear(windows, kernel.reshape(-1, kernel.shape[-1]), bias, kernels)
    form = _with_product_gradients if kernels.product_gradients else _native
    y = form(x.astype(kernels.dtype), gathered(kernel.astype(kernels.dtype)), stride, kernels)
    return split_by_rows(y) + bias.astype(y.dtype)


def _native(x: FeatureMap, kernel: Kernel, stride: int, kernels: Kernels) -> FeatureMap:
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        window_strides=(stride, stride),
        padding=[(len(kernel) // 2, len(kernel) // 2)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[3] // kernel.shape[2],
        precision=kernels.precision,
    )


def _by_products(x: FeatureMap, kernel: Kernel, stride: int, kernels: Kernels) -> FeatureMap:
    """The same result, as the sum of one matrix product for each position in the kernel."""
    side, _, inputs, outputs = kernel.shape
    groups, windows = x.shape[3] // inputs, _windows(x, side, stride)
    if groups == 1:
        pairs = zip(windows, kernel.reshape(-1, inputs, outputs), strict=True)
        terms = [kernels.product("ni,io->no", window.reshape(-1, inputs), matrix) for window, matrix in pairs]
    else:
        pairs = zip(windows, kernel.reshape(-1, inputs, groups, outputs // groups), strict=True)
        terms = [kernels.product("ngi,igo->ngo", each.reshape(-1, groups, inputs), matrix) for each, matrix in pairs]
    return functools.reduce(jnp.add, terms).reshape(*windows[0].shape[:3], outputs)


_with_product_gradients = jax.custom_jvp(_native, nondiff_argnums=(2, 3))


@_with_product_gradients.defjvp
def _differentiate_by_products(
    stride: int, kernels: Kernels, inputs: tuple[FeatureMap, Kernel], tangents: tuple[FeatureMap, Kernel]
) -> tuple[FeatureMap, FeatureMap]:
    """A convolution's own gradients are convolutions with their axes in other orders. Inside a loop, such as that
    over a batch's slices, XLA's CPU backend does not reorder them, and then takes up to 60 times as long.
    """
    _, tangent = jax.jvp(functools.partial(_by_products, stride=stride, kernels=kernels), inputs, tangents)
    return _with_product_gradients(*inputs, stride, kernels), tangent


def _windows(x: FeatureMap, side: int, stride: int) -> list[FeatureMap]:
    """For each position in the kernel, row by row, the strided slice of the padded map that it multiplies."""
    batch, height, width, channels = x.shape
    if side > 1:
        x = jnp.pad(x, ((0, 0), (side // 2, side // 2), (side // 2, side // 2), (0, 0)))
    return [
        jax.lax.slice(x, (0, row, column, 0), (batch, row + height, column + width, channels), (1, stride, stride, 1))
        for row, column in itertools.product(range(side), repeat=2)
    ]
