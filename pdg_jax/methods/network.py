"""A method's model on a backbone: how it starts, and how parameters become a module."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx
from jax import Array

from pdg_jax.methods.base import Method
from pdg_jax.models.architecture import Architecture
from pdg_jax.models.classifier import Classifier, Params, Task, binder, parameters
from pdg_jax.models.kernels import FULL_PRECISION, Kernels
from pdg_jax.models.vit import ViT


def rngs_for(key: Array, part: int) -> nnx.Rngs:
    """Each part of a model has its own stream, so that all methods start from the same backbone and head."""
    return nnx.Rngs(jax.random.fold_in(key, part))


@dataclass(frozen=True)
class Network:
    architecture: Architecture
    method: Method
    task: Task
    dropout: float = 0.0
    kernels: Kernels = FULL_PRECISION

    def build(self, key: Array) -> Classifier:
        backbone = ViT(self.architecture, rngs_for(key, 0), self.kernels)
        model = Classifier(backbone, self.task, self.dropout, rngs_for(key, 1))
        for name, module in self.method.modules(self.task, rngs_for(key, 2)).items():
            setattr(model, name, module)
        return model

    @functools.cached_property
    def _skeleton(self) -> Classifier:
        return nnx.eval_shape(lambda: self.build(jax.random.key(0)))

    @functools.cached_property
    def shapes(self) -> Params:
        return parameters(self._skeleton)

    @functools.cached_property
    def bind(self) -> Callable[[Params], Any]:
        """Parameters to the model that holds them. Any that it has no place for are ignored."""
        return binder(self._skeleton)
