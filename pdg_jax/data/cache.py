"""Cached folders: finding one that is damaged, so that it is made again, and copying one between hosts.

A folder's inventory is sent last, and what arrives is checked against it, so an unfinished copy is never used.
"""

import json
import logging
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock

from pdg_jax.files import buckets
from pdg_jax.files.copies import in_parallel
from pdg_jax.files.storage import building, file_digest, replacing, state_of, write_json
from pdg_jax.urls import bucket_url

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
    sizes = [file.stat().st_size for file in folder.rglob("[!.]*") if file.is_file()]
    return f"{len(sizes)} files, {sum(sizes)} bytes"


def is_there(place: str) -> bool:
    return INVENTORY in buckets.objects(place) if bucket_url(place) else Path(place, INVENTORY).exists()


def send(folder: Path, place: str) -> None:
    def put(name: str) -> None:
        if bucket_url(place):
            buckets.upload(folder / name, f"{place}/{name}")
        else:
            with replacing(Path(place, name)) as scratch:
                shutil.copyfile(folder / name, scratch)

    log.info("Copying the prepared images to %s.", place)
    in_parallel(put, _names(folder))
    put(INVENTORY)


def fetch(place: str, folder: Path) -> bool:
    """Fills an empty folder, or leaves it empty and returns False."""

    def get(name: str) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if bucket_url(place):
            buckets.download(f"{place}/{name}", folder / name)
        else:
            shutil.copyfile(Path(place, name), folder / name)

    if not is_there(place):
        return False
    log.info("Copying the prepared images from %s.", place)
    try:
        get(INVENTORY)
        in_parallel(get, _names(folder))
        intact = is_intact(folder)
    except (FileNotFoundError, ValueError, TypeError):
        intact = False
    if not intact:
        log.warning("The prepared images in %s are damaged.", place)
        shutil.rmtree(folder)
        folder.mkdir()
        return False
    # Record this disk's modification times, so that later runs can verify the files without reading them.
    (folder / INVENTORY).unlink()
    write_inventory(folder)
    return True


def discard(place: str) -> None:
    if bucket_url(place):
        in_parallel(buckets.delete, [f"{place}/{name}" for name in buckets.objects(place)])
    else:
        shutil.rmtree(place, ignore_errors=True)


def _names(folder: Path) -> list[str]:
    names = list(dict(json.loads((folder / INVENTORY).read_bytes())))
    if not all((folder / name).resolve().is_relative_to(folder.resolve()) for name in names):
        raise ValueError("An inventory names only its own folder's files.")
    return names
