"""Builds the Flax module of a ViT or a ResNet from its architecture and arrays."""

import functools

from flax import nnx

from pdg_jax.models.architecture import AnyArchitecture, Architecture
from pdg_jax.models.arrays import Binder
from pdg_jax.models.kernels import FULL_PRECISION, Kernels
from pdg_jax.models.resnet import ResNet
from pdg_jax.models.vit import ViT


@functools.lru_cache(maxsize=8)
def backbone_binder(architecture: AnyArchitecture, kernels: Kernels = FULL_PRECISION) -> Binder:
    """From parameters to a ViT or a ResNet. Cached, because tracing the initialisation is slow."""
    if isinstance(architecture, Architecture):
        return Binder(nnx.eval_shape(lambda: ViT(architecture, nnx.Rngs(0), kernels)))
    return Binder(nnx.eval_shape(lambda: ResNet(architecture, kernels)))
