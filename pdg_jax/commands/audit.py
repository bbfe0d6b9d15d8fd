"""`audit`: how a config's data are read, what is wrong with them and their splits, and what to do about it."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import jax
import pandas as pd
from ml_collections import ConfigDict

from pdg_jax.config import DataConfig
from pdg_jax.data.checks import by_label, decoding_summary, domain_alone, roles
from pdg_jax.data.dataset import Dataset
from pdg_jax.data.findings import Finding, Outcome, first_few
from pdg_jax.data.prepare import Prepared, prepare
from pdg_jax.devices.hardware import choose_layout
from pdg_jax.discovery.shortcuts import Shortcut
from pdg_jax.errors import UserError, listing, require
from pdg_jax.files.arguments import in_buckets, written_file
from pdg_jax.files.paths import json_with, output_file
from pdg_jax.files.storage import cache_folder, fingerprint, write_json
from pdg_jax.inference.earlier_model import load_start, with_inherited
from pdg_jax.pretrained.default import chosen_backbone
from pdg_jax.pretrained.sources import needs_download
from pdg_jax.reporting.audit_page import is_audit_page, write_audit_page
from pdg_jax.reporting.findings import counted
from pdg_jax.reporting.shortcuts import measure_shortcuts, shortcuts_in_words
from pdg_jax.runs.experiment import Experiment
from pdg_jax.training.debiasing import with_chosen_debias
from pdg_jax.training.new_data import new_dataset
from pdg_jax.training.plan import plan_run, resolve
from pdg_jax.urls import as_urls

DOMAIN_ALONE = (
    "\nThe domain alone predicts the label with a balanced accuracy of {balanced_accuracy:.0%} (chance: {chance:.0%}) "
    "and an accuracy of {accuracy:.0%} (the majority class: {majority_rate:.0%})."
)


@in_buckets(out=written_file)
def audit(config: ConfigDict, out: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    """Checks the data and the splits that `config` would train on, and draws a page of samples and suspected copies.

    Args:
        config: As `train` takes it.
        out: A JSON file to write the result to. The page goes beside it, as `.html`; without `out`, to the cache.

    Returns:
        How the data were read, their counts, the `findings`, `shortcuts`, `will_train`, and the path of the `page`.

    Example:
        >>> import pdg_jax
        >>> pdg_jax.audit(pdg_jax.load_config("demo:erm", {"model.image_size": 16}))["will_train"]
        True
    """
    experiment = Experiment.parse(config).with_absolute_paths()
    file = output_file(out, ".json", json_with("counts", "findings")) if out else None
    page = _page_for(file, experiment)
    experiment = with_inherited(experiment)
    settings = experiment.settings
    dataset, findings = new_dataset(settings, _skipping_unreadable)
    manifest, unchecked, shortcuts = dataset.manifest, list[str](), list[Shortcut]()
    try:
        unchecked, shortcuts = _check_plan(experiment, dataset)
    except UserError as error:
        advice = "Change the data or the config."
        findings.append(Finding("train_refuses", 1, f"train would stop: {error}", advice, outcome=Outcome.QUESTION))
    findings.sort(key=lambda each: each.outcome != Outcome.QUESTION)

    rows = manifest.rows[dataset.readable]
    digests, copies = (
        pd.Series(pd.factorize(each)[0])[rows.index] for each in (dataset.prepared.digests, dataset.copies.sets)
    )
    exact, near = digests[digests.duplicated(keep=False)], copies[digests.groupby(copies).transform("nunique") > 1]
    outcome = {
        "reading": [*manifest.reading, *decoding_summary(dataset), _uses(dataset, roles(dataset))],
        "images": len(manifest.rows),
        "groups": int(manifest.rows["group"][manifest.rows["group"] != ""].nunique()),
        "counts": _counts(by_label(manifest.rows, manifest.space), "label", manifest.classes),
        "split": _counts(roles(dataset), "role", ("training", "validation", "target")),
        "unreadable": len(dataset.prepared.errors),
        "exact_duplicates": len(exact),
        "near_duplicates": len(near),
        "exact_copies": _paths_by_set(rows, exact),
        "near_copies": _paths_by_set(rows, near),
        "domain_alone": None if manifest.space.multilabel else domain_alone(manifest.rows),
        "shortcuts": [each.to_json(dataset) for each in shortcuts],
        "findings": [dataclasses.asdict(finding) for finding in findings],
        "will_train": all(each.outcome != Outcome.QUESTION for each in findings),
        "unchecked": unchecked,
        "page": as_urls(str(page)),
    }
    suspected = copies[copies.duplicated(keep=False)]
    write_audit_page(page, outcome, _verdict(outcome), dataset, suspected, shortcuts, settings.model.image_size)
    if file:
        write_json(file, outcome)
    return outcome


def _check_plan(experiment: Experiment, dataset: Dataset) -> tuple[list[str], list[Shortcut]]:
    """Raises what `train` would before its first step.

    Returns what needs a download or other processes to check, and the possible shortcuts.
    """
    experiment = with_chosen_debias(experiment, dataset)[0]
    backbone = chosen_backbone(experiment.settings.model.pretrained)
    experiment, runtime, unchecked = experiment.with_backbone(backbone), experiment.settings.runtime, []
    if runtime.distributed or runtime.processes > 1:
        unchecked.append("The devices of the other processes were not checked.")
        layout = choose_layout(dataclasses.replace(runtime, fsdp=1), jax.local_devices()[:1])
    else:
        layout = choose_layout(runtime)
    if backbone and needs_download(backbone):
        resolve(experiment, dataset, layout)
        unchecked.append(f"{backbone} is not downloaded yet, so the settings were not checked against it.")
        return unchecked, measure_shortcuts(dataset, None, runtime, layout)
    start = load_start(experiment.settings.model)
    plan_run(resolve(experiment, dataset, layout, start.weights.architecture), dataset, start, layout)
    return unchecked, measure_shortcuts(dataset, start.weights, runtime, layout)


def _page_for(file: Path | None, experiment: Experiment) -> Path:
    if not file:
        return cache_folder("audits") / f"{fingerprint(experiment.plain())}.html"
    page = file.with_suffix(".html").absolute()
    require(
        not page.exists() or (page.is_file() and is_audit_page(page)),
        f"audit draws its page beside --out, and would overwrite {page}, which it did not write. Choose another name.",
    )
    return page


def _skipping_unreadable(files: list[str], config: DataConfig, image_size: int) -> Prepared:
    """`train` stops at the first unreadable images, but an audit lists them all."""
    return prepare(files, dataclasses.replace(config, skip_unreadable=True), image_size)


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


def _paths_by_set(rows: pd.DataFrame, sets: pd.Series) -> list[list[str]]:
    return rows["path"][sets.index].groupby(sets, sort=False).agg(list).tolist()


def _verdict(outcome: dict[str, Any]) -> str:
    count = len(outcome["findings"])
    if not count:
        return "No findings. The data are ready to train."
    harmless = "It does not stop training." if count == 1 else "None stops training."
    return f"{counted(count, 'finding')}. {harmless if outcome['will_train'] else 'train will refuse to start.'}"


def summary(outcome: dict[str, Any]) -> str:
    """For the terminal. It begins with how the data were read, and ends with the findings."""
    alone, cues = outcome["domain_alone"], [(each["name"], each["auc"]) for each in outcome["shortcuts"]]
    lines = [
        "How the data were read:",
        *(f"  {sentence}" for sentence in outcome["reading"]),
        "\n{images:,} images, {groups:,} named groups. {unreadable:,} are unreadable, {exact_duplicates:,} have an "
        "exact copy, and {near_duplicates:,} a near one.".format(**outcome),
        *("\n" + pd.DataFrame(outcome[name]).T.to_string(max_rows=40, max_cols=12) for name in ("counts", "split")),
        *([DOMAIN_ALONE.format(**alone)] if alone else []),
        *([shortcuts_in_words(cues)] if cues else []),
        f"\nSample images and suspected copies: {outcome['page']}\n",
        *outcome["unchecked"],
        _verdict(outcome),
    ]
    for number, finding in enumerate(outcome["findings"], 1):
        lines.append(f"{number}. {finding['message']}")
        lines += [f"   For example: {first_few(example, 3)}" for example in finding["examples"][:2]]
        lines += [f"   What to do: {finding['advice']}"] if finding["advice"] else []
    return "\n".join(lines)
