"""The images that `predict` is given: one file, a tree or a table, with no labels."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pdg_jax.config import DataConfig
from pdg_jax.data.findings import Outcome
from pdg_jax.data.readers import parquet
from pdg_jax.data.readers.finder import Finder
from pdg_jax.data.readers.folders import Contents
from pdg_jax.data.readers.sources import SCHEMES, TABLES, existing, read_manifest
from pdg_jax.data.readers.tables import open_table
from pdg_jax.data.readers.walking import all_files, is_image, is_paperwork, printable
from pdg_jax.errors import bullets

log = logging.getLogger(__name__)


class Unlabelled(NamedTuple):
    name: str
    # Blank if no one file is found, and then `fault` says why.
    file: str
    fault: str = ""


def unlabelled_files(config: DataConfig) -> Iterator[Unlabelled]:
    """In the data's order. What was guessed or left out is logged as a warning, at the latest after the last image."""
    if config.path.startswith(SCHEMES) or config.sources:
        manifest = read_manifest(config)
        # The questions are about groups and splits, which no image's answer depends on.
        for remark in (each for each in manifest.remarks if each.outcome != Outcome.QUESTION):
            log.warning("%s %s", remark.message, remark.advice)
        yield from map(Unlabelled, manifest.rows["path"], manifest.rows["file"])
        return
    path = existing(config.path)
    if path.is_dir():
        # Looking only for Parquet files first keeps a tree of any size streaming.
        if any(map(parquet.is_parquet, all_files(path))) and (contents := Contents.of(path)).are_shards:
            yield from _shard_files(contents, config)
        else:
            yield from _tree_files(path)
    elif path.suffix.lower() in TABLES:
        yield from _listed_files(path, config, [str(path)] if parquet.is_parquet(path.name) else [])
    else:
        yield Unlabelled(printable(str(path)), str(path))


def _tree_files(root: Path) -> Iterator[Unlabelled]:
    ignored = []
    for file in all_files(root):
        if is_image(file):
            yield Unlabelled(printable(file), file)
        elif not is_paperwork(file):
            ignored.append(printable(file))
    if ignored:
        log.warning("%d file(s) have no image's extension, and are left out:%s", len(ignored), bullets(ignored))


def _shard_files(contents: Contents, config: DataConfig) -> Iterator[Unlabelled]:
    unlisted = set(contents.images)
    for image in _listed_files(contents.root, config, contents.parquet):
        unlisted.discard(image.file)
        yield image
    if unlisted:
        log.warning(
            "%d image file(s) under %s are in none of its Parquet files, and are left out. To classify them, give a "
            "folder that holds only them:%s",
            *(len(unlisted), contents.root, bullets(map(printable, sorted(unlisted)))),
        )


def _listed_files(path: Path, config: DataConfig, shards: list[str]) -> Iterator[Unlabelled]:
    table, finder = open_table(path, config, shards)
    if isinstance(table, parquet.Shards):
        named = table.has(config.path_column)
        rows = table.read({"path": table.position(config.path_column, "data.path_column")} if named else {})
        cells = zip(rows["path"], rows["file"] if table.image_column else [""] * len(rows), strict=True)
        return _found(cells, finder)
    at = table.position(config.path_column, "data.path_column")
    return _found(((row[at].strip() if at < len(row) else "", "") for _, row in table.filled_rows()), finder)


def _found(rows: Iterator[tuple[str, str]], finder: Finder) -> Iterator[Unlabelled]:
    """Fills in each blank file, if its cell names exactly one. Only the whole table shows which are namesakes."""
    listed = list(rows)
    cells = [cell for cell, file in listed if not file]
    results = [finder.find(cell) for cell in cells]
    outcomes, warned = zip(results, finder.namesakes(cells, results), strict=True), False
    for cell, file in listed:
        if file:
            yield Unlabelled(cell, file)
            continue
        found, is_namesake = next(outcomes)
        if len(found.files) != 1 or is_namesake:
            yield Unlabelled(cell, "", printable(finder.cause(cell)) if cell else "has a blank path")
            continue
        if found.moved and not warned:
            log.info("Paths whose folders are not here are matched by their ends: %s is %s.", cell, found.files[0])
            warned = True
        yield Unlabelled(cell, found.files[0])
