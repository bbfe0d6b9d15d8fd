"""The backbones and image sizes that a new run may choose among. `choice` narrows them down."""

import functools
import logging
from dataclasses import dataclass, field
from typing import NamedTuple

from pdg_jax.config import AUTO, IMAGE_SIZE
from pdg_jax.devices.processes import together
from pdg_jax.errors import UserError
from pdg_jax.methods.erm import ERM, Probe
from pdg_jax.models.architecture import Architecture
from pdg_jax.pretrained import default
from pdg_jax.pretrained.sources import needs_download
from pdg_jax.pretrained.weights import Weights
from pdg_jax.runs.experiment import Experiment

log = logging.getLogger(__name__)


class Option(NamedTuple):
    backbone: default.Backbone
    image_size: int

    def __str__(self) -> str:
        return f"{self.backbone.name} at {self.image_size} pixels"

    @property
    def architecture(self) -> Architecture:
        """Near enough to the real one for its cost."""
        return Architecture.named(self.backbone.size, self.image_size, self.backbone.patch_size)

    @property
    def products(self) -> int:
        return self.architecture.products


Loaded = tuple[Option, Weights]


@dataclass(frozen=True)
class Shortlist:
    """It is drawn up before the images are prepared, since their size depends on it."""

    # The first that can be had is taken.
    options: list[Option]
    # Whether there is time to tune it, and the method asks for that.
    tuned: bool
    # A probe that may replace it.
    challenger: Option | None = None
    reasons: list[str] = field(default_factory=list)

    @property
    def image_size(self) -> int:
        return (self.challenger or self.options[0]).image_size

    def load(self) -> tuple[Loaded | None, Loaded | None]:
        """The first of the options that can be had, and the challenger if it can. Raises if none can."""
        return self._loaded

    @functools.cached_property
    def _loaded(self) -> tuple[Loaded | None, Loaded | None]:
        failures: list[UserError] = []

        def first_at_hand(options: list[Option]) -> Loaded | None:
            for option in options:
                try:
                    return option, _load(option)
                except UserError as error:
                    failures.append(error)
                    self.reasons.append(f"{option} is passed over. {str(error).splitlines()[0]}")
            return None

        found = first_at_hand(self.options), first_at_hand([self.challenger] if self.challenger else [])
        if not any(found):
            raise failures[0]
        return found


def may_probe(experiment: Experiment) -> bool:
    """Whether a probe may stand in for the method: only for plain fine-tuning by the recipe."""
    model, train, method = experiment.settings.model, experiment.settings.train, experiment.method
    recommended = type(method) is ERM and model.tune == "auto" and train.warm_start and train.budget == "auto"
    return recommended or type(method) is Probe


def shortlist(experiment: Experiment) -> Shortlist | None:
    """None if the config leaves nothing to choose. For a timed run, it has every option, from the cheapest."""
    model, train = experiment.settings.model, experiment.settings.train
    # The methods of a sweep share their backbone, and a given number of steps is meant for the device's default.
    free = model.pretrained == default.AUTO_BACKBONE and train.budget == "auto" and train.steps == train.epochs == AUTO
    named = default.chosen_backbone(model.pretrained)
    options = [each for backbone in (default.SMALL, default.LARGE) for each in _options(backbone, model.image_size)]
    options = [each for each in options if free or each.backbone.name == named]
    if not options or not (free or train.is_timed):
        return None
    challengers = _options(default.FOR_PROBING, model.image_size) if free and may_probe(experiment) else []
    if not train.is_timed:
        full_size = [each for each in options if model.image_size != AUTO or each.image_size == IMAGE_SIZE]
        options = sorted(full_size, key=lambda each: each.backbone.name != named)
    return Shortlist(options, experiment.method.takes_steps, next(iter(challengers), None))


def _options(backbone: default.Backbone, image_size: int) -> list[Option]:
    """A size that was given rules out a backbone whose patches do not divide it, or that is poor at it."""
    if image_size == AUTO:
        return [Option(backbone, size) for size in backbone.image_sizes]
    suits = image_size in backbone.image_sizes if backbone == default.FOR_PROBING else True
    return [Option(backbone, image_size)] if suits and image_size % backbone.patch_size == 0 else []


def _load(option: Option) -> Weights:
    name = option.backbone.name
    with together():
        if needs_download(name):
            size = f"{option.backbone.megabytes} MB, Apache 2.0"
            log.info("Downloading %s from Hugging Face (%s). To avoid that, name one in model.pretrained.", name, size)
        return Weights.load(name).resized(option.image_size)
