"""Builds the Flax module of a ViT or a ResNet from its architecture and arrays."""

import functools

from flax import nnx

from pdg_jax.models.architecture import AnyArchitecture, Architecture
from pdg_jax.models.arrays import Binder
from pdg_jax.models.kernels import FULL_PRECISION, Kernels
from pdg_jax.models.resnet import ResNet
from pdg_jax.models.vit import vit_binder


@functools.lru_cache(maxsize=8)
def backbone_binder(architecture: AnyArchitecture, kernels: Kernels = FULL_PRECISION) -> Binder:
    if isinstance(architecture, Architecture):
        return vit_binder(architecture, kernels)
    return Binder(nnx.eval_shape(lambda: ResNet(architecture, kernels)))
