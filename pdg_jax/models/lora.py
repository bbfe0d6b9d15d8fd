"""LoRA: low-rank updates of the attention projections."""

import re
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from pdg_jax.models.architecture import Architecture
from pdg_jax.models.layers import normal

PROJECTIONS = ("query", "key", "value", "out")


def is_attention(parameter: str) -> bool:
    return re.fullmatch(rf"backbone\.blocks\.\d+\.({'|'.join(PROJECTIONS)})\.\w+", parameter) is not None


class LowRank(nnx.Module):
    def __init__(self, a: Array) -> None:
        self.a = nnx.Param(a)
        self.b = nnx.Param(jnp.zeros(a.shape[::-1]))

    def __call__(self) -> Array:
        return jnp.matmul(self.a[...], self.b[...], precision="highest")


class LoRA(nnx.Module):
    """W + AB, with no scale factor. A starts normal with standard deviation 1 / rank, and B at zero."""

    def __init__(self, architecture: Architecture, rank: int, rngs: nnx.Rngs) -> None:
        self.blocks = nnx.List[Any]()
        for _ in range(architecture.depth):
            drawn = normal(rngs, (len(PROJECTIONS), architecture.width, rank), std=1 / rank)[...]
            self.blocks.append(nnx.Dict({name: LowRank(a) for name, a in zip(PROJECTIONS, drawn, strict=True)}))

    def merge_into(self, backbone: Any) -> None:
        """Adds each AB to its kernel, in place."""
        for block, updates in zip(backbone.blocks, self.blocks, strict=True):
            for name in PROJECTIONS:
                kernel = getattr(block, name).kernel
                kernel.set_value(kernel[...] + updates[name]())


def changed_by(parameter: str) -> str:
    """The kernel that a LoRA factor changes. Any other parameter changes itself."""
    factor = re.fullmatch(r"lora\.(.+)\.[ab]", parameter)
    return f"backbone.{factor[1]}.kernel" if factor else parameter
