"""Manifests from `domain/class/image` and `class/image` trees."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from pdg_jax.data.manifest import Manifest, check_rows
from pdg_jax.errors import bullets, listing, require

log = logging.getLogger(__name__)

EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k", ".dcm", ".dicom", ".ima"),
    # We cannot decode these. Listing them makes that a message instead of a silent gap.
    *(".heic", ".heif", ".avif"),
)
SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "__pycache__")


def image_files(folder: Path, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Every image under `folder`, in order of code point, following links but not round in circles."""
    real = os.path.realpath(folder)
    if real in above:
        return
    with os.scandir(folder) as scan:
        entries = sorted(scan, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name.startswith(".") or entry.name in SYSTEM_FOLDERS:
            continue
        if entry.is_dir():
            yield from image_files(Path(entry.path), above | {real})
        elif entry.name.lower().endswith(EXTENSIONS) or _is_bare_dicom(entry):
            yield entry.path


def _is_bare_dicom(entry: os.DirEntry[str]) -> bool:
    """Scanners write files with no extension, or named by a dotted number."""
    suffix = entry.name.rpartition(".")[2] if "." in entry.name else "0"
    if not suffix.isdigit() or entry.name == "DICOMDIR" or not entry.is_file():
        return False
    with Path(entry.path).open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def printable(file: str) -> str:
    """With any bytes that are not UTF-8 spelt out."""
    return os.fsencode(file).decode(errors="backslashreplace")


def tree_rows(root: Path) -> pd.DataFrame:
    """The depth of most images decides the layout. In `domain/class`, deeper folders belong to their class."""
    files = []
    for file in image_files(root):
        files.append(file)
        check_rows(len(files))
    require(files, f"{root} has no images. Expected domain/class/image or class/image under it.")
    garbled = [printable(file) for file in files if printable(file) != file]
    require(not garbled, f"{len(garbled)} file name(s) are not UTF-8. Rename them:{bullets(garbled)}")
    parts = [Path(file).parts[len(root.parts) :] for file in files]
    depths = pd.Series([min(len(each), 3) for each in parts])
    depth = depths.mode().max()
    require(depth > 1, f"The images in {root} are not in class folders. Give the folder above, or a table of labels.")
    stray = [file for file, own in zip(files, depths, strict=True) if own != depth]
    require(
        not stray,
        f"Most images in {root} lie in {'domain/class' if depth == 3 else 'class'} folders, but {len(stray)} do not. "
        f"Move these, or list the images in a table:{bullets(stray)}",
    )
    deeper = sum(len(each) > 3 for each in parts)
    if deeper > len(parts) / 2:
        log.warning(
            "The images in %s lie more than two folders deep. Reading %s as domains: is data.path one folder too high?",
            root,
            listing(sorted({each[0] for each in parts})),
        )
    rows = pd.DataFrame({"file": files, "label": [each[depth - 2] for each in parts]})
    return rows.assign(domain=[each[0] for each in parts]) if depth == 3 else rows


def read_tree(root: Path) -> Manifest:
    return Manifest.create(tree_rows(root))
