"""The images that `adapt` is given, of which all, some or none have a label. A blank `label` is none."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from pdg_jax.config import DataConfig
from pdg_jax.data.findings import Outcome
from pdg_jax.data.manifest import Account, Manifest, folded
from pdg_jax.data.readers.folders import Contents, require_utf8_names
from pdg_jax.data.readers.inherited import cells_of, table_at, with_task
from pdg_jax.data.readers.labels import parse_map
from pdg_jax.data.readers.patients import find_groups
from pdg_jax.data.readers.sources import SCHEMES, TABLES, existing, read_manifest
from pdg_jax.data.readers.tables import one_hot_columns, open_table, table_rows
from pdg_jax.data.readers.unlabelled import unlabelled_files
from pdg_jax.errors import bullets, listing, require

HEADINGS = ("path_column", "label_column", "domain_column", "group_column", "split_column")
# Fewer folders of unlabelled images than this are hardly one for each patient.
FEWEST_FOLDERS = 10


def read_partly_labelled(config: DataConfig, classes: tuple[str, ...], task: dict[str, Any]) -> Manifest:
    """`task` is the model's, and is used where it fits."""
    config, known = with_task(config, classes, task, blanks=True), {folded(name): name for name in classes}
    manifest = _read(config, classes, parse_map(task.get("label_map", ())))
    rows = manifest.rows if config.label_column else manifest.rows.assign(label="")
    foreign = [name for name in rows["label"].unique() if name and folded(name) not in known]
    require(
        not foreign,
        f"{config.path} has labels that the model does not know: {listing(foreign)}. It knows {listing(classes)}. "
        "Correct them, blank them, or rename them with --config.data.label_map=FROM=TO. They are those of:"
        + bullets(rows["path"][rows["label"].isin(foreign)], 3),
    )
    spelt = {name: known.get(folded(name), "") for name in rows["label"].unique()}
    return dataclasses.replace(manifest, rows=rows.assign(label=rows["label"].map(spelt)), classes=classes)


def _read(config: DataConfig, classes: Sequence[str], codes: Iterable[str]) -> Manifest:
    if config.path.startswith(SCHEMES) or config.sources or config.benchmark:
        return read_manifest(config)
    if located := table_at(config):
        return _read_table(*located, config, {*map(folded, classes), *codes})
    path = existing(config.path)
    require(path.is_dir(), f"{path} is neither a folder nor a table ({listing(TABLES, 12)}).")
    images = Contents.of(path).images
    require(images, f"{path} has no images.")
    require_utf8_names(images)
    folders = {name for folder in {Path(file).parent for file in images} for name in folder.relative_to(path).parts}
    if config.levels or {*map(folded, classes), *codes, *parse_map(config.label_map)} & set(map(folded, folders)):
        return read_manifest(config)
    files, account = pd.DataFrame(unlabelled_files(config)).rename(columns={"name": "path"}), Account()
    groups, parents = find_groups(files, path, config, account), files["path"].str.rpartition("/")[0]
    # If these folders are not patients, they only tie more images than they need.
    seeks = config.group_column and not config.group_pattern and (groups == "").all()
    if seeks and parents.nunique() >= FEWEST_FOLDERS:
        account.say("Each folder is taken as a group, unless data.group_pattern=none.")
        account.remarks, groups = [each for each in account.remarks if each.kind != "ids_in_names"], parents
    account.remark(
        "folders_unread",
        sorted(folders),
        f"folder name(s) under {path} are none of the model's classes, so no image has a label.",
        "If they are classes, rename them with data.label_map.",
    )
    return Manifest.create(files.assign(label="", group=groups), account=account)


def _read_table(path: Path, shards: list[str], config: DataConfig, labels: set[str]) -> Manifest:
    table, finder = open_table(path, config, shards)
    account = Account()
    has_labels = table.has(config.label_column) or one_hot_columns(table, config, parse_map(config.label_map))
    if not has_labels and config.label_column == DataConfig.label_column:
        used = {folded(getattr(config, key)) for key in HEADINGS}
        unread = [name.strip() for name in table.header if name.strip() and folded(name) not in used]
        # Other columns of a Parquet file may hold the images.
        found = {
            name: set(map(folded, cells)) - {""} for name, cells in cells_of(config, [] if shards else unread).items()
        }
        likely = [name for name, cells in found.items() if len(cells) > 1 and cells <= labels]
        account.remark(
            "unread_label_column",
            likely or unread,
            f"column(s) of {path} are not read, and none is called {config.label_column!r}, so no image has a label.",
            f"If {listing(map(repr, likely or unread), separator=' or ')} has the labels, set data.label_column to "
            "it; if not, to ''.",
            Outcome.QUESTION if likely else Outcome.FACT,
        )
        config = dataclasses.replace(config, label_column="")
    return Manifest.create(table_rows(table, finder, config, account, blank_labels=True), account=account)
