"""Which images are the site's, and what the user should know about how they were read."""

import dataclasses
import logging
from typing import Any

from pdg_jax.adaptation.site import Site
from pdg_jax.adaptation.source import Source
from pdg_jax.config import DataConfig
from pdg_jax.data.checks.reading import group_remarks
from pdg_jax.data.manifest import Manifest
from pdg_jax.data.readers.partly_labelled import read_partly_labelled
from pdg_jax.data.splits import named_domains
from pdg_jax.evaluation.seen import INCOMPLETE, in_seen_group

log = logging.getLogger(__name__)


def site_manifest(config: DataConfig, classes: tuple[str, ...], task: dict[str, Any]) -> Manifest:
    """The domains that `data.target` names, or all. `task` is the model's."""
    manifest = read_partly_labelled(config, classes, task)
    if wanted := named_domains(config.target, manifest, "data.target"):
        rows = manifest.rows[manifest.rows["domain"].isin(wanted)].reset_index(drop=True)
        manifest = dataclasses.replace(manifest, rows=rows, domains=tuple(wanted))
    for sentence in manifest.reading:
        log.info("%s", sentence)
    remarks = (*manifest.remarks, *group_remarks(manifest.rows["group"].unique()))
    for remark in remarks:
        log.warning("%s %s", remark.message, remark.advice)
    return dataclasses.replace(manifest, remarks=remarks)


def caveats(manifest: Manifest, site: Site, source: Source) -> list[str]:
    """What may undo the scores or the guarantees. They go in the model card, so they name no file or group."""
    found, labelled = [], site.rows.iloc[site.labelled]
    if (domains := site.rows["domain"].nunique()) > 1:
        found.append(
            f"The images come from {domains:,} domains, which count as one site, so all of this is about their "
            "mixture. To take one alone, add --config.data.target=DOMAIN."
        )
    if labelled.empty:
        return found
    if "groups" in source.seen and (count := in_seen_group(source.seen, labelled["group"], manifest.sources).sum()):
        found.append(
            f"{count:,} labelled image(s) are in a group with the name of one that trained or validated the model. "
            "If those are the same patients, remove them and adapt again."
        )
    if "training" not in source.seen or INCOMPLETE in source.seen:
        found.append("This model cannot tell which images it trained on. If any are among these, it is flattered.")
    if (labelled["group"] == "").all():
        found.append("No groups were given, so each image counts as another patient's.")
    if (labelled["split"] == "test").any():
        found.append("The data's own split was not followed: its test images were fitted too.")
    if conflicts := (labelled["label"].groupby(site.lots[site.labelled]).nunique() > 1).sum():
        found.append(f"{conflicts:,} image(s) occur twice, with different labels. audit names them.")
    return found


def notes_on_site(manifest: Manifest, source: Source) -> list[str]:
    for note in source.notes:
        log.warning("%s", note)
    return [*source.notes, *manifest.reading, *(f"{each.message} {each.advice}" for each in manifest.remarks)]
