"""MLDG, first order: a step on one domain should help on the next."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from pdg_jax.config import at_least
from pdg_jax.errors import require
from pdg_jax.methods.base import Batch, Method, Outcome, State, by_domain, forward
from pdg_jax.methods.mixing import draw_ring
from pdg_jax.models.arrays import Binder, Params, arrays_of, parameters, variables
from pdg_jax.models.classifier import Classifier


@dataclass(frozen=True)
class MLDG(Method):
    """For each pair (k, k') of a random ring: g = grad R_k, and g' = grad R_k' at theta - lr * g / (|g| + 1e-8).

    The optimiser receives the mean of g + beta * g'. The inner step is Adam's first, so nearly a sign step.
    """

    min_domains: ClassVar[int] = 2
    beta: float = at_least(0, 10.0)

    def loss(self, model: Classifier, state: State, batch: Batch, step: Array, key: Array) -> Outcome:
        require(not arrays_of(model, nnx.BatchStat), "mldg runs copies of the model, so it cannot update a BatchNorm.")
        task, bind, everything = model.task, Binder(model), parameters(model) | variables(model)
        trainable = {name: value for name, value in parameters(model).items() if name not in task.frozen}
        fixed = jax.lax.stop_gradient(trainable)
        parts = jax.tree.map(lambda rows: by_domain(rows, task), batch._replace(features=None))

        @jax.value_and_grad
        def risk(params: Params, domain: Array) -> Array:
            part = jax.tree.map(lambda rows: rows[domain], parts)
            _, logits = forward(bind(jax.lax.stop_gradient(everything) | params, key), part)
            return task.cross_entropy(logits, part.labels).mean()

        def add_pair(total: Params, pair: tuple[Array, Array]) -> tuple[Params, Array]:
            inner, first = risk(fixed, pair[0])
            moved = jax.tree.map(lambda theta, g: theta - task.lr * g / (jnp.abs(g) + 1e-8), fixed, first)
            outer, second = risk(moved, pair[1])
            total = jax.tree.map(lambda t, g, h: t + (g + self.beta * h) / task.domains, total, first, second)
            return total, jnp.stack([inner, outer])

        pairs = (jnp.arange(task.domains), draw_ring(task.domains, key))
        gradient, risks = jax.lax.scan(add_pair, jax.tree.map(jnp.zeros_like, fixed), pairs)
        inner, outer = risks.mean(0)
        # This term is zero, but differentiating it gives the gradient just computed.
        surrogate = sum((gradient[name] * (trainable[name] - fixed[name])).sum() for name in trainable)
        return inner + self.beta * outer + surrogate, state, {"risk": inner, "meta_risk": outer}
