"""A pre-norm vision transformer that accepts prompt tokens."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from pdg_jax.errors import require
from pdg_jax.models.affines import absorb_affines
from pdg_jax.models.architecture import Architecture
from pdg_jax.models.arrays import Binder
from pdg_jax.models.backbone import Features, Images, Prompt, Tokens, with_prompt
from pdg_jax.models.kernels import FULL_PRECISION, Kernels, activate, attend, attend_once, split_by_rows
from pdg_jax.models.layers import Dense, LayerNorm, normal
from pdg_jax.models.taps import has_listener, tap


class Block(nnx.Module):
    def __init__(self, architecture: Architecture, rngs: nnx.Rngs) -> None:
        width = architecture.width
        self.architecture = architecture
        self.norm1 = LayerNorm(width, architecture.epsilon)
        self.query = Dense(width, width, rngs, architecture.qkv_bias)
        self.key = Dense(width, width, rngs, architecture.qkv_bias)
        self.value = Dense(width, width, rngs, architecture.qkv_bias)
        self.out = Dense(width, width, rngs)
        self.norm2 = LayerNorm(width, architecture.epsilon)
        self.up = Dense(width, architecture.mlp_width, rngs)
        self.down = Dense(architecture.mlp_width, width, rngs)
        self.scale1 = nnx.Param(jnp.ones(width)) if architecture.layer_scale else None
        self.scale2 = nnx.Param(jnp.ones(width)) if architecture.layer_scale else None

    def __call__(self, tokens: Tokens, length: int, kernels: Kernels, class_only: bool) -> Tokens:
        """With `class_only`, the other tokens are attended to and then dropped."""
        layers: Any = absorb_affines(self, kernels) if kernels.absorb_affines else self
        normed = tap("normed", layers.norm1(tokens))
        # The shortcut leaves the values' bias out of the attention, which would change the weights' gradient.
        if class_only and not has_listener():
            tokens, attended = tokens[:, :1], self._attend_from_class(layers, normed, length, kernels)
        else:
            projections = (layers.query, layers.key, layers.value)
            query, key, value = (self._by_head(layer(normed, kernels)) for layer in projections)
            attended = attend(query, key, value, length, kernels).reshape(tokens.shape)
        tokens = _add_branch(tokens, layers.out(attended, kernels), layers.scale1)
        hidden = activate(layers.up(layers.norm2(tokens), kernels), self.architecture.activation)
        return _add_branch(tokens, layers.down(hidden, kernels), layers.scale2)

    def _by_head(self, x: Array) -> Array:
        return x.reshape(*x.shape[:-1], self.architecture.heads, x.shape[-1] // self.architecture.heads)

    def _attend_from_class(self, layers: Any, normed: Tokens, length: int, kernels: Kernels) -> Tokens:
        query = self._by_head(layers.query(normed[:, 0], kernels))
        attended = attend_once(query, normed, layers.key.kernel[...], layers.value.kernel[...], length, kernels)
        attended = attended.reshape(-1, 1, self.architecture.width)
        return attended if layers.value.bias is None else attended + layers.value.bias[...]


def _add_branch(tokens: Tokens, branch: Tokens, scale: nnx.Param | None) -> Tokens:
    return (tokens + (branch if scale is None else branch * scale[...])).astype(tokens.dtype)


class ViT(nnx.Module):
    """A `TokenBackbone`. Its pass is cut in two, `embed` and `encode`, so that several passes share the embedding."""

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs, kernels: Kernels = FULL_PRECISION) -> None:
        width = architecture.width
        self.architecture = architecture
        self.kernels = kernels
        self.patches = Dense(3 * architecture.patch_size**2, width, rngs, architecture.patch_bias)
        self.class_token = normal(rngs, (1, width))
        self.registers = normal(rngs, (architecture.registers, width)) if architecture.registers else None
        self.positions = normal(rngs, (architecture.placed_tokens + architecture.grid**2, width))
        self.pre_norm = LayerNorm(width, architecture.epsilon) if architecture.pre_norm else None
        self.blocks = nnx.List([Block(architecture, rngs) for _ in range(architecture.depth)])
        self.norm = LayerNorm(width, architecture.epsilon)

    @property
    def width(self) -> int:
        return self.architecture.width

    @property
    def depth(self) -> int:
        return self.architecture.depth

    def standardise(self, pixels: Images) -> Images:
        return self.architecture.standardise(pixels)

    def embed_patches(self, images: Images) -> Tokens:
        grid, side = self.architecture.grid, self.architecture.patch_size
        size = self.architecture.image_size
        require(
            images.shape[1:] == (size, size, 3),
            f"The backbone takes images of shape (batch, {size}, {size}, 3), and not {images.shape}.",
        )
        pixels = images.reshape(-1, grid, side, grid, 3 * side).swapaxes(2, 3).reshape(-1, grid**2, 3 * side**2)
        return self.patches(pixels, self.kernels).astype(jnp.float32)

    def embed(self, images: Images) -> Tokens:
        """The first block's input, [class, registers, patches], from standardised images."""
        placed = self.architecture.placed_tokens
        special = jnp.concatenate([token[...] for token in (self.class_token, self.registers) if token is not None])
        special = special + jnp.pad(self.positions[:placed], ((0, len(special) - placed), (0, 0)))
        patches = self.embed_patches(tap("images", images)) + self.positions[placed:]
        tokens = jnp.concatenate([jnp.broadcast_to(special, (patches.shape[0], *special.shape)), patches], axis=1)
        return tokens if self.pre_norm is None else self.pre_norm(tokens)

    def advance(self, tokens: Tokens, start: int, stop: int, class_only: bool = False) -> Tokens:
        """Runs `blocks[start:stop]`. With `class_only`, the last of them computes and returns the class token alone."""
        length = tokens.shape[1]
        padding = self.kernels.padded_length(length) - length
        tokens = jnp.pad(tokens.astype(self.kernels.residual), ((0, 0), (0, padding), (0, 0)))
        for index in range(start, stop):
            tap("block", index)
            block = functools.partial(
                self.blocks[index], length=length, kernels=self.kernels, class_only=class_only and index == stop - 1
            )
            tokens = split_by_rows(tokens)
            tokens = jax.checkpoint(block)(tokens) if self.kernels.remat else block(tokens)
        tokens = tokens[:, :length].astype(jnp.float32)
        return tap("output", tokens) if stop == self.depth else tokens

    def encode(self, tokens: Tokens, prompt: Prompt | None = None, start: int = 0) -> Features:
        """The normalised class token. The prompt joins before block `start`, with no position embedding."""
        tokens = with_prompt(tokens, prompt)
        return self.norm(self.advance(tokens, start, self.architecture.depth, class_only=True)[:, 0])

    def __call__(self, images: Images) -> Features:
        return self.encode(self.embed(images))


@functools.lru_cache(maxsize=8)
def vit_binder(architecture: Architecture, kernels: Kernels = FULL_PRECISION) -> Binder:
    """From parameters to a ViT. Tracing its initialisation takes long, so that is done once."""
    return Binder(nnx.eval_shape(lambda: ViT(architecture, nnx.Rngs(0), kernels)))
