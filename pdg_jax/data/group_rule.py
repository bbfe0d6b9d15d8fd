"""The rule by which the images of a patient, or other group, get one label and one prediction."""

from collections.abc import Iterator
from typing import Literal

from pdg_jax.config import DataConfig
from pdg_jax.data.findings import Finding, Outcome
from pdg_jax.data.manifest import Manifest
from pdg_jax.data.positive import positive_indices


def group_rule(config: DataConfig, manifest: Manifest) -> Literal["mean", "worst", "none"]:
    """`auto` is the mean while each group has one label. A patient with a melanoma and two moles has a melanoma."""
    if config.group_rule != "auto":
        return config.group_rule
    if config.benchmark or not _mixed_groups(manifest):
        return "mean"
    return "worst" if config.classes or positive_indices(config.positive, manifest.classes) else "none"


def rule_findings(config: DataConfig, manifest: Manifest) -> Iterator[Finding]:
    rule = group_rule(config, manifest)
    if config.group_rule != "auto" or rule == "mean":
        return
    count = _mixed_groups(manifest)
    message = f"{count:,} group(s) have images that differ in label"
    if rule == "worst":
        message += ", so each group counts as its worst image."
        yield Finding("mixed_groups", count, message, "", outcome=Outcome.FIXED)
    else:
        message += ", and no class is known to be the worse, so there are no scores or predictions by group."
        advice = "For those, set data.positive or data.classes; or data.group_rule=mean, for the commonest label."
        yield Finding("mixed_groups", count, message, advice, outcome=Outcome.FIXED, note=message)


def _mixed_groups(manifest: Manifest) -> int:
    named = manifest.rows[manifest.rows["group"] != ""]
    return int((named.groupby(["domain", "group"])["label"].nunique() > 1).sum())
