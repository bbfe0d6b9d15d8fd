"""The one form that every kind of data takes: a row for each image."""

import dataclasses
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from pdg_jax.config import DataConfig
from pdg_jax.data.findings import Finding, Outcome, counted, require_answers
from pdg_jax.errors import UserError, bullets, listing, require
from pdg_jax.labels import UNKNOWN, Kind, Labels, LabelSpace, all_numbers
from pdg_jax.urls import as_urls

MAX_ROWS = 2_000_000
MAX_CLASSES = 10_000
# The domain of data that name none.
ONLY_DOMAIN = "all"
# Begins the name, in a manifest's rows, of any other column of the data's table.
OTHER_COLUMN = "column "
# Dashes and curly apostrophes become plain. NULs, soft hyphens, zero-width spaces and marks of direction go.
TYPOGRAPHY = str.maketrans("\u2010\u2013\u2014\u2212\u2018\u2019", "----''", "\0\u00ad\u200b\u200e\u200f\u2060\ufeff")


@dataclass
class ReaderLog:
    """How a reader understood the data, and what it found. Both go into the manifest."""

    reading: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    # Whether an open question makes a manifest impossible.
    refused: bool = False
    # Where an image may have several labels: their names, and as in `Manifest`.
    labels: tuple[str, ...] | None = None
    lists_every_label: bool = False

    def say(self, sentence: str) -> None:
        self.reading.append(as_urls(sentence))

    def count(
        self, kind: str, items: Iterable[object], message: str, advice: str, outcome: Outcome, note: str = ""
    ) -> None:
        self.findings += counted(kind, items, message, advice, outcome, note)

    def ask(self, kind: str, message: str, advice: str) -> None:
        self.findings.append(Finding(kind, 1, as_urls(message), as_urls(advice), outcome=Outcome.QUESTION))

    def refuse(self, message: str, advice: str = "") -> None:
        """The reader continues as far as it can, and `stop_if_refused` then lists this with the other questions."""
        self.ask("refused", message, advice)
        self.refused = True

    def stop_if_refused(self) -> None:
        if self.refused:
            require_answers(self.findings)

    def extend(self, other: "ReaderLog | Manifest", prefix: str = "") -> None:
        self.reading += [prefix + sentence for sentence in other.reading]
        self.findings += [dataclasses.replace(each, message=prefix + each.message) for each in other.findings]


