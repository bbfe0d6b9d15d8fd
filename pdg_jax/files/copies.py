"""Local copies of a bucket's folders, so that the rest of the program reads and writes ordinary files.

`gs://bucket/name` is copied to `SPACE/gs/bucket/name`, where a space is a folder in the cache. Commands that only read
share one, which is kept. A command that writes has a temporary one of its own.

A copied file's modification time tells which version of the object it stands for, and how much of it is there.
"""

import contextlib
import enum
import logging
import os
import re
import secrets
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import filelock

from pdg_jax.errors import UserError, bullets
from pdg_jax.files import buckets
from pdg_jax.files.storage import cache_folder, replacing, state_of
from pdg_jax.files.threads import threaded
from pdg_jax.urls import as_urls

log = logging.getLogger(__name__)

Item = TypeVar("Item")

# Enough to recognise DICOM.
START_BYTES = 132
# Folders of a run or a sweep that are large or belong to the lease. They are copied only when asked for by name.
ON_REQUEST = ("checkpoints", "tensorboard", ".prepared", ".holders")
# Marks a new folder of a bucket until all of its files are uploaded.
ARRIVING = ".incomplete"
# A folder's lock, its holder's name, and files that are still being written make sense on one disk only.
LOCAL_NAME = re.compile(r"\.lock|\.holder|(\..*)?\.incomplete", re.DOTALL)

# The size and time of each file of a writer's space when it was last uploaded or downloaded.
_synced: dict[Path, tuple[int, int]] = {}


class Extent(enum.IntEnum):
    """How much of an object its copy holds. The file is sparse, so the rest takes no disk space."""

    NAME = 1
    START = 2
    WHOLE = 3


def shared_space(name: str) -> Path:
    return cache_folder("buckets").resolve() / name


@contextlib.contextmanager
def own_space() -> Iterator[Path]:
    """Also clears the spaces of writers that were killed."""
    space = shared_space(f"writer-{secrets.token_hex(6)}")
    for other in space.parent.glob("writer-*/"):
        with contextlib.suppress(filelock.Timeout), filelock.FileLock(f"{other}.lock", timeout=0):
            _clear(other)
    with filelock.FileLock(f"{space}.lock"):
        space.mkdir()
        try:
            yield space
        finally:
            _clear(space)


def _clear(space: Path) -> None:
    shutil.rmtree(space, ignore_errors=True)
    Path(f"{space}.lock").unlink(missing_ok=True)
    for file in [file for file in _synced if file.is_relative_to(space)]:
        del _synced[file]


def place_of(url: str, space: Path) -> Path:
    return space / url.replace("://", "/", 1)


def all_but_on_request(name: str) -> Extent | None:
    return None if set(name.split("/")[:-1]) & set(ON_REQUEST) else Extent.WHOLE


def pull(path: Path, extent_of: Callable[[str], Extent | None] = all_but_on_request, deep: bool = True) -> list[str]:
    """Updates the copy of a folder, or of one object (whose name is blank), and returns the names in the bucket.

    `extent_of` says how much of each object is needed; with None, it and its copy are ignored. `deep` adds subfolders.
    """
    url = as_urls(str(path))
    listed = _usable(url, buckets.objects(url, deep))
    _drop_deleted(path, listed, extent_of, deep)
    wanted = [(path / name, stored, extent) for name, stored in listed.items() if (extent := extent_of(name))]
    stale = [each for each in wanted if not _is_current(*each)]
    for folder in {file.parent for file, _, _ in stale}:
        folder.mkdir(parents=True, exist_ok=True)
    for each in stale:
        if each[2] == Extent.NAME:
            _copy(*each)
    in_parallel(lambda each: _copy(*each), [each for each in stale if each[2] != Extent.NAME])
    if _is_writers(path):
        _synced.update({file: state_of(file) for file, _, _ in stale})
    return list(listed)


