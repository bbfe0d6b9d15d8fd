"""A trained model, from a run folder or a bundle."""

import dataclasses
import functools
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pdg_jax.config import RuntimeConfig
from pdg_jax.data.loader import PlainImages
from pdg_jax.data.records import Records
from pdg_jax.devices.hardware import choose_kernels, choose_layout, enable_compilation_cache
from pdg_jax.devices.mesh import Layout
from pdg_jax.devices.passes import Pass
from pdg_jax.errors import require
from pdg_jax.evaluation.calibration import Calibration
from pdg_jax.evaluation.predictor import Predictor
from pdg_jax.files.storage import read_tensors, read_versioned
from pdg_jax.methods.base import Prediction
from pdg_jax.models.classifier import Params
from pdg_jax.runs import run_folder

log = logging.getLogger(__name__)

BUNDLE_KIND, BUNDLE_VERSION = "bundle", 1
BUNDLE, BUNDLE_WEIGHTS = "bundle.json", "model.safetensors"


class Answers(NamedTuple):
    """A row for each image."""

    probabilities: np.ndarray
    # From the nearest training class, once the run has finished.
    distances: np.ndarray | None
    domain_weights: np.ndarray | None


@dataclass(frozen=True)
class Trained:
    predictor: Predictor
    params: dict[str, np.ndarray]
    calibration: Calibration
    step: int
    layout: Layout

    @classmethod
    def open(cls, folder: Path, runtime: RuntimeConfig) -> "Trained":
        if (folder / BUNDLE).exists():
            stored = read_versioned(folder / BUNDLE, BUNDLE_KIND, BUNDLE_VERSION)
            params, step = read_tensors(folder / BUNDLE_WEIGHTS), stored["selected_step"]
        else:
            stored = run_folder.read_record(folder)
            params, step = _selected(folder)
        fitted = folder / run_folder.CALIBRATION
        if not fitted.exists():
            log.warning("%s has not finished. Using its model of step %d, without calibration.", folder, step)
        calibration = Calibration.from_tensors(read_tensors(fitted) if fitted.exists() else {})
        enable_compilation_cache()
        predictor, layout = Predictor.from_json(stored["predictor"]), choose_layout(runtime)
        kernels = choose_kernels(runtime, layout, predictor.architecture)
        return cls(dataclasses.replace(predictor, kernels=kernels), params, calibration, step, layout)

    @functools.cached_property
    def placed(self) -> Params:
        return self.layout.put_state(self.params)

    @functools.cached_property
    def forward(self) -> Pass:
        return Pass(self.predictor, self.predictor.architecture, self.layout)

    def outputs(self, records: Records, rows: np.ndarray) -> Prediction:
        return self.forward.over(self.placed, PlainImages(records, rows))


def answers(outputs: Any, calibration: Calibration) -> Answers:
    require(np.isfinite(outputs.logits).all(), "The model's outputs are not finite. Train again with a lower optim.lr.")
    distances = None if calibration.centres is None else calibration.distances(outputs.features)
    return Answers(calibration.probabilities(outputs.logits), distances, outputs.domain_weights)


def _selected(run: Path) -> tuple[dict[str, np.ndarray], int]:
    from pdg_jax.runs.checkpoint import Checkpoints

    require((run / "checkpoints").is_dir(), f"{run} has no checkpoint yet.")
    checkpoints = Checkpoints(run)
    return checkpoints.arrays("selected"), checkpoints.progress()["selected_step"]
