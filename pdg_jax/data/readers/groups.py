"""The patient, or other group, of each image in a table that has no labels."""

import pandas as pd

from pdg_jax.config import DataConfig
from pdg_jax.data.manifest import folded
from pdg_jax.data.readers import parquet
from pdg_jax.data.readers.folders import Contents
from pdg_jax.data.readers.sheets import whole_numbers
from pdg_jax.data.readers.sources import SCHEMES, TABLES, existing, read_manifest
from pdg_jax.data.readers.tables import open_table
from pdg_jax.errors import require


def listed_groups(config: DataConfig) -> pd.DataFrame:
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
    rows = table.read(columns).reset_index(drop=True)
    return pd.DataFrame({name: _first_spelling(whole_numbers(rows[name])) for name in columns})


def _first_spelling(names: pd.Series) -> pd.Series:
    return names.groupby(names.map(folded)).transform("first")
