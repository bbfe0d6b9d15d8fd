"""The features that are clustered."""

import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from pdg_jax.config import AUTO
from pdg_jax.devices.mesh import Layout
from pdg_jax.devices.passes import BatchedForward, ImageSource
from pdg_jax.errors import require
from pdg_jax.methods.base import Discovery
from pdg_jax.models.architecture import AnyArchitecture, Architecture
from pdg_jax.models.arrays import Params, within
from pdg_jax.models.binders import backbone_binder
from pdg_jax.models.kernels import Kernels

# A block, counted from 1, and a statistic.
View = tuple[int, str]
STATISTICS = ("class_token", "patch_statistics")


def check_depth(views: Sequence[View], architecture: AnyArchitecture) -> None:
    deepest = max(block for block, _ in views)
    require(
        deepest <= architecture.depth,
        f"Clustering reads block {deepest}, and the backbone has {architecture.depth}. Lower method.cluster_block.",
    )


class Embedder:
    """Statistics of the residual stream, with no prompt, dropout or augmentation.

    A ResNet's patches are the positions of its feature map. Where there is no class token, the mean patch replaces it.
    """

    def __init__(self, architecture: AnyArchitecture, kernels: Kernels, layout: Layout, views: Sequence[View]) -> None:
        check_depth(views, architecture)
        self.views = tuple(views)
        self.is_vit = isinstance(architecture, Architecture)
        self.bind = backbone_binder(architecture, kernels)
        self.forward = BatchedForward(self._embed, architecture, layout)

    def _embed(self, params: Params, images: Array) -> list[Array]:
        backbone = self.bind(params)
        tokens, found = backbone.embed(backbone.architecture.from_bytes(images)), {}
        for start, stop in itertools.pairwise(sorted({0, *(block for block, _ in self.views)})):
            tokens = backbone.advance(tokens, start, stop)
            patches = backbone.patches_of(tokens) if self.is_vit else tokens.reshape(len(tokens), -1, tokens.shape[-1])
            has_class = self.is_vit and backbone.architecture.class_token
            found[stop, "class_token"] = tokens[:, 0] if has_class else patches.mean(1)
            found[stop, "patch_statistics"] = jnp.hstack([patches.mean(1), jnp.sqrt(patches.var(1) + 1e-5)])
        return [found[view] for view in self.views]

    def __call__(self, params: Params, images: ImageSource) -> dict[View, np.ndarray]:
        return dict(zip(self.views, self.forward.over(within("backbone", params), images), strict=True))


def views_of(discovery: Discovery) -> list[View]:
    return [(block, discovery.statistic) for block in discovery.blocks]


def candidate_views(discovery: Discovery, depth: int) -> list[View]:
    blocks = rescale_blocks(depth, (1, 3, 5, 7, 9)) if AUTO in discovery.blocks else discovery.blocks
    return list(itertools.product(blocks, STATISTICS if discovery.statistic == "auto" else [discovery.statistic]))


def rescale_blocks(depth: int, blocks: Sequence[int]) -> list[int]:
    """Maps block numbers of a 12-block ViT to one of `depth` blocks."""
    return sorted({math.ceil(block * depth / 12) for block in blocks})
