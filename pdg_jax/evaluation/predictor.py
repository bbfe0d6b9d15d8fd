"""The finished model as a function of its parameters and an image's bytes."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import UInt8

from pdg_jax.methods.base import Method, Prediction
from pdg_jax.methods.network import Network
from pdg_jax.models.architecture import Architecture
from pdg_jax.models.classifier import Params, Task
from pdg_jax.models.kernels import FULL_PRECISION, Kernels
from pdg_jax.runs.experiment import Experiment, parse_method

Bytes = UInt8[Array, "batch height width 3"]

# The axes that each further view reverses.
VIEWS: dict[str, list[tuple[int, ...]]] = {"none": [], "horizontal": [(2,)], "both": [(2,), (1,), (1, 2)]}


@dataclass(frozen=True, eq=False)
class Predictor:
    """All but `kernels` is stored, in run folders and in bundles."""

    architecture: Architecture
    # None is the plain classifier, which most methods leave behind.
    method: dict[str, Any] | None
    classes: tuple[str, ...]
    # What the prompts stand for: source domains or clusters.
    domains: tuple[str, ...]
    flips: str
    preprocess: str
    kernels: Kernels = FULL_PRECISION

    @classmethod
    def create(
        cls, experiment: Experiment, architecture: Architecture, classes: tuple[str, ...], domains: tuple[str, ...]
    ) -> "Predictor":
        finished, settings = experiment.method.for_prediction(), experiment.settings
        method = None if type(finished) is Method else {"name": experiment.method_name, **dataclasses.asdict(finished)}
        return cls(architecture, method, classes, domains, settings.model.test_flips, settings.data.preprocess)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in dataclasses.asdict(self).items() if name != "kernels"}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Predictor":
        names: dict[str, Any] = {name: tuple(stored[name]) for name in ("classes", "domains")}
        names["architecture"] = Architecture.from_json(stored["architecture"])
        return cls(**stored | names)

    @functools.cached_property
    def network(self) -> Network:
        task = Task(len(self.classes), len(self.domains), self.architecture.width)
        method = Method() if self.method is None else parse_method(self.method)
        return Network(self.architecture, method, task, kernels=self.kernels)

    def __call__(self, params: Params, images: Bytes) -> Prediction:
        """The mean over the image and its flips."""
        model, pixels = self.network.bind(params), self.architecture.from_bytes(images)
        views = [pixels, *(jnp.flip(pixels, axes) for axes in VIEWS[self.flips])]
        # As one batch, with each image's views together, so that the model is compiled once.
        outputs = self.network.method.predict(model, jnp.stack(views, 1).reshape(-1, *pixels.shape[1:]))
        return jax.tree.map(lambda rows: rows.reshape(-1, len(views), *rows.shape[1:]).mean(1), outputs)
