"""`audit`: how a config's data are read, what is wrong with them and their splits, and what to do about it."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from ml_collections import ConfigDict

from pdg_jax.data.checks.decoded import decoding_account
from pdg_jax.data.checks.findings import cheap_findings, crossings, domain_alone, roles
from pdg_jax.data.checks.near_copies import near_copy_sets
from pdg_jax.data.dataset import Collection, Dataset
from pdg_jax.data.findings import Finding
from pdg_jax.data.prepare import SKIP_HINT, prepare
from pdg_jax.data.readers.sources import anchored, read_manifest
from pdg_jax.data.splits import named_domains, split_rows
from pdg_jax.errors import UserError, as_urls, listing, require
from pdg_jax.files.arguments import in_buckets, written_file
from pdg_jax.files.paths import json_with, output_file
from pdg_jax.files.storage import cache_folder, fingerprint, write_json
from pdg_jax.reporting.audit_page import is_audit_page, write_audit_page
from pdg_jax.runs.experiment import Experiment
from pdg_jax.training.rehearsal import rehearse


@in_buckets(out=written_file)
def audit(config: ConfigDict, out: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    """Checks the data and the splits that `config` would train on, and draws a page of samples and suspected copies.

    Args:
        config: As `train` takes it.
        out: A JSON file to write the result to. The page goes beside it, as `.html`; without `out`, to the cache.

    Returns:
        How the data were read, their counts, the `findings`, `will_train`, and the path of the `page`.

    Example:
        >>> import pdg_jax
        >>> pdg_jax.audit(pdg_jax.load_config("demo:erm", {"model.image_size": 16}))["will_train"]
        True
    """
    experiment = Experiment.parse(config)
    settings = dataclasses.replace(experiment.settings, data=anchored(experiment.settings.data))
    experiment = dataclasses.replace(experiment, settings=settings)
    file = output_file(out, ".json", json_with("counts", "findings")) if out else None
    page = _page_for(file, experiment)
    dataset = _dataset(experiment)
    manifest, digests = dataset.manifest, pd.Series(pd.factorize(dataset.prepared.digests)[0])

    refusals, unchecked = [], []
    try:
        unchecked = rehearse(experiment, dataset)
    except UserError as error:
        refusals.append(Finding("train_refuses", 1, f"train would stop: {error}", "Change the data or the config."))

    rows = roles(dataset)
    digests = digests[rows.index[dataset.readable[rows.index]]]
    copies = _copy_sets(dataset, digests)
    exact, near = digests[digests.duplicated(keep=False)], copies[digests.groupby(copies).transform("nunique") > 1]
    findings = [
        *refusals,
        *_unreadable(dataset, settings.data.skip_unreadable),
        *cheap_findings(dataset),
        *crossings(rows, near, "near_duplicate", "nearly the same picture"),
    ]
    outcome = {
        "reading": [*manifest.reading, *decoding_account(dataset), _uses(dataset, rows)],
        "images": len(manifest.rows),
        "groups": int(manifest.rows["group"][manifest.rows["group"] != ""].nunique()),
        "counts": _counts(manifest.rows, "label", manifest.classes),
        "split": _counts(rows, "role", ("training", "validation", "target")),
        "unreadable": len(dataset.prepared.faults),
        "exact_duplicates": len(exact),
        "near_duplicates": len(near),
        "exact_copies": _paths_by_set(rows, exact),
        "near_copies": _paths_by_set(rows, near),
        "domain_alone": domain_alone(manifest.rows),
        "findings": [dataclasses.asdict(finding) for finding in findings],
        "will_train": not refusals and (settings.data.skip_unreadable or not dataset.prepared.faults),
        "unchecked": unchecked,
        "page": as_urls(str(page)),
    }
    suspected = copies[copies.duplicated(keep=False)]
    write_audit_page(page, outcome, _verdict(outcome), dataset, suspected, settings.model.image_size)
    if file:
        write_json(file, outcome)
    return outcome


def _page_for(file: Path | None, experiment: Experiment) -> Path:
    if not file:
        return cache_folder("audits") / f"{fingerprint(experiment.plain())}.html"
    page = file.with_suffix(".html").absolute()
    require(
        not page.exists() or (page.is_file() and is_audit_page(page)),
        f"audit draws its page beside --out, and would overwrite {page}, which it did not write. Choose another name.",
    )
    return page


def _dataset(experiment: Experiment) -> Dataset:
    """As `train` loads it, except that unreadable images do not stop it."""
    settings, data = experiment.settings, experiment.settings.data
    manifest = read_manifest(data)
    named_domains(data.target, manifest, "data.target")
    lenient = dataclasses.replace(data, skip_unreadable=True)
    prepared = prepare(manifest.rows["file"].tolist(), lenient, settings.model.image_size)
    # Unless they are to be skipped, unreadable images are split as if they had been mended.
    usable = Collection(manifest, prepared).readable | (not data.skip_unreadable)
    return Dataset(manifest, prepared, split_rows(manifest, data, settings.seed, prepared.digests, usable))


def _uses(dataset: Dataset, rows: pd.DataFrame) -> str:
    parts, count = dataset.parts, rows["role"].value_counts()
    uses = [
        f"{count[role]:,} {verb} ({listing(domains)})"
        for role, verb, domains in (
            ("training", "train", parts.train),
            ("validation", "validate", parts.validation),
            ("target", "are held out and scored", parts.targets),
        )
        if domains
    ]
    if unused := len(dataset.manifest.rows) - len(rows):
        uses.append(f"{unused:,} are not used")
    return f"Of {len(dataset.manifest.rows):,} images, {'; '.join(uses)}."


def _counts(rows: pd.DataFrame, column: str, values: tuple[str, ...]) -> dict[str, dict[str, int]]:
    return pd.crosstab(rows["domain"], rows[column]).reindex(columns=values, fill_value=0).to_dict("index")


def _copy_sets(dataset: Dataset, digests: pd.Series) -> pd.Series:
    """A number for each row of `digests`, which exact and near copies share."""
    distinct = digests.drop_duplicates()
    sets = near_copy_sets(dataset.prepared.records.image, np.asarray(distinct.index))
    return digests.map(pd.Series(sets, distinct.to_numpy()))


def _paths_by_set(rows: pd.DataFrame, sets: pd.Series) -> list[list[str]]:
    return rows["path"][sets.index].groupby(sets, sort=False).agg(list).tolist()


def _unreadable(dataset: Dataset, skipped: bool) -> Iterator[Finding]:
    if faults := [list(each) for each in dataset.unreadable.items()]:
        advice = "Training skips them, and counts them in its results." if skipped else f"{SKIP_HINT}."
        yield Finding("unreadable", len(faults), f"{len(faults):,} image(s) cannot be read.", advice, faults)


def _verdict(outcome: dict[str, Any]) -> str:
    if not outcome["findings"]:
        return "No findings. The data are ready to train."
    consequence = "None stops training." if outcome["will_train"] else "train will refuse to start."
    return f"{len(outcome['findings'])} finding(s). {consequence}"


def summary(outcome: dict[str, Any]) -> str:
    """For the terminal. It begins with how the data were read, and ends with the findings."""
    alone = outcome["domain_alone"]
    lines = [
        "How the data were read:",
        *(f"  {sentence}" for sentence in outcome["reading"]),
        "\n{images:,} images, {groups:,} named groups. {unreadable:,} are unreadable, {exact_duplicates:,} have an "
        "exact copy, and {near_duplicates:,} a near one.".format(**outcome),
        *("\n" + pd.DataFrame(outcome[name]).T.to_string(max_rows=40, max_cols=12) for name in ("counts", "split")),
        "\nThe domain alone predicts the label with a balanced accuracy of {balanced_accuracy:.0%} (chance: "
        "{chance:.0%}) and an accuracy of {accuracy:.0%} (the majority class: {majority_rate:.0%}).\n".format(**alone),
        f"Sample images and suspected copies: {outcome['page']}\n",
        *outcome["unchecked"],
        _verdict(outcome),
    ]
    for number, finding in enumerate(outcome["findings"], 1):
        lines.append(f"{number}. {finding['message']}")
        lines += [f"   For example: {listing(example, 3)}" for example in finding["examples"][:2]]
        lines.append(f"   What to do: {finding['advice']}")
    return "\n".join(lines)
