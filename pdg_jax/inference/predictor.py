"""The finished model as a function of its parameters and an image's bytes."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from jax import Array
from jaxtyping import Float, UInt8

from pdg_jax.config import AUTO, DataConfig, parse_section
from pdg_jax.data.images.formats.base import EACH_IMAGE, Recipe
from pdg_jax.data.images.recipes import recipe_of
from pdg_jax.errors import UserError, brief, listing, require
from pdg_jax.labels import LabelSpace
from pdg_jax.methods import METHODS
from pdg_jax.methods.base import Method, Prediction
from pdg_jax.methods.model import ModelSpec
from pdg_jax.methods.prompts.site import SitePrompt
from pdg_jax.models.architecture import AnyArchitecture, architecture_from_json
from pdg_jax.models.arrays import Params, within
from pdg_jax.models.classifier import Task
from pdg_jax.models.kernels import FULL_PRECISION, Kernels
from pdg_jax.runs.experiment import Experiment, parse_method
from pdg_jax.store.records import PredictorRecord, space_of
from pdg_jax.store.run import Run
from pdg_jax.store.stored import Stored

Bytes = UInt8[Array, "batch height width 3"]

NO_IMPORTS = "This bundle's method has its own `predict`, and a bundle's code is never imported."
# The axes that each further view reverses.
VIEWS: dict[str, list[tuple[int, ...]]] = {"none": [], "horizontal": [(2,)], "both": [(2,), (1,), (1, 2)]}


@dataclass(frozen=True, eq=False)
class Predictor:
    """A `PredictorRecord` that can be called. Only `kernels` and `may_import` are not stored."""

    architecture: AnyArchitecture
    # None is the plain classifier, which most methods produce.
    method: dict[str, Any] | None
    classes: tuple[str, ...]
    # What the prompts stand for: source domains or clusters.
    domains: tuple[str, ...]
    flips: str
    preprocess: str
    kernels: Kernels = FULL_PRECISION
    # Whether `data.classes` gave the classes, as grades from the lowest.
    grades: bool = False
    # How a group's images are pooled into one prediction: "mean", "worst" or "none".
    group_rule: str = "mean"
    # Whether a user's Dropout and BatchNorm predict in evaluation mode, which needs BatchNorm's statistics.
    evaluation_mode: bool = False
    # As the `data` keys of these names. `recipe` has them for the decoder.
    grey_range: str = EACH_IMAGE
    frame: int = AUTO
    draft_decoder: bool = True
    multilabel: bool = False
    # An ensemble's models. Member k's parameters begin with `members.k.`, and one head reads all their features.
    members: int = 1
    # False for a bundle, which may come from anyone.
    may_import: bool = True

    @classmethod
    def create(
        cls, experiment: Experiment, architecture: AnyArchitecture, classes: tuple[str, ...], domains: tuple[str, ...]
    ) -> "Predictor":
        finished, settings = experiment.method.finished(), experiment.settings
        method = None if type(finished) is Method else {"name": experiment.method_name, **dataclasses.asdict(finished)}
        data, recipe = settings.data, recipe_of(settings.data)
        predictor = cls(
            *(architecture, method, classes, domains, settings.model.test_flips, recipe.preprocess),
            grades=bool(data.classes),
            multilabel=data.multilabel,
            group_rule=data.group_rule,
            grey_range=recipe.grey_range,
            # A frame that is pinned with the decoder is not the user's choice, so new images do not inherit it.
            frame=AUTO if recipe.draft_decoder and data.frame == 0 else data.frame,
            draft_decoder=recipe.draft_decoder,
        )
        return dataclasses.replace(predictor, evaluation_mode=predictor.has_own_code)

    def data_keys(self) -> dict[str, Any]:
        """The fields of a `DataConfig` with which `Collection.of` gives the pixels that this model takes."""
        return {name: getattr(self, name) for name in ("preprocess", "grey_range", "frame", "draft_decoder")}

    def with_decoding(self, config: DataConfig) -> "Predictor":
        """With the `data.frame` and `data.grey_range` that were given for new images. "auto" keeps the model's."""
        grey_range = self.grey_range if config.grey_range == "auto" else recipe_of(config).grey_range
        frame = self.frame if config.frame == AUTO else config.frame
        return dataclasses.replace(self, grey_range=grey_range, frame=frame)

    @functools.cached_property
    def recipe(self) -> Recipe:
        return recipe_of(DataConfig(**self.data_keys()))

    @property
    def space(self) -> LabelSpace:
        return space_of(self)

    @property
    def feature_width(self) -> int:
        return self.members * self.architecture.feature_width

    @property
    def has_own_code(self) -> bool:
        """Whether `predict` is that of a user's method."""
        return self.method is not None and self.method["name"] not in (*METHODS, SitePrompt.NAME)

    def __eq__(self, other: object) -> bool:
        """Equal predictors share a compiled function. A user's code may have been edited, so it equals only itself."""
        return self is other or (isinstance(other, Predictor) and not self.has_own_code and self._key == other._key)

    def __hash__(self) -> int:
        return hash(self._key)

    @functools.cached_property
    def _key(self) -> str:
        return json.dumps(dataclasses.asdict(self), sort_keys=True)

    def summary(self) -> dict[str, Any]:
        """What a program that serves the exported graphs needs to know."""
        return {
            "classes": list(self.classes),
            "domains": list(self.domains),
            "image_size": self.architecture.image_size,
            "preprocess": str(self.recipe),
            "group_rule": self.group_rule,
            "multilabel": self.multilabel,
        }

    def record(self) -> PredictorRecord:
        # msgspec leaves a default out of the file only if it is that very object, so equal values are not passed.
        defaults = {each.name: each.default for each in msgspec.structs.fields(PredictorRecord)}
        fields = {name: getattr(self, name) for name, default in defaults.items() if getattr(self, name) != default}
        fields["architecture"] = self.architecture.to_json()
        return PredictorRecord(**fields)

    @classmethod
    def from_record(cls, record: PredictorRecord) -> "Predictor":
        require(record.flips in VIEWS, f"flips is {record.flips!r}")
        require(record.method is None or isinstance(record.method["name"], str), "the method has no name")
        fields = msgspec.structs.asdict(record)
        fields["architecture"] = architecture_from_json(record.architecture)
        return cls(**fields)

    @functools.cached_property
    def spec(self) -> ModelSpec:
        advice = "For the Flax module, open the run that it was exported from."
        require(self.may_import or not self.has_own_code, f"{NO_IMPORTS} {advice}")
        task = Task(len(self.classes), len(self.domains), self.architecture.feature_width)
        method = _stored_method(self.method) if self.method else Method()
        return ModelSpec(self.architecture, method, task, kernels=self.kernels, evaluating=self.evaluation_mode)

    @property
    def shapes(self) -> Params:
        """Those of the parameters that it takes."""
        own, count = self.spec.shapes, self.members
        return own if count == 1 else jax.eval_shape(join_members, [own] * count)

    def views(self, images: Bytes) -> Float[Array, "batch views height width 3"]:
        """Each image and its flips, standardised."""
        pixels = self.architecture.from_bytes(images)
        return jnp.stack([pixels, *(jnp.flip(pixels, axes) for axes in VIEWS[self.flips])], 1)

    def __call__(self, params: Params, images: Bytes) -> Prediction:
        """The mean over the image and its flips."""
        views = self.views(images)
        # As one batch, with each image's views together, so that the model is compiled once.
        outputs = self.predict(params, views.reshape(-1, *views.shape[2:]))
        return jax.tree.map(lambda rows: rows.reshape(-1, views.shape[1], *rows.shape[1:]).mean(1), outputs)

    def predict(self, params: Params, images: Array) -> Prediction:
        """For standardised images, without flips. An ensemble gives its members' mean logits."""
        if self.members == 1:
            return self.spec.method.predict(self.spec.bind(params), images)
        width, each = self.architecture.feature_width, []
        for index in range(self.members):
            kernel = self.members * params["head.kernel"][index * width : (index + 1) * width]
            own = within(f"members.{index}", params) | {"head.kernel": kernel, "head.bias": params["head.bias"]}
            each.append(self.spec.method.predict(self.spec.bind(own), images))
        logits = sum(one.logits for one in each) / self.members
        return Prediction(jnp.asarray(logits), jnp.concatenate([one.features for one in each], 1))


