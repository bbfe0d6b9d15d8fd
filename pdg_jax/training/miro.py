"""MIRO (Cha and others, 2022): a penalty that keeps the backbone's inner features near those of the pretrained one.

    L_miro = sum over layers of mean((F - F0)^2 / var + log var) / 2

The layers are the patch embedding and the end of each quarter of the blocks, or a ResNet's stem and stages.
var is learnt, so L_miro starts negative.
"""

import itertools
import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from pdg_jax.methods.base import Batch, FeatureSource, Loss, Method, Outcome, State
from pdg_jax.models.architecture import AnyArchitecture, Architecture
from pdg_jax.models.backbone import Images, Prompt, with_prompt
from pdg_jax.models.classifier import Classifier
from pdg_jax.models.resnet import ResNet
from pdg_jax.models.vit import ViT

MIN_VARIANCE, INITIAL_VARIANCE = 1e-5, 0.1


class Variances(nnx.Module):
    """A learned variance for each layer and channel. A ResNet's narrower layers use the start of their rows."""

    def __init__(self, architecture: AnyArchitecture) -> None:
        if isinstance(architecture, Architecture):
            shape = (1 + len(_quarters(architecture.depth)), architecture.width)
        else:
            shape = (1 + len(architecture.widths), max(architecture.stem_width, *architecture.widths))
        self.variances = nnx.Param(jnp.full(shape, math.log(math.expm1(INITIAL_VARIANCE - MIN_VARIANCE)), jnp.float32))

    def __call__(self) -> Array:
        return jax.nn.softplus(self.variances[...]) + MIN_VARIANCE


def with_miro(method: Method, weight: float, pretrained: ViT | ResNet) -> Loss:
    """The method's loss + weight * L_miro, for a model whose `miro` is `Variances`."""

    def penalised(model: Classifier, state: State, batch: Batch, step: Array, key: Array) -> Outcome:
        prompt = model.prompts()[batch.domains] if method.always_prompted else None
        current = _layers(model.backbone, batch.images, prompt)
        initial = jax.lax.stop_gradient(_layers(pretrained, batch.images, None))
        penalty = jnp.stack([_penalty(*each) for each in zip(current, initial, model.miro(), strict=True)]).sum() / 2
        if prompt is None:
            # The method can reuse these features, which saves a forward pass.
            source = FeatureSource(model.backbone, batch.images)
            batch = batch._replace(features=model.backbone.pool(current[-1]), feature_source=source)
        value, state, metrics = method.loss(model, state, batch, step, key)
        return value + weight * penalty, state, metrics | {"miro": penalty}

    return penalised


def _penalty(current: Array, initial: Array, variances: Array) -> Array:
    gaps = jnp.square(current - initial).mean(range(current.ndim - 1))
    variances = variances[: len(gaps)]
    return (gaps / variances + jnp.log(variances)).mean()


def _quarters(depth: int) -> list[int]:
    """The end of each quarter of the blocks: 3, 6, 9 and 12 of twelve."""
    return sorted({math.ceil(depth * quarter / 4) for quarter in range(1, 5)})


def _layers(backbone: ViT | ResNet, images: Images, prompt: Prompt | None) -> list[Array]:
    """The patch embedding, and the image's own tokens after each quarter; or a ResNet's maps."""
    if isinstance(backbone, ResNet):
        maps = [backbone.embed(images).astype(jnp.float32)]
        for start, stop in itertools.pairwise(itertools.accumulate(backbone.architecture.blocks, initial=0)):
            maps.append(backbone.advance(maps[-1], start, stop))
        return maps
    layers, tokens = [backbone.embed_patches(images)], with_prompt(backbone.embed(images), prompt)
    for start, stop in itertools.pairwise([0, *_quarters(backbone.depth)]):
        tokens = backbone.advance(tokens, start, stop)
        layers.append(tokens[:, : backbone.architecture.tokens])
    return layers
