"""Scoring a trained model on a run's own splits. Training ends with this, and `evaluate` repeats it."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pdg_jax.config import RuntimeConfig
from pdg_jax.data.dataset import Collection, Dataset
from pdg_jax.data.findings import notes_of
from pdg_jax.data.images.decoding import resize
from pdg_jax.data.splits import joined
from pdg_jax.errors import UserError
from pdg_jax.files.threads import threaded
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.methods.base import Prediction
from pdg_jax.runs.run_data import own_dataset
from pdg_jax.scoring.calibration import Calibration, fit_familiarity
from pdg_jax.scoring.operating import with_threshold
from pdg_jax.scoring.quality import measure_quality
from pdg_jax.scoring.results import target_scores, validation_scores
from pdg_jax.scoring.sampling import sample
from pdg_jax.scoring.table import PredictionTable
from pdg_jax.store import run_folder
from pdg_jax.store.records import CalibrationRecord, Results, RunRecord
from pdg_jax.store.run import LostCalibration, Run
from pdg_jax.store.stored import Stored

log = logging.getLogger(__name__)

Parts = Mapping[str, np.ndarray]

# The outlier distance is fitted on this many training images, or this many for each class if that is more.
FAMILIAR_IMAGES, FOR_EACH_CLASS = 400, 20


def open_model(stored: Stored, runtime: RuntimeConfig) -> TrainedModel:
    """If a finished run's calibration file is lost, fits it again from the run's data."""
    try:
        return TrainedModel.open(stored, runtime)
    except LostCalibration as lost:
        assert isinstance(stored, Run)
        try:
            dataset = own_dataset(stored)
        except UserError as error:
            raise UserError(
                f"{lost} {run_folder.RESTORE} It can also be fitted again, but only from the run's data.\n{error}"
            ) from error
        log.warning("%s Fitting it again from the run's data, for this command. %s", lost, run_folder.FINISH_AGAIN)
        return _recalibrated(TrainedModel.open(stored, runtime, Calibration()), stored, dataset)


def _recalibrated(trained: TrainedModel, run: Run, dataset: Dataset) -> TrainedModel:
    """The numbers that the run reported stay as they are. Only the arrays need the images."""
    reported, parts, space = run.results.calibration, dataset.parts.validation, trained.predictor.space
    outputs = None if run.record.folds else outputs_on(trained, dataset, parts)
    arrays = {} if outputs is None or reported.distance_threshold is None else familiarity(trained, dataset, outputs)
    trained = dataclasses.replace(trained, calibration=reported.restored(space, **arrays))
    # With offsets, the other thresholds would need the weights that training gave the images.
    if outputs is not None and reported.threshold is not None and run.settings.train.debias == "off":
        rule = trained.predictor.group_rule if reported.decision == "group" else None
        fitted = with_threshold(predictions_on(trained, dataset, parts, outputs), 0, rule)
        arrays["operating_points"] = fitted.operating_points
    return dataclasses.replace(trained, calibration=reported.restored(space, **arrays))


def familiarity(trained: TrainedModel, dataset: Dataset, validation: Prediction) -> dict[str, Any]:
    """The fields of a `Calibration` for the outlier distance. Empty if there are too few training images."""
    classes = len(trained.classes)
    rows = sample(dataset.train_rows, max(FAMILIAR_IMAGES, FOR_EACH_CLASS * classes))
    if len(rows) <= classes:
        return {}
    features = np.asarray(trained.outputs(dataset.prepared.records, rows).features)
    return fit_familiarity(features, dataset.strata[rows], np.asarray(validation.features))


def outputs_on(trained: TrainedModel, collection: Collection, parts: Parts) -> Prediction | None:
    return trained.outputs(collection.prepared.records, joined(parts)) if parts else None


def quality_of(trained: TrainedModel, collection: Collection, rows: np.ndarray) -> np.ndarray:
    """`measure_quality` of these rows, as the model sees them."""
    records, size = collection.prepared.records, trained.predictor.architecture.image_size
    return measure_quality(threaded(lambda row: resize(records.image(row), size), rows))


def predictions_on(trained: TrainedModel, collection: Collection, parts: Parts, outputs: Any = None) -> PredictionTable:
    """Each row's `domain` is the name of its part. The model is run unless its `outputs` are given."""
    rows = collection.manifest.rows
    if not parts:
        return trained.table({"logits": np.zeros((0, len(trained.classes)))}, rows[:0])
    rows = pd.concat([rows.iloc[each].assign(domain=name) for name, each in parts.items()])
    checks = trained.calibration.quality_floors is not None
    measures = quality_of(trained, collection, joined(parts)) if checks else None
    return trained.table(outputs or outputs_on(trained, collection, parts), rows, measures)


def results_of(
    stored: Stored,
    trained: TrainedModel,
    collection: Collection,
    validation: PredictionTable,
    targets: PredictionTable,
) -> Results:
    """For other data than the run's own, the caller adds the leaks and the notes on those data."""
    record, removed, kept, notes = stored.record, 0, 0, list(collection.manifest.notes)
    if isinstance(record, RunRecord) and isinstance(collection, Dataset):
        parts = collection.parts
        removed, kept = parts.leaks_removed, parts.leaks_kept
        on_split = notes_of(parts.findings) if record.split is None else []
        notes += [*record.notes, *on_split, *record.caveats, *record.earlier_notes]
    elif isinstance(record, RunRecord):
        notes += record.caveats
    metric, rule = stored.metric, trained.predictor.group_rule
    return Results(
        method=stored.method_name,
        selected_step=trained.step,
        metric=metric,
        **validation_scores(validation, metric, rule),
        **target_scores(targets, metric, rule),
        calibration=CalibrationRecord(**trained.calibration.describe(trained.predictor.space)),
        group_rule=rule,
        skipped_images=len(collection.prepared.errors),
        leaks_removed=removed,
        leaks_kept=kept,
        notes=list(dict.fromkeys(notes)),
    )
