"""The images that `adapt` is given, of which all, some or none have a label. A blank `label` is none."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from pdg_jax.config import DataConfig
from pdg_jax.data.manifest import Account, Manifest, folded
from pdg_jax.data.readers import parquet
from pdg_jax.data.readers.folders import Contents, require_utf8_names
from pdg_jax.data.readers.labels import parse_map
from pdg_jax.data.readers.sheets import NoHeader, Table
from pdg_jax.data.readers.sources import SCHEMES, TABLES, existing, read_manifest
from pdg_jax.data.readers.tables import one_hot_columns, open_table, table_rows
from pdg_jax.data.readers.unlabelled import unlabelled_files
from pdg_jax.errors import UserError, bullets, listing, require
from pdg_jax.files.spreadsheets import from_text

HEADINGS = ("path_column", "label_column", "domain_column", "group_column")


def read_partly_labelled(config: DataConfig, classes: tuple[str, ...], trained_with: dict[str, Any]) -> Manifest:
    """`trained_with` has the `data` keys of a run. Its headings and its label map are used where they fit."""
    known = {folded(name): name for name in classes}
    headings = {key: trained_with[key] for key in HEADINGS if key in trained_with}
    if trained_with.get("label_map") and config.label_column and not config.label_map:
        config = dataclasses.replace(
            config, label_map=_inherited_map(config, classes, headings, trained_with["label_map"])
        )
    manifest = _read(config, classes, headings)
    # A spreadsheet of ours has an apostrophe before a label such as +ve.
    labels = manifest.rows["label"].map(from_text) if config.label_column else ""
    rows = manifest.rows.assign(label=labels)
    foreign = [name for name in rows["label"].unique() if name and folded(name) not in known]
    require(
        not foreign,
        f"{config.path} has labels that the model does not know: {listing(foreign)}. It knows {listing(classes)}. "
        "Correct them, blank them, or rename them with --config.data.label_map=FROM=TO. They are those of:"
        + bullets(rows["path"][rows["label"].isin(foreign)], 3),
    )
    spelt = {name: known.get(folded(name), "") for name in rows["label"].unique()}
    return dataclasses.replace(manifest, rows=rows.assign(label=rows["label"].map(spelt)), classes=classes)


def _inherited_map(
    config: DataConfig, classes: Sequence[str], headings: dict[str, str], pairs: Sequence[str]
) -> tuple[str, ...]:
    """A run's map, under which a blank stays blank and a class's own name serves too.

    If the map gives a class's name to another class, labels that are all classes' names could be meant either way.
    """
    label_map, known = parse_map(pairs), {folded(name): name for name in classes}
    if renamed := {name for name in known if folded(label_map.get(name, name)) != name}:
        found = set(map(folded, _read(config, classes, headings).rows["label"].unique())) - {""}
        require(
            found - set(known) or not found & renamed,
            f"The labels of {config.path} may be the model's classes, or the codes that its run mapped to them. Say "
            f"which, with --config.data.label_map={','.join(f'{name}={name}' for name in classes)} or "
            f"--config.data.label_map={','.join(pairs)}",
        )
    return tuple(f"{old}={new}" for old, new in (known | label_map).items() if old)


def _read(config: DataConfig, classes: Sequence[str], headings: dict[str, str]) -> Manifest:
    if config.path.startswith(SCHEMES) or config.sources or config.benchmark:
        return read_manifest(config)
    path = existing(config.path)
    if not path.is_dir():
        if path.suffix.lower() not in TABLES:
            raise UserError(f"{path} is neither a folder nor a table ({listing(TABLES, 12)}).")
        return _read_table(path, [str(path)] if parquet.is_parquet(path.name) else [], config, headings)
    contents = Contents.of(path)
    if contents.are_shards:
        return _read_table(path, contents.parquet, config, headings)
    require(contents.images, f"{path} has no images.")
    require_utf8_names(contents.images)
    folders = {
        name for folder in {Path(file).parent for file in contents.images} for name in folder.relative_to(path).parts
    }
    labels = {*map(folded, classes), *parse_map(config.label_map)}
    if config.levels or labels & set(map(folded, folders)):
        return read_manifest(config)
    account = Account()
    account.remark(
        "folders_unread",
        sorted(folders),
        f"folder name(s) under {path} are none of the model's classes, so no image has a label or a group.",
        "If they are classes, rename them with data.label_map. If they are patients, give a table with a group column.",
    )
    files = pd.DataFrame(unlabelled_files(config)).rename(columns={"name": "path"})
    return Manifest.create(files.assign(label=""), account=account)


def _read_table(path: Path, shards: list[str], config: DataConfig, headings: dict[str, str]) -> Manifest:
    defaults = DataConfig()
    open_to_run: dict[str, Any] = {
        key: name for key, name in headings.items() if name and getattr(config, key) == getattr(defaults, key)
    }
    try:
        by_runs_heading = dataclasses.replace(config, path_column=open_to_run.get("path_column", config.path_column))
        table, finder = open_table(path, by_runs_heading, shards)
    except NoHeader:
        table, finder = open_table(path, config, shards)
    config = dataclasses.replace(config, **{key: name for key, name in open_to_run.items() if _has(table, name)})
    account = Account()
    has_labels = table.has(config.label_column) or one_hot_columns(table, config, parse_map(config.label_map))
    if not has_labels and config.label_column == defaults.label_column:
        used = {folded(getattr(config, key)) for key in HEADINGS}
        unread = [name.strip() for name in table.header if name.strip() and folded(name) not in used]
        account.remark(
            "unread_label_column",
            unread,
            f"column(s) of {path} are not read, and none is called {config.label_column!r}, so no image has a label.",
            f"If one of {listing(map(repr, unread))} has the labels, set data.label_column to it.",
        )
        config = dataclasses.replace(config, label_column="")
    return Manifest.create(table_rows(table, finder, config, account, blank_labels=True), account=account)


def _has(table: Table, heading: str) -> bool:
    """A heading may also list one-hot columns."""
    return table.has(heading) or all(map(table.has, heading.split(",")))
