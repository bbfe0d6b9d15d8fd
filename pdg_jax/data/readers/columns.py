"""Which column of a table has which role, and where else it may keep its patients, sites or split."""

import re
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from pdg_jax.config import DataConfig
from pdg_jax.data.manifest import ReaderLog, held_out_names, normalise_name, plain_domain
from pdg_jax.data.readers.levels import SITE
from pdg_jax.data.readers.naming import has_pair, id_kind, split_name, split_names
from pdg_jax.data.readers.patients import Ids, column_ids, differs_within_groups, parent_folders
from pdg_jax.data.readers.sheets import Table, either, keys_for, whole_numbers
from pdg_jax.errors import UserError, listing

ROLES = ("path", "label", "domain", "group", "split")
SITE_HEADING = re.compile(rf"({SITE}|facility)[ _-]?(id|name|code|no)?")
# For `predict --groups`, where a missed site would merge patients. A site on the body does not count.
ANY_SITE_HEADING = re.compile(rf"(?!.*(anatom|body|lesion|biopsy)).*({SITE}|domain|source|cohort|data ?set|facility).*")
LABEL_HEADING = re.compile(r".*label.*|dx|diagnosis|class([ _-]?(name|id))?|target|category|finding|grade|level")
SPLIT_HEADING = re.compile(
    r"(sub)?set|partition|usage|(.*[ _-]|data|official)?split([ _-]?(name|id))?|train(ing)?[ _/-]?(or[ _-])?test"
)
YES, NO = ("1", "true", "yes", "y", "x"), ("0", "false", "no", "n", "")


def named_columns(table: Table, config: DataConfig, needed: Iterable[str], log: ReaderLog) -> dict[str, int]:
    """By role. Any but the `needed` may be absent under its default name. One that the user named must be there."""
    columns = {}
    for role in ROLES:
        name = getattr(config, f"{role}_column")
        if role in needed or table.has(name) or (name not in (role, "") and role not in ("path", "label")):
            try:
                columns[role] = table.position(name, f"data.{role}_column")
            except UserError as error:
                usual = [each.strip() for each in table.header if LABEL_HEADING.fullmatch(normalise_name(each))]
                log.refuse(str(error), f"Perhaps {keys_for(role, usual)}." if role == "label" and usual else "")
    return columns


class UnusedColumns:
    """The columns that have no role by the config, but may matter. Their first cells decide which are read."""

    def __init__(self, table: Table, columns: dict[str, int], every: bool, sites: re.Pattern[str] = SITE_HEADING):
        unread = [at for at, name in enumerate(table.header) if name.strip() and at not in columns.values()]
        self.first = {table.header[at].strip(): (at, cells) for at, cells in table.first_cells(unread).items()}
        self.kinds = {name: kind for name, (_, cells) in self.first.items() if (kind := id_kind(name, cells))}
        self.splits = [name for name, (_, cells) in self.first.items() if _may_be_split(name, cells)]
        self.sites = [name for name in self.first if sites.fullmatch(normalise_name(name))]
        self.headings = list(self.first if every else dict.fromkeys([*self.kinds, *self.splits, *self.sites]))

    @property
    def positions(self) -> dict[str, int]:
        """For `Table.read`."""
        return {f"unused {name}": self.first[name][0] for name in self.headings}

    def cells(self, rows: pd.DataFrame, headings: Iterable[str]) -> dict[str, pd.Series]:
        return {name: whole_numbers(rows[f"unused {name}"]) for name in headings}

    def ids(self, rows: pd.DataFrame) -> list[Ids]:
        return [column_ids(self.kinds[name], name, cells) for name, cells in self.cells(rows, self.kinds).items()]


def ask_about_sites(path: Path, sites: dict[str, pd.Series], groups: pd.Series, log: ReaderLog) -> None:
    if headings := [name for name, cells in sites.items() if differs_within_groups(cells, groups)]:
        message = f"The column {either(headings)} of {path} may give the site, and differs within a group."
        advice = f"If ids are per site, set {keys_for('domain', headings)}; if not, data.domain_column=''."
        log.ask("unread_domain_column", message, advice)


