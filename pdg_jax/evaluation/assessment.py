"""Scoring a trained model on a run's own splits. Training ends with this, and `evaluate` repeats it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pdg_jax.config import DataConfig
from pdg_jax.data.dataset import Collection, Dataset
from pdg_jax.evaluation.calibration import Calibration
from pdg_jax.evaluation.results import Scored, describe_calibration, describe_targets, describe_validation
from pdg_jax.evaluation.trained import Trained, answers
from pdg_jax.methods.base import Prediction
from pdg_jax.runs.run_data import own_collection


def own_dataset(run: Path, record: dict[str, Any], config: DataConfig) -> Dataset:
    """The data and splits that a run was trained on."""
    return own_collection(run, record, config).split(config, record["seed"])


def joined(parts: Mapping[str, np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, int), *parts.values()])


def outputs_on(trained: Trained, collection: Collection, parts: Mapping[str, np.ndarray]) -> Prediction | None:
    return trained.outputs(collection.prepared.records, joined(parts)) if parts else None


def scored(
    trained: Trained,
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
    trained: Trained,
    calibration: Calibration,
    collection: Collection,
    validation: Scored | None,
    targets: Scored | None,
) -> dict[str, Any]:
    metric = record["train"]["metric"]
    return {
        "method": record["method"]["name"],
        "selected_step": trained.step,
        "metric": metric,
        **describe_validation(validation, metric),
        **describe_targets(targets, metric),
        "calibration": describe_calibration(calibration, trained.predictor.classes),
        "skipped_images": len(collection.prepared.faults),
        "notes": list(collection.manifest.notes),
    }
