"""The whole model, and its parameters as one flat dictionary."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from pdg_jax.models.layers import Dense, dropout
from pdg_jax.models.vit import Features, ViT

# Dotted names, such as "backbone.blocks.0.query.kernel". Stored files use them too, so they outlive Flax's own trees.
Params = dict[str, Any]
Logits = Float[Array, "batch classes"]


@dataclass(frozen=True)
class Task:
    """The facts of a run that a method may depend on."""

    classes: int
    domains: int
    width: int
    steps: int = 1
    lr: float = 0.0
    steps_per_epoch: int = 1
    class_weights: tuple[float, ...] = ()
    # The parameters that the optimiser leaves alone.
    frozen: frozenset[str] = frozenset()

    def cross_entropy(self, logits: Logits, labels: Int[Array, " batch"]) -> Float[Array, " batch"]:
        """Each row's loss in nats, times its class's weight if the run has any."""
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses * jnp.asarray(self.class_weights)[labels] if self.class_weights else losses


class Classifier(nnx.Module):
    """A backbone, a linear head, and a method's own modules as further attributes."""

    def __init__(self, backbone: ViT, task: Task, dropout_rate: float, rngs: nnx.Rngs) -> None:
        self.backbone = backbone
        self.head = Dense(task.width, task.classes, rngs)
        self.task = task
        self.dropout_rate = dropout_rate

    def drop(self, features: Features, keys: Array, draw: int = 0) -> Features:
        """The dropout before the head."""
        return dropout(features, self.dropout_rate, keys, draw)

    def __getattr__(self, name: str) -> Any:
        """Tells type checkers that there are further attributes, and a method's author which one is absent."""
        raise AttributeError(f"The model has no {name!r}. A method adds its own modules in `modules`.")


def parameters(module: nnx.Module) -> Params:
    return {_dotted(path): variable.get_value() for path, variable in nnx.to_flat_state(nnx.state(module))}


def binder(module: nnx.Module) -> Callable[[Mapping[str, Any]], Any]:
    """A function from parameters to a copy of `module` that holds them."""
    graph, state = nnx.split(module)
    paths = [path for path, _ in nnx.to_flat_state(state)]
    return lambda params: nnx.merge(graph, nnx.from_flat_state([(path, params[_dotted(path)]) for path in paths]))


def _dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))
