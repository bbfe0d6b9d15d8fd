"""Reading `model.pretrained`, which may be a backbone's weights, or a run or a bundle to go on from."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pdg_jax.config import ModelConfig
from pdg_jax.errors import bucket_url, require
from pdg_jax.evaluation.predictor import Predictor
from pdg_jax.evaluation.seen import stored_seen
from pdg_jax.evaluation.trained import is_bundle, read_weights
from pdg_jax.files.arguments import fetched
from pdg_jax.files.paths import json_with
from pdg_jax.files.storage import digest_of, fingerprint
from pdg_jax.models.architecture import AnyArchitecture
from pdg_jax.models.arrays import within
from pdg_jax.pretrained.default import chosen_backbone
from pdg_jax.pretrained.weights import DESCRIPTION, Weights, load_backbone
from pdg_jax.runs import run_folder


@dataclass(frozen=True)
class EarlierModel:
    """What a run or a bundle has besides its backbone."""

    predictor: Predictor
    # The head and the method's modules.
    params: dict[str, np.ndarray]
    # As in `seen.safetensors`. Empty for a bundle, and for a run that lacks that file.
    seen: dict[str, np.ndarray]
    # The domains that it trained on, as far as it names them.
    sources: tuple[str, ...]


class Start(NamedTuple):
    # At the config's image size. From scratch they have no parameters yet.
    weights: Weights
    fingerprint: str
    earlier: EarlierModel | None = None


def load_start(config: ModelConfig, begun_as: AnyArchitecture | None = None) -> Start:
    """A run and the bundle that was exported from it have the same fingerprint. See `load_backbone` for `begun_as`."""
    config = dataclasses.replace(config, pretrained=chosen_backbone(config.pretrained))
    if url := bucket_url(config.pretrained):
        config = dataclasses.replace(config, pretrained=str(fetched(url)))
    if not holds_a_model(config.pretrained):
        return Start(*load_backbone(config, begun_as))
    weights, earlier = read_model(config.pretrained)
    names = [earlier.predictor.classes, earlier.predictor.domains]
    digest = fingerprint([weights.fingerprint, digest_of(earlier.params), names])
    return Start(weights.resized(config.image_size), digest, earlier)


def holds_a_model(source: str) -> bool:
    """Whether this is the folder of a run, a sweep or a bundle. A hub model's has a config.json too."""
    folder = Path(source).expanduser()
    if not source or not folder.is_dir() or (folder / DESCRIPTION).exists():
        return False
    record = folder / run_folder.RECORD
    begun = record.is_file() and json_with("format", "format_version", "predictor")(record)
    return begun or is_bundle(folder) or any((folder / each).exists() for each in (run_folder.SEEN, run_folder.LISTING))


def read_model(source: str) -> tuple[Weights, EarlierModel]:
    """The backbone at the size that it trained at, and the rest."""
    folder = Path(source).expanduser()
    require(not (folder / run_folder.LISTING).exists(), f"{source} is a sweep. Give the folder of one of its runs.")
    record = None if is_bundle(folder) else run_folder.read_record(folder)
    require(
        not record or (folder / run_folder.RESULTS).exists(),
        f"{source} has not finished, so its weights may still change. Resume it with the command that began it.",
    )
    predictor, params = read_weights(folder)
    rest = {name: each for name, each in params.items() if not name.startswith("backbone.")}
    seen, sources = (stored_seen(folder), tuple(record["training_images"])) if record else ({}, predictor.domains)
    return Weights(predictor.architecture, within("backbone", params)), EarlierModel(predictor, rest, seen, sources)
