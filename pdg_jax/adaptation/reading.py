"""Which images are the site's, and what the user should know about how they were read."""

import dataclasses
import logging

from pdg_jax.adaptation.site import Site
from pdg_jax.adaptation.source import Source
from pdg_jax.config import DataConfig
from pdg_jax.data.checks.reading import group_findings
from pdg_jax.data.findings import Finding, Outcome, notes_of, settle
from pdg_jax.data.group_rule import group_rule
from pdg_jax.data.manifest import Manifest
from pdg_jax.data.readers.inherited import read_partly_labelled
from pdg_jax.data.splits import named_domains
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.store.records import ModelTask
from pdg_jax.store.seen import CANNOT_TELL, NO_PATIENTS

log = logging.getLogger(__name__)


def site_manifest(config: DataConfig, classes: tuple[str, ...], task: ModelTask) -> Manifest:
    """The domains that `data.target` names, or all."""
    manifest = read_partly_labelled(config, classes, task.data_keys())
    rows, wanted = manifest.rows, named_domains(config.target, manifest, "data.target") or manifest.domains
    rows = rows[rows["domain"].isin(wanted)].reset_index(drop=True)
    labelled_splits, questions = set(rows["split"][rows["label"] != ""]), []
    if config.split_column and labelled_splits == {"test"}:
        message = "All the labelled images are in the data's test split, which adapt does not fit on."
        advice = "Label others, or add --config.data.split_column='' to fit on these."
        questions.append(Finding("only_test_labels", 1, message, advice, outcome=Outcome.QUESTION))
    if not config.split_column or (rows["split"] == "test").all():
        rows = rows.assign(split="")
    manifest = dataclasses.replace(manifest, rows=rows, domains=tuple(wanted))
    for sentence in manifest.reading:
        log.info("%s", sentence)
    findings = (*manifest.findings, *group_findings(manifest.rows["group"].unique()), *questions)
    settle(findings)
    return dataclasses.replace(manifest, findings=findings)


def with_site_group_rule(
    trained: TrainedModel, config: DataConfig, task: ModelTask, manifest: Manifest
) -> TrainedModel:
    """The rule that the user gives. If the model's was automatic, it becomes "worst" when a group's labels differ."""
    if config.group_rule != "auto":
        return trained.with_group_rule(config.group_rule)
    labelled = dataclasses.replace(manifest, rows=manifest.rows[manifest.rows["label"] != ""])
    config = dataclasses.replace(config, positive=task.positive, classes=task.classes)
    had_no_rule = trained.predictor.group_rule == "none" and task.positive
    if task.group_rule == "auto" and (had_no_rule or group_rule(config, labelled) == "worst"):
        log.info("Some groups have images that differ in label, so each group counts as its worst image.")
        return trained.with_group_rule("worst")
    return trained


def caveats(manifest: Manifest, site: Site, source: Source) -> list[str]:
    """Facts that may invalidate the scores or the guarantees. For the model card, so none names a file or group."""
    found, labelled = notes_of(manifest.findings), site.rows.iloc[site.labelled]
    if (domains := site.rows["domain"].nunique()) > 1:
        found.append(
            f"The images come from {domains:,} domains, which count as one site, so the results describe "
            "their mixture. To take one alone, add --config.data.target=DOMAIN."
        )
    if labelled.empty:
        return found
    if not source.seen.complete:
        found.append(CANNOT_TELL)
    if (labelled["group"] == "").all():
        found.append("No groups were given, so each image counts as another patient's, unless it is a near copy.")
    elif source.seen.complete and not source.seen.knows_groups:
        found.append(NO_PATIENTS)
    return found
