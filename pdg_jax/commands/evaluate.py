"""`evaluate`: a run's selected model, scored again on its own targets or on other labelled data."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pdg_jax.config import DataConfig
from pdg_jax.data.checks.decoded import decoding_remarks
from pdg_jax.data.checks.reading import group_remarks
from pdg_jax.data.dataset import Collection
from pdg_jax.data.findings import Finding, Outcome, notes_of, require_answers, settle
from pdg_jax.data.group_rule import group_rule, rule_findings
from pdg_jax.data.manifest import folded
from pdg_jax.data.readers.inherited import with_task
from pdg_jax.data.readers.sources import anchored, read_manifest
from pdg_jax.data.splits import joined, scored_parts
from pdg_jax.devices.cluster import join_cluster
from pdg_jax.devices.hardware import enable_compilation_cache
from pdg_jax.errors import listing, require
from pdg_jax.files.arguments import in_buckets, read, written_file
from pdg_jax.files.paths import check_path, json_with, local_path, output_file
from pdg_jax.files.storage import write_json
from pdg_jax.inference.assessment import open_model, outputs_on, results_of, scored
from pdg_jax.inference.results import stored_results
from pdg_jax.inference.trained import TrainedModel, is_bundle
from pdg_jax.runs.config_files import reading_settings
from pdg_jax.runs.run_data import own_dataset, reading_of
from pdg_jax.store import run_folder
from pdg_jax.store.seen import CANNOT_TELL, Seen
from pdg_jax.store.task import task_of_run

Parts = dict[str, np.ndarray]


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
    trained = open_model(run, runtime)
    if data:
        trained = trained.with_decoding(config)
    if config.group_rule != "auto":
        trained = trained.with_group_rule(config.group_rule)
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
    task, classes = task_of_run(record), trained.predictor.classes
    config = with_task(config, classes, task)
    manifest = read_manifest(config)
    findings = [*manifest.remarks, *group_remarks(manifest.rows["group"].unique())]
    known = {folded(name): name for name in classes}
    foreign = [name for name in manifest.rows["label"].unique() if folded(name) not in known]
    if foreign:
        message = f"{config.path} has labels that the model does not know: {listing(foreign)}."
        advice = f"It knows {listing(classes)}. --config.data.label_map=FROM=TO renames labels."
        require_answers([*findings, Finding("unknown_labels", len(foreign), message, advice, outcome=Outcome.QUESTION)])
    rows = manifest.rows.assign(label=manifest.rows["label"].map(lambda name: known[folded(name)]))
    manifest = dataclasses.replace(manifest, rows=rows, classes=classes)
    decoding = trained.predictor.data_keys()
    collection = Collection.unchecked(manifest, dataclasses.replace(config, **decoding), record["model"]["image_size"])
    if config.group_rule == "auto" and trained.predictor.group_rule != "worst":
        config = dataclasses.replace(config, positive=task["positive"], classes=task.get("classes", ""))
        trained = trained.with_group_rule(group_rule(config, manifest))
        findings += rule_findings(config, manifest)
    parts = {name: members[collection.readable[members]] for name, members in scored_parts(manifest).items()}
    new, not_new, on_leaks = _apart_from_seen(Seen.read(run), collection, parts)
    findings += [*collection.unreadable_findings(), *decoding_remarks(collection), *on_leaks]
    settle(findings)

    targets, others = (
        scored(trained, trained.calibration, collection, each, outputs_on(trained, collection, each))
        for each in (new, not_new)
    )
    results = results_of(record, trained, trained.calibration, collection, None, targets)
    results["not_new"] = {name: part.block() for name, part in others.by_domain().items()} if others else {}
    results["leaks_removed"] = len(joined(not_new))
    results["notes"] += notes_of(findings)
    earlier = stored_results(run, record) if (run / run_folder.RESULTS).exists() else {}
    if earlier.get("group_rule") != results["group_rule"]:
        earlier.pop("validation_by_group", None)
    return results | {key: value for key, value in earlier.items() if "validation" in key}


def _apart_from_seen(seen: Seen, collection: Collection, parts: Parts) -> tuple[Parts, Parts, list[Finding]]:
    """The rows of each part that are new to the model, those that are not, and what to say about them."""
    known = seen.reasons(collection.keys, collection.ties)
    findings = list(known.questions)
    if not seen.complete:
        findings.append(Finding("earlier_images_unknown", 1, CANNOT_TELL, "", note=CANNOT_TELL))
    new, not_new = {}, {}
    for name, rows in parts.items():
        leaked = known.reasons[rows] != ""
        new[name], not_new[name] = rows[~leaked], rows[leaked]
        if leaked.any():
            note = (
                f"{leaked.sum():,} of the {len(rows):,} images of {name} trained or validated the model, or are copies "
                "of, or share a patient or other group with, images that did. They are scored apart, under not_new."
            )
            findings.append(Finding("leak_in_target", int(leaked.sum()), note, "", outcome=Outcome.MENDED, note=note))
    new, not_new = ({name: rows for name, rows in each.items() if len(rows)} for each in (new, not_new))
    return new, not_new, findings
