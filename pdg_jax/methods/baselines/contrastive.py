"""SelfReg and CAD: losses on pairs of images."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Bool, Float, Int

from pdg_jax.config import at_least
from pdg_jax.methods.base import Batch, Method, Outcome, State, forward, without_offsets
from pdg_jax.models.backbone import Features
from pdg_jax.models.classifier import Classifier, Task
from pdg_jax.models.layers import Perceptron


def shuffle_within_classes(labels: Int[Array, " batch"], key: Array) -> Int[Array, " batch"]:
    """A random permutation of the rows that keeps each row's class."""
    shuffled = jnp.lexsort((jax.random.uniform(key, labels.shape), labels))
    return jnp.zeros_like(shuffled).at[jnp.argsort(labels)].set(shuffled)


def project(projector: Perceptron, x: Features) -> Features:
    """Each layer is followed by batch normalisation on this batch, and all but the last by ReLU."""
    for index, layer in enumerate(projector.layers):
        x = layer(jax.nn.relu(x) if index else x)
        x = (x - x.mean(0)) * jax.lax.rsqrt(x.var(0) + 1e-5)
    return x


@dataclass(frozen=True)
class SelfReg(Method):
    """Pulls logits and features toward those of other images of the class, and toward mixtures of two of them.

    Loss = CE + min(CE, 1) * (m * A + (1 - m) * M), where A is the distance to one other image and M to a mixture.
    By default the projector is frozen, as in the code that produced the published scores.
    """

    train_projector: bool = False

    def modules(self, task: Task, rngs: nnx.Rngs) -> dict[str, nnx.Module]:
        return {"projector": Perceptron((task.width, 2 * task.width, 2 * task.width, task.width), rngs)}

    def group(self, parameter: str) -> str:
        return "frozen" if parameter.startswith("projector.") and not self.train_projector else super().group(parameter)

    def draw(
        self, labels: Int[Array, " batch"], key: Array
    ) -> tuple[Float[Array, ""], Int[Array, " batch"], Int[Array, " batch"]]:
        """The mixing weight m, and two permutations of the rows within their classes."""
        keys = jax.random.split(key, 3)
        first, second = (shuffle_within_classes(labels, each) for each in keys[1:])
        return jax.random.beta(keys[0], 0.5, 0.5), first, second

    def loss(self, model: Classifier, state: State, batch: Batch, step: Array, key: Array) -> Outcome:
        features, logits = forward(model, batch)
        projected, own_logits = project(model.projector, features), without_offsets(logits, batch)
        share, first, second = self.draw(batch.labels, key)

        def distance(weight: Array | float) -> Array:
            def gap(own: Array, others: Array) -> Array:
                return jnp.square(own - weight * others[first] - (1 - weight) * others[second]).mean()

            return gap(own_logits, own_logits) + 0.3 * gap(features, projected)

        risk = model.task.cross_entropy(logits, batch.labels).mean()
        penalty = share * distance(1.0) + (1 - share) * distance(share)
        return risk + jnp.minimum(jax.lax.stop_gradient(risk), 1) * penalty, state, {"risk": risk, "penalty": penalty}


@dataclass(frozen=True)
class CAD(Method):
    """The unconditional contrastive bottleneck: -log of the probability that a neighbour is of another domain."""

    min_domains: ClassVar[int] = 2
    penalty: float = at_least(0, 0.1)
    temperature: float = at_least(1e-6, 0.1)

    def loss(self, model: Classifier, state: State, batch: Batch, step: Array, key: Array) -> Outcome:
        features, logits = forward(model, batch)
        similarity = jnp.matmul(features, features.T, precision="highest") / self.temperature
        others = ~jnp.eye(len(features), dtype=bool)
        other_domain = batch.domains[:, None] != batch.domains

        def log_sum(mask: Bool[Array, "batch batch"]) -> Array:
            # A finite floor keeps NaN out of the gradient of a row that is all masked.
            return jax.nn.logsumexp(jnp.where(mask, similarity, -1e30), axis=1)

        counted = (others & (batch.labels[:, None] == batch.labels)).any(1) & other_domain.any(1)
        losses = jnp.where(counted, log_sum(others) - log_sum(other_domain), 0) * self.temperature / 0.07
        penalty = losses.sum() / jnp.maximum(counted.sum(), 1)
        risk = model.task.cross_entropy(logits, batch.labels).mean()
        return risk + self.penalty * penalty, state, {"risk": risk, "penalty": penalty}
