"""CORAL and MMD: penalties on the distance between the domains' features."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from pdg_jax.config import at_least
from pdg_jax.methods.base import Batch, Method, Outcome, State, by_domain, domain_risks, forward
from pdg_jax.models.classifier import Classifier

ByDomain = Float[Array, "domains rows width"]
Pairs = Float[Array, "domains domains"]

BANDWIDTHS = (0.001, 0.01, 0.1, 1.0, 10.0, 100.0, 1000.0)


@dataclass(frozen=True)
class Alignment(Method):
    """Loss = mean_k R_k + gamma * mean over pairs of distance(Z_k, Z_k'), where Z_k are domain k's features."""

    min_domains: ClassVar[int] = 2
    gamma: float = at_least(0, 0.1)

    def distances(self, features: ByDomain) -> Pairs:
        raise NotImplementedError

    def loss(self, model: Classifier, state: State, batch: Batch, step: Array, key: Array) -> Outcome:
        features, logits = forward(model, batch)
        count = model.task.domains
        risk = domain_risks(logits, batch, model.task).mean()
        pairs = jnp.triu(self.distances(by_domain(features, model.task)), 1)
        penalty = pairs.sum() / max(count * (count - 1) // 2, 1)  # A stored run may have a single domain.
        return risk + self.gamma * penalty, state, {"risk": risk, "penalty": penalty}


@dataclass(frozen=True)
class CORAL(Alignment):
    """Mean squared differences of means and of covariances. Deep CORAL itself has no mean term, and a factor 1/4."""

    min_rows: ClassVar[int] = 2

    def distances(self, features: ByDomain) -> Pairs:
        means = features.mean(1)
        centred = features - means[:, None]
        covariances = jnp.einsum("kri,krj->kij", centred, centred, precision="highest") / (features.shape[1] - 1)
        return jnp.square(means[:, None] - means).mean(2) + jnp.square(covariances[:, None] - covariances).mean((2, 3))


@dataclass(frozen=True)
class MMD(Alignment):
    """The biased squared maximum mean discrepancy, under a sum of Gaussian kernels."""

    def distances(self, features: ByDomain) -> Pairs:
        domains, rows, width = features.shape
        # The narrowest kernel magnifies rounding errors a thousand times, so centre first and zero the diagonal.
        points = features.reshape(-1, width) - features.mean((0, 1))
        norms = jnp.square(points).sum(1)
        squared = norms[:, None] + norms - 2 * jnp.matmul(points, points.T, precision="highest")
        squared = jnp.where(jnp.eye(len(points), dtype=bool), 0, jnp.maximum(squared, 0))
        kernel = jnp.exp(-squared[..., None] * jnp.array(BANDWIDTHS)).sum(-1)
        means = kernel.reshape(domains, rows, domains, rows).mean((1, 3))
        return means.diagonal()[:, None] + means.diagonal() - 2 * means
