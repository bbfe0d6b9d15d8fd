"""A list of a cached folder's files, by which one that was cut, edited or partly deleted is found and thrown away."""

import json
import logging
import shutil
from pathlib import Path

import filelock

from pdg_jax.files.storage import file_digest, write_json

log = logging.getLogger(__name__)

INVENTORY = "inventory.json"


def write_inventory(folder: Path) -> None:
    files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    entries = {path.relative_to(folder).as_posix(): [_stamp(path), file_digest(path)] for path in files}
    write_json(folder / INVENTORY, entries)


def discard_if_damaged(folder: Path) -> None:
    """Takes the lock of `storage.building`, so that it never removes what another process has just built."""
    with filelock.FileLock(f"{folder}.lock"):
        if folder.exists() and not is_whole(folder):
            log.warning("The cache in %s is damaged or incomplete, so the images are prepared again.", folder)
            shutil.rmtree(folder)


def is_whole(folder: Path) -> bool:
    """Reads only the files whose size or modification time has changed."""
    try:
        entries = json.loads((folder / INVENTORY).read_bytes())
        return bool(entries) and all(
            _stamp(folder / name) == stamp or file_digest(folder / name) == digest
            for name, (stamp, digest) in dict(entries).items()
        )
    except (OSError, ValueError, TypeError):
        return False


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]
