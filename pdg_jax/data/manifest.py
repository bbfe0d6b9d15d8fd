"""The one form that every kind of data takes: a row for each image."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import pandas as pd

from pdg_jax.errors import listing, require

MAX_ROWS = 2_000_000
MAX_CLASSES = 10_000
# The domain of data that name none.
ONLY_DOMAIN = "all"


@dataclass(frozen=True)
class Remark:
    """Something that a reader guessed, ignored or dropped. Each becomes a finding of `audit` and a warning of `train`."""

    kind: str
    count: int
    message: str
    advice: str
    examples: list[list[str]] = field(default_factory=list)


@dataclass(frozen=True)
class Manifest:
    """`rows` has these text columns:

    file    where the image is; `readers.embedded.read_bytes` reads it
    path    what predictions call it
    label   one of `classes`
    domain  one of `domains`
    group   a patient, lesion or slide; blank if the image is a group of its own
    split   train, validation or test; blank if the data supply no split
    """

    rows: pd.DataFrame
    classes: tuple[str, ...]
    domains: tuple[str, ...]
    # How a benchmark's files differ from the published ones.
    notes: tuple[str, ...] = ()
    # Whether `classes` are grades, lowest first: `data.classes` gave their order, or all are numbers.
    ordered: bool = False
    # Sentences that say which folder level or column became the domain, split, class and group.
    reading: tuple[str, ...] = ()
    remarks: tuple[Remark, ...] = ()

    @classmethod
    def create(cls, rows: pd.DataFrame, classes: Sequence[str] = (), notes: Sequence[str] = ()) -> "Manifest":
        """From `file` and `label`, and any of the other columns. Spellings that differ by case become one."""
        check_rows(len(rows))
        require(len(rows), "The data have no labelled images.")
        defaults = {"path": rows["file"], "domain": ONLY_DOMAIN, "group": "", "split": ""}
        rows = rows.assign(**{name: value for name, value in defaults.items() if name not in rows})
        rows = rows[["file", "path", "label", "domain", "group", "split"]].astype(str).reset_index(drop=True)
        rows = rows.assign(label=_one_spelling(rows["label"]), domain=_one_spelling(rows["domain"]))
        check_classes(rows["label"].nunique())
        classes = tuple(classes) or sorted_classes(rows["label"].unique())
        return cls(rows, classes, tuple(sorted(rows["domain"].unique())), tuple(notes), all_numbers(classes))

    def with_grades(self, listed: str) -> "Manifest":
        """Returns a copy whose classes are those of `data.classes`, in its order and spelling."""
        classes = tuple(name.strip() for name in listed.split(","))
        known = {folded(name): name for name in classes}
        require(all(classes) and len(known) == len(classes), f"data.classes has a blank or a repeated name: {listed}")
        labels = {name: known.get(folded(name)) for name in self.rows["label"].unique()}
        unlisted = sorted(name for name, label in labels.items() if label is None)
        require(
            not unlisted,
            f"The data have labels that data.classes lacks: {listing(unlisted)}. It has {listing(classes)}. "
            "Add them, or rename or drop them with data.label_map.",
        )
        rows = self.rows.assign(label=self.rows["label"].map(labels))
        reading = (*self.reading, f"The classes are grades, in the order of data.classes: {listing(classes, 12)}.")
        return dataclasses.replace(self, rows=rows, classes=classes, ordered=True, reading=reading)


def check_rows(count: int) -> None:
    require(count <= MAX_ROWS, f"The data have more than the limit of {MAX_ROWS:,} images. Train on a sample of them.")


def check_classes(count: int) -> None:
    require(
        count <= MAX_CLASSES,
        f"The data have {count:,} classes, and the limit is {MAX_CLASSES:,}. Is data.label_column a column of ids?",
    )


def folded(name: str) -> str:
    """What two spellings of one name share. macOS decomposes accents, and people vary case and spacing."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def all_numbers(names: Iterable[str]) -> bool:
    return all(re.fullmatch(r"-?\d+(\.\d+)?", name) for name in names)


def sorted_classes(classes: Iterable[str]) -> tuple[str, ...]:
    """By value if all are numbers, so that grades keep their order; otherwise by code point, as in DomainBed."""
    names = sorted(classes)
    return tuple(sorted(names, key=float) if all_numbers(names) else names)


def _one_spelling(names: pd.Series) -> pd.Series:
    """The commonest spelling stands for all."""
    chosen: dict[str, str] = {}
    counts = names.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    for name in counts.index:
        chosen.setdefault(folded(name), " ".join(unicodedata.normalize("NFC", name).split()))
    return names.map({name: chosen[folded(name)] for name in counts.index})