def ask_for_domain(unused: UnusedColumns, rows: pd.DataFrame, split: str, config: DataConfig, log: ReaderLog) -> None:
    """For a table with no domain. `split` is the heading of its split, whose `test` needs no `data.target`."""
    wanted = held_out_names(config)
    columns = unused.cells(rows, [name for name in unused.headings if name != split])
    if holding := [name for name, cells in columns.items() if wanted & set(map(plain_domain, cells.unique()))]:
        name, fix = config.target or config.validation_domains, f"Set {keys_for('domain', holding)}."
        log.refuse(f"The held-out domain, {name}, is a value of the column {either(holding)}, which is not read.", fix)
    elif sites := [name for name in unused.sites if name in columns and columns[name].nunique() > 1]:
        message = f"The column {either(sites)} may say which site each image is from."
        advice = f"If so, set {keys_for('domain', sites)}; to pool all images as one domain, data.domain_column=''."
        log.ask("unread_domain_column", message, advice)


def named_splits(heading: str, cells: Iterable[str]) -> dict[str, str]:
    """The split that each cell stands for, if any. Under a heading such as `is_test`, cells say yes or no."""
    cells = set(cells)
    flagged = split_name(heading)
    if flagged and flagged.rest.lower() in ("", "is", "in") and all(cell.lower() in YES + NO for cell in cells):
        others = "test" if flagged.split == "train" else "train"
        return {cell: flagged.split if cell.lower() in YES else others for cell in cells}
    return {name: found.split for name, found in split_names(cells).items() if not found.rest}


def _may_be_split(heading: str, first_cells: Iterable[str]) -> bool:
    return bool(SPLIT_HEADING.fullmatch(normalise_name(heading)) or named_splits(heading, first_cells))


def split_column(columns: dict[str, pd.Series], log: ReaderLog) -> str:
    """The heading of the one among these unread columns that is the split. Blank if none is, or if that is in doubt."""
    sure, doubtful, coded = {}, [], []
    for heading, cells in columns.items():
        values = set(cells.unique())
        named, is_usual = named_splits(heading, values), bool(SPLIT_HEADING.fullmatch(normalise_name(heading)))
        splits = set(named.values())
        if any(map(split_name, named)):
            # One such word alone may mean something else, as `valid` does beside `invalid`.
            marks_tests = splits == {"test"} and values - {*named} == {""}
            is_split = len(splits) > 1 or marks_tests or (is_usual and (len(values) > 1 or splits != {"train"}))
        else:
            # `is_valid` may mark usable images, and `test` a positive test.
            is_split = len(splits) > 1 and bool(re.match(r"i[sn][ _-]?(train|test)", normalise_name(heading)))
        if is_split:
            sure[heading] = cells.map(named)
        elif len(splits) > 1:
            doubtful.append(heading)
        elif is_usual and len(values) in (2, 3):
            coded.append(f"{heading!r} has {listing(map(repr, sorted(values)))}")
    if sure and all(each.equals(next(iter(sure.values()))) for each in sure.values()):
        return next(iter(sure))
    if headings := list(sure) or doubtful:
        message = f"The column {either(headings)} may give the split."
        advice = f"To follow it, set {keys_for('split', headings)}; to draw a new split, data.split_column=''."
        log.ask("unread_split_column", message, advice)
    elif coded:
        message = f"A column may give the split in words of its own: {listing(coded, separator='; ')}."
        advice = "If it does, write train, validation and test in their place; if not, set data.split_column=''."
        log.ask("unread_split_column", message, advice)
    return ""


def splits_by_folder(rows: pd.DataFrame, paths: pd.Series, log: ReaderLog) -> dict[str, pd.Series]:
    """`split` and `split_folder`, if `paths` lead into folders such as train and test that are no class or domain."""
    folders = parent_folders(paths)
    levels = {folder: folder.split("/") for folder in folders.unique()}
    taken = {normalise_name(name) for role in ("label", "domain") if role in rows for name in rows[role].unique()}
    everywhere = set.intersection(*map(set, levels.values()))
    named = split_names(name for each in levels.values() for name in set(each) - everywhere)
    named = {name: found for name, found in named.items() if normalise_name(name) not in taken}
    if not has_pair(named):
        return {}
    # `test_tube` names no split, unless there is a `train_tube`.
    pairs = {name: {key: each for key, each in named.items() if each.rest == named[name].rest} for name in named}
    paired = {name: found.split for name, found in named.items() if not found.rest or has_pair(pairs[name])}
    # A training folder may be split again.
    own = {
        folder: min((name for name in each if name in paired), key=lambda name: paired[name] == "train", default="")
        for folder, each in levels.items()
    }
    log.say(f"The split is given by the folders {listing(sorted(paired))}; data.split_column='' would pool them.")
    return {"split": folders.map(own).map(paired | {"": ""}), "split_folder": folders.map(own)}
