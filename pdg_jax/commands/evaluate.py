"""`evaluate`: a model, scored again on its run's targets or on other labelled data."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from msgspec.structs import replace

from pdg_jax.data.readers.sources import anchored
from pdg_jax.devices.cluster import join_cluster
from pdg_jax.devices.hardware import enable_compilation_cache
from pdg_jax.errors import UserError, require
from pdg_jax.files.arguments import in_buckets, read, written_file
from pdg_jax.files.paths import json_with, local_path, output_file
from pdg_jax.files.storage import write_json
from pdg_jax.inference.assessment import open_model, predictions_on, results_of
from pdg_jax.inference.frozen import TrainedProbe
from pdg_jax.inference.other_data import OperatingPoint, on_other_data
from pdg_jax.reporting.runs import ReportedRun
from pdg_jax.reporting.subgroups import scores_by_columns
from pdg_jax.runs.config_files import reading_settings
from pdg_jax.runs.run_data import own_dataset
from pdg_jax.scoring.table import PredictionTable
from pdg_jax.store import run_folder
from pdg_jax.store.opening import open_stored
from pdg_jax.store.records import Results
from pdg_jax.store.run import Run


@in_buckets(workdir=read, out=written_file)
def evaluate(
    workdir: str | os.PathLike[str],
    data: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    by: str | Sequence[str] = (),
    sensitivity: float | None = None,
    threshold: float | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Scores a run's selected model on its own targets, or a run or a bundle on other labelled data.

    Args:
        workdir: A run's folder, or a bundle.
        data: A folder tree or a table. Each of its domains is scored as a target, with split folders kept apart.
        out: A JSON file to write the scores to.
        by: Columns of the table, for scores by subgroup under `by`. Numbers are cut at their quartiles, or as in
            "age:40:60". Without `data` or `overrides`, the run's stored predictions serve, and the model is not run.
        sensitivity: Decides at the threshold that had this sensitivity on source validation, and not the model's own.
        threshold: Decides at this probability.
        overrides: `data.*` and `runtime.*` keys. They say how to read `data` or, without it, where the run's own data
            now lie.

    Returns:
        Scores shaped like `results.json`.

    Example:
        >>> import pdg_jax
        >>> 0 <= pdg_jax.evaluate("runs/demo")["targets"]["poster"]["accuracy"] <= 1
        True
    """
    stored, columns = open_stored(local_path(workdir, "--workdir")), by if isinstance(by, str) else ",".join(by)
    file = output_file(out, ".json", _is_evaluation, stored.own_files) if out else None
    point, keys = (sensitivity, threshold), dict(overrides or {}) | ({"data.subgroups": columns} if columns else {})
    if data is not None:
        found, table = on_other_data(stored, data, keys, point)
    elif not isinstance(stored, Run):
        raise UserError(f"{workdir} is a bundle, which holds no images. Give it labelled ones with --data PATH.")
    else:
        found, table = _on_own_data(stored, keys, point, bool(columns) and not overrides and stored.finished)
    if columns := keys.get("data.subgroups", ""):
        require(len(table), "No image is scored, so there are no subgroups.")
        found = replace(found, by=scores_by_columns(table, columns))
    results = found.to_json()
    if file and jax.process_index() == 0:
        write_json(file, results)
    return results


def _is_evaluation(file: Path) -> bool:
    of_a_run = file.name == run_folder.RESULTS and file.with_name(run_folder.RECORD).exists()
    return not of_a_run and json_with("selected_step", "validation", "targets")(file)


def _on_own_data(
    run: Run, keys: Mapping[str, Any], point: OperatingPoint, from_stored: bool
) -> tuple[Results, PredictionTable]:
    """With the predictions for the targets or, if there are none, for validation."""
    config, runtime = reading_settings(run.settings.data, keys, run.runtime)
    if from_stored and point == (None, None):
        return run.results, ReportedRun(run.folder).scored(own_dataset(run, anchored(config)))
    join_cluster(runtime)
    enable_compilation_cache()
    trained = open_model(run, runtime).with_group_rule(config.group_rule).at_operating_point(*point)
    dataset, trained = own_dataset(run, anchored(config)), TrainedProbe.where_frozen(trained, run.method_name)
    if not run.record.folds:
        validation = predictions_on(trained, dataset, dataset.parts.validation)
    else:
        # An ensemble has trained on every source image, so only its folds' predictions can score those.
        validation = ReportedRun(run.folder).scored(dataset, validation=True)
        if point != (None, None):
            validation = dataclasses.replace(validation, calibration=trained.calibration, thresholds=None)
    targets = predictions_on(trained, dataset, dataset.parts.targets)
    results = results_of(run, trained, dataset, validation, targets)
    selected_by = run.results.validation_with_offsets if run.finished else None
    return replace(results, validation_with_offsets=selected_by), targets if len(targets) else validation
