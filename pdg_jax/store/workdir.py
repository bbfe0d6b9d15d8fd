"""Writing a run or a sweep: on a disk under a lock, or through a local copy of a bucket's folder under a lease.

A bucket cannot rename a folder. So a checkpoint holds the object `ARRIVING` while it is uploaded or deleted, and one
that holds it does not count. The functions that send and fetch do nothing for a folder on a disk.
"""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from pdg_jax.errors import require
from pdg_jax.files import buckets, copies
from pdg_jax.files.copies import ARRIVING, Extent
from pdg_jax.files.lease import Lease, leasing
from pdg_jax.files.paths import check_path, local_path
from pdg_jax.store import run_folder
from pdg_jax.store.run_folder import CHECKPOINTS
from pdg_jax.urls import url_of

PREPARED = ".prepared"

# By the local copy of each bucket's folder that this process holds.
_leases: dict[Path, Lease] = {}


@contextlib.contextmanager
def holding(given: str | os.PathLike[str], argument: str = "--workdir") -> Iterator[Path]:
    """Yields a folder that no other command writes to. For a bucket it is a copy, whose changes `publish` sends."""
    url = check_path(given, argument)
    if not url:
        folder = local_path(given, argument)
        with run_folder.holding(folder, argument):
            yield folder
        return
    with leasing(url, argument) as lease, following(url, argument) as folder:
        _leases[folder] = lease
        try:
            yield folder
        finally:
            del _leases[folder]


@contextlib.contextmanager
def following(given: str | os.PathLike[str], argument: str = "--workdir") -> Iterator[Path]:
    """The same folder, for the other processes of the run that is `holding` it."""
    url = check_path(given, argument)
    if not url:
        yield local_path(given, argument)
        return
    with copies.own_space() as space:
        folder = copies.place_of(url, space)
        is_sweep = run_folder.LISTING in buckets.objects(url, deep=False)
        own_files = dict.fromkeys(run_folder.OWN_FILES, Extent.WHOLE)  # The data may be in the run's folder too.
        names = copies.pull(folder, copies.all_but_on_request if is_sweep else own_files.get)
        require("" not in names, f"{url} is a file. {argument} takes a folder.")
        folder.mkdir(parents=True, exist_ok=True)
        if any(name.startswith(f"{CHECKPOINTS}/") for name in names):
            (folder / CHECKPOINTS).mkdir()
        yield folder


def publish(folder: Path, last: Collection[str] = (run_folder.RESULTS,)) -> None:
    """Uploads the changed files, except checkpoints. Raises if another command has taken over the bucket's folder."""
    if folder in _leases:
        _leases[folder].confirm()
        copies.push(folder, last, without=(CHECKPOINTS, PREPARED))


def stored_steps(run: Path) -> list[int] | None:
    """The complete checkpoints in the bucket, or None for a run on a disk."""
    url = url_of(run / CHECKPOINTS)
    return [step for step, names in _files_by_step(url).items() if ARRIVING not in names] if url else None


def fetch_checkpoint(run: Path, step: int, with_state: bool) -> None:
    """Puts the step in the local copy. Without `with_state`, its `state` folder may be absent."""
    folder = run / CHECKPOINTS
    if not (url := url_of(folder)):
        return

    def extent_of(name: str) -> Extent | None:
        wanted = name.startswith(f"{step}/") and (with_state or not name.startswith(f"{step}/state/"))
        return Extent.WHOLE if wanted else None

    names = copies.pull(folder, extent_of)
    steps = {name.partition("/")[0] for name in names}
    require(
        str(step) in steps and f"{step}/{ARRIVING}" not in names,
        f"{url}/{step} was deleted while it was being copied. Give the same command again.",
    )
    for earlier in folder.iterdir():
        if earlier.name not in steps:
            shutil.rmtree(earlier, ignore_errors=True)


def publish_checkpoint(run: Path, step: int, kept: list[int]) -> None:
    """Uploads the run's other files and the step, and then deletes from the bucket the steps that are not in `kept`.

    Process 0 calls it off the training thread, once the step is on disk. It may block while the bucket is down.
    """
    if not (url := url_of(run / CHECKPOINTS)):
        return
    publish(run)
    there, folder = _files_by_step(url), run / CHECKPOINTS / str(step)
    _empty(f"{url}/{step}", there.pop(step, ()))
    files = [file for file in folder.rglob("*") if file.is_file()]
    copies.in_parallel(lambda file: buckets.upload(file, f"{url}/{step}/{file.relative_to(folder)}"), files)
    _leases[run].confirm()
    buckets.delete(f"{url}/{step}/{ARRIVING}")
    for old in there.keys() - kept:
        _delete(f"{url}/{old}", there[old])


def discard_checkpoint(run: Path, step: int) -> None:
    """Deletes from the bucket a step that is damaged, or that is about to be saved again. Process 0 calls it.

    Every process then deletes its own copy of the step, so a later fetch must download it again.
    """
    if url := url_of(run / CHECKPOINTS / str(step)):
        _leases[run].confirm()
        _delete(url, buckets.objects(url))


def _files_by_step(url: str) -> dict[int, list[str]]:
    files: dict[int, list[str]] = {}
    for step, _, name in (each.partition("/") for each in buckets.objects(url)):
        if name and step.isdecimal():
            files.setdefault(int(step), []).append(name)
    return files


def _empty(step_url: str, names: Collection[str]) -> None:
    """Leaves only the mark that the step is incomplete."""
    buckets.write(f"{step_url}/{ARRIVING}", b"")
    copies.in_parallel(buckets.delete, [f"{step_url}/{name}" for name in names if name != ARRIVING])


def _delete(step_url: str, names: Collection[str]) -> None:
    _empty(step_url, names)
    buckets.delete(f"{step_url}/{ARRIVING}")
