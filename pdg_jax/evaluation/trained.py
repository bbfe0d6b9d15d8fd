"""A trained model, from a run folder or a bundle. Opening it checks that its files are whole."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pdg_jax.config import RuntimeConfig
from pdg_jax.data.loader import PlainImages
from pdg_jax.data.records import Records
from pdg_jax.devices.hardware import choose_kernels, choose_layout, enable_compilation_cache
from pdg_jax.devices.mesh import Layout
from pdg_jax.devices.passes import Pass
from pdg_jax.errors import UserError, brief, listing, require
from pdg_jax.evaluation import bundle
from pdg_jax.evaluation.calibration import Calibration
from pdg_jax.evaluation.predictor import Predictor
from pdg_jax.files.storage import read_tensors
from pdg_jax.methods.base import Prediction
from pdg_jax.models.classifier import Params
from pdg_jax.runs import run_folder

log = logging.getLogger(__name__)


class LostCalibration(UserError):
    """A finished run's calibration is missing or damaged. `assessment.open_model` fits it again."""


@dataclass(frozen=True)
class Trained:
    predictor: Predictor
    params: dict[str, np.ndarray]
    calibration: Calibration
    step: int
    layout: Layout
    # Answers in place of `predictor`, for the bundle of a method whose `predict` is the user's own code.
    graph: Callable[[Params, Any], Any] | None = None

    @classmethod
    def open(cls, folder: Path, runtime: RuntimeConfig, calibration: Calibration | None = None) -> "Trained":
        """A run is opened with `calibration`, if that is given, in place of its own."""
        enable_compilation_cache()
        layout = choose_layout(runtime)
        trained = _from_bundle(folder, layout) if is_bundle(folder) else _from_run(folder, layout, calibration)
        kernels = choose_kernels(runtime, layout, trained.predictor.architecture)
        return dataclasses.replace(trained, predictor=dataclasses.replace(trained.predictor, kernels=kernels))

    def with_group_rule(self, rule: str) -> "Trained":
        return dataclasses.replace(self, predictor=dataclasses.replace(self.predictor, group_rule=rule))

    @functools.cached_property
    def placed(self) -> Params:
        return {} if self.graph else self.layout.put_state(self.params)

    @functools.cached_property
    def forward(self) -> Pass:
        return Pass(self.graph or self.predictor, self.predictor.architecture, self.layout)

    def outputs(self, records: Records, rows: np.ndarray) -> Prediction:
        return self.forward.over(self.placed, PlainImages(records, rows))


def is_bundle(folder: Path) -> bool:
    """Also one that has lost its description, so that the message names that file."""
    lost = (folder / bundle.STABLEHLO).exists() and not (folder / run_folder.RECORD).exists()
    return lost or (folder / bundle.DESCRIPTION).exists()


def _from_bundle(folder: Path, layout: Layout) -> Trained:
    stored, described_in = bundle.read_description(folder), folder / bundle.DESCRIPTION
    predictor = dataclasses.replace(_predictor(stored, described_in, bundle.CURE), may_import=False)
    unedited = stored.get("predictor_digest") in (None, run_folder.predictor_digest(stored["predictor"]))
    require(unedited, f'The "predictor" of {described_in} was edited. {bundle.CURE}')
    weights = bundle.whole_file(folder, bundle.WEIGHTS, stored)
    params = read_tensors(weights)
    calibration = Calibration.read(bundle.whole_file(folder, run_folder.CALIBRATION, stored), len(predictor.classes))
    bundle.warn_of_edits(folder, stored, predictor.summary() | calibration.fitted_numbers())
    if predictor.has_own_code:
        log.info("The bundle's method is not one of pdg_jax's, so its %s answers.", bundle.STABLEHLO)
        graph = bundle.stored_graph(folder, stored, calibration.temperature)
        return Trained(predictor, params, calibration, stored["selected_step"], layout, graph)
    _check_weights(predictor, params, weights, described_in, bundle.CURE)
    return Trained(predictor, params, calibration, stored["selected_step"], layout)


def _from_run(run: Path, layout: Layout, calibration: Calibration | None) -> Trained:
    from pdg_jax.runs.checkpoint import Checkpoints

    predictor = _predictor(run_folder.read_record(run), run / run_folder.RECORD, run_folder.RESTORE)
    finished = (run / run_folder.RESULTS).exists()
    if calibration is None and (finished or (run / run_folder.CALIBRATION).exists()):
        calibration = _run_calibration(run, predictor, finished)
    require(
        (run / "checkpoints").is_dir(),
        f"{run / 'checkpoints'} is missing. {run_folder.RESTORE}" if finished else f"{run} has no checkpoint yet.",
    )
    checkpoints = Checkpoints(run)
    params, step = checkpoints.arrays("selected"), checkpoints.progress()["selected_step"]
    if calibration is None:
        log.warning("%s has not finished. Using its model of step %d, without calibration.", run, step)
    if predictor.method:
        run_folder.announce_import(run, predictor.method["name"])
    _check_weights(predictor, params, checkpoints.folder, run / run_folder.RECORD, run_folder.RESTORE)
    return Trained(predictor, params, calibration or Calibration(), step, layout)


def _run_calibration(run: Path, predictor: Predictor, finished: bool) -> Calibration:
    file = run / run_folder.CALIBRATION
    if not finished:
        return Calibration.read(file, len(predictor.classes))
    reported = run_folder.read_results(run)["calibration"]
    try:
        calibration = Calibration.read(run_folder.whole_file(run, run_folder.CALIBRATION), len(predictor.classes))
    except UserError as error:
        raise LostCalibration(f"{file} is missing or damaged.") from error
    # Runs without digests have only this check.
    if any(reported.get(name) != value for name, value in calibration.fitted_numbers().items()):
        raise LostCalibration(f"{file} disagrees with {run_folder.RESULTS}.")
    return calibration


def _predictor(stored: dict[str, Any], file: Path, cure: str) -> Predictor:
    try:
        return Predictor.from_json(stored["predictor"])
    except (KeyError, TypeError, ValueError, UserError) as error:
        raise UserError(f'The "predictor" of {file} is damaged or was edited ({brief(error)}). {cure}') from error


def _check_weights(predictor: Predictor, params: dict[str, np.ndarray], weights: Path, file: Path, cure: str) -> None:
    """Catches what a digest would, as far as can be done for the files that have none."""
    shapes = predictor.network.shapes
    unfit = [name for name, each in shapes.items() if name not in params or params[name].shape != each.shape]
    require(not unfit, f"{file} does not describe the weights in {weights}: see {listing(unfit, 3)}. {cure}")
    broken = [name for name, each in params.items() if not np.isfinite(each).all()]
    require(not broken, f"{weights} is damaged: there are values that are not finite in {listing(broken, 3)}. {cure}")
