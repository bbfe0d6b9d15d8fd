"""GroupDRO, VREx and EQRM: losses on how the risks R_k of the domains k are spread."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.stats import norm
from jaxtyping import Float

from pdg_jax.config import AUTO, at_least, auto_or_at_least
from pdg_jax.errors import require
from pdg_jax.methods.base import Batch, Method, Outcome, State, domain_risks, forward
from pdg_jax.models.classifier import Classifier, Task

# One for each bit of a float32's significand.
BISECTIONS = 24


@dataclass(frozen=True)
class GroupDRO(Method):
    """q_k <- q_k * exp(eta * R_k), normalised; then Loss = sum_k q_k * R_k with the new q held constant."""

    min_domains: ClassVar[int] = 2
    eta: float = at_least(0, 0.01)

    def initial_state(self, task: Task) -> State:
        return {"log_q": jax.nn.log_softmax(jnp.zeros(task.domains))}

    def loss(self, model: Classifier, state: State, batch: Batch, step: Array, key: Array) -> Outcome:
        risks = domain_risks(forward(model, batch)[1], batch, model.task)
        log_q = jax.nn.log_softmax(state["log_q"] + self.eta * jax.lax.stop_gradient(risks))
        return (jnp.exp(log_q) * risks).sum(), {"log_q": log_q}, {"worst_risk": risks.max()}


@dataclass(frozen=True)
class VREx(Method):
    """Loss = mean_k R_k + rho * the population variance of R_k (Krueger and others; arXiv 2003.00688).

    rho is 1, not 0, before `switch_step`, and `penalty` from then on.
    """

    min_domains: ClassVar[int] = 2
    penalty: float = at_least(0, 10.0)
    switch_step: int = at_least(0, 500)

    def resets_optimizer(self, task: Task, step: Array) -> Array:
        return step == self.switch_step

    def loss(self, model: Classifier, state: State, batch: Batch, step: Array, key: Array) -> Outcome:
        risks = domain_risks(forward(model, batch)[1], batch, model.task)
        risk, penalty = risks.mean(), risks.var()
        weight = jnp.where(step < self.switch_step, 1.0, self.penalty)
        return risk + weight * penalty, state, {"risk": risk, "penalty": penalty}


@dataclass(frozen=True)
class EQRM(Method):
    """Loss = mean_k R_k, and from `switch_step` on a quantile of the R_k (Eastwood and others; arXiv 2207.09944).

    The switch is by default half-way. The optimiser is then reset, the backbone's learning rate becomes `late_lr`,
    and the other learning rates are scaled by the same factor.
    """

    min_domains: ClassVar[int] = 2
    quantile: float = at_least(0, 0.75)
    switch_step: int = auto_or_at_least(0, AUTO)
    late_lr: float = at_least(0, 1e-6)

    def __post_init__(self) -> None:
        require(0 < self.quantile < 1, "method.quantile must lie between 0 and 1.")

    def _switch(self, task: Task) -> int:
        return task.steps // 2 if self.switch_step == AUTO else self.switch_step

    def resets_optimizer(self, task: Task, step: Array) -> Array:
        return step == self._switch(task)

    def scales_update(self, task: Task, step: Array) -> Array:
        # A frozen backbone's learning rate is 0, which gives no factor, so the head keeps its own rate.
        late = self.late_lr / task.lr if task.lr else 1.0
        return jnp.where(step < self._switch(task), 1.0, late)

    def loss(self, model: Classifier, state: State, batch: Batch, step: Array, key: Array) -> Outcome:
        risks = domain_risks(forward(model, batch)[1], batch, model.task)
        risk, quantile = risks.mean(), smoothed_quantile(risks, self.quantile)
        return jnp.where(step < self._switch(model.task), risk, quantile), state, {"risk": risk, "quantile": quantile}


def smoothed_quantile(values: Float[Array, " count"], level: float) -> Float[Array, ""]:
    """The quantile of a Gaussian kernel density estimate, whose bandwidth is 1.06 * std * count^-0.2.

    It is found by bisection between the quantiles of the lowest and the highest kernel. As in DomainBed, the gradient
    is that of those two ends, with the result's relative position between them held constant.
    """
    # The 1e-20 is for equal values, where the bandwidth would be 0 and the square root's gradient infinite.
    bandwidth = 1.06 * jnp.sqrt(values.var(ddof=1) + 1e-20) * len(values) ** -0.2
    lowest, span = values.min(), values.max() - values.min()
    offset = bandwidth * norm.ppf(level)

    def halve(done: Array, place: Array) -> Array:
        below = norm.cdf((lowest - values + place * span + offset) / bandwidth).mean() <= level
        return place + jnp.where(below, 0.25, -0.25) * 0.5**done

    place = jax.lax.stop_gradient(jax.lax.fori_loop(0, BISECTIONS, halve, jnp.float32(0.5)))
    return lowest + place * span + offset
