"""Low-rank updates of the attention projections."""

import re

import jax.numpy as jnp
from flax import nnx

from pdg_jax.models.architecture import Architecture
from pdg_jax.models.classifier import Params
from pdg_jax.models.layers import normal

PROJECTIONS = ("query", "key", "value", "out")


def is_attention(parameter: str) -> bool:
    return re.fullmatch(rf"backbone\.blocks\.\d+\.({'|'.join(PROJECTIONS)})\.\w+", parameter) is not None


def lora_parameters(architecture: Architecture, rank: int, rngs: nnx.Rngs) -> Params:
    """A, normal with deviation 1 / rank, and B, zero, named after the kernel that they change."""
    params = {}
    for block in range(architecture.depth):
        drawn = normal(rngs, (len(PROJECTIONS), architecture.width, rank), std=1 / rank)[...]
        for name, first in zip(PROJECTIONS, drawn, strict=True):
            params[f"lora.blocks.{block}.{name}.a"] = first
            params[f"lora.blocks.{block}.{name}.b"] = jnp.zeros((rank, architecture.width))
    return params


def lora_target(parameter: str) -> str:
    """The kernel that a LoRA factor changes."""
    return f"backbone.{parameter.removeprefix('lora.')[:-2]}.kernel"


def merged(params: Params) -> Params:
    """Each kernel as W + AB, with no scale."""
    factors = [name[:-2] for name in params if name.startswith("lora.") and name.endswith(".a")]
    return params | {
        lora_target(f"{name}.a"): params[lora_target(f"{name}.a")]
        + jnp.matmul(params[f"{name}.a"], params[f"{name}.b"], precision="highest")
        for name in factors
    }
