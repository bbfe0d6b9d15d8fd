"""The positive classes, which are never guessed, and the rule that gives a patient's images one label."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal

from pdg_jax.config import DataConfig
from pdg_jax.data.findings import Finding, Outcome
from pdg_jax.data.manifest import Manifest, normalise_name
from pdg_jax.errors import require, unknown

# Two classes whose names alone say which is positive: the second.
OPPOSITES = (
    *(("0", "1"), ("-1", "1"), ("no", "yes"), ("n", "y"), ("false", "true"), ("negative", "positive"), ("neg", "pos")),
    *(("absent", "present"), ("normal", "abnormal"), ("benign", "malignant")),
)


def positive_indices(listed: str, classes: Sequence[str]) -> tuple[int, ...]:
    """Those that `data.positive` lists, or else the one that the names imply. A name with a comma can stand alone."""
    known = {normalise_name(each): index for index, each in enumerate(classes)}
    names = [listed] if normalise_name(listed) in known else list(filter(None, map(str.strip, listed.split(","))))
    if not names:
        return positive_by_name(classes)
    for name in names:
        if normalise_name(name) not in known:
            raise unknown("class in data.positive", name, classes)
    indices = tuple(sorted({known[normalise_name(name)] for name in names}))
    require(len(indices) < len(classes), "data.positive names every class. Leave out those that are negative.")
    return indices


def positive_by_name(classes: Sequence[str]) -> tuple[int, ...]:
    """Of two classes: `1` beside `0`, `yes` beside `no`, or `tumour` beside `no tumour`. Otherwise none.

    `not` and `non` settle nothing, since `non-healthy` is as common as `non-melanoma`.
    """
    names = [normalise_name(each) for each in classes]
    if len(names) != 2:
        return ()
    for index, (name, other) in enumerate((names, names[::-1])):
        if (other, name) in OPPOSITES or re.fullmatch(rf"no[ _-]+{re.escape(name)}", other):
            return (index,)
    return ()


def group_rule(config: DataConfig, manifest: Manifest) -> Literal["mean", "worst", "none"]:
    """`auto` is the mean while each group has one label. A patient with a melanoma and two moles has a melanoma."""
    if config.group_rule != "auto":
        return config.group_rule
    if config.benchmark or not _mixed_groups(manifest):
        return "mean"
    has_worse = config.classes or manifest.kind == "multilabel" or positive_indices(config.positive, manifest.classes)
    return "worst" if has_worse else "none"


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
        advice = "For those, set data.positive or data.classes; or data.group_rule=mean, for the most common label."
        yield Finding("mixed_groups", count, message, advice, outcome=Outcome.FIXED, note=message)


def _mixed_groups(manifest: Manifest) -> int:
    named = manifest.rows[manifest.rows["group"] != ""]
    return int((named.groupby(["domain", "group"])["label"].nunique() > 1).sum())
