"""A pre-norm vision transformer that accepts prompt tokens. An `Architecture` configures it for each family."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float

from pdg_jax.errors import require
from pdg_jax.models.affines import absorb_affines
from pdg_jax.models.architecture import Architecture
from pdg_jax.models.backbone import Features, Images, Prompt, Tokens, with_prompt
from pdg_jax.models.kernels import FULL_PRECISION, Kernels, activate, attend, attend_once, split_by_rows
from pdg_jax.models.layers import Dense, LayerNorm, normal
from pdg_jax.models.taps import has_listener, tap


class Block(nnx.Module):
    def __init__(self, architecture: Architecture, rngs: nnx.Rngs) -> None:
        width, hidden, epsilon = architecture.width, architecture.mlp_width, architecture.epsilon
        self.architecture = architecture
        self.norm1 = LayerNorm(width, epsilon)
        self.query = Dense(width, width, rngs, architecture.qkv_bias)
        self.key = Dense(width, width, rngs, architecture.qkv_bias and architecture.key_bias)
        self.value = Dense(width, width, rngs, architecture.qkv_bias)
        self.attention_norm = LayerNorm(width, epsilon) if architecture.attention_norm else None
        self.out = Dense(width, width, rngs)
        self.norm2 = LayerNorm(width, epsilon)
        self.gate = Dense(width, hidden, rngs) if architecture.gated_mlp else None
        self.up = Dense(width, hidden, rngs)
        self.mlp_norm = LayerNorm(hidden, epsilon) if architecture.mlp_norm else None
        self.down = Dense(hidden, width, rngs)
        self.scale1 = nnx.Param(jnp.ones(width)) if architecture.layer_scale else None
        self.scale2 = nnx.Param(jnp.ones(width)) if architecture.layer_scale else None

    def __call__(self, tokens: Tokens, length: int, kernels: Kernels, class_only: bool) -> Tokens:
        """With `class_only`, the other tokens are attended to and then dropped."""
        layers: Any = absorb_affines(self, kernels) if kernels.absorb_affines else self
        normed = tap("normed", layers.norm1(tokens))
        # A listener reads every token's attention.
        if class_only and not has_listener():
            tokens, attended = tokens[:, :1], self._attend_from_class(layers, normed, length, kernels)
        else:
            attended = self._attend(layers, normed, length, kernels)
        if layers.attention_norm is not None:
            attended = layers.attention_norm(attended)
        tokens = _add_branch(tokens, layers.out(attended, kernels), layers.scale1)
        return _add_branch(tokens, self._mlp(layers, layers.norm2(tokens), kernels), layers.scale2)

    def _attend(self, layers: Any, normed: Tokens, length: int, kernels: Kernels) -> Tokens:
        projections = (layers.query, layers.key, layers.value)
        query, key, value = (_by_head(layer(normed, kernels), self.architecture) for layer in projections)
        if self.architecture.rotary != "none":
            query, key = rotate(query, self.architecture), rotate(key, self.architecture)
        return attend(query, key, value, length, kernels).reshape(normed.shape)

    def _attend_from_class(self, layers: Any, normed: Tokens, length: int, kernels: Kernels) -> Tokens:
        if self.architecture.rotary != "none":
            # Each key is rotated by its own angle, so all of them must be computed.
            return self._attend(layers, normed, length, kernels)[:, :1]
        query = _by_head(layers.query(normed[:, 0], kernels), self.architecture)
        attended = attend_once(query, normed, layers.key.kernel[...], layers.value.kernel[...], length, kernels)
        attended = attended.reshape(-1, 1, self.architecture.width)
        return attended if layers.value.bias is None else attended + layers.value.bias[...]

    def _mlp(self, layers: Any, normed: Tokens, kernels: Kernels) -> Tokens:
        hidden, activation = layers.up(normed, kernels), self.architecture.activation
        if layers.gate is None:
            hidden = activate(hidden, activation)
        else:
            hidden = activate(layers.gate(normed, kernels), activation) * hidden
        return layers.down(hidden if layers.mlp_norm is None else layers.mlp_norm(hidden), kernels)


class AttentionPool(nnx.Module):
    """SigLIP's head: one learned query attends to the patches, and an MLP follows."""

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs) -> None:
        width = architecture.width
        self.architecture = architecture
        self.probe = normal(rngs, (1, width))
        self.query = Dense(width, width, rngs)
        self.key = Dense(width, width, rngs)
        self.value = Dense(width, width, rngs)
        self.out = Dense(width, width, rngs)
        self.norm = LayerNorm(width, architecture.epsilon)
        self.up = Dense(width, architecture.mlp_width, rngs)
        self.down = Dense(architecture.mlp_width, width, rngs)

    def __call__(self, patches: Tokens, kernels: Kernels) -> Features:
        batch, length, width = patches.shape
        query = _by_head(jnp.broadcast_to(self.query(self.probe[...]), (batch, width)), self.architecture)
        attended = attend_once(query, patches, self.key.kernel[...], self.value.kernel[...], length, kernels)
        pooled = self.out(attended.reshape(batch, width) + self.value.bias[...])  # type: ignore[index]
        return pooled + self.down(activate(self.up(self.norm(pooled)), self.architecture.activation))


