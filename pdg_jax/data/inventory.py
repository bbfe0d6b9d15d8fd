"""Finding a cached folder that was truncated, edited or partly deleted, so that it is made again."""

import json
import logging
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock

from pdg_jax.data.readers.walking import all_files
from pdg_jax.files.storage import building, file_digest, state_of, write_json

log = logging.getLogger(__name__)

INVENTORY = "inventory.json"


def write_inventory(folder: Path) -> None:
    files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    entries = {path.relative_to(folder).as_posix(): [list(state_of(path)), file_digest(path)] for path in files}
    write_json(folder / INVENTORY, entries)


def discard_if_damaged(folder: Path) -> None:
    """Takes the lock of `storage.building`, so that it never removes what another process has just built."""
    with filelock.FileLock(f"{folder}.lock"):
        if folder.exists() and not is_intact(folder):
            log.warning("The cache in %s is damaged or incomplete, so the images are prepared again.", folder)
            shutil.rmtree(folder)


def is_intact(folder: Path) -> bool:
    """Reads only the files whose size or modification time has changed."""
    try:
        entries = json.loads((folder / INVENTORY).read_bytes())
        return bool(entries) and all(
            state_of(folder / name) == tuple(stamp) or file_digest(folder / name) == digest
            for name, (stamp, digest) in dict(entries).items()
        )
    except (OSError, ValueError, TypeError):
        return False


def cached_tree(folder: Path, write: Callable[[Path], None]) -> Path:
    """A data set that `write` draws or unpacks. It has too many files to hash, so they are only counted and sized."""
    tally = Path(f"{folder}.tally")
    with filelock.FileLock(f"{tally}.lock"):
        if folder.exists() and not (tally.exists() and tally.read_text() == _tally(folder)):
            shutil.rmtree(folder)
        with building(folder) as scratch:
            if scratch:
                write(scratch)
        if scratch:
            tally.write_text(_tally(folder))
    return folder


def _tally(folder: Path) -> str:
    sizes = [Path(file).stat().st_size for file in all_files(folder)]
    return f"{len(sizes)} files, {sum(sizes)} bytes"
