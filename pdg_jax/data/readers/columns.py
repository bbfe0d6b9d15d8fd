"""Which column of a table has which role, and where else it may keep its patients, sites or split."""

import collections
import re
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from pdg_jax.config import DataConfig
from pdg_jax.data.covariates import listed, split_edges
from pdg_jax.data.manifest import OTHER_COLUMN, ReaderLog, held_out_names, infers_roles, normalise_name, plain_domain
from pdg_jax.data.readers.levels import SITE
from pdg_jax.data.readers.naming import SHORT_SPLITS, has_pair, id_kind, split_name, split_names
from pdg_jax.data.readers.patients import Ids, column_ids, differs_within_groups, parent_folders
from pdg_jax.data.readers.sheets import Table, either, keys_for, whole_numbers
from pdg_jax.errors import UserError, listing

ROLES = ("path", "label", "domain", "group", "split")
SITE_HEADING = re.compile(rf"({SITE}|facility)[ _-]?(id|name|code|no)?")
# For `predict --groups`, where a missed site would merge patients. A site on the body does not count.
ANY_SITE_HEADING = re.compile(rf"(?!.*(anatom|body|lesion|biopsy)).*({SITE}|domain|source|cohort|data ?set|facility).*")
LABEL_HEADING = re.compile(
    r".*label.*|dx|diagnosis|class([ _-]?(name|id))?|target|category|finding|grade|level|choices?"
)
SPLIT_HEADING = re.compile(
    r"(sub)?set|partition|usage|(.*[ _-]|data|official)?split([ _-]?(name|id))?|train(ing)?[ _/-]?(or[ _-])?test"
)
# A table that is sorted by such a column may show its `test` only after the first cells.
MAY_HOLD_SPLIT = re.compile(r".*(fold|cohort|phase|set|split|partition|group).*|cv")
# What may stand beside a split's word and leave no doubt, as in `external test`.
QUALIFIER = re.compile(r"(?i)((int|ext)(ernal)?|id|ood|public|private|final|independent|temporal)?\W*(cohort)?")
DEVELOPMENT = re.compile(r"(?i)(development|derivation|discovery)[ _-]?(set|cohort)?")
FOLD = re.compile(r"(?i)(fold|cv)?[ _-]?\d+")
# Reports give scores by these without being asked.
SEX_OR_AGE = re.compile(r"((patient|subject)[ _-]?)?(sex|gender|age([ _-]?(approx|\(?(in )?years\)?))?)")
MAX_SPLIT_NAMES = 12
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


def other_columns(table: Table, config: DataConfig, log: ReaderLog) -> dict[str, int]:
    """The confounders and the subgroups, under their names in a manifest's rows."""
    named = dict.fromkeys(listed(config.confounders), "data.confounders")
    named |= {split_edges(entry)[0]: "data.subgroups, or --by" for entry in listed(config.subgroups)}
    positions = []
    for name, key in named.items():
        try:
            if table.has(name) or normalise_name(name) != "domain":
                positions.append(table.position(name, key))
        except UserError as error:
            log.refuse(str(error))
    return {OTHER_COLUMN + table.header[at].strip(): at for at in positions}


def without_split_as_group(table: Table, columns: dict[str, int], config: DataConfig) -> dict[str, int]:
    """A column that is called `group`, and holds train and test, names no patients."""
    if "group" in columns and config.group_column == DataConfig.group_column and infers_roles(config):
        cells = set(table.first_cells([columns["group"]]).get(columns["group"], ())) - {""}
        if cells and all(_is_sure_split(cell) and not re.search(r"\d", cell) for cell in cells):
            return {role: at for role, at in columns.items() if role != "group"}
    return columns


class UnusedColumns:
    """The columns that have no role by the config, but may matter. Their first cells decide which are read."""

    def __init__(self, table: Table, columns: dict[str, int], every: bool, sites: re.Pattern[str] = SITE_HEADING):
        unread = [at for at, name in enumerate(table.header) if name.strip() and at not in columns.values()]
        self.first = {table.header[at].strip(): (at, cells) for at, cells in table.first_cells(unread).items()}
        self.kinds = {name: kind for name, (_, cells) in self.first.items() if (kind := id_kind(name, cells))}
        self.splits = [name for name, (_, cells) in self.first.items() if may_be_split(name, cells)]
        self.sites = [name for name in self.first if sites.fullmatch(normalise_name(name))]
        self.usual = [name for name in self.first if SEX_OR_AGE.fullmatch(normalise_name(name))]
        self.headings = list(
            self.first if every else dict.fromkeys([*self.kinds, *self.splits, *self.sites, *self.usual])
        )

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


