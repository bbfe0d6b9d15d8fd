"""GroupDRO: more weight on the domains that do worst."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from pdg_jax.config import at_least
from pdg_jax.methods.base import Batch, Method, Outcome, State, domain_risks, forward
from pdg_jax.models.classifier import Classifier, Task


@dataclass(frozen=True)
class GroupDRO(Method):
    """q_k <- q_k * exp(eta * R_k), normalised; then Loss = sum_k q_k * R_k with the new q held constant."""

    eta: float = at_least(0, 0.01)

    def initial_state(self, task: Task) -> State:
        return {"log_q": jax.nn.log_softmax(jnp.zeros(task.domains))}

    def loss(self, model: Classifier, state: State, batch: Batch, step: Array, key: Array) -> Outcome:
        risks = domain_risks(forward(model, batch)[1], batch, model.task)
        log_q = jax.nn.log_softmax(state["log_q"] + self.eta * jax.lax.stop_gradient(risks))
        return (jnp.exp(log_q) * risks).sum(), {"log_q": log_q}, {"worst_risk": risks.max()}
