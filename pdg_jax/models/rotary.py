"""Rotary positions in two dimensions: a patch's query and key are rotated by angles that follow its row and column.

A head of size d has d / 2 pairs of channels. Half of the pairs rotate with the row and half with the column, by

    angle[k] = coordinate / base^(k / (d / 4)),    k < d / 4

              the coordinate of patch i of n    pair j is the channels
    dinov3    2 pi (2 (i + 1/2) / n - 1)        j and j + d / 2
    eva02     i * rotary_grid / n               2 j and 2 j + 1

The class token, the registers, prompts and padding have the angle 0, and so stay as they are.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from pdg_jax.models.architecture import Architecture

Heads = Float[Array, "batch tokens heads size"]


def rotate(x: Heads, architecture: Architecture) -> Heads:
    """Each pair (a, b) becomes (a cos - b sin, b cos + a sin)."""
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