def _usable(url: str, listed: dict[str, buckets.Stored]) -> dict[str, buckets.Stored]:
    """Some tools mark a folder by an empty object of its name. And a bucket allows names that a disk does not."""
    folders = {name[:at] for name in listed for at, letter in enumerate(name) if letter == "/"}
    files = {name: each for name, each in listed.items() if each.size or name not in folders}
    odd = {name for name in files if name in folders or (name and {"", ".", ".."} & set(name.split("/")))}
    if odd:
        log.warning("%d object(s) in %s cannot be files, and are left out:%s", len(odd), url, bullets(sorted(odd)))
    return {name: each for name, each in files.items() if name not in odd}


def _drop_deleted(path: Path, listed: Collection[str], extent_of: Callable[[str], Extent | None], deep: bool) -> None:
    """A writer's new files stay, and so do those that another reader is copying."""
    for name in names_in(path, deep):
        file = path / name
        if name not in listed and extent_of(name) and (file in _synced or not _is_writers(path)):
            file.unlink(missing_ok=True)
            _synced.pop(file, None)
            with contextlib.suppress(OSError):
                for folder in file.parents[: max(name.count("/") + (not _is_writers(path)), 0)]:
                    folder.rmdir()


def names_in(path: Path, deep: bool = True) -> Iterator[str]:
    if path.is_file():
        yield ""
    for folder, folders, files in os.walk(path):
        prefix = f"{folder}/".removeprefix(f"{path}/")
        yield from (prefix + name for name in files if not LOCAL_NAME.fullmatch(name))
        if not deep:
            folders.clear()


def _is_writers(path: Path) -> bool:
    return bool(re.search(r"/writer-[0-9a-f]{12}/(gs|s3)/", str(path)))


def _stamp(stored: buckets.Stored, extent: Extent) -> int:
    """In nanoseconds. A disk that keeps coarser times has its files copied again by each command."""
    return stored.modified * 10**9 + stored.version * 10 + extent


def version_of(file: str) -> tuple[int, int]:
    """The same on every host that has a copy of this version of an object."""
    size, stamp = state_of(Path(file))
    return size, stamp // 10


def _is_current(file: Path, stored: buckets.Stored, extent: Extent) -> bool:
    if not file.is_file():
        return False
    state = state_of(file)
    # A writer's own change is newer than the object.
    changed_here = _is_writers(file) and _synced.get(file) != state
    return changed_here or state in [(stored.size, _stamp(stored, each)) for each in Extent if each >= extent]


def _copy(file: Path, stored: buckets.Stored, extent: Extent) -> None:
    url, stamp = as_urls(str(file)), _stamp(stored, extent)
    try:
        with replacing(file, durable=extent == Extent.WHOLE) as scratch:
            if extent == Extent.WHOLE:
                buckets.download(url, scratch)
            else:
                scratch.write_bytes(buckets.read(url, START_BYTES) if extent == Extent.START and stored.size else b"")
                os.truncate(scratch, stored.size)
            os.utime(scratch, ns=(stamp, stamp))
    except FileNotFoundError as error:
        raise UserError(f"{url} was deleted while it was being copied. Give the same command again.") from error


def push(folder: Path, last: Collection[str] = (), without: Collection[str] = (), deleting: bool = False) -> None:
    """Uploads a writer's changes. With `deleting`, an object is deleted if its copy was.

    The `last` files mark the others as complete, and are sent after them. The subfolders in `without` are skipped.
    """
    spared = tuple(f"{name}/" for name in without)
    files = {folder / name for name in names_in(folder) if not name.startswith(spared)}
    changed = {file for file in files if _synced.get(file) != state_of(file)}
    markers = {folder / name for name in last}
    in_parallel(_send, changed - markers)
    if deleting:
        remove(file for file in list(_synced) if file.is_relative_to(folder) and not file.exists())
    in_parallel(_send, changed & markers)


def _send(file: Path) -> None:
    state = state_of(file)
    buckets.upload(file, as_urls(str(file)))
    _synced[file] = state


def remove(files: Iterable[Path]) -> None:
    """Deletes the objects that these files are, or would be, the copies of."""

    def delete(file: Path) -> None:
        buckets.delete(as_urls(str(file)))
        _synced.pop(file, None)

    in_parallel(delete, list(files))


def in_parallel(request: Callable[[Item], None], items: Iterable[Item]) -> None:
    for _ in threaded(request, items, threads=buckets.AT_ONCE):
        pass
