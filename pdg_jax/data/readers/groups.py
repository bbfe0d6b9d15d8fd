"""The patient, or other group, of each image that `predict` is given."""

import re
import shlex
from pathlib import Path

import pandas as pd

from pdg_jax.config import DataConfig
from pdg_jax.data.findings import Outcome
from pdg_jax.data.manifest import Account, folded
from pdg_jax.data.readers import parquet
from pdg_jax.data.readers.columns import SpareColumns
from pdg_jax.data.readers.folders import Contents
from pdg_jax.data.readers.id_names import PATIENT_IN_PATH
from pdg_jax.data.readers.levels import SITE
from pdg_jax.data.readers.patients import find_groups, relative_paths
from pdg_jax.data.readers.sheets import keys_for, whole_numbers
from pdg_jax.data.readers.sources import SCHEMES, TABLES, existing, read_manifest
from pdg_jax.data.readers.tables import open_table
from pdg_jax.data.readers.unlabelled import unlabelled_files
from pdg_jax.errors import listing

# A heading that may name each image's site. A site on the body is none.
SITE_HEADING = re.compile(rf"(?!.*(anatom|body|lesion|biopsy)).*({SITE}|domain|source|cohort|data ?set|facility).*")


def listed_groups(config: DataConfig, account: Account) -> pd.DataFrame:
    """`group`, and `domain` if there is one, for each image that `unlabelled_files` gives, in the same order."""
    if config.path.startswith(SCHEMES) or config.sources or config.levels:
        manifest = read_manifest(config)
        account.extend(manifest)
        rows = manifest.rows[["group", "domain"]]
    else:
        rows = _members(existing(config.path), config, account)
    if (rows["group"] == "").all() and not any(each.outcome == Outcome.QUESTION for each in account.remarks):
        account.ask(
            "no_groups",
            f"--groups needs a table with a column of patients, or their ids in DICOM headers or in the paths, and "
            f"none is found in {config.path}.",
            "Set data.group_column or data.group_pattern.",
        )
    rows = rows[["group"]] if config.group_scope == "all" else rows
    return rows.apply(_first_spelling)


def _members(path: Path, config: DataConfig, account: Account) -> pd.DataFrame:
    images = [(each.name, each.file) for each in unlabelled_files(config)]
    rows = pd.DataFrame(images, columns=["path", "file"], dtype=object)
    if path.is_dir():
        contents = Contents.of(path)
        shards = contents.parquet if contents.are_shards else []
    else:
        shards = [str(path)] if parquet.is_parquet(path.name) else []
    if not shards and (path.is_dir() or path.suffix.lower() not in TABLES):
        root = path if path.is_dir() else path.parent
        rows["group"] = find_groups(rows, root, config, account)
        _ask_about_folders(rows, root, config, account)
        return rows[["group"]]

    table, finder = open_table(path, config, shards)
    columns = {"path": table.position(config.path_column, "data.path_column")} if table.has(config.path_column) else {}
    if table.has(config.group_column) or config.group_column not in (DataConfig.group_column, ""):
        columns["group"] = table.position(config.group_column, "data.group_column")
    if table.has(config.domain_column):
        columns["domain"] = table.position(config.domain_column, "data.domain_column")
    spare = SpareColumns(table, columns, every=False, sites=SITE_HEADING)
    cells = table.read(columns | spare.positions).reset_index(drop=True)
    rows = rows.assign(**{role: whole_numbers(cells[role]) for role in columns if role != "path"})
    rows["group"] = find_groups(rows, finder.root, config, account, spare.ids(cells))
    if "domain" in rows:
        return rows[["group", "domain"]]
    if "group" not in columns:
        _ask_about_folders(rows, finder.root, config, account)
    sites = spare.cells(cells, spare.sites if config.domain_column and config.group_scope != "all" else [])
    if pooling := [name for name, values in sites.items() if _differs_within_groups(values, rows["group"])]:
        account.ask(
            "unread_domain_column",
            f"The column {listing(map(repr, pooling), separator=' or ')} of {path} may give the site, and differs "
            "within a group.",
            f"If each site numbers its own patients, set {keys_for('domain', pooling)}; if not, data.domain_column=''.",
        )
    return rows[["group"]]


def _ask_about_folders(rows: pd.DataFrame, root: Path, config: DataConfig, account: Account) -> None:
    """`north/patient1` and `south/patient1` would get one answer."""
    if config.group_pattern or config.group_scope == "all":
        return
    found = map(PATIENT_IN_PATH.search, relative_paths(rows, root))
    above = [
        each.string[: each.start(1)].rpartition("/")[0] if each and each[1] == group else ""
        for each, group in zip(found, rows["group"], strict=True)
    ]
    if _differs_within_groups(pd.Series(above, rows.index), rows["group"]):
        whole = f"(?i)(.*?{PATIENT_IN_PATH.pattern.removeprefix('(?i)')})"
        account.ask(
            "ids_recur",
            f"The same patient's id occurs in several folders under {root}.",
            f"If each folder numbers its own patients, set data.group_pattern={shlex.quote(whole)}; if they are the "
            "same patients, data.group_scope=all.",
        )


def _differs_within_groups(values: pd.Series, groups: pd.Series) -> bool:
    known = (groups != "") & (values != "")
    return bool(values[known].map(folded).groupby(groups[known].map(folded)).nunique().gt(1).any())


def _first_spelling(names: pd.Series) -> pd.Series:
    return names.groupby(names.map(folded)).transform("first")
