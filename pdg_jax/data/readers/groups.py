"""The patient, or other group, of each image in a table that has no labels."""

import re

import pandas as pd

from pdg_jax.config import DataConfig
from pdg_jax.data.manifest import Account, folded
from pdg_jax.data.readers import parquet
from pdg_jax.data.readers.folders import Contents
from pdg_jax.data.readers.levels import SITE
from pdg_jax.data.readers.sheets import whole_numbers
from pdg_jax.data.readers.sources import SCHEMES, TABLES, existing, read_manifest
from pdg_jax.data.readers.tables import open_table
from pdg_jax.errors import listing, require

# Found anywhere in a heading that may name each image's site.
SITE_HEADING = re.compile(f"{SITE}|domain|source|cohort|data ?set|facility", re.IGNORECASE)


def listed_groups(config: DataConfig, account: Account) -> pd.DataFrame:
    """`group`, and `domain` if there is one, for each image that `unlabelled_files` gives, in the same order."""
    if config.path.startswith(SCHEMES) or config.sources:
        return read_manifest(config).rows[["group", "domain"]]
    path = existing(config.path)
    if path.is_dir():
        contents = Contents.of(path)
        shards = contents.parquet if contents.are_shards else []
    else:
        shards = [str(path)] if parquet.is_parquet(path.name) else []
    require(
        shards or (path.is_file() and path.suffix.lower() in TABLES),
        f"--groups needs a table with each image's path and group, and {config.path} is not a table.",
    )
    table, _ = open_table(path, config, shards)
    columns = {"group": table.position(config.group_column, "data.group_column")}
    if table.has(config.domain_column):
        columns["domain"] = table.position(config.domain_column, "data.domain_column")
    sites = {}
    if config.domain_column and "domain" not in columns:
        used = (folded(config.group_column), folded(config.path_column))
        unread = [(at, name) for at, name in enumerate(table.header) if folded(name) not in used]
        sites = {repr(name.strip()): at for at, name in unread if SITE_HEADING.search(name)}
    rows = table.read(columns | sites).reset_index(drop=True)
    groups = _first_spelling(whole_numbers(rows["group"]))
    named = rows[groups != ""]
    pooling = [name for name in sites if named[name].map(folded).groupby(groups[named.index]).nunique().gt(1).any()]
    account.remark(
        "unread_domain_column",
        pooling,
        f"column(s) of {path} may give the site ({listing(pooling)}), and differ within a group. Images with one "
        "group name are pooled, whatever their site.",
        "If each site numbers its own patients, set data.domain_column to that heading; if not, to ''.",
    )
    if "domain" not in columns:
        return groups.to_frame("group")
    return pd.DataFrame({"group": groups, "domain": _first_spelling(whole_numbers(rows["domain"]))})


def _first_spelling(names: pd.Series) -> pd.Series:
    return names.groupby(names.map(folded)).transform("first")
