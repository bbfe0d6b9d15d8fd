"""Copying prepared images between hosts, through a bucket or a shared disk.

The inventory is sent last, and what arrives is checked against it, so an unfinished or damaged copy is never used.
"""

import json
import logging
import shutil
from pathlib import Path

from pdg_jax.data.inventory import INVENTORY, is_intact, write_inventory
from pdg_jax.errors import bucket_url
from pdg_jax.files import buckets
from pdg_jax.files.copies import in_parallel
from pdg_jax.files.storage import replacing

log = logging.getLogger(__name__)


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
