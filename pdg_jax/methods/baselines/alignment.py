"""Aligning the domains' features: by their distance (CORAL, MMD), or against a discriminator (DANN, CDANN, MMLD)."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy

from pdg_jax.config import at_least
from pdg_jax.methods.base import (
    Batch,
    Discovery,
    Method,
    Outcome,
    State,
    by_domain,
    domain_risks,
    forward,
    without_offsets,
)
from pdg_jax.models.backbone import Features
from pdg_jax.models.classifier import Classifier, Task
from pdg_jax.models.layers import Perceptron, normal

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


def reverse(features: Features, strength: Array | float = 1.0) -> Features:
    """Gradient reversal: the identity, whose gradient is multiplied by -strength."""
    constant = jax.lax.stop_gradient(features)
    return constant - strength * (features - constant)


@dataclass(frozen=True)
class DANN(Method):
    """Loss = CE + penalty * CE(G(reverse(z)), domain), where z are the features and G is the discriminator.

    Every step updates all parameters, whereas DomainBed alternates between G and the rest.
    """

    min_domains: ClassVar[int] = 2
    sliceable: ClassVar[bool] = True
    penalty: float = at_least(0, 0.1)
    discriminator_width: int = at_least(1, 256)

    def modules(self, task: Task, rngs: nnx.Rngs) -> dict[str, nnx.Module]:
        return {"discriminator": Perceptron((task.width, *[self.discriminator_width] * 2, task.domains), rngs)}

    def domain_loss(self, model: Classifier, features: Features, batch: Batch) -> Array:
        return cross_entropy(model.discriminator(features), batch.domains).mean()

    def loss(self, model: Classifier, state: State, batch: Batch, step: Array, key: Array) -> Outcome:
        features, logits = forward(model, batch)
        risk = model.task.cross_entropy(logits, batch.labels).mean()
        domain_loss = self.domain_loss(model, reverse(features), batch)
        return risk + self.penalty * domain_loss, state, {"risk": risk, "domain_loss": domain_loss}


@dataclass(frozen=True)
class CDANN(DANN):
    """DANN in which G sees reverse(z) + E[y]. The class embedding E trains with G, whose loss is class-balanced."""

    def modules(self, task: Task, rngs: nnx.Rngs) -> dict[str, nnx.Module]:
        modules = super().modules(task, rngs)
        return modules | {"class_table": nnx.Dict(rows=normal(rngs, (task.classes, task.width), std=1.0))}

    def prepare(self, batch: Batch, task: Task, key: Array) -> Batch:
        """Each row's weight, scaled to a mean of 1."""
        shares = 1 / (batch.labels[:, None] == batch.labels).sum(1)
        return batch._replace(extras=shares / shares.mean())

    def domain_loss(self, model: Classifier, features: Features, batch: Batch) -> Array:
        logits = model.discriminator(features + model.class_table.rows[...][batch.labels])
        return (batch.extras * cross_entropy(logits, batch.domains)).mean()


@dataclass(frozen=True)
class MMLD(Method):
    """Loss = CE + CE(G(reverse(z, a)), cluster) + a * entropy, with a = 2 / (1 + exp(-10 * epoch / epochs)) - 1.

    Adapted to a ViT: each epoch clusters the mean and standard deviation of the patch tokens of blocks 1 and 2.
    A row's weight in G's loss is inversely proportional to its cluster's size.
    """

    clusters: int = at_least(1, 3)
    discriminator_width: int = at_least(1, 1024)

    @property
    def discovery(self) -> Discovery:
        return Discovery(self.clusters, blocks=(1, 2), epochs=None, statistic="patch_statistics", sizes_in_state=True)

    def modules(self, task: Task, rngs: nnx.Rngs) -> dict[str, nnx.Module]:
        return {"discriminator": Perceptron((task.width, *[self.discriminator_width] * 2, task.domains), rngs)}

    def initial_state(self, task: Task) -> State:
        return {"sizes": jnp.ones(task.domains)}

    def loss(self, model: Classifier, state: State, batch: Batch, step: Array, key: Array) -> Outcome:
        task = model.task
        epochs = -(-task.steps // task.steps_per_epoch)
        strength = jnp.tanh(5 * (step // task.steps_per_epoch) / epochs)
        features, logits = forward(model, batch)
        domain_logits = model.discriminator(reverse(features, strength), dropout_rate=0.5, keys=batch.keys)
        domain_losses = cross_entropy(domain_logits, batch.domains)
        own_logits = without_offsets(logits, batch)
        terms = {
            "risk": task.cross_entropy(logits, batch.labels).mean(),
            "domain_loss": jnp.average(domain_losses, weights=1 / state["sizes"][batch.domains]),
            "entropy": -(jax.nn.softmax(own_logits) * jax.nn.log_softmax(own_logits)).sum(1).mean(),
        }
        return terms["risk"] + terms["domain_loss"] + strength * terms["entropy"], state, terms
