"""Scoring a run or a bundle on labelled data that are not its own."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from msgspec.structs import asdict, replace

from pdg_jax.config import DataConfig
from pdg_jax.data.checks import decoding_findings, group_findings
from pdg_jax.data.dataset import Collection
from pdg_jax.data.findings import Finding, Outcome, notes_of, require_answers, settle
from pdg_jax.data.positive import group_rule, rule_findings
from pdg_jax.data.readers.inherited import with_task
from pdg_jax.data.readers.sources import anchored, open_source
from pdg_jax.data.splits import scored_parts
from pdg_jax.devices.cluster import join_cluster
from pdg_jax.devices.hardware import enable_compilation_cache
from pdg_jax.errors import listing, require
from pdg_jax.files.paths import check_path
from pdg_jax.inference.assessment import Parts, open_model, predictions_on, results_of
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.runs.config_files import reading_settings
from pdg_jax.runs.run_data import reading_of
from pdg_jax.scoring.table import PredictionTable
from pdg_jax.store.records import Results
from pdg_jax.store.run import Run
from pdg_jax.store.seen import Seen
from pdg_jax.store.stored import Stored

# `--sensitivity` and `--threshold`.
OperatingPoint = tuple[float | None, float | None]


def on_other_data(
    stored: Stored, data: str | os.PathLike[str], overrides: Mapping[str, Any], point: OperatingPoint = (None, None)
) -> tuple[Results, PredictionTable]:
    """The scores, and the predictions for the images that are new to the model."""
    check_path(data, "--data")
    require(os.fspath(data), "--data is blank. Give a path.")
    config, runtime = reading_settings(reading_of(os.fspath(data), stored), overrides)
    join_cluster(runtime)
    enable_compilation_cache()
    trained = open_model(stored, runtime).with_group_rule(config.group_rule).at_operating_point(*point)
    results, table = _scored(stored, trained.with_decoding(config), anchored(config))
    if point != (None, None) or not (isinstance(stored, Run) and stored.finished):
        return results, table
    # The validation scores are the run's own, which hold only at its own threshold and by its own rule.
    own = {key: value for key, value in asdict(stored.results).items() if "validation" in key}
    if stored.results.group_rule != results.group_rule:
        del own["validation_by_group"], own["validation_intervals_by_group"]
    return replace(results, **own), table


def _scored(stored: Stored, trained: TrainedModel, config: DataConfig) -> tuple[Results, PredictionTable]:
    """Labels match the model's classes by name."""
    task, classes, space = stored.task, trained.classes, trained.predictor.space
    config = with_task(config, classes, task.data_keys())
    manifest = open_source(config).manifest()
    findings = [*manifest.findings, *group_findings(manifest.rows["group"].unique())]
    if foreign := manifest.unknown_labels(space):
        message = f"{config.path} has labels that the model does not know: {listing(foreign)}."
        advice = f"It knows {listing(classes)}. --config.data.label_map=FROM=TO renames labels."
        require_answers([*findings, Finding("unknown_labels", len(foreign), message, advice, outcome=Outcome.QUESTION)])
    manifest, decoded = manifest.in_space(space), dataclasses.replace(config, **trained.predictor.data_keys())
    collection = Collection.unchecked(manifest, decoded, trained.predictor.architecture.image_size)
    if config.group_rule == "auto" and trained.predictor.group_rule != "worst":
        config = dataclasses.replace(config, positive=task.positive, classes=task.classes)
        trained = trained.with_group_rule(group_rule(config, manifest))
        findings += rule_findings(config, manifest)
    parts = {name: members[collection.readable[members]] for name, members in scored_parts(manifest).items()}
    new, not_new, on_leaks = _apart_from_seen(stored.seen(), collection, parts)
    findings += [*collection.unreadable_findings(), *decoding_findings(collection), *on_leaks]
    settle(findings)

    no_validation, targets, others = (predictions_on(trained, collection, each) for each in ({}, new, not_new))
    results = results_of(stored, trained, collection, no_validation, targets)
    seen = {name: part.block() for name, part in others.by("domain").items()}
    return replace(
        results, not_new=seen, leaks_removed=len(others), notes=[*results.notes, *notes_of(findings)]
    ), targets


def _apart_from_seen(seen: Seen, collection: Collection, parts: Parts) -> tuple[Parts, Parts, list[Finding]]:
    """The rows of each part that are new to the model, those that are not, and the findings about them."""
    known = seen.reasons(collection.keys, collection.ties)
    findings = [*known.questions, *seen.blind_spots(collection.manifest.rows["group"])]
    new, not_new = {}, {}
    for name, rows in parts.items():
        leaked = known.reasons[rows] != ""
        new[name], not_new[name] = rows[~leaked], rows[leaked]
        if leaked.any():
            note = (
                f"{leaked.sum():,} of the {len(rows):,} images of {name} trained or validated the model, or are copies "
                "of, or share a patient or other group with, images that did. They are scored apart, under not_new."
            )
            findings.append(Finding("leak_in_target", int(leaked.sum()), note, "", outcome=Outcome.FIXED, note=note))
    new, not_new = ({name: rows for name, rows in each.items() if len(rows)} for each in (new, not_new))
    return new, not_new, findings