def named_splits(heading: str, cells: Iterable[str], infers: bool = True) -> dict[str, str]:
    """The split that each cell stands for, if any. Under a heading such as `is_test`, cells say yes or no."""
    cells = set(cells)
    flagged = split_name(heading)
    if flagged and flagged.rest.lower() in ("", "is", "in") and all(cell.lower() in YES + NO for cell in cells):
        others = "test" if flagged.split == "train" else "train"
        return {cell: flagged.split if cell.lower() in YES else others for cell in cells}
    found = split_names(cells)
    if not infers or len(cells) > MAX_SPLIT_NAMES:
        return {name: each.split for name, each in found.items() if not each.rest}
    named = {name: each.split for name, each in found.items()}
    # An external validation is a test: no model may be chosen by it.
    named |= {name: "test" for name in named if named[name] == "validation" and "external" in name.lower()}
    if "train" in named.values():
        return named
    # Beside a test, the other cells are folds or cohorts. Under `split`, an unknown word is more likely a mistake.
    has_test, is_usual = "test" in named.values(), SPLIT_HEADING.fullmatch(normalise_name(heading))
    unnamed = [cell for cell in cells - {"", *named} if has_test and (FOLD.fullmatch(cell) or not is_usual)]
    return named | dict.fromkeys([*unnamed, *filter(DEVELOPMENT.fullmatch, cells)], "train")


def _is_sure_split(cell: str) -> bool:
    found = split_name(cell)
    return bool(QUALIFIER.fullmatch(found.rest) if found else DEVELOPMENT.fullmatch(cell))


def may_be_split(heading: str, first_cells: Iterable[str]) -> bool:
    name = normalise_name(heading)
    return bool(SPLIT_HEADING.fullmatch(name) or MAY_HOLD_SPLIT.fullmatch(name) or named_splits(heading, first_cells))


def split_column(columns: dict[str, pd.Series], log: ReaderLog) -> str:
    """The heading of the one among these unread columns that is the split. Blank if none is, or if that is in doubt."""
    sure, doubtful, coded = {}, [], []
    for heading, cells in columns.items():
        values = set(cells.unique())
        named, is_usual = named_splits(heading, values), bool(SPLIT_HEADING.fullmatch(normalise_name(heading)))
        may_split = len(set(named.values())) > 1
        if any(split_name(cell) and _is_sure_split(cell) for cell in named):
            splits = {named[cell] for cell in named if _is_sure_split(cell) or FOLD.fullmatch(cell)}
            # One such word alone may mean something else, as `valid` does beside `invalid`.
            marks_tests = splits == {"test"} and values - {*named} == {""}
            is_split = len(splits) > 1 or marks_tests or (is_usual and (len(values) > 1 or splits != {"train"}))
        elif any(map(split_name, named)):
            # `north_test` may be a split beside `south_train`, but `skin test` is none beside `biopsy`.
            is_split, may_split = False, may_split and all(map(split_name, named))
        else:
            # `is_valid` may mark usable images, and `test` a positive test.
            is_split = may_split and bool(re.match(r"i[sn][ _-]?(train|test)", normalise_name(heading)))
        if is_split:
            sure[heading] = cells.map(named)
        elif may_split:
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
    levels = {folder: [SHORT_SPLITS.get(name, name) for name in folder.split("/")] for folder in folders.unique()}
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


def splits_by_name(rows: pd.DataFrame, paths: pd.Series, log: ReaderLog) -> dict[str, pd.Series]:
    """`split`, if files' names differ only in their split and numbers, as `train_001.png` and `test_072.png` do."""
    names = pd.Series([path.rpartition("/")[2] for path in paths.tolist()], paths.index, dtype=object)
    if not re.search("train|trn", "/".join(names.tolist()).lower()):
        return {}
    # The word may be that of the image's class or domain.
    for role in rows.filter(["label", "domain"]):
        names = names.mask(rows[role].isin(list(split_names(rows[role].unique()))), "")
    forms = names.str.replace(r"\.\w+$", "", regex=True).str.replace(r"\d+", "0", regex=True)
    named, splits = split_names(forms.unique()), collections.defaultdict(set)
    for found in named.values():
        splits[found.rest].add(found.split)
    if not any("train" in each and len(each) > 1 for each in splits.values()):
        return {}
    is_everywhere = len(named) == forms.nunique()
    own = {form: each.split for form, each in named.items() if is_everywhere or len(splits[each.rest]) > 1}
    given = forms.map(lambda form: own.get(form, ""))
    examples = listing(names[given != ""].groupby(given).first())
    log.say(f"The split is given by the files' names, as in {examples}; data.split_column='' would pool them.")
    return {"split": given}
