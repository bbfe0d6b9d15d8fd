"""Checks of how the data were read and split."""

import dataclasses
import re
import shlex
from collections.abc import Iterable, Iterator

import pandas as pd

from pdg_jax.config import DataConfig
from pdg_jax.data.dataset import Dataset
from pdg_jax.data.findings import Finding, Outcome, counted
from pdg_jax.data.manifest import Manifest, indexed, loose_name, normalise_name, waive_questions
from pdg_jax.data.readers.labels import map_key, parse_map
from pdg_jax.data.readers.naming import NO_LABEL, has_pair, split_name, split_names
from pdg_jax.data.splits import named_domains
from pdg_jax.errors import listing
from pdg_jax.labels import all_numbers

# The first always separate labels. The weak ones do so only between names that are classes on their own.
SEPARATORS, WEAK_SEPARATORS = ("|", ";"), (",", "+", "/", "&", " and ", " ")
# A long id that Excel has rounded, perhaps after its source's name.
SHORTENED_ID = re.compile(r"(.*[/ ])?\d([.,]\d+)?e\+\d\d")
# Validation is called small below this share of the images that `data.validation_fraction` asks for.
ENOUGH_VALIDATION = 0.25
# A message spells out a whole label map for at most this many classes.
MAX_IN_A_MAP = 40


def reading_findings(dataset: Dataset) -> list[Finding]:
    manifest, config = dataset.manifest, dataset.config
    findings = [
        *manifest.findings,
        *_doubtful_classes(manifest, config),
        *_near_domains(manifest, config),
        *group_findings(manifest.rows["group"].unique()),
        *_domains_named_for_splits(dataset),
        *_validation(dataset),
    ]
    return list(waive_questions(findings, config))


def near_spellings(names: Iterable[str], role: str) -> Iterator[Finding]:
    """Names that may or may not be one: patients 007 and 7 can be two people, or one whom a spreadsheet shortened."""
    alike = indexed(filter(None, names), lambda name: [loose_name(name, role)])
    if sets := sorted(sorted(each) for each in alike.values() if len(each) > 1):
        examples = listing((" and ".join(map(repr, each)) for each in sets), 4, "; ")
        message = f"Some {role}s differ only by a leading zero, a full stop or a dash"
        note = f"{message}, and count as different ones" + (" that stay on one side." if role == "group" else ".")
        advice = "If they are the same, spell them alike."
        yield Finding(f"near_same_{role}s", len(sets), f"{message}: {examples}.", advice, sets, note=note)


def _doubtful_classes(manifest: Manifest, config: DataConfig) -> Iterator[Finding]:
    """Labels that may not be real classes. Those that `data.classes` or a label map names are intended."""
    classes = manifest.classes
    maps = (config.label_map, *(source.label_map for source in config.sources))
    intended = {normalise_name(name) for each in maps for name in parse_map(each).values()}
    doubtful = [name for name in classes if normalise_name(name) not in intended and not config.classes]

    def key(changes: dict[str, str]) -> str:
        if len(classes) > MAX_IN_A_MAP:
            return f"data.label_map with every class, as in {listing(map('='.join, changes.items()), 2, ',')}"
        return map_key(config.label_map, classes, changes)

    def question(finding: Finding, purpose: str, changes: dict[str, str]) -> Finding:
        advice = f"{purpose}, set {key(changes)}; to keep the classes as they are, {key({x: x for x in changes})}."
        return dataclasses.replace(finding, advice=advice, outcome=Outcome.QUESTION, note="")

    for found in near_spellings(classes, "label"):
        if changes := {name: each[0] for each in found.examples if set(each) & set(doubtful) for name in each}:
            yield question(found, "To merge them", changes)
    words = [name for name in classes if not all_numbers([name])]
    among_numbers = len(words) < len(classes) - len(words)
    odd = [name for name in doubtful if name in words and (among_numbers or NO_LABEL.fullmatch(normalise_name(name)))]
    tests = [name for name in doubtful if split_name(name) == ("test", "")]
    for found in (
        *counted("odd_label", odd, f"class(es) may be a missing or mistyped label: {listing(map(repr, odd))}.", ""),
        *counted("split_as_class", tests, f"class(es) are named like a test split: {listing(tests)}.", ""),
        *multi_label_classes(classes),
    ):
        if changes := {name: "" for (name,) in found.examples if name in doubtful}:
            yield question(found, f"{found.advice} To leave out their images".strip(), changes)


def _near_domains(manifest: Manifest, config: DataConfig) -> Iterator[Finding]:
    """Two spellings of a site matter if one is held out and the other is trained on."""
    for found in near_spellings(manifest.domains, "domain"):
        for key in ("target", "validation_domains"):
            held_out = named_domains(getattr(config, key), manifest, f"data.{key}")
            twins = [name for each in found.examples if set(each) & set(held_out) for name in each]
            if set(twins) - set(held_out):
                names = shlex.quote(",".join(dict.fromkeys(held_out + twins)))
                advice = f"If they are one site, hold out all of it with data.{key}={names}. If not, rename one."
                found = dataclasses.replace(found, advice=advice, outcome=Outcome.QUESTION)
        yield found


