"""IRM, Fishr and MLDG: methods that make the domains' gradients agree."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Int

from pdg_jax.config import AUTO, at_least, auto_or_at_least
from pdg_jax.errors import require
from pdg_jax.methods.base import Batch, Method, Outcome, State, by_domain, domain_risks, forward, without_offsets
from pdg_jax.methods.mixing import draw_ring
from pdg_jax.models.arrays import Binder, Params, arrays_of, parameters, variables
from pdg_jax.models.classifier import Classifier, Logits, Task


def _residuals(logits: Logits, labels: Int[Array, " batch"]) -> Logits:
    """The gradient of each row's cross-entropy with respect to its logits."""
    return jax.nn.softmax(logits) - jax.nn.one_hot(labels, logits.shape[1])


@dataclass(frozen=True)
class IRM(Method):
    """Loss = mean_k R_k + rho * mean_k g_even * g_odd, where g = d CE(s * logits) / ds at s = 1 on half the rows.

    rho is 1, not 0, before `switch_step`, and `penalty` from then on. The product can be negative.
    """

    min_rows: ClassVar[int] = 2
    penalty: float = at_least(0, 0.1)
    switch_step: int = at_least(0, 500)

    def resets_optimizer(self, task: Task, step: Array) -> Array:
        return step == self.switch_step

    def loss(self, model: Classifier, state: State, batch: Batch, step: Array, key: Array) -> Outcome:
        _, logits = forward(model, batch)
        risk = domain_risks(logits, batch, model.task).mean()
        gradients = by_domain((_residuals(logits, batch.labels) * without_offsets(logits, batch)).sum(1), model.task)
        penalty = (gradients[:, ::2].mean(1) * gradients[:, 1::2].mean(1)).mean()
        weight = jnp.where(step < self.switch_step, 1.0, self.penalty)
        return risk + weight * penalty, state, {"risk": risk, "penalty": penalty}


@dataclass(frozen=True)
class Fishr(Method):
    """Loss = CE + rho * the variance over domains of each domain's running variance of per-image head gradients.

    rho is 0 before `start_step`, by default 30% of the run. Dividing by 1 - ema is a constant scale, not debiasing.
    """

    min_domains: ClassVar[int] = 2
    min_rows: ClassVar[int] = 2
    penalty: float = at_least(0, 1000.0)
    start_step: int = auto_or_at_least(0, AUTO)
    ema: float = at_least(0, 0.95)

    def __post_init__(self) -> None:
        require(self.ema < 1, "method.ema must be below 1.")

    def _start(self, task: Task) -> int:
        return 3 * task.steps // 10 if self.start_step == AUTO else self.start_step

    def initial_state(self, task: Task) -> State:
        return {"variances": jnp.zeros((task.domains, task.classes, task.width + 1))}

    def resets_optimizer(self, task: Task, step: Array) -> Array:
        return step == self._start(task)

    def loss(self, model: Classifier, state: State, batch: Batch, step: Array, key: Array) -> Outcome:
        features, logits = forward(model, batch)
        residuals = by_domain(_residuals(logits, batch.labels), model.task)
        inputs = by_domain(jnp.pad(features, ((0, 0), (0, 1)), constant_values=1), model.task)

        def mean_outer(left: Array, right: Array) -> Array:
            return jnp.einsum("krc,krd->kcd", left, right, precision="highest") / left.shape[1]

        variances = mean_outer(residuals**2, inputs**2) - mean_outer(residuals, inputs) ** 2
        running = self.ema * state["variances"] + (1 - self.ema) * variances
        penalty = (running / (1 - self.ema)).var(0).mean()
        risk = model.task.cross_entropy(logits, batch.labels).mean()
        weight = jnp.where(step < self._start(model.task), 0.0, self.penalty)
        return risk + weight * penalty, {"variances": running}, {"risk": risk, "penalty": penalty}


@dataclass(frozen=True)
class MLDG(Method):
    """For each pair (k, k') of a random ring: g = grad R_k, and g' = grad R_k' at theta - lr * g / (|g| + 1e-8).

    The optimiser receives the mean of g + beta * g' (first-order MLDG). The inner step is Adam's first.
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