def _by_head(x: Array, architecture: Architecture) -> Array:
    return x.reshape(*x.shape[:-1], architecture.heads, x.shape[-1] // architecture.heads)


def _add_branch(tokens: Tokens, branch: Tokens, scale: nnx.Param | None) -> Tokens:
    return (tokens + (branch if scale is None else branch * scale[...])).astype(tokens.dtype)


class ViT(nnx.Module):
    """A `TokenBackbone`. Its pass is split into `embed` and `encode`, so that several passes share the embedding."""

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs, kernels: Kernels = FULL_PRECISION) -> None:
        width = architecture.width
        self.architecture = architecture
        self.kernels = kernels
        self.patches = Dense(3 * architecture.patch_size**2, width, rngs, architecture.patch_bias)
        self.class_token = normal(rngs, (1, width)) if architecture.class_token else None
        self.registers = normal(rngs, (architecture.registers, width)) if architecture.registers else None
        placed = architecture.placed_tokens + architecture.grid**2
        self.positions = normal(rngs, (placed, width)) if architecture.learned_positions else None
        self.pre_norm = LayerNorm(width, architecture.epsilon) if architecture.pre_norm else None
        self.blocks = nnx.List([Block(architecture, rngs) for _ in range(architecture.depth)])
        self.norm = LayerNorm(width, architecture.epsilon)
        self.attention_pool = AttentionPool(architecture, rngs) if architecture.pooling == "attention" else None

    @property
    def width(self) -> int:
        return self.architecture.feature_width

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
        leading = self._leading_tokens() if self.architecture.leading_tokens else None
        tokens = self.embed_patches(tap("images", images))
        if self.positions is not None:
            tokens = tokens + self.positions[placed:]
        if leading is not None:
            tokens = jnp.concatenate([jnp.broadcast_to(leading, (tokens.shape[0], *leading.shape)), tokens], axis=1)
        return tokens if self.pre_norm is None else self.pre_norm(tokens)

    def _leading_tokens(self) -> Array:
        placed = self.architecture.placed_tokens
        leading = jnp.concatenate([token[...] for token in (self.class_token, self.registers) if token is not None])
        if self.positions is None:
            return leading
        return leading + jnp.pad(self.positions[:placed], ((0, len(leading) - placed), (0, 0)))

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
        """The image's features. The prompt is appended before block `start`, with no learned or rotary position."""
        class_only = self.architecture.pooling == "class"
        return self.pool(self.advance(with_prompt(tokens, prompt), start, self.depth, class_only))

    def pool(self, tokens: Tokens) -> Features:
        """The features, from the last block's tokens. Registers and prompts are never pooled."""
        pooling = self.architecture.pooling
        if pooling == "class":
            return self.norm(tokens[:, 0])
        if pooling == "mean_then_norm":
            return self.norm(self.patches_of(tokens).mean(1))
        tokens = self.norm(tokens)
        if self.attention_pool is not None:
            return self.attention_pool(self.patches_of(tokens), self.kernels)
        return self.patches_of(tokens).mean(1) if pooling == "mean" else self.summary(tokens)

    def summary(self, tokens: Tokens) -> Features:
        """Any block's tokens as one vector of `width`: the class token, the mean patch where there is none, or both."""
        if self.architecture.pooling == "class_and_mean":
            return jnp.concatenate([tokens[:, 0], self.patches_of(tokens).mean(1)], axis=1)
        return tokens[:, 0] if self.architecture.class_token else self.patches_of(tokens).mean(1)

    def patches_of(self, tokens: Tokens) -> Tokens:
        return tokens[:, self.architecture.leading_tokens : self.architecture.tokens]

    def __call__(self, images: Images) -> Features:
        return self.encode(self.embed(images))


def rotate(x: Float[Array, "batch tokens heads size"], architecture: Architecture) -> Array:
    """Rotary positions: each pair of channels (a, b) of a query or a key becomes (a cos - b sin, b cos + a sin).

    In a head of size d, half of the d / 2 pairs rotate with the patch's row and half with its column, by

        angle[k] = coordinate / base^(k / (d / 4)),    k < d / 4

                  the coordinate of patch i of n    pair j is the channels
        dinov3    2 pi (2 (i + 1/2) / n - 1)        j and j + d / 2
        eva02     i * rotary_grid / n               2 j and 2 j + 1

    The class token, the registers, prompts and padding have the angle 0, and so stay as they are.
    """
    half = x.shape[-1] // 2
    shape, axis = ((2, half), -2) if architecture.rotary == "dinov3" else ((half, 2), -1)
    angles = _angles(architecture, x.shape[1])[:, None]
    cos = np.stack([np.cos(angles), np.cos(angles)], axis).astype(np.float32)
    sin = np.stack([-np.sin(angles), np.sin(angles)], axis).astype(np.float32)
    pairs = x.reshape(*x.shape[:-1], *shape).astype(jnp.float32)
    return (pairs * cos + jnp.flip(pairs, axis) * sin).reshape(x.shape).astype(x.dtype)


@functools.lru_cache(maxsize=16)
def _angles(architecture: Architecture, length: int) -> Float[np.ndarray, "tokens pairs"]:
    side, quarter = architecture.grid, architecture.width // architecture.heads // 4
    if architecture.rotary == "dinov3":
        coordinates = 2 * np.pi * (2 * (np.arange(side) + 0.5) / side - 1)
    else:
        coordinates = np.arange(side) * (architecture.rotary_grid or side) / side
    along = coordinates[:, None] / architecture.rotary_base ** (np.arange(quarter) / quarter)
    patches = np.hstack([np.repeat(along, side, axis=0), np.tile(along, (side, 1))])
    return np.pad(patches, ((architecture.leading_tokens, length - architecture.tokens), (0, 0)))
