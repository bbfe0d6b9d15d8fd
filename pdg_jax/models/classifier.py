"""A backbone with a linear head, and the task that it is trained for."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from pdg_jax.models.backbone import Features
from pdg_jax.models.layers import Dense, dropout

Logits = Float[Array, "batch classes"]


@dataclass(frozen=True)
class Task:
    """The properties of a run that a method may depend on."""

    classes: int
    domains: int
    width: int
    steps: int = 1
    lr: float = 0.0
    steps_per_epoch: int = 1
    class_weights: tuple[float, ...] = ()
    # The parameters that the optimiser does not update.
    frozen: frozenset[str] = frozenset()
    # The width of the backbone's tokens, and so of a prompt. None means `width`, the width of the features.
    token_width: int | None = None
    # Where an image has several labels, each 1, 0 or -1 for unknown: how many are known in a mean training image.
    known_labels: float = 0.0

    def cross_entropy(self, logits: Logits, labels: Int[Array, " batch"]) -> Float[Array, " batch"]:
        """Each row's loss in nats, times its class's weight if the run has any.

        With several labels, the mean of these is the mean over the known cells. Since the divisor is the same for
        every batch, a batch may be sliced.
        """
        if self.known_labels:
            losses = optax.sigmoid_binary_cross_entropy(logits, (labels == 1).astype(logits.dtype))
            losses *= jnp.where(labels == 1, jnp.asarray(self.class_weights), 1) if self.class_weights else 1
            return jnp.where(labels < 0, 0, losses).sum(1) / self.known_labels
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses * jnp.asarray(self.class_weights)[labels] if self.class_weights else losses


class Classifier(nnx.Module):
    """A `Backbone`, a linear head, and a method's own modules as extra attributes."""

    def __init__(self, backbone: Any, task: Task, dropout_rate: float, rngs: nnx.Rngs) -> None:
        self.backbone = backbone
        self.head = Dense(task.width, task.classes, rngs)
        self.task = task
        self.dropout_rate = dropout_rate

    def drop(self, features: Features, keys: Array, draw: int = 0) -> Features:
        """The dropout before the head."""
        return dropout(features, self.dropout_rate, keys, draw)

    def __getattr__(self, name: str) -> Any:
        """Tells type checkers that there are extra attributes, and tells a method's author which one is missing."""
        raise AttributeError(f"The model has no {name!r}. A method adds its own modules in `modules`.")