def group_findings(names: Iterable[str]) -> list[Finding]:
    """About ids that may separate one patient's images, or pool several patients'."""
    names = list(names)
    shortened = [name for name in names if SHORTENED_ID.fullmatch(normalise_name(name))]
    message = f"id(s) seem to be shortened by a spreadsheet, which pools patients: {listing(map(repr, shortened), 3)}."
    advice = "Export that column as text, name another with data.group_column, or set data.group_column=''."
    return [*near_spellings(names, "group"), *counted("shortened_ids", shortened, message, advice, Outcome.QUESTION)]


def multi_label_classes(classes: Iterable[str]) -> Iterator[Finding]:
    """Classes such as `Edema|Mass`, which come from a table that lists all of an image's labels in one cell."""
    bare = {name: normalise_name(re.sub(r"""[][{}"']""", "", name)) for name in classes}
    alone, left = set(bare.values()), dict(bare)
    for separator in (*SEPARATORS, *WEAK_SEPARATORS):
        parts = {name: [each.strip() for each in text.split(separator) if each.strip()] for name, text in left.items()}
        # `non melanoma` beside `melanoma` is one label, so a space needs a class on every side.
        enough = all if separator == " " else any
        combined = [
            name
            for name, each in parts.items()
            if len(each) > 1 and (separator in SEPARATORS or enough(part in alone for part in each))
        ]
        examples = listing(map(repr, combined), 4)
        message = f"label(s) seem to list several findings with the separator {separator!r}: {examples}."
        advice = "An image has one class: name one finding's column in data.label_column, or map each to a class."
        yield from counted("several_findings", combined, message, advice)
        for name in combined:
            del left[name]


def _domains_named_for_splits(dataset: Dataset) -> list[Finding]:
    config, rows = dataset.config, dataset.manifest.rows
    named = split_names(dataset.manifest.domains)
    domains = [name for name in dataset.sources if name in named and named[name].split != "train"]
    # Such a name may be a mere word, as in `test_bench`, or the config may have dealt with it.
    intended = not config.split_column or config.levels or set(named) - set(dataset.sources)
    unsplit = set(rows["domain"][rows["split"] == ""].unique())
    doubtful = [name for name in domains if name in unsplit and (not named[name].rest or has_pair(named))]
    keys = {"target": config.target.split(","), "validation_domains": config.validation_domains.split(",")}
    for name in domains:
        keys["target" if named[name].split == "test" else "validation_domains"].append(name)
    held_out = [f"data.{key}={shlex.quote(','.join(filter(None, names)))}" for key, names in keys.items() if any(names)]
    message = f"domain(s) are named like a validation or test split, but are trained on: {listing(domains)}."
    advice = f"To hold them out, set {' and '.join(held_out)}; to train on them, data.split_column=''."
    note = "domain(s) that are named like a validation or test split are among the sources."
    outcome = Outcome.QUESTION if doubtful and not intended else Outcome.FACT
    return counted("split_as_domain", domains, message, advice, outcome, note)


def _validation(dataset: Dataset) -> Iterator[Finding]:
    rows, fraction = dataset.manifest.rows, dataset.parts.drawn_fraction
    validation, training = rows.iloc[dataset.validation_rows], rows.iloc[dataset.train_rows]
    total = len(training) + len(validation)
    if validation.empty:
        cause, fix = _why_validation_is_small(training, fraction)
        note = f"None of the {total:,} source images is in validation, so no step is selected and nothing is calibrated"
        if fraction:
            fix += " To train without validation, set data.validation_fraction=0."
        outcome = Outcome.QUESTION if fraction else Outcome.FACT
        yield Finding("no_validation", total, f"{note}: {cause}.", fix, outcome=outcome, note=f"{note}.")
    elif len(validation) < ENOUGH_VALIDATION * fraction * total:
        cause, fix = _why_validation_is_small(training, fraction)
        note = f"Only {len(validation):,} of the {total:,} source images are in validation"
        yield Finding("little_validation", len(validation), f"{note}: {cause}.", fix, note=f"{note}.")
    elif absent := sorted(set(training["label"].unique()) - set(validation["label"].unique())):
        note = f"No validation image is of the class {listing(absent)}, so selection and calibration do not see it."
        advice = "Add images of it from more patients, or raise data.validation_fraction."
        yield Finding("class_not_validated", len(absent), note, advice, [[name] for name in absent], note=note)


def _why_validation_is_small(training: pd.DataFrame, fraction: float) -> tuple[str, str]:
    if not fraction:
        return "data.validation_fraction is 0, or the given validation images are not usable", "Set it to 0.2."
    cells = training.groupby(["domain", "label"]).size()
    if cells.median() * fraction <= 0.5:
        cause = f"each domain gives {fraction:.0%} of a class, and typically has only {cells.median():.0f} image(s)"
        return cause, "Set data.validation_domains, raise data.validation_fraction, or set data.domain_column=''."
    cause = f"a group, or a set of identical files, stays on one side, and they are too large to make up {fraction:.0%}"
    fix = "Otherwise set data.validation_domains, or raise data.validation_fraction."
    return cause, f"If the groups are sites or classes and not patients, set data.group_column=''. {fix}"
