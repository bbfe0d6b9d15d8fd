"""Scoring a trained model on a run's own splits. Training ends with this, and `evaluate` repeats it."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pdg_jax.config import DataConfig, RuntimeConfig, parse_section
from pdg_jax.data.dataset import Collection, Dataset
from pdg_jax.data.findings import notes_of
from pdg_jax.data.splits import joined
from pdg_jax.errors import UserError
from pdg_jax.inference.answers import answers
from pdg_jax.inference.results import (
    Scored,
    describe_calibration,
    describe_targets,
    describe_validation,
    notes_on_metric,
    positive_classes,
)
from pdg_jax.inference.trained import LostCalibration, TrainedModel
from pdg_jax.methods.base import Prediction
from pdg_jax.runs.run_data import own_dataset
from pdg_jax.scoring.calibration import Calibration, fit_familiarity
from pdg_jax.scoring.sampling import sample
from pdg_jax.store import run_folder

log = logging.getLogger(__name__)

# What counts as familiar is learnt from this many training images, or this many for each class if that is more.
FAMILIAR_IMAGES, FOR_EACH_CLASS = 400, 20


def open_model(folder: Path, runtime: RuntimeConfig) -> TrainedModel:
    """Opens a run or a bundle. A finished run that has lost its calibration gets it again, if its data are there."""
    try:
        return TrainedModel.open(folder, runtime)
    except LostCalibration as lost:
        record, cure = run_folder.read_record(folder), run_folder.FINISH_AGAIN
        try:
            dataset = own_dataset(folder, record, parse_section(DataConfig, record["data"]))
        except UserError as error:
            raise UserError(
                f"{lost} {run_folder.RESTORE} It can also be fitted again, but only from the run's data.\n{error}"
            ) from error
        log.warning("%s Fitting it again from the run's data, for this command. %s", lost, cure)
        return _recalibrated(
            TrainedModel.open(folder, runtime, Calibration()), run_folder.read_results(folder), dataset
        )


def _recalibrated(trained: TrainedModel, results: dict[str, Any], dataset: Dataset) -> TrainedModel:
    """The numbers that the run reported stay as they are. Only the arrays need the images."""
    reported, outputs = results["calibration"], outputs_on(trained, dataset, dataset.parts.validation)
    familiar = {} if outputs is None else familiarity(trained, dataset, outputs)
    calibration = Calibration(
        reported["temperature"],
        tuple(map(trained.predictor.classes.index, positive_classes(results))),
        reported["threshold"],
        by_expected_grade=reported.get("grade_rule") == "expected",
        **familiar | {"farthest": reported["distance_threshold"]},
    )
    return dataclasses.replace(trained, calibration=calibration)


def familiarity(trained: TrainedModel, dataset: Dataset, validation: Prediction) -> dict[str, Any]:
    """The fields of a `Calibration` that say what is unfamiliar. Too few training images give none."""
    classes = len(trained.predictor.classes)
    rows = sample(dataset.train_rows, max(FAMILIAR_IMAGES, FOR_EACH_CLASS * classes))
    if len(rows) <= classes:
        return {}
    features = np.asarray(trained.outputs(dataset.prepared.records, rows).features)
    return fit_familiarity(features, dataset.labels[rows], np.asarray(validation.features))


def outputs_on(trained: TrainedModel, collection: Collection, parts: Mapping[str, np.ndarray]) -> Prediction | None:
    return trained.outputs(collection.prepared.records, joined(parts)) if parts else None


def scored(
    trained: TrainedModel,
    calibration: Calibration,
    collection: Collection,
    parts: Mapping[str, np.ndarray],
    outputs: Prediction | None,
) -> Scored | None:
    if outputs is None:
        return None
    rows = pd.concat([collection.manifest.rows.iloc[each].assign(domain=name) for name, each in parts.items()])
    return Scored(rows, answers(outputs, calibration), trained.predictor, calibration)


def results_of(
    record: dict[str, Any],
    trained: TrainedModel,
    calibration: Calibration,
    collection: Collection,
    validation: Scored | None,
    targets: Scored | None,
) -> dict[str, Any]:
    metric, predictor = record["train"]["metric"], trained.predictor
    return {
        "method": record["method"]["name"],
        "selected_step": trained.step,
        "metric": metric,
        **describe_validation(validation, metric),
        **describe_targets(targets, metric),
        "calibration": describe_calibration(calibration, predictor),
        "group_rule": predictor.group_rule,
        "skipped_images": len(collection.prepared.faults),
        **_leaks_and_notes(record, collection, notes_on_metric(metric, predictor.classes, predictor.grades)),
    }


def _leaks_and_notes(record: dict[str, Any], collection: Collection, more: list[str]) -> dict[str, Any]:
    """For other data than the run's own, the caller fills these in."""
    if not isinstance(collection, Dataset):
        return {"leaks_removed": 0, "leaks_kept": 0, "notes": [*collection.manifest.notes, *more]}
    parts, earlier = collection.parts, record.get(run_folder.EARLIER_MODEL, {}).get("notes", ())
    notes = [*collection.manifest.notes, *record.get("notes", notes_of(parts.findings)), *more, *earlier]
    return {"leaks_removed": parts.leaks_removed, "leaks_kept": parts.leaks_kept, "notes": list(dict.fromkeys(notes))}
