"""AdamW with a rate and a decay for each group of parameters."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from pdg_jax.config import OptimConfig
from pdg_jax.errors import unknown
from pdg_jax.models.classifier import Params

_ADAM = optax.scale_by_adam(b1=0.9, b2=0.999, eps=1e-8)


@dataclass(frozen=True)
class Optimizer:
    """theta <- theta - schedule(step) * lr * (adam(gradient) + decay * theta), on biases, norms and embeddings too.

    A parameter whose rate is 0 is left out: it has no gradient and no moments. The state is a plain dictionary, so
    that checkpoints do not depend on how Optax nests its own.
    """

    rates: dict[str, tuple[float, float]]
    config: OptimConfig
    steps: int

    @classmethod
    def create(
        cls, config: OptimConfig, names: Iterable[str], group_of: Callable[[str], str], steps: int, depth: int
    ) -> "Optimizer":
        groups = {
            "backbone": (config.lr, config.weight_decay),
            "head": (config.head_lr, config.head_weight_decay),
            "prompts": (config.prompt_lr, config.prompt_weight_decay),
            "adapter": (config.adapter_lr, config.adapter_weight_decay),
            "miro": (10 * config.lr, config.weight_decay),
            "frozen": (0.0, 0.0),
        }
        rates = {}
        for name in names:
            group = group_of(name)
            if group not in groups:
                raise unknown("optimiser group", group, groups)
            lr, decay = groups[group]
            lr *= config.layer_decay ** _layers_above(name, depth) if group == "backbone" else 1
            if lr > 0:
                rates[name] = (lr, decay)
        return cls(rates, config, steps)

    def trainable(self, params: Params) -> Params:
        return {name: params[name] for name in self.rates}

    def initial_state(self, params: Params) -> dict[str, Any]:
        return _ADAM.init(self.trainable(params))._asdict()  # type: ignore[union-attr]

    def schedule(self, step: Array) -> Array | float:
        """Rises linearly, so that the last warm-up step has the full rate; then stays, or falls as a cosine to 0."""
        warmup = self.config.warmup_steps
        factor: Array | float = jnp.minimum((step + 1) / warmup, 1) if warmup else 1.0
        if self.config.schedule == "cosine":
            factor *= (1 + jnp.cos(jnp.pi * jnp.maximum(step - warmup, 0) / max(self.steps - warmup, 1))) / 2
        return factor

    def update(
        self, params: Params, gradients: Params, state: dict[str, Any], step: Array, reset: Array | bool = False
    ) -> tuple[Params, dict[str, Any]]:
        """One step. `reset` first clears the moments and their count."""
        if reset is not False:
            state = jax.tree.map(lambda leaf: jnp.where(reset, 0, leaf), state)
        if self.config.clip_norm:
            shrink = jnp.minimum(self.config.clip_norm / optax.tree.norm(gradients), 1)
            gradients = {name: shrink * gradient for name, gradient in gradients.items()}
        directions: Any
        directions, moments = _ADAM.update(gradients, optax.ScaleByAdamState(**state))
        factor = self.schedule(step)
        moved = {
            name: params[name] - factor * lr * (directions[name] + decay * params[name])
            for name, (lr, decay) in self.rates.items()
        }
        return params | moved, moments._asdict()  # type: ignore[union-attr]


def _layers_above(name: str, depth: int) -> int:
    """0 for the final norm, 1 for the last block, and depth + 1 for the embeddings."""
    block = re.search(r"\.blocks\.(\d+)\.", name)
    return depth - int(block[1]) if block else 0 if name.startswith("backbone.norm.") else depth + 1
