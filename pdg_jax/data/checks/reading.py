"""Checks of how the data were read and split."""

import re
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from pdg_jax.data.dataset import Dataset
from pdg_jax.data.findings import Finding
from pdg_jax.data.manifest import Account, Manifest, all_numbers, folded
from pdg_jax.data.readers.split_names import split_name, split_names
from pdg_jax.errors import listing

# These part findings wherever they stand. The others do so only between names that are classes on their own.
SEPARATORS, WEAK_SEPARATORS = ("|", ";"), (",", "+", "/", "&", " and ", " ")
# What spreadsheets and programs write in place of a value.
NO_VALUE = re.compile(r"n/?a|nan|null|<na>|-?inf|\?+|-{2,}|#[a-z/0]+[!?]?")
# A group may also have its source's name before it, or be a long id that Excel has cut short.
NO_ID = re.compile(rf"(.*/)?({NO_VALUE.pattern}|-|none|unknown|\d[.,]\d+e\+\d\d)")
# Validation is called small below this share of the images that `data.validation_fraction` asks for.
ENOUGH_VALIDATION = 0.25


def reading_remarks(dataset: Dataset) -> list[Finding]:
    manifest = dataset.manifest
    return [
        *manifest.remarks,
        *(each for role in ("label", "domain") for each in near_spellings(manifest.rows[role].unique(), role)),
        *group_remarks(manifest.rows["group"].unique()),
        *_odd_labels(manifest),
        *several_findings(manifest.classes),
        *_named_for_splits(dataset),
        *_validation(dataset),
    ]


def near_spellings(names: Iterable[str], role: str) -> Iterator[Finding]:
    """Names that may or may not be one: patients 007 and 7 can be two people, or one whom a spreadsheet shortened."""
    alike: dict[str, list[str]] = {}
    for name in filter(None, names):
        alike.setdefault(_skeleton(name, role), []).append(name)
    if sets := sorted(sorted(each) for each in alike.values() if len(each) > 1):
        examples = listing((" and ".join(map(repr, each)) for each in sets), 4, "; ")
        cure = "merge them with data.label_map" if role == "label" else "spell them alike"
        yield Finding(
            f"near_same_{role}s",
            len(sets),
            f"Some {role}s differ only by a leading zero, a full stop or a dash, and are kept apart: {examples}.",
            f"If they are the same, {cure}.",
            sets,
        )


def _skeleton(name: str, role: str) -> str:
    name = folded(name)
    if role == "label" and re.fullmatch(r"[+-]?\d*[.,]?\d+", name):
        return str(float(name.replace(",", ".")))
    name = re.sub(r"(?<=\d),(?=\d{3}\b)", "", name)
    # A point between digits is a decimal one, and a leading dash is a sign.
    name = re.sub(r"(?<!\d)\.|\.(?!\d)", "", name)
    name = re.sub(r"(?<![\d.])0+(?=\d)", "", name)
    return re.sub(r"(?<=\d)[ _-]+(?=\d)|((?<=\w)[ _-]+(?=\w))", lambda found: "" if found[1] else "_", name).strip()


def _odd_labels(manifest: Manifest) -> list[Finding]:
    """Everything stays text, so a cell that stands for no value becomes a class."""
    account = Account()
    words = [name for name in manifest.classes if not all_numbers([name])]
    among_numbers = len(words) < len(manifest.classes) - len(words)
    labels = [name for name in words if not manifest.ordered and (among_numbers or NO_VALUE.fullmatch(folded(name)))]
    account.remark(
        "odd_label",
        labels,
        f"class(es) may stand for a missing or mistyped label: {listing(map(repr, labels))}.",
        "If so, correct those rows, or drop them with data.label_map.",
    )
    return account.remarks


def group_remarks(names: Iterable[str]) -> list[Finding]:
    """On ids that may part one patient's images, or that stand for no value and so make one large group."""
    names = list(names)
    account = Account(remarks=list(near_spellings(names, "group")))
    groups = [name for name in names if NO_ID.fullmatch(folded(name))]
    account.remark(
        "odd_group",
        groups,
        f"group(s) may stand for a missing or shortened id, and tie unrelated images: {listing(map(repr, groups))}.",
        "Restore the ids, or blank them: a blank makes each image a group of its own.",
    )
    return account.remarks


