"""From `data.path` to a manifest, whatever it points at."""

import dataclasses
import difflib
import os
from collections.abc import Iterator
from pathlib import Path

from pdg_jax.config import DataConfig
from pdg_jax.data.manifest import Manifest
from pdg_jax.data.readers.benchmarks import BENCHMARKS
from pdg_jax.data.readers.folders import image_files, printable, read_tree
from pdg_jax.data.readers.sheets import SUFFIXES
from pdg_jax.data.readers.synthetic import shapes_folder
from pdg_jax.data.readers.tables import open_table, read_table
from pdg_jax.errors import UserError, listing, require, unknown

SCHEMES = ("tfds:", "synthetic:")


def anchored(config: DataConfig) -> DataConfig:
    """With a path that means the same from any working folder."""
    if not config.path or config.path.startswith(SCHEMES):
        return config
    return dataclasses.replace(config, path=os.path.abspath(Path(config.path).expanduser()))  # noqa: PTH100 - no '..'


def read_manifest(config: DataConfig) -> Manifest:
    manifest = _read_source(config)
    return manifest.with_grades(config.classes) if config.classes else manifest


def _read_source(config: DataConfig) -> Manifest:
    require(config.path, "Say where the images are: --config.data.path=FOLDER_OR_TABLE")
    if config.path.startswith("tfds:"):
        from pdg_jax.data.readers.catalogue import read_catalogue

        return read_catalogue(config.path.removeprefix("tfds:"))
    if config.path.startswith("synthetic:"):
        return read_tree(shapes_folder(config.path.removeprefix("synthetic:")))
    path = existing(config.path)
    if not path.is_dir():
        require(
            path.suffix.lower() in SUFFIXES,
            f"{path} is neither a folder nor a table ({listing(SUFFIXES)}). Unpack an archive first.",
        )
        return read_table(path, config)
    if config.benchmark and config.benchmark not in BENCHMARKS:
        raise unknown("data.benchmark", config.benchmark, BENCHMARKS)
    return BENCHMARKS[config.benchmark](path, config) if config.benchmark else read_tree(path)


def unlabelled_files(config: DataConfig) -> Iterator[tuple[str, str]]:
    """(name, file) for one image, a tree or a table, in their order. A file that cannot be found is blank."""
    if config.path.startswith(SCHEMES):
        rows = read_manifest(config).rows
        yield from zip(rows["path"], rows["file"], strict=True)
        return
    path = existing(config.path)
    if path.is_dir():
        yield from ((printable(file), file) for file in image_files(path))
    elif path.suffix.lower() in SUFFIXES:
        sheet, finder = open_table(path, config)
        position = sheet.position(config.path_column, "data.path_column")
        for _, row in sheet.filled_rows():
            cell = row[position].strip() if position < len(row) else ""
            matches = finder.matches(cell)
            yield cell, matches[0] if len(matches) == 1 else ""
    else:
        yield printable(str(path)), str(path)


def existing(name: str) -> Path:
    path = Path(name).expanduser().absolute()
    if path.exists():
        return path
    parent = next(each for each in path.parents if each.exists())
    missing = path.relative_to(parent).parts[0]
    near = difflib.get_close_matches(missing, [each.name for each in parent.glob("*")], 1)
    raise UserError(f"{name} does not exist." + (f" Did you mean {parent / near[0]}?" if near else ""))
