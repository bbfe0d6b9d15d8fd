"""Fitting all of a model's `Calibration` on its source data."""

from dataclasses import replace

import numpy as np

from pdg_jax.data.dataset import Dataset
from pdg_jax.data.positive import positive_indices
from pdg_jax.inference.assessment import familiarity, predictions_on, quality_of
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.labels import UNKNOWN
from pdg_jax.methods.base import Prediction
from pdg_jax.scoring.calibration import Calibration, fit_temperature, prefers_expected_grade
from pdg_jax.scoring.metrics import FEWEST_ON_A_SIDE
from pdg_jax.scoring.operating import decides_by_group, with_threshold
from pdg_jax.scoring.quality import fit_floors
from pdg_jax.scoring.sampling import sample
from pdg_jax.scoring.table import PredictionTable
from pdg_jax.store.records import RunRecord

# The floors of brightness, contrast and sharpness are fitted on this many training images.
MEASURED_IMAGES = 1000


def calibrate(
    trained: TrainedModel, dataset: Dataset, record: RunRecord, outputs: Prediction | None
) -> tuple[Calibration, PredictionTable]:
    """The calibration, and its predictions on source validation. `outputs` are the model's there, if there is any."""
    calibration, rows = unfitted(trained, dataset, record), dataset.validation_rows
    if outputs is not None:
        offsets = dataset.offsets.of(rows) if dataset.offsets else np.zeros(np.shape(outputs.logits))
        temperature = _temperature(np.asarray(outputs.logits), dataset.labels[rows], offsets)
        calibration = replace(calibration, temperature=temperature, **familiarity(trained, dataset, outputs))
    table = predictions_on(replace(trained, calibration=calibration), dataset, dataset.parts.validation, outputs)
    if outputs is not None:
        weights = dataset.offsets.weights_of(rows, table.labels) if dataset.offsets else None
        calibration = with_decision(table, record, weights)
    return calibration, replace(table, calibration=calibration)


def unfitted(trained: TrainedModel, dataset: Dataset, record: RunRecord) -> Calibration:
    """What needs no validation. Quality is checked only where some answer would reassure."""
    data, space = record.settings.data, trained.predictor.space
    positive = () if space.multilabel else positive_indices(data.positive, space.names)
    if not (data.check_quality and (positive or space.kind != "classes")):
        return Calibration(positive=positive)
    measures = quality_of(trained, dataset, sample(dataset.train_rows, MEASURED_IMAGES))
    return Calibration(positive=positive, quality_floors=fit_floors(measures))


def with_decision(table: PredictionTable, record: RunRecord, weights: np.ndarray | None = None) -> Calibration:
    """The table's calibration, with the threshold and the rule for grades that its labels give."""
    train, rule, space = record.settings.train, record.predictor.group_rule, table.space
    decides = train.decision == "threshold" or space.multilabel
    by_group = decides and decides_by_group(table, rule, record.requested["data"]["group_rule"] != "auto")
    calibration = with_threshold(table, train.sensitivity, rule if by_group else None, weights)
    return replace(
        calibration,
        by_threshold=decides and calibration.threshold is not None,
        by_expected_grade=space.kind == "grades" and prefers_expected_grade(table.labels, table.probabilities),
    )


def _temperature(logits: np.ndarray, labels: np.ndarray, offsets: np.ndarray) -> float | np.ndarray:
    """Each of several labels has its own, which is 1 if validation has too few images with it or without it."""
    if labels.ndim == 1:
        return fit_temperature(logits, labels, offsets)
    found = np.ones(labels.shape[1])
    for index, own in enumerate(labels.T):
        known = own != UNKNOWN
        if np.bincount(own[known], minlength=2).min() >= FEWEST_ON_A_SIDE:
            two_sided, shifts = (np.outer(each[known, index], (-0.5, 0.5)) for each in (logits, offsets))
            found[index] = fit_temperature(two_sided, own[known], shifts)
    return found
