"""The one form that every kind of data takes: a row for each image."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pandas as pd

from pdg_jax.errors import require

MAX_ROWS = 2_000_000
MAX_CLASSES = 10_000
# The domain of data that name none.
ONLY_DOMAIN = "all"


@dataclass(frozen=True)
class Manifest:
    """`rows` has these text columns:

    file    where the image is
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
        classes = tuple(classes) or ordered(rows["label"].unique())
        return cls(rows, classes, tuple(sorted(rows["domain"].unique())), tuple(notes))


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


def ordered(classes: Iterable[str]) -> tuple[str, ...]:
    """By value if all are numbers, so that grades keep their order; otherwise by code point, as in DomainBed."""
    names = sorted(classes)
    return tuple(sorted(names, key=float) if all(re.fullmatch(r"-?\d+(\.\d+)?", name) for name in names) else names)


def _one_spelling(names: pd.Series) -> pd.Series:
    """The commonest spelling stands for all."""
    chosen: dict[str, str] = {}
    counts = names.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    for name in counts.index:
        chosen.setdefault(folded(name), " ".join(unicodedata.normalize("NFC", name).split()))
    return names.map({name: chosen[folded(name)] for name in counts.index})
