"""Reading `model.pretrained`, which may be a backbone's weights, or a run or a bundle to continue training."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pdg_jax.config import AUTO, IMAGE_SIZE, ModelConfig, Settings
from pdg_jax.data.images.formats.base import EACH_IMAGE
from pdg_jax.data.manifest import normalise_name
from pdg_jax.data.positive import positive_indices
from pdg_jax.data.readers.inherited import with_task
from pdg_jax.data.readers.sources import open_source
from pdg_jax.errors import require
from pdg_jax.files.arguments import fetched, model_folder
from pdg_jax.files.storage import digest_of, fingerprint
from pdg_jax.inference.predictor import Predictor, check_weights, stored_predictor
from pdg_jax.models.arrays import within
from pdg_jax.pretrained.default import chosen_backbone
from pdg_jax.pretrained.weights import DESCRIPTION, Weights, load_backbone
from pdg_jax.runs.experiment import Experiment
from pdg_jax.runs.run_start import architecture_of, with_recorded_architecture
from pdg_jax.store import run_folder
from pdg_jax.store.opening import is_stored, open_stored
from pdg_jax.store.records import ModelTask
from pdg_jax.store.run import Run
from pdg_jax.store.seen import Seen
from pdg_jax.urls import bucket_url


@dataclass(frozen=True)
class EarlierModel:
    """What a run or a bundle has besides its backbone."""

    predictor: Predictor
    # The head and the method's modules.
    params: dict[str, np.ndarray]
    seen: Seen
    # The domains that it trained on, as far as it names them.
    sources: tuple[str, ...]
    task: ModelTask


class Start(NamedTuple):
    # At the config's image size. From scratch they have no parameters yet.
    weights: Weights
    fingerprint: str
    earlier: EarlierModel | None = None


def load_start(config: ModelConfig, resumed: Run | None = None) -> Start:
    """A run and the bundle that was exported from it have the same fingerprint, which a `resumed` run checks."""
    source, earlier = _local(chosen_backbone(config.pretrained)), None
    size = architecture_of(resumed).image_size if resumed else config.image_size
    if holds_a_model(source):
        weights, earlier = read_model(source)
        names = [earlier.predictor.classes, earlier.predictor.domains]
        digest = fingerprint([weights.fingerprint, digest_of(earlier.params), names])
    else:
        size = IMAGE_SIZE if size == AUTO else size
        weights = load_backbone(dataclasses.replace(config, pretrained=source, image_size=size), bool(resumed))
        digest = weights.fingerprint if source else ""
    if resumed:
        weights = with_recorded_architecture(resumed, weights, digest)
    return Start(weights if size == AUTO else weights.resized(size), digest, earlier)


def earlier_model(config: ModelConfig) -> EarlierModel | None:
    """The run or bundle that `model.pretrained` names, if it names one."""
    source = _local(config.pretrained)
    return read_model(source)[1] if holds_a_model(source) else None


def with_inherited(experiment: Experiment) -> Experiment:
    """Fills in the unset keys about the input and the task: from the model that it continues, or else the defaults."""
    data, model, earlier = experiment.settings.data, experiment.settings.model, earlier_model(experiment.settings.model)
    pixels: dict[str, Any] = earlier.predictor.data_keys() if earlier else {"preprocess": "none"}
    # A model that has no range of its own must not keep these data from getting one.
    pixels = {key: value for key, value in pixels.items() if key != "draft_decoder" and value != EACH_IMAGE}
    data = dataclasses.replace(data, **{key: pixels[key] for key in pixels.keys() & data.left_at_default()})
    if model.image_size == AUTO:
        size = earlier.predictor.architecture.image_size if earlier else IMAGE_SIZE
        model = dataclasses.replace(model, image_size=size)
    settings = dataclasses.replace(experiment.settings, data=data, model=model)
    return dataclasses.replace(experiment, settings=_with_task(settings, earlier) if earlier else settings)


def _with_task(settings: Settings, earlier: EarlierModel) -> Settings:
    """Data that share no class with the earlier model are another task, and take only its way of reading tables."""
    task, classes = earlier.task, earlier.predictor.classes
    data, train = with_task(settings.data, classes, task.data_keys()), settings.train
    labels, known = set(map(normalise_name, open_source(data).manifest().classes)), set(map(normalise_name, classes))
    if labels.isdisjoint(known) or data.multilabel or earlier.predictor.multilabel:
        return dataclasses.replace(settings, data=data)
    grades = ",".join(classes) if earlier.predictor.grades else ""
    keys: dict[str, Any] = {"classes": grades, "group_rule": task.group_rule}
    # Flips that kept the earlier classes may not keep a new one, and a run without augmentation asks for none.
    if task.flips == "none" or (labels <= known and data.augmentation != "none"):
        keys["flips"] = task.flips
    positive = [classes[index] for index in positive_indices(task.positive, classes)] if task.positive else []
    kept = [name for name in positive if grades or normalise_name(name) in labels]
    keys["positive"] = ",".join(kept) if labels - set(map(normalise_name, kept)) else ""
    data = dataclasses.replace(data, **{key: keys[key] for key in keys.keys() & data.left_at_default()})
    if keys["positive"] and _names(data.positive) == _names(keys["positive"]) and not train.sensitivity:
        train = dataclasses.replace(train, sensitivity=task.sensitivity)
    return dataclasses.replace(settings, data=data, train=train)


def _names(listed: str) -> set[str]:
    return set(map(normalise_name, listed.split(",")))


def _local(source: str) -> str:
    url = bucket_url(source)
    return model_folder(fetched(url) if url else source)


def holds_a_model(source: str) -> bool:
    """Whether this is the folder of a run, a sweep or a bundle."""
    folder = Path(model_folder(source)).expanduser()
    return bool(source) and folder.is_dir() and not (folder / DESCRIPTION).exists() and is_stored(folder)


def read_model(source: str) -> tuple[Weights, EarlierModel]:
    """The backbone at the size that it trained at, and the rest."""
    folder = Path(model_folder(source)).expanduser()
    require(not (folder / run_folder.LISTING).exists(), f"{source} is a sweep. Give the folder of one of its runs.")
    stored = open_stored(folder)
    require(
        stored.finished,
        f"{source} has not finished, so its weights may still change. Resume it with the command that began it.",
    )
    require(stored.predictor.members == 1, f"{source} is an ensemble. Give the folder of one of its folds.")
    predictor, (params, _) = stored_predictor(stored), stored.weights()
    # A user's method is not imported, so only the plain classifier's weights are checked.
    check_weights(stored, dataclasses.replace(predictor, method=None) if predictor.has_own_code else predictor, params)
    rest = {name: each for name, each in params.items() if not name.startswith("backbone.")}
    earlier = EarlierModel(predictor, rest, stored.seen(), stored.sources, stored.task)
    return Weights(predictor.architecture, within("backbone", params)), earlier
