"""Which column of a table has which role, and which of the others may hold patients, sites or a split."""

import re
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from pdg_jax.config import DataConfig
from pdg_jax.data.manifest import ReaderLog, held_out_names, normalise_name, plain_domain
from pdg_jax.data.readers.id_names import id_kind
from pdg_jax.data.readers.levels import SITE
from pdg_jax.data.readers.patients import Ids, column_ids, differs_within_groups
from pdg_jax.data.readers.sheets import Table, either, keys_for, whole_numbers
from pdg_jax.data.readers.supplied_split import may_be_split
from pdg_jax.errors import UserError

ROLES = ("path", "label", "domain", "group", "split")
SITE_HEADING = re.compile(rf"({SITE}|facility)[ _-]?(id|name|code|no)?")
# For `predict --groups`, where a missed site would merge patients. A site on the body does not count.
ANY_SITE_HEADING = re.compile(rf"(?!.*(anatom|body|lesion|biopsy)).*({SITE}|domain|source|cohort|data ?set|facility).*")
LABEL_HEADING = re.compile(r".*label.*|dx|diagnosis|class([ _-]?(name|id))?|target|category|finding|grade|level")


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
        self.splits = [name for name, (_, cells) in self.first.items() if may_be_split(name, cells)]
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
        log.ask(
            "unread_domain_column",
            f"The column {either(headings)} of {path} may give the site, and differs within a group.",
            f"If each site numbers its own patients, set {keys_for('domain', headings)}; if not, "
            "data.domain_column=''.",
        )


def ask_for_domain(unused: UnusedColumns, rows: pd.DataFrame, split: str, config: DataConfig, log: ReaderLog) -> None:
    """For a table with no domain. `split` is the heading of its split, whose `test` needs no `data.target`."""
    wanted = held_out_names(config)
    columns = unused.cells(rows, [name for name in unused.headings if name != split])
    if holding := [name for name, cells in columns.items() if wanted & set(map(plain_domain, cells.unique()))]:
        log.refuse(
            f"The held-out domain, {config.target or config.validation_domains}, is a value of the column "
            f"{either(holding)}, which is not read as the domain.",
            f"Set {keys_for('domain', holding)}.",
        )
    elif sites := [name for name in unused.sites if name in columns and columns[name].nunique() > 1]:
        log.ask(
            "unread_domain_column",
            f"The column {either(sites)} may say which site each image is from.",
            f"If so, set {keys_for('domain', sites)}; to pool all images as one domain, data.domain_column=''.",
        )
