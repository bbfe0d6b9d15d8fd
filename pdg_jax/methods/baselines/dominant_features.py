"""SD and RSC: keeping the classifier from relying on its few strongest features. Neither uses the domains."""

import math
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from pdg_jax.config import at_least
from pdg_jax.errors import require
from pdg_jax.methods.base import Batch, Method, Outcome, State, forward, with_offsets, without_offsets
from pdg_jax.models.classifier import Classifier, Logits


@dataclass(frozen=True)
class SD(Method):
    """Spectral decoupling: Loss = CE + penalty * mean(logits^2) (Pezeshki and others; arXiv 2011.09468)."""

    sliceable: ClassVar[bool] = True
    penalty: float = at_least(0, 0.1)

    def loss(self, model: Classifier, state: State, batch: Batch, step: Array, key: Array) -> Outcome:
        _, logits = forward(model, batch)
        risk = model.task.cross_entropy(logits, batch.labels).mean()
        penalty = jnp.square(without_offsets(logits, batch)).mean()
        return risk + self.penalty * penalty, state, {"risk": risk, "penalty": penalty}


@dataclass(frozen=True)
class RSC(Method):
    """Representation self-challenging: Loss = CE after zeroing the features that the prediction relies on most.

    Those are the `feature_share` of an image's features with the largest gradient of its true logit. They are zeroed
    in the `batch_share` of the images for which this lowers the true class's probability most.
    """

    feature_share: float = at_least(0, 1 / 3)
    batch_share: float = at_least(0, 1 / 3)

    def __post_init__(self) -> None:
        require(self.feature_share < 1, "method.feature_share must be below 1.")
        require(self.batch_share <= 1, "method.batch_share must be at most 1.")

    def loss(self, model: Classifier, state: State, batch: Batch, step: Array, key: Array) -> Outcome:
        def of_true_class(scores: Logits) -> Float[Array, " batch"]:
            return jnp.take_along_axis(scores, batch.labels[:, None], axis=1)[:, 0]

        features, logits = forward(model, batch)
        gradients = jax.grad(lambda z: of_true_class(model.head(z)).sum())(features)
        masked = model.head(jnp.where(among_largest(gradients, self.feature_share), 0, features))
        masked = with_offsets(masked, batch.offsets)
        drops = of_true_class(jax.nn.softmax(logits) - jax.nn.softmax(masked))
        challenged = jnp.where(among_largest(drops, self.batch_share)[:, None], masked, logits)
        risk = model.task.cross_entropy(logits, batch.labels).mean()
        return model.task.cross_entropy(challenged, batch.labels).mean(), state, {"risk": risk}


def among_largest(values: Float[Array, "*rows count"], share: float) -> Bool[Array, "*rows count"]:
    """Whether each value reaches its row's 1 - `share` quantile. The largest always does.

    The quantile is taken by rank, so that rounding cannot exclude a value that lies exactly on it.
    """
    values = jax.lax.stop_gradient(values)
    rank = math.ceil(round((1 - share) * (values.shape[-1] - 1), 6))
    return values >= jnp.sort(values)[..., rank, None]
