"""Data in a bucket, as a local tree that the readers can walk.

Tables are copied whole. An image gets an empty file of its name and size, and `embedded.read_bytes` fetches its bytes.
"""

from pathlib import Path

import filelock

from pdg_jax.data.readers import parquet, sheets
from pdg_jax.data.readers.walking import may_be_bare_dicom
from pdg_jax.files import copies
from pdg_jax.files.copies import Extent

TABLES = (*sheets.SUFFIXES, *parquet.SUFFIXES)


def place_of(url: str) -> Path:
    return copies.place_of(url, copies.shared_space("data"))


def mirror(url: str, *, names_only: bool = False, deep: bool = True) -> Path:
    """Mirrors a folder or one object. The path exists only if the bucket has something there."""
    path = place_of(url)

    def extent_of(name: str) -> Extent | None:
        if any(part.startswith(".") for part in name.split("/")):
            return None
        file = name or path.name
        if file.lower().endswith(TABLES):
            return None if names_only else Extent.WHOLE
        return Extent.START if not names_only and may_be_bare_dicom(Path(file)) else Extent.NAME

    # The runs of a sweep may all start at once on one machine.
    with filelock.FileLock(f"{copies.shared_space('data')}.lock"):
        copies.pull(path, extent_of, deep)
    return path
