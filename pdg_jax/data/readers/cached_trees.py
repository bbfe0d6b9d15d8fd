"""Data sets that are drawn or unpacked into the cache, where a cleaner may later delete some of their files."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from pdg_jax.data.readers.walking import all_files
from pdg_jax.files.storage import building


@contextlib.contextmanager
def building_whole(folder: Path) -> Iterator[Path | None]:
    """As `building`, except that a folder is made again if its files are no longer those that it was made with."""
    tally = Path(f"{folder}.tally")
    with filelock.FileLock(f"{tally}.lock"):
        if folder.exists() and not (tally.exists() and tally.read_text() == _tally(folder)):
            shutil.rmtree(folder)
        with building(folder) as scratch:
            yield scratch
        if scratch:
            tally.write_text(_tally(folder))


def _tally(folder: Path) -> str:
    sizes = [Path(file).stat().st_size for file in all_files(folder)]
    return f"{len(sizes)} files, {sum(sizes)} bytes"
