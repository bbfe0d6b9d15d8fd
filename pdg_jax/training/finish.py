"""The end of a run: calibrate the selected model, score it, and write the results."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import jax
import msgspec
import numpy as np

from pdg_jax.data.dataset import Dataset
from pdg_jax.files.spreadsheets import write_csv
from pdg_jax.files.storage import write_json, write_tensors
from pdg_jax.inference.assessment import outputs_on, predictions_on, results_of
from pdg_jax.inference.frozen import TrainedProbe
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.methods.base import Prediction
from pdg_jax.scoring.calibration import Calibration
from pdg_jax.scoring.columns import to_columns
from pdg_jax.scoring.metrics import selection_score
from pdg_jax.scoring.table import PredictionTable
from pdg_jax.store import run_folder
from pdg_jax.store.records import Results
from pdg_jax.store.run import Cost, Run
from pdg_jax.store.seen import Seen
from pdg_jax.training.calibrating import calibrate


def finish(
    run: Run,
    trained: TrainedModel,
    dataset: Dataset,
    seen_earlier: Sequence[Seen] = (),
    outputs: Prediction | None = None,
) -> Results:
    """Writes `results.json` last, so that it marks a finished run.

    `seen_earlier` is of the models that it continues. `outputs` are the model's on validation, if they are known.
    """
    parts, trained = dataset.parts, TrainedProbe.where_frozen(trained, run.record.method["name"])
    outputs = outputs or outputs_on(trained, dataset, parts.validation)
    calibration, validation = calibrate(trained, dataset, run.record, outputs)
    calibrated = dataclasses.replace(trained, calibration=calibration)
    return conclude(
        run, calibrated, dataset, validation, predictions_on(calibrated, dataset, parts.targets), seen_earlier
    )


def conclude(
    run: Run,
    trained: TrainedModel,
    dataset: Dataset,
    validation: PredictionTable,
    targets: PredictionTable,
    seen_earlier: Sequence[Seen] = (),
) -> Results:
    """Scores the predictions of a model that has been calibrated, and writes them."""
    folder, results = run.folder, results_of(run, trained, dataset, validation, targets)
    if dataset.offsets and len(validation):
        shifted = validation.with_logits(validation.logits + dataset.offsets.of(dataset.validation_rows))
        shifted, train = (
            dataclasses.replace(shifted, calibration=Calibration(), faults=None, distances=None),
            run.settings.train,
        )
        by_domain = [each.block()[train.metric] for each in shifted.by("domain").values()]
        score = selection_score(by_domain, shifted.block()[train.metric], train.pool_validation)
        results = msgspec.structs.replace(results, validation_with_offsets=score)
    if jax.process_index() == 0:
        write_tensors(folder / run_folder.CALIBRATION, trained.calibration.tensors())
        for name, table in ((run_folder.PREDICTIONS, targets), (run_folder.VALIDATION, validation)):
            write_csv(folder / name, to_columns(table, ("path", "domain", "label"), trained.predictor.domains))
        if results.targets_by_group:
            groups = to_columns(targets.pooled(trained.predictor.group_rule), ("group", "domain", "label", "images"))
            write_csv(folder / run_folder.GROUPS, groups[groups["group"] != ""])
        if (targets.rows["group"] != "").any():
            write_csv(folder / run_folder.IMAGE_GROUPS, targets.rows[["path", "group", "domain"]])
        Seen.of(dataset, seen_earlier).write(folder)
        run.write_results(results)
    return results


def write_clusters(run: Path, dataset: Dataset, clusters: np.ndarray) -> None:
    rows = dataset.manifest.rows.iloc[dataset.train_rows]
    write_csv(run / run_folder.CLUSTERS, rows[["path", "domain", "label"]].assign(cluster=clusters))


def write_cost(run: Path, seconds: float, steps: int, batch_size: int, trained: TrainedModel) -> None:
    """In its own file, so that `results.json` is the same every time."""
    device = trained.layout.mesh.devices.flat[0]
    parameters = sum(each.size for each in trained.params.values())
    cost = Cost(steps, steps * batch_size, seconds, parameters, f"{trained.layout.size} x {device.device_kind}")
    write_json(run / run_folder.COST, msgspec.structs.asdict(cost))
