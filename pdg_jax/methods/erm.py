"""Empirical risk minimisation: plain fine-tuning."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from jax import Array

from pdg_jax.methods.base import Batch, Method, Outcome, State, forward
from pdg_jax.models.classifier import Classifier


@dataclass(frozen=True)
class ERM(Method):
    """Cross-entropy. Balanced sampling weights the domains equally; pooled sampling is the fair control for PLDG."""

    sliceable: ClassVar[bool] = True
    multilabel: ClassVar[bool] = True
    sampling: Literal["balanced", "pooled"] = "balanced"

    @property
    def pooled(self) -> bool:
        return self.sampling == "pooled"

    def loss(self, model: Classifier, state: State, batch: Batch, step: Array, key: Array) -> Outcome:
        _, logits = forward(model, batch)
        return model.task.cross_entropy(logits, batch.labels).mean(), state, {}


@dataclass(frozen=True)
class Probe(ERM):
    """Logistic regression on the frozen backbone's features: the warm start of `train.warm_start`, and nothing more."""

    takes_steps: ClassVar[bool] = False

    def group(self, parameter: str) -> str:
        return "frozen"
