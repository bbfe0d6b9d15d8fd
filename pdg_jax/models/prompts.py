"""Domain prompts, their rank-one generator, and the adapter that mixes them for an image."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from pdg_jax.models.layers import Perceptron, normal

Prompts = Float[Array, "domains length width"]
AdapterScores = Float[Array, "batch domains length"]


class PromptTokens(nnx.Module):
    """A directly learned prompt for each domain."""

    def __init__(self, domains: int, length: int, width: int, rngs: nnx.Rngs) -> None:
        self.tokens = normal(rngs, (domains, length, width))

    def __call__(self) -> Prompts:
        return self.tokens[...]


class PromptGenerator(nnx.Module):
    """P[k, l, c] = shared[l, c] * u[k, l] * v[k, c].

    With the papers' `factor_std` of 0.02 the product starts near 8e-6, which float16 cannot hold.
    """

    def __init__(self, domains: int, length: int, width: int, factor_std: float, rngs: nnx.Rngs) -> None:
        self.shared = normal(rngs, (length, width))
        self.u = normal(rngs, (domains, length), factor_std)
        self.v = normal(rngs, (domains, width), factor_std)

    def __call__(self) -> Prompts:
        return self.shared[...] * self.u[...][:, :, None] * self.v[...][:, None, :]


def adapt(
    adapter: Perceptron, features: Float[Array, "batch width"], prompts: Prompts
) -> tuple[Float[Array, "batch length width"], AdapterScores]:
    """Each image's own prompt, Q[l] = sum_k softmax_k(a[k, l]) * P[k, l], and the scores a.

    An adapter with one output for each domain gives scores of length 1, which all tokens share.
    """
    scores = adapter(features)
    scores = scores.reshape(scores.shape[0], len(prompts), scores.shape[1] // len(prompts))
    return (jax.nn.softmax(scores, axis=1)[..., None] * prompts).sum(1), scores


def weight_loss(scores: AdapterScores, domains: Int[Array, " batch"]) -> Float[Array, ""]:
    """L_w: the binary, not categorical, cross-entropy of each softmax weight against the one-hot domain."""
    count = scores.shape[1]
    if count == 1:
        return jnp.zeros(())
    total = jax.nn.logsumexp(scores, axis=1, keepdims=True)
    # log(1 - w[k]) from the other domains' scores stays finite when w[k] rounds to 1.
    others = jax.nn.logsumexp(jnp.where(jnp.eye(count, dtype=bool)[..., None], -jnp.inf, scores[:, None]), axis=2)
    own = (domains[:, None] == jnp.arange(count))[..., None]
    return (total - jnp.where(own, scores, others)).mean()
