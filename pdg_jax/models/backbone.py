"""The interface of a backbone. Any Flax NNX module that has these members is one."""

from typing import Protocol, runtime_checkable

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from pdg_jax.models.taps import tap

Images = Float[Array, "batch height width 3"]
Tokens = Float[Array, "batch tokens width"]
Features = Float[Array, "batch width"]
# One prompt for each image, or one for all images.
Prompt = Float[Array, "*batch length width"]


@runtime_checkable
class Backbone(Protocol):
    """Enough for ERM and the baselines."""

    @property
    def width(self) -> int:
        """The length of an image's features."""

    def standardise(self, pixels: Images) -> Images:
        """From RGB in 0..1 to the scale that the weights were trained on."""

    def __call__(self, images: Images) -> Features:
        """The features of standardised images."""


@runtime_checkable
class TokenBackbone(Backbone, Protocol):
    """What prompts need. `encode(embed(images), prompt)` is the papers' f(x, P)."""

    @property
    def depth(self) -> int:
        """The number of blocks."""

    def embed(self, images: Images) -> Tokens:
        """The first block's input, with any class token first."""

    def advance(self, tokens: Tokens, start: int, stop: int) -> Tokens:
        """Runs the blocks from `start` up to `stop`."""

    def encode(self, tokens: Tokens, prompt: Prompt | None = None, start: int = 0) -> Features:
        """Appends the prompt, runs the blocks from `start` on, and returns the features."""


def with_prompt(tokens: Tokens, prompt: Prompt | None) -> Tokens:
    if prompt is None:
        return tokens
    prompt = tap("prompt", prompt)
    return jnp.concatenate([tokens, jnp.broadcast_to(prompt, (tokens.shape[0], *prompt.shape[-2:]))], axis=1)