@dataclass(frozen=True)
class Manifest:
    """`rows` has these text columns:

    file    where the image is; `readers.embedded.read_bytes` reads it
    path    what predictions call it
    label   one of `classes`, or several, as `MultiLabelSpace` writes them; blank only if labels were optional
    domain  one of `domains`
    group   a patient, lesion or slide; blank if the image is a group of its own
    split   train, validation or test; blank if the data supply no split

    `split_folder` is the name of the folder or shard that gave the split, such as `valid`; blank if none did.
    Any other columns that were read begin with `OTHER_COLUMN`.
    """

    rows: pd.DataFrame
    classes: tuple[str, ...]
    domains: tuple[str, ...]
    # How a benchmark's files differ from the published ones.
    notes: tuple[str, ...] = ()
    kind: Kind = "classes"
    # Sentences that say which folder level or column became the domain, split, class and group.
    reading: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    # The names in `data.sources`. Each begins the names of its groups, and of its domains if it has several.
    sources: tuple[str, ...] = ()
    # With several labels: whether one that the data never name is absent from all images, and not unknown.
    lists_every_label: bool = False

    @property
    def space(self) -> LabelSpace:
        return LabelSpace.of(self.classes, self.kind)

    @property
    def labels(self) -> Labels:
        return self.space.encode(self.rows["label"])

    @classmethod
    def create(
        cls,
        rows: pd.DataFrame,
        classes: Sequence[str] = (),
        notes: Sequence[str] = (),
        log: ReaderLog | None = None,
        blank_labels: bool = False,
    ) -> "Manifest":
        """From `file` and `label`, and any of the other columns. Spellings of one name are merged."""
        log = log or ReaderLog()
        log.stop_if_refused()
        check_rows(len(rows))
        require(len(rows), "The data have no labelled images.")
        defaults = {"path": rows["file"], "domain": ONLY_DOMAIN, "group": "", "split": "", "split_folder": ""}
        rows = rows.assign(**{name: value for name, value in defaults.items() if name not in rows})
        others = [name for name in rows if str(name).startswith(OTHER_COLUMN)]
        rows = rows[["file", "path", "label", "domain", "group", "split", "split_folder", *others]]
        rows = rows.fillna(dict.fromkeys(["label", "split_folder", *others], "")).astype(str).reset_index(drop=True)
        rows["path"] = rows["path"].map(as_urls)
        roles = ("label", "domain", "group") if log.labels is None else ("domain", "group")
        rows = rows.assign(**{role: _one_spelling(rows[role], role, log) for role in roles})
        if log.labels is None:
            check_classes(rows["label"].nunique())
            # Numbers are sorted by value, so that grades keep their order; other names as DomainBed sorts them.
            found = sorted(set(rows["label"].unique()) - {""})
            space = LabelSpace(tuple(classes or (sorted(found, key=float) if all_numbers(found) else found)))
            lacking = rows["path"][~space.encode(rows["label"]).known & ~(blank_labels & (rows["label"] == ""))]
            require(
                lacking.empty, f"{len(lacking):,} image(s) have a blank or unknown label. Label them:{bullets(lacking)}"
            )
        else:
            space = LabelSpace.of(log.labels, "multilabel")
        domains, reading = tuple(sorted(rows["domain"].unique())), tuple(log.reading)
        manifest = cls(rows, space.names, domains, tuple(notes), space.kind, reading, tuple(log.findings))
        return dataclasses.replace(manifest, lists_every_label=log.lists_every_label)

    def unknown_labels(self, space: LabelSpace) -> list[str]:
        """The labels that are not in `space` under any spelling."""
        known = set(map(normalise_name, space.names))
        names = self.classes if self.kind == "multilabel" else self.rows["label"].unique()
        return [name for name in names if name and normalise_name(name) not in known]

    def in_space(self, space: LabelSpace) -> "Manifest":
        """Returns a copy with the classes of `space`, in its spelling. Check `unknown_labels` first."""
        known, cells = {normalise_name(name): name for name in space.names} | {"": ""}, self.rows["label"]
        if self.kind == "multilabel":
            values = np.full((len(cells), len(space)), 0 if self.lists_every_label else UNKNOWN)
            values[:, [space.names.index(known[normalise_name(name)]) for name in self.classes]] = self.labels.values
            labels = cells.where(cells == "", space.decode(values))
        else:
            labels = cells.map({name: known[normalise_name(name)] for name in cells.unique()})
        return dataclasses.replace(self, rows=self.rows.assign(label=labels), classes=space.names, kind=space.kind)

    def with_grades(self, listed: str) -> "Manifest":
        """Returns a copy whose classes are those of `data.classes`, in its order and spelling."""
        space = LabelSpace(tuple(name.strip() for name in listed.split(",")), "grades")
        distinct = set(map(normalise_name, space.names)) - {""}
        require(len(distinct) == len(space), f"data.classes has a blank or a repeated name: {listed}")
        if unlisted := sorted(self.unknown_labels(space)):
            fix = "Add them, or rename or drop them with data.label_map."
            raise UserError(f"The data have labels that data.classes lacks: {listing(unlisted)}. {fix}")
        sentence = f"The classes are grades, in the order of data.classes: {listing(space.names, 12)}."
        return dataclasses.replace(self.in_space(space), reading=(*self.reading, sentence))


def infers_roles(config: DataConfig) -> bool:
    """Whether patients and splits are looked for, and questions asked. A benchmark has its published ones."""
    return config.infer_roles and not config.benchmark


def waive_questions(findings: Iterable[Finding], config: DataConfig) -> tuple[Finding, ...]:
    """Unless the config `infers_roles`, questions are only reported, as facts."""
    outcomes = {} if infers_roles(config) else {Outcome.QUESTION: Outcome.FACT}
    return tuple(dataclasses.replace(each, outcome=outcomes.get(each.outcome, each.outcome)) for each in findings)


def held_out_names(config: DataConfig) -> set[str]:
    """The domains that the config holds out, as `plain_domain` spells them. A name may itself have a comma."""
    lists = (config.target, config.validation_domains)
    return {plain_domain(name) for each in lists for name in (each, *each.split(","))} - {""}


