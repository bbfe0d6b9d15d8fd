"""MIRO: keeping the backbone's inner features near those of the pretrained one."""

import itertools
import math

import jax
import jax.numpy as jnp
from jax import Array

from pdg_jax.models.architecture import Architecture
from pdg_jax.models.classifier import Params
from pdg_jax.models.vit import Features, Images, Prompts, Tokens, ViT, with_prompts

VARIANCES = "miro.variances"
FLOOR, START = 1e-5, 0.1


def _stops(architecture: Architecture) -> list[int]:
    """The end of each quarter of the blocks: 3, 6, 9 and 12 of twelve."""
    return sorted({math.ceil(architecture.depth * quarter / 4) for quarter in range(1, 5)})


def miro_parameters(architecture: Architecture) -> Params:
    shape = (1 + len(_stops(architecture)), architecture.width)
    return {VARIANCES: jnp.full(shape, math.log(math.expm1(START - FLOOR)), jnp.float32)}


def _places(backbone: ViT, images: Images, prompts: Prompts | None) -> list[Tokens]:
    """The patch embedding, and the image's own tokens at each stop."""
    places, tokens = [backbone.embed_patches(images)], with_prompts(backbone.embed(images), prompts)
    for start, stop in itertools.pairwise([0, *_stops(backbone.architecture)]):
        tokens = backbone.advance(tokens, start, stop)
        places.append(tokens[:, : backbone.architecture.tokens])
    return places


def miro(
    backbone: ViT, pretrained: ViT, params: Params, images: Images, prompts: Prompts | None
) -> tuple[Array, Features]:
    """sum over places of mean((F - F0)^2 / var + log var) / 2, which starts negative; and the pass's own features."""
    ours, theirs = _places(backbone, images, prompts), jax.lax.stop_gradient(_places(pretrained, images, None))
    variances = jax.nn.softplus(params[VARIANCES]) + FLOOR
    gaps = jnp.stack([jnp.square(own - first).mean((0, 1)) for own, first in zip(ours, theirs, strict=True)])
    return (gaps / variances + jnp.log(variances)).mean(1).sum() / 2, backbone.norm(ours[-1][:, 0])
