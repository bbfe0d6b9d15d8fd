"""`audit`: what is wrong with the data and splits that a config would train on, and what to do about it."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from ml_collections import ConfigDict

from pdg_jax.data.checks.findings import Finding, cheap_findings, crossings, domain_alone, roles
from pdg_jax.data.checks.near_copies import near_copy_sets
from pdg_jax.data.dataset import Collection, Dataset
from pdg_jax.data.prepare import SKIP_HINT, prepare
from pdg_jax.data.readers.sources import anchored, read_manifest
from pdg_jax.data.splits import named_domains, split_rows
from pdg_jax.errors import listing
from pdg_jax.files.storage import output_file, write_json
from pdg_jax.runs.experiment import Experiment


def audit(config: ConfigDict, out: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    """Returns the counts and the findings, and writes them to `out` if that is given."""
    settings = Experiment.parse(config).settings
    data, file = anchored(settings.data), output_file(out, ".json") if out else None
    manifest = read_manifest(data)
    named_domains(data.target, manifest, "data.target")
    prepared = prepare(
        manifest.rows["file"].tolist(), dataclasses.replace(data, skip_unreadable=True), settings.model.image_size
    )
    # Unless they are to be skipped, unreadable images are split as if they had been mended.
    usable = Collection(manifest, prepared).readable | (not data.skip_unreadable)
    dataset = Dataset(manifest, prepared, split_rows(manifest, data, settings.seed, prepared.digests, usable))

    rows = roles(dataset)
    readable = rows[dataset.readable[rows.index]]
    near = _near_copies(dataset, readable)
    findings = [
        *_unreadable(dataset, data.skip_unreadable),
        *cheap_findings(dataset),
        *crossings(rows, near, "near_duplicate", "nearly the same picture"),
    ]
    outcome = {
        "images": len(manifest.rows),
        "groups": int(manifest.rows["group"][manifest.rows["group"] != ""].nunique()),
        "counts": _counts(manifest.rows, "label", manifest.classes),
        "split": _counts(rows, "role", ("training", "validation", "target")),
        "unreadable": len(prepared.faults),
        "exact_duplicates": int(pd.Series(prepared.digests[readable.index]).duplicated(keep=False).sum()),
        "near_duplicates": len(near),
        "domain_alone": domain_alone(manifest.rows),
        "findings": [dataclasses.asdict(finding) for finding in findings],
    }
    if file:
        write_json(file, outcome)
    return outcome


def _counts(rows: pd.DataFrame, column: str, values: tuple[str, ...]) -> dict[str, dict[str, int]]:
    return pd.crosstab(rows["domain"], rows[column]).reindex(columns=values, fill_value=0).to_dict("index")


def _near_copies(dataset: Dataset, rows: pd.DataFrame) -> pd.Series:
    """A set's number for each row that has a near copy with other bytes."""
    if rows.empty:
        return pd.Series([], index=rows.index, dtype=int)
    sets = pd.Series(near_copy_sets(dataset.prepared.records, np.asarray(rows.index)), rows.index)
    return sets[pd.Series(dataset.prepared.digests[rows.index], rows.index).groupby(sets).transform("nunique") > 1]


def _unreadable(dataset: Dataset, skipped: bool) -> Iterator[Finding]:
    if faults := [list(each) for each in dataset.unreadable.items()]:
        advice = "Training skips them, and counts them in its results." if skipped else f"{SKIP_HINT}."
        yield Finding("unreadable", len(faults), f"{len(faults):,} image(s) cannot be read.", advice, faults)


def summary(outcome: dict[str, Any]) -> str:
    """For the terminal. It ends with the findings."""
    alone = outcome["domain_alone"]
    lines = [
        "{images:,} images, {groups:,} named groups. {unreadable:,} are unreadable, {exact_duplicates:,} have an exact "
        "copy, and {near_duplicates:,} a near one.".format(**outcome),
        *("\n" + pd.DataFrame(outcome[name]).T.to_string(max_rows=40, max_cols=12) for name in ("counts", "split")),
        "\nThe domain alone predicts the label with a balanced accuracy of {balanced_accuracy:.0%} (chance: "
        "{chance:.0%}) and an accuracy of {accuracy:.0%} (the majority class: {majority_rate:.0%}).\n".format(**alone),
        f"{len(outcome['findings'])} finding(s):"
        if outcome["findings"]
        else "No findings. The data are ready to train.",
    ]
    for number, finding in enumerate(outcome["findings"], 1):
        lines.append(f"{number}. {finding['message']}")
        lines += [f"   For example: {listing(example, 3)}" for example in finding["examples"][:2]]
        lines.append(f"   What to do: {finding['advice']}")
    return "\n".join(lines)