def several_findings(classes: Iterable[str]) -> Iterator[Finding]:
    """Classes such as `Edema|Mass`, which come from a table that lists all of an image's findings in one cell."""
    bare = {name: folded(re.sub(r"""[][{}"']""", "", name)) for name in classes}
    alone, left = set(bare.values()), dict(bare)
    for separator in (*SEPARATORS, *WEAK_SEPARATORS):
        parts = {name: [each.strip() for each in text.split(separator) if each.strip()] for name, text in left.items()}
        # `non melanoma` beside `melanoma` is one finding, so a space needs a class on every side.
        enough = all if separator == " " else any
        combined = [
            name
            for name, each in parts.items()
            if len(each) > 1 and (separator in SEPARATORS or enough(part in alone for part in each))
        ]
        if combined:
            yield Finding(
                "several_findings",
                len(combined),
                f"{len(combined):,} label(s) seem to list several findings with the separator {separator!r}, and each "
                f"combination is a class of its own: {listing(map(repr, combined), 4)}.",
                "An image has one class. Map each combination to a class, or to nothing, with data.label_map; or add "
                "a column for the one finding that you want, and set data.label_column.",
                [[name] for name in combined],
            )
            for name in combined:
                del left[name]


def _named_for_splits(dataset: Dataset) -> list[Finding]:
    account = Account()
    domains = [name for name, found in split_names(dataset.sources).items() if found.split != "train"]
    account.remark(
        "split_as_domain",
        domains,
        f"domain(s) are named like a validation or test split, and yet train: {listing(domains)}.",
        "Hold them out with data.target or data.validation_domains, or rename them.",
    )
    classes = [name for name in dataset.manifest.classes if split_name(name) == ("test", "")]
    account.remark(
        "split_as_class",
        classes,
        f"class(es) are named like a test split: {listing(classes)}.",
        "If these are unlabelled images, move them away, or drop them with data.label_map.",
    )
    return account.remarks


def _validation(dataset: Dataset) -> Iterator[Finding]:
    rows, parts = dataset.manifest.rows, dataset.parts
    if len(parts.parted):
        yield Finding(
            "left_out_of_validation",
            len(parts.parted),
            f"{len(parts.parted):,} image(s) of DomainBed's out split share a group or their bytes with a training "
            "image, so they neither train nor validate.",
            "data.split=stratified keeps groups and copies on one side, and uses every image.",
            [[path] for path in rows["path"].iloc[parts.parted]],
        )
    validation = rows.iloc[np.concatenate([np.zeros(0, int), *parts.validation.values()])]
    training = rows.iloc[dataset.train_rows]
    total = len(training) + len(validation)
    if validation.empty:
        cause, cure = _why_few_validate(training, parts.drawn_fraction)
        message = f"None of the {total:,} source images validates, so no step is selected and nothing is calibrated"
        yield Finding("no_validation", total, f"{message}: {cause}.", cure)
    elif len(validation) < ENOUGH_VALIDATION * parts.drawn_fraction * total:
        cause, cure = _why_few_validate(training, parts.drawn_fraction)
        message = f"Only {len(validation):,} of the {total:,} source images validate: {cause}."
        yield Finding("little_validation", len(validation), message, cure)
    elif absent := sorted(set(training["label"].unique()) - set(validation["label"].unique())):
        yield Finding(
            "class_not_validated",
            len(absent),
            f"No validation image is of the class {listing(absent)}, so selection and calibration do not see it.",
            "Add images of it from more patients, or raise data.validation_fraction.",
            [[name] for name in absent],
        )


def _why_few_validate(training: pd.DataFrame, fraction: float) -> tuple[str, str]:
    if not fraction:
        return "data.validation_fraction is 0, or the images named to validate are not usable", "Set it to 0.2."
    cells = training.groupby(["domain", "label"]).size()
    if cells.median() * fraction <= 0.5:
        return (
            f"each domain gives {fraction:.0%} of each class, and a domain typically has only {cells.median():.0f} "
            "image(s) of one",
            "Let whole domains validate with data.validation_domains, merge the domains (data.domain_column=''), or "
            "raise data.validation_fraction.",
        )
    return (
        f"a group, or a set of identical files, stays on one side, and they are too large to make up {fraction:.0%}",
        "Check that data.group_column names patients and not sites or classes; or set data.validation_domains, or "
        "raise data.validation_fraction.",
    )