def join_members(members: Sequence[Params]) -> Params:
    """The parameters of the ensemble of these models."""
    head = {
        "head.kernel": jnp.concatenate([each["head.kernel"] for each in members]) / len(members),
        "head.bias": jnp.stack([each["head.bias"] for each in members]).mean(0),
    }
    return head | {
        f"members.{index}.{name}": value
        for index, own in enumerate(members)
        for name, value in own.items()
        if name not in head
    }


def _stored_method(section: dict[str, Any]) -> Method:
    if section["name"] != SitePrompt.NAME:
        return parse_method(section)
    return parse_section(SitePrompt, {name: value for name, value in section.items() if name != "name"}, "method.")


def stored_predictor(stored: Stored) -> Predictor:
    record, file = stored.predictor, stored.folder / stored.record_name
    try:
        return dataclasses.replace(Predictor.from_record(record), may_import=isinstance(stored, Run))
    except (KeyError, TypeError, ValueError, UserError) as error:
        message = f'The "predictor" of {file} is damaged or was edited ({brief(error)}). {stored.advice}'
        raise UserError(message) from error


def check_weights(stored: Stored, predictor: Predictor, params: dict[str, np.ndarray]) -> None:
    """Checks shapes and values, since not every stored file has a digest."""
    file, weights, advice = stored.folder / stored.record_name, stored.folder / stored.weights_name, stored.advice
    shapes = predictor.shapes
    wrong = [name for name, each in shapes.items() if name not in params or params[name].shape != each.shape]
    require(not wrong, f"{file} does not describe the weights in {weights}: see {listing(wrong, 3)}. {advice}")
    broken = [name for name, each in params.items() if not np.isfinite(each).all()]
    require(not broken, f"{weights} is damaged: there are values that are not finite in {listing(broken, 3)}. {advice}")