def check_rows(count: int) -> None:
    require(count <= MAX_ROWS, f"The data have more than the limit of {MAX_ROWS:,} images. Train on a sample of them.")


def check_classes(count: int) -> None:
    if count > MAX_CLASSES:
        raise UserError(f"Does data.label_column hold ids? There are {count:,} classes; the limit is {MAX_CLASSES:,}.")


def normalise_name(name: str) -> str:
    """The normal form that all spellings of one name share.

    People vary case and spacing, macOS decomposes accents, East Asian keyboards give full-width characters, pasted
    text brings invisible ones, and pandas writes 1 as 1.0.
    """
    if not (name.isascii() and name.isprintable()):
        name = unicodedata.normalize("NFKC", name).translate(TYPOGRAPHY)
    name = " ".join(name.casefold().split())
    return re.sub(r"^(-?\d+)\.0+$", r"\1", name) if name.endswith("0") and "." in name else name


def loose_name(name: str, role: str) -> str:
    """Also drops leading zeros, full stops and dashes. Names that differ only in those may or may not be the same."""
    name = normalise_name(name)
    if role == "label" and re.fullmatch(r"[+-]?\d*[.,]?\d+", name):
        return str(float(name.replace(",", ".")))
    name = re.sub(r"(?<=\d),(?=\d{3}\b)", "", name)
    # A point between digits is a decimal one, and a leading dash is a sign.
    name = re.sub(r"(?<!\d)\.|\.(?!\d)", "", name)
    name = re.sub(r"(?<![\d.])0+(?=\d)", "", name)
    return re.sub(r"(?<=\d)[ _-]+(?=\d)|((?<=\w)[ _-]+(?=\w))", lambda found: "" if found[1] else "_", name).strip()


def plain_domain(name: str) -> str:
    """As `normalise_name`, for a domain that a config names, where `_` may stand for a space."""
    return normalise_name(name.replace("_", " "))


def indexed(items: Iterable[str], keys_of: Callable[[str], Iterable[str]]) -> dict[str, list[str]]:
    """The items that have each key, in their order."""
    index: dict[str, list[str]] = {}
    for item in items:
        for key in keys_of(item):
            index.setdefault(key, []).append(item)
    return index


def _one_spelling(names: pd.Series, role: str, log: ReaderLog) -> pd.Series:
    """Replaces each name by its most common spelling, preferring one with no look-alike characters."""
    if role == "label" and (plain := _plain_numbers(names.unique())):
        examples = listing((f"{old!r} as {new}" for old, new in plain.items()), 4)
        log.say(f"Labels are read as plain numbers: {examples}.")
        names = names.map(plain).fillna(names)
    commonest_first = names.value_counts().sort_index().sort_values(ascending=False, kind="stable").index.tolist()
    spellings = indexed(commonest_first, lambda name: [normalise_name(name)])
    merged = [each for each in spellings.values() if len(each) > 1]
    chosen = {name: min(each, key=_has_lookalikes) for each in merged for name in each}
    if merged:
        examples = listing((" = ".join(map(repr, each)) for each in merged), 4, "; ")
        log.say(f"Spellings of one {role} are merged: {examples}.")
    if role != "group":
        chosen = {name: _tidied(chosen.get(name, name)) for each in spellings.values() for name in each}
    return names.map(chosen).fillna(names) if chosen else names


def _plain_numbers(names: Iterable[str]) -> dict[str, str]:
    """For those with a typeset minus or full-width digits, and those that NumPy's `savetxt` wrote as 1.0e+00."""
    plain = {}
    for name in names:
        if re.fullmatch(r"-?\d(\.\d+)?e[+-]0\d", normalise_name(name)):
            plain[name] = f"{float(normalise_name(name)):.12g}"
        elif _has_lookalikes(name) and all_numbers([normalise_name(name)]):
            plain[name] = normalise_name(name)
    return plain


def _tidied(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).split())


def _has_lookalikes(name: str) -> bool:
    return unicodedata.normalize("NFKC", _tidied(name)).translate(TYPOGRAPHY) != _tidied(name)
