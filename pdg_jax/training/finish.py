"""The end of a run: calibrate the selected model, score it, and write the results."""

import math
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from pdg_jax.config import Settings
from pdg_jax.data.dataset import Dataset, sample
from pdg_jax.evaluation.assessment import joined, outputs_on, results_of, scored
from pdg_jax.evaluation.calibration import Calibration, fit_familiarity, fit_temperature, fit_threshold
from pdg_jax.evaluation.results import answer_table
from pdg_jax.evaluation.trained import Answers, Trained
from pdg_jax.files.spreadsheets import write_csv
from pdg_jax.files.storage import write_json, write_tensors
from pdg_jax.methods.base import Prediction
from pdg_jax.runs import run_folder

# What counts as familiar is learnt from this many training images, or this many for each class if that is more.
FAMILIAR_IMAGES, FOR_EACH_CLASS = 400, 20


def calibrate(trained: Trained, dataset: Dataset, settings: Settings, validation: Prediction | None) -> Calibration:
    """`validation` is the model's outputs on source validation, if there is any."""
    if validation is None:
        return Calibration()
    labels, classes = dataset.labels[joined(dataset.parts.validation)], trained.predictor.classes
    logits = np.asarray(validation.logits)
    fitted: dict[str, Any] = {"temperature": fit_temperature(logits, labels)}
    if settings.data.positive:
        positive = classes.index(settings.data.positive)
        chances = Calibration(**fitted).probabilities(logits)[:, positive]
        threshold = fit_threshold(chances, labels == positive, settings.train.sensitivity)
        fitted |= {} if threshold is None else {"positive": positive, "threshold": threshold}
    rows = sample(dataset.train_rows, max(FAMILIAR_IMAGES, FOR_EACH_CLASS * len(classes)))
    if len(rows) > len(classes):
        features = np.asarray(trained.outputs(dataset.prepared.records, rows).features)
        fitted |= fit_familiarity(features, dataset.labels[rows], np.asarray(validation.features))
    return Calibration(**fitted)


def finish(run: Path, record: dict[str, Any], settings: Settings, trained: Trained, dataset: Dataset) -> dict[str, Any]:
    """Writes `results.json` last, so that it marks a finished run."""
    parts = dataset.parts
    outputs = outputs_on(trained, dataset, parts.validation)
    calibration = calibrate(trained, dataset, settings, outputs)
    validation = scored(trained, calibration, dataset, parts.validation, outputs)
    targets = scored(trained, calibration, dataset, parts.targets, outputs_on(trained, dataset, parts.targets))
    results = results_of(record, trained, calibration, dataset, validation, targets)
    if jax.process_index() == 0:
        write_tensors(run / run_folder.CALIBRATION, calibration.tensors())
        nothing = Answers(np.zeros((0, len(trained.predictor.classes))), None, None)
        empty = pd.DataFrame(
            columns=["path", "domain", "label", *answer_table(nothing, trained.predictor, calibration)]
        )
        write_csv(run / run_folder.PREDICTIONS, targets.table() if targets else empty)
        write_csv(run / run_folder.VALIDATION, validation.table() if validation else empty)
        if targets and results["targets_by_group"]:
            table = targets.by_group().table(("group", "domain", "label", "images"))
            write_csv(run / run_folder.GROUPS, table[table["group"] != ""])
            write_csv(run / run_folder.IMAGE_GROUPS, targets.rows[["path", "group"]])
        write_json(run / run_folder.RESULTS, results)
    return results


def write_clusters(run: Path, dataset: Dataset, clusters: np.ndarray) -> None:
    rows = dataset.manifest.rows.iloc[dataset.train_rows]
    write_csv(run / run_folder.CLUSTERS, rows[["path", "domain", "label"]].assign(cluster=clusters))


def write_cost(run: Path, seconds: float, steps: int, batch_size: int, trained: Trained) -> None:
    """Apart from the results, which repeat exactly. The time includes compiling, clustering and validation."""
    device = trained.layout.mesh.devices.flat[0]
    cost = {
        "steps": steps,
        "images": steps * batch_size,
        "seconds": seconds,
        "parameters": sum(math.prod(each.shape) for each in trained.params.values()),
        "devices": f"{trained.layout.size} x {device.device_kind}",
    }
    write_json(run / run_folder.COST, cost)
