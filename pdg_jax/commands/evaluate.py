"""`evaluate`: a run's selected model, scored again on its own targets or on other labelled data."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from pdg_jax.config import DataConfig
from pdg_jax.data.checks.reading import group_remarks
from pdg_jax.data.dataset import Collection
from pdg_jax.data.manifest import folded
from pdg_jax.data.readers.sources import anchored, read_manifest
from pdg_jax.data.splits import scored_parts
from pdg_jax.devices.cluster import join_cluster
from pdg_jax.devices.hardware import enable_compilation_cache
from pdg_jax.errors import listing, require
from pdg_jax.evaluation.assessment import open_model, outputs_on, own_dataset, results_of, scored
from pdg_jax.evaluation.results import stored_results
from pdg_jax.evaluation.seen import notes_on_seen
from pdg_jax.evaluation.trained import TrainedModel, is_bundle
from pdg_jax.files.arguments import in_buckets, read, written_file
from pdg_jax.files.paths import check_path, json_with, local_path, output_file
from pdg_jax.files.storage import write_json
from pdg_jax.runs import run_folder
from pdg_jax.runs.config_files import reading_settings
from pdg_jax.runs.run_data import reading_of

log = logging.getLogger(__name__)


@in_buckets(workdir=read, out=written_file)
def evaluate(
    workdir: str | os.PathLike[str],
    data: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Scores a run's selected model on its own targets, or on other labelled data.

    Args:
        workdir: The run's folder.
        data: A folder tree or a table. Each of its domains is scored as a target, with split folders kept apart.
        out: A JSON file to write the scores to.
        overrides: `data.*` and `runtime.*` keys. They say how to read `data` or, without it, where the run's own data
            now lie.

    Returns:
        Scores shaped like `results.json`.

    Example:
        >>> import pdg_jax
        >>> 0 <= pdg_jax.evaluate("runs/demo")["targets"]["poster"]["accuracy"] <= 1
        True
    """
    run = local_path(workdir, "--workdir")
    require(
        not is_bundle(run),
        f"{workdir} is a bundle, and evaluate needs the run. To score a bundle on labelled images, give them to adapt.",
    )
    record = run_folder.read_record(run)
    file = output_file(out, ".json", _is_evaluation, run_folder.own_files(run, record)) if out else None
    if data is not None:
        check_path(data, "--data")
    own = reading_of(os.fspath(data), record) if data else record["data"]
    config, runtime = reading_settings(own, record, overrides or {})
    join_cluster(runtime)
    enable_compilation_cache()
    trained = open_model(run, runtime).with_group_rule(config.group_rule)
    results = (_on_other_data if data else _on_own_data)(run, record, trained, anchored(config))
    if file and jax.process_index() == 0:
        write_json(file, results)
    return results


def _is_evaluation(file: Path) -> bool:
    of_a_run = file.name == run_folder.RESULTS and file.with_name(run_folder.RECORD).exists()
    return not of_a_run and json_with("selected_step", "validation", "targets")(file)


def _on_own_data(run: Path, record: dict[str, Any], trained: TrainedModel, config: DataConfig) -> dict[str, Any]:
    dataset = own_dataset(run, record, config)
    validation, targets = (
        scored(trained, trained.calibration, dataset, parts, outputs_on(trained, dataset, parts))
        for parts in (dataset.parts.validation, dataset.parts.targets)
    )
    return results_of(record, trained, trained.calibration, dataset, validation, targets)


def _on_other_data(run: Path, record: dict[str, Any], trained: TrainedModel, config: DataConfig) -> dict[str, Any]:
    """Labels match the model's classes by name. The validation scores are the run's own."""
    manifest, classes = read_manifest(config), trained.predictor.classes
    for remark in (*manifest.remarks, *group_remarks(manifest.rows["group"].unique())):
        log.warning("%s %s", remark.message, remark.advice)
    known = {folded(name): name for name in classes}
    foreign = [name for name in manifest.rows["label"].unique() if folded(name) not in known]
    require(
        not foreign,
        f"{config.path} has labels that the model does not know: {listing(foreign)}. It knows {listing(classes)}. "
        "--config.data.label_map=FROM=TO renames labels.",
    )
    rows = manifest.rows.assign(label=manifest.rows["label"].map(lambda name: known[folded(name)]))
    collection = Collection.of(
        dataclasses.replace(manifest, rows=rows, classes=classes), config, record["model"]["image_size"]
    )
    parts = {name: members[collection.readable[members]] for name, members in scored_parts(manifest).items()}
    parts = {name: members for name, members in parts.items() if len(members)}
    targets = scored(trained, trained.calibration, collection, parts, outputs_on(trained, collection, parts))
    results = results_of(record, trained, trained.calibration, collection, None, targets)
    for note in notes_on_seen(run, collection, parts):
        log.warning("%s", note)
        results["notes"].append(note)
    earlier = stored_results(run, record) if (run / run_folder.RESULTS).exists() else {}
    if earlier.get("group_rule") != results["group_rule"]:
        earlier.pop("validation_by_group", None)
    return results | {key: value for key, value in earlier.items() if "validation" in key}
