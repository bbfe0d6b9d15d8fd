"""Reading new data by a model's task: its headings, its group pattern and its label map, where they fit.

A label is mapped once. So a cell that is both a class and a code that the map gives to another class is a code if the
data have other codes and no other classes, or if the user gives the map. Otherwise the user must say which it is.
`class 1` always means the class 1.
"""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pdg_jax.config import DataConfig
from pdg_jax.data.manifest import folded
from pdg_jax.data.readers import parquet
from pdg_jax.data.readers.folders import Contents
from pdg_jax.data.readers.labels import parse_map
from pdg_jax.data.readers.patients import NO_PATTERN
from pdg_jax.data.readers.sheets import NoHeader, Table
from pdg_jax.data.readers.sources import SCHEMES, TABLES, existing, read_manifest
from pdg_jax.data.readers.tables import one_hot_columns, open_table
from pdg_jax.errors import UserError, require
from pdg_jax.files.spreadsheets import as_text

MARKED = "class {}"


def with_task(config: DataConfig, classes: Sequence[str], task: dict[str, Any], blanks: bool = False) -> DataConfig:
    """The config by which to read new data for a model. A key that is not at its default is the user's, and stays.

    Args:
        config: Says where the new data are.
        classes: The model's.
        task: As `store.task.stored_task` gives it.
        blanks: Whether a blank label stays blank, whatever the model's map made of it.
    """
    if config.benchmark:
        return config
    unset = {key: task[key] for key in task if task[key] and getattr(config, key) == getattr(DataConfig, key)}
    table = None
    if located := table_at(config):
        try:
            config, table = _with_headings(config, *located, unset)
        except NoHeader:  # The reader says more about it.
            return config
    if "group_scope" in unset:
        config = dataclasses.replace(config, group_scope=unset["group_scope"])
    if unset.get("group_pattern", NO_PATTERN) != NO_PATTERN and _pattern_fits(unset["group_pattern"], config, table):
        config = dataclasses.replace(config, group_pattern=unset["group_pattern"])
    if not config.label_column:
        return config
    inherited = {old: new for old, new in parse_map(unset.get("label_map", ())).items() if old or not blanks}
    return _with_label_map(config, classes, inherited, table)


def table_at(config: DataConfig) -> tuple[Path, list[str]] | None:
    """If the data are one table: its path, and the Parquet files that it is or holds."""
    if not config.path or config.path.startswith(SCHEMES) or config.sources or config.benchmark:
        return None
    path = existing(config.path)
    if path.is_dir():
        return (path, contents.parquet) if (contents := Contents.of(path)).are_shards else None
    return (path, [str(path)] if parquet.is_parquet(path.name) else []) if path.suffix.lower() in TABLES else None


def renamed_classes(classes: Iterable[str], *maps: dict[str, str]) -> set[str]:
    """Those whose names a label map takes for codes of something else."""
    return {name for name in classes for each in maps if folded(each.get(folded(name), name)) != folded(name)}


def _with_headings(
    config: DataConfig, path: Path, shards: list[str], unset: dict[str, Any]
) -> tuple[DataConfig, Table]:
    try:
        by_models_heading = dataclasses.replace(config, path_column=unset.get("path_column", config.path_column))
        table, _ = open_table(path, by_models_heading, shards)
    except NoHeader:
        table, _ = open_table(path, config, shards)
    headings = {key: name for key, name in unset.items() if key.endswith("_column")}
    # A heading may also list one-hot columns.
    found = {key: name for key, name in headings.items() if table.has(name) or all(map(table.has, name.split(",")))}
    return dataclasses.replace(config, **found), table


def cells_of(config: DataConfig, headings: Iterable[str]) -> dict[str, set[str]]:
    """The distinct cells under each of these headings that the table has. It is opened anew, as it reads only once."""
    located = table_at(config)
    assert located
    table, _ = open_table(located[0], config, located[1])
    wanted = {folded(name): name for name in headings}
    columns = {wanted[folded(name)]: at for at, name in enumerate(table.header) if folded(name) in wanted}
    rows = table.read({f"cell {name}": at for name, at in columns.items()}) if columns else {}
    return {name: set(rows[f"cell {name}"]) for name in columns}


def _column(config: DataConfig, heading: str) -> list[str]:
    return list(cells_of(config, [heading]).get(heading, ()))


def _pattern_fits(pattern: str, config: DataConfig, table: Table | None) -> bool:
    if table is not None:
        names = [] if table.has(config.group_column) else _column(config, config.path_column)
    elif config.sources or config.path.startswith(SCHEMES):
        return bool(config.sources)
    else:
        path = existing(config.path)
        names = [Path(file).relative_to(path).as_posix() for file in Contents.of(path).images] if path.is_dir() else []
    return any(re.search(pattern, name) for name in names)


def _labels_found(config: DataConfig, label_map: dict[str, str], table: Table | None) -> set[str]:
    """Folded, and before any map."""
    if table is not None:
        return set(map(folded, one_hot_columns(table, config, label_map) or _column(config, config.label_column)))
    try:
        return set(map(folded, read_manifest(dataclasses.replace(config, label_map=(), classes="")).classes))
    except UserError:  # They may have no labels. Any other fault is told when they are read.
        return set()


def _with_label_map(
    config: DataConfig, classes: Sequence[str], inherited: dict[str, str], table: Table | None
) -> DataConfig:
    if table is None and not inherited:
        return config
    given, known = parse_map(config.label_map), {folded(name): name for name in classes}
    found = _labels_found(config, given or inherited, table)
    # The tables that we write have these, with an apostrophe before a class such as +ve.
    spellings = {folded(each): name for name in classes for each in (MARKED.format(name), as_text(name))}
    ours = {cell: name for cell, name in spellings.items() if cell in found and cell not in known}
    if given:
        return dataclasses.replace(config, label_map=_pairs(known | given | ours)) if ours else config

    marked = {name for cell, name in ours.items() if cell == folded(MARKED.format(name))}
    doubtful = found & set(map(folded, renamed_classes(classes, inherited) | marked))
    has_codes, has_classes = found & set(inherited) - set(known), found & set(known) - set(inherited)
    as_codes = ",".join(_pairs(inherited)) or "CODE=CLASS,..."
    require(
        not doubtful or (has_codes and not has_classes),
        f"The labels of {config.path} may be the model's classes, or codes that are mapped to them. Say which, with "
        f"--config.data.label_map={','.join(_pairs(known | _only(inherited, has_codes)))} or "
        f"--config.data.label_map={as_codes}",
    )
    if not (has_codes or ours):
        # One-hot columns are found by the map's keys.
        one_hot = table is not None and one_hot_columns(table, config, inherited) and found <= set(inherited)
        return dataclasses.replace(config, label_map=_pairs(inherited)) if one_hot else config
    return dataclasses.replace(config, label_map=_pairs(_only(known, found) | inherited | ours))


def _only(label_map: dict[str, str], keys: set[str]) -> dict[str, str]:
    return {old: new for old, new in label_map.items() if old in keys}


def _pairs(label_map: dict[str, str]) -> tuple[str, ...]:
    return tuple(f"{old}={new}" for old, new in label_map.items())
