"""A ResNet (He and others, 2016; arXiv 1512.03385) as torchvision and timm build it, and as DomainBed trains it.

A bottleneck's stride is on its 3 x 3 layer, and padding is the same on both sides, unlike JAX's "SAME". BatchNorm
always uses its stored statistics, while its scale and shift train. So no image's result depends on its batch.
"""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

from pdg_jax.errors import require
from pdg_jax.models.architecture import ResNetArchitecture
from pdg_jax.models.backbone import Features, Images
from pdg_jax.models.convolution import FeatureMap, convolve
from pdg_jax.models.kernels import FULL_PRECISION, Kernels
from pdg_jax.models.resnet_shapes import BlockShape, LayerShape, block_shapes, stem_shape
from pdg_jax.models.taps import tap

EPSILON = 1e-5


class StoredStatistic(nnx.Variable):
    """A BatchNorm statistic that comes with the pretrained weights and never changes."""


class ConvNorm(nnx.Module):
    """A convolution and its BatchNorm. The norm is applied to the kernel, which saves passes over the activations."""

    def __init__(self, shape: LayerShape) -> None:
        self.stride = shape.stride
        self.kernel = nnx.Param(jnp.zeros((shape.side, shape.side, shape.inputs // shape.groups, shape.outputs)))
        self.scale = nnx.Param(jnp.ones(shape.outputs))
        self.bias = nnx.Param(jnp.zeros(shape.outputs))
        self.mean = StoredStatistic(jnp.zeros(shape.outputs))
        self.variance = StoredStatistic(jnp.ones(shape.outputs))

    def __call__(self, x: FeatureMap, kernels: Kernels) -> FeatureMap:
        factor = self.scale[...] * jax.lax.rsqrt(self.variance[...] + EPSILON)
        kernel, bias = self.kernel[...] * factor, self.bias[...] - self.mean[...] * factor
        return convolve(x, kernel, bias, self.stride, kernels)


class ResidualBlock(nnx.Module):
    def __init__(self, shape: BlockShape) -> None:
        self.layers = nnx.List([ConvNorm(layer) for layer in shape.layers])
        self.shortcut = ConvNorm(shape.shortcut) if shape.shortcut else None

    def __call__(self, x: FeatureMap, kernels: Kernels) -> FeatureMap:
        *hidden, last = self.layers
        branch = x
        for layer in hidden:
            branch = jax.nn.relu(layer(branch, kernels))
        shortcut = x if self.shortcut is None else self.shortcut(x, kernels)
        return jax.nn.relu(shortcut + last(branch, kernels)).astype(x.dtype)


class ResNet(nnx.Module):
    """A `Backbone`. It has no initialisation of its own, since it needs the statistics of pretrained weights."""

    def __init__(self, architecture: ResNetArchitecture, kernels: Kernels = FULL_PRECISION) -> None:
        self.architecture = architecture
        self.kernels = kernels
        self.stem = ConvNorm(stem_shape(architecture))
        self.blocks = nnx.List([ResidualBlock(shape) for shape in block_shapes(architecture)])

    @property
    def width(self) -> int:
        return self.architecture.feature_width

    def standardise(self, pixels: Images) -> Images:
        return self.architecture.standardise(pixels)

    def embed(self, images: Images) -> FeatureMap:
        """The first block's input, from standardised images."""
        require(
            images.ndim == 4 and images.shape[-1] == 3,
            f"The backbone takes images of shape (batch, height, width, 3), and not {images.shape}.",
        )
        return _max_pool(jax.nn.relu(self.stem(tap("images", images), self.kernels)))

    def advance(self, x: FeatureMap, start: int, stop: int) -> FeatureMap:
        """Runs `blocks[start:stop]`."""
        x = x.astype(self.kernels.residual)
        for index in range(start, stop):
            block = functools.partial(self.blocks[index], kernels=self.kernels)
            x = jax.checkpoint(block)(x) if self.kernels.remat else block(x)
        return x.astype(jnp.float32)

    def feature_map(self, images: Images) -> FeatureMap:
        """The last block's output."""
        return tap("feature_map", self.advance(self.embed(images), 0, self.architecture.depth))

    def pool(self, feature_map: FeatureMap) -> Features:
        return feature_map.mean((1, 2))

    def __call__(self, images: Images) -> Features:
        return self.pool(self.feature_map(images))


def _max_pool(x: FeatureMap) -> FeatureMap:
    """Over 3 x 3 with stride 2, one axis at a time. Padding with 0 changes nothing after a ReLU."""
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    for axis in (1, 2):
        shifted = (jax.lax.slice_in_dim(x, start, x.shape[axis] - 2 + start, 2, axis) for start in range(3))
        x = functools.reduce(jnp.maximum, list(shifted))
    return x
