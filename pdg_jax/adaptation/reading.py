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
from pdg_jax.errors import listing
from pdg_jax.evaluation.seen import in_seen_group

log = logging.getLogger(__name__)


def site_manifest(config: DataConfig, classes: tuple[str, ...], record: dict[str, Any] | None) -> Manifest:
    """The domains that `data.target` names, or all. `record` is the run's, if the model is one."""
    manifest = read_partly_labelled(config, classes, record["data"] if record else {})
    if wanted := named_domains(config.target, manifest, "data.target"):
        rows = manifest.rows[manifest.rows["domain"].isin(wanted)].reset_index(drop=True)
        manifest = dataclasses.replace(manifest, rows=rows, domains=tuple(wanted))
    remarks = (*manifest.remarks, *group_remarks(manifest.rows["group"].unique()))
    for remark in remarks:
        log.warning("%s %s", remark.message, remark.advice)
    return dataclasses.replace(manifest, remarks=remarks)


def notes_on_site(manifest: Manifest, site: Site, source: Source) -> list[str]:
    notes, groups = list(source.notes), site.rows["group"]
    if len(domains := sorted(site.rows["domain"].unique())) > 1:
        notes.append(
            f"The images come from {len(domains):,} domains ({listing(domains)}), which count as one site. "
            "The guarantees are for their mixture. To fit one alone, add --config.data.target=DOMAIN."
        )
    if source.seen and len(known := groups[in_seen_group(source.seen, groups, manifest.sources)]):
        notes.append(
            f"{len(known):,} image(s) are in {known.nunique():,} group(s) with the name of one that trained or "
            f"validated the model: {listing(known.unique(), 3)}. If those are the same patients, remove them."
        )
    for note in notes:
        log.warning("%s", note)
    return [*notes, *(f"{remark.message} {remark.advice}" for remark in manifest.remarks)]
