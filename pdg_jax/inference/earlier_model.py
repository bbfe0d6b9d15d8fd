"""Reading `model.pretrained`, which may be a backbone's weights, or a run or a bundle to go on from."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pdg_jax.config import AUTO, IMAGE_SIZE, DataConfig, ModelConfig
from pdg_jax.data.images.decoding import EACH_IMAGE
from pdg_jax.data.manifest import folded
from pdg_jax.data.positive import positive_indices
from pdg_jax.data.readers.inherited import with_task
from pdg_jax.data.readers.sources import read_manifest
from pdg_jax.errors import bucket_url, require
from pdg_jax.files.arguments import fetched, model_folder
from pdg_jax.files.paths import json_with
from pdg_jax.files.storage import digest_of, fingerprint
from pdg_jax.inference.predictor import Predictor
from pdg_jax.inference.trained import is_bundle, read_weights
from pdg_jax.models.architecture import AnyArchitecture
from pdg_jax.models.arrays import within
from pdg_jax.pretrained.default import chosen_backbone
from pdg_jax.pretrained.weights import DESCRIPTION, Weights, load_backbone
from pdg_jax.runs.experiment import Experiment
from pdg_jax.store import run_folder
from pdg_jax.store.seen import Seen
from pdg_jax.store.task import stored_task


@dataclass(frozen=True)
class EarlierModel:
    """What a run or a bundle has besides its backbone."""

    predictor: Predictor
    # The head and the method's modules.
    params: dict[str, np.ndarray]
    seen: Seen
    # The domains that it trained on, as far as it names them.
    sources: tuple[str, ...]
    # As `stored_task` gives it.
    task: dict[str, Any]


class Start(NamedTuple):
    # At the config's image size. From scratch they have no parameters yet.
    weights: Weights
    fingerprint: str
    earlier: EarlierModel | None = None


def load_start(config: ModelConfig, begun_as: AnyArchitecture | None = None) -> Start:
    """A run and the bundle that was exported from it have the same fingerprint. See `load_backbone` for `begun_as`."""
    config = dataclasses.replace(config, pretrained=_local(chosen_backbone(config.pretrained)))
    if not holds_a_model(config.pretrained):
        size = IMAGE_SIZE if config.image_size == AUTO else config.image_size
        return Start(*load_backbone(dataclasses.replace(config, image_size=size), begun_as))
    weights, earlier = read_model(config.pretrained)
    names = [earlier.predictor.classes, earlier.predictor.domains]
    digest = fingerprint([weights.fingerprint, digest_of(earlier.params), names])
    return Start(weights if config.image_size == AUTO else weights.resized(config.image_size), digest, earlier)


def earlier_model(config: ModelConfig) -> EarlierModel | None:
    """The run or bundle that `model.pretrained` names, if it names one."""
    source = _local(config.pretrained)
    return read_model(source)[1] if holds_a_model(source) else None


def with_inherited(experiment: Experiment) -> Experiment:
    """Fills in the keys about the input and the task that the config leaves open: from the model that it continues, or
    else with their usual values."""
    data, model, earlier = experiment.settings.data, experiment.settings.model, earlier_model(experiment.settings.model)
    pixels: dict[str, Any] = earlier.predictor.data_keys() if earlier else {"preprocess": "none"}
    # A model that has no range of its own must not keep these data from getting one.
    pixels = {key: value for key, value in pixels.items() if key != "draft_decoder" and value != EACH_IMAGE}
    data = dataclasses.replace(data, **{key: pixels[key] for key in pixels.keys() & _left_open(data)})
    if model.image_size == AUTO:
        model = dataclasses.replace(
            model, image_size=earlier.predictor.architecture.image_size if earlier else IMAGE_SIZE
        )
    settings = dataclasses.replace(
        experiment.settings, data=_with_task(data, earlier) if earlier else data, model=model
    )
    return dataclasses.replace(experiment, settings=settings)


def _left_open(data: DataConfig) -> set[str]:
    return {key for key, default in vars(DataConfig()).items() if getattr(data, key) == default}


def _with_task(data: DataConfig, earlier: EarlierModel) -> DataConfig:
    """Data that share no class with the earlier model are another task, and take only its way of reading tables."""
    task, classes = earlier.task, earlier.predictor.classes
    data = with_task(data, classes, task)
    labels = set(map(folded, read_manifest(data).classes))
    if labels.isdisjoint(map(folded, classes)):
        return data
    keys: dict[str, Any] = {
        "classes": ",".join(classes) if earlier.predictor.grades else "",
        "group_rule": task.get("group_rule", "auto"),
    }
    if task.get("positive"):
        positive = [classes[index] for index in positive_indices(task["positive"], classes)]
        kept = [name for name in positive if keys["classes"] or folded(name) in labels]
        keys["positive"] = ",".join(kept) if labels - set(map(folded, kept)) else ""
    return dataclasses.replace(data, **{key: keys[key] for key in keys.keys() & _left_open(data)})


def _local(source: str) -> str:
    url = bucket_url(source)
    return model_folder(fetched(url) if url else source)


def holds_a_model(source: str) -> bool:
    """Whether this is the folder of a run, a sweep or a bundle. A hub model's has a config.json too."""
    folder = Path(model_folder(source)).expanduser()
    if not source or not folder.is_dir() or (folder / DESCRIPTION).exists():
        return False
    record = folder / run_folder.RECORD
    begun = record.is_file() and json_with("format", "format_version", "predictor")(record)
    return begun or is_bundle(folder) or any((folder / each).exists() for each in (run_folder.SEEN, run_folder.LISTING))


def read_model(source: str) -> tuple[Weights, EarlierModel]:
    """The backbone at the size that it trained at, and the rest."""
    folder = Path(model_folder(source)).expanduser()
    require(not (folder / run_folder.LISTING).exists(), f"{source} is a sweep. Give the folder of one of its runs.")
    record = None if is_bundle(folder) else run_folder.read_record(folder)
    require(
        not record or (folder / run_folder.RESULTS).exists(),
        f"{source} has not finished, so its weights may still change. Resume it with the command that began it.",
    )
    predictor, params = read_weights(folder)
    rest = {name: each for name, each in params.items() if not name.startswith("backbone.")}
    sources = tuple(record["training_images"]) if record else predictor.domains
    earlier = EarlierModel(predictor, rest, Seen.read(folder), sources, stored_task(folder))
    return Weights(predictor.architecture, within("backbone", params)), earlier
