"""Writing a run or a sweep wherever it lies: on a disk under a lock, or in a bucket under a lease."""

import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from pdg_jax.errors import require
from pdg_jax.files import buckets, copies
from pdg_jax.files.copies import Extent
from pdg_jax.files.lease import Lease, leasing
from pdg_jax.files.paths import check_path, local_path
from pdg_jax.store import run_folder
from pdg_jax.store.run_folder import CHECKPOINTS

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
        names = copies.pull(folder, copies.all_but_on_request if is_sweep else _extent_in_run)
        require("" not in names, f"{url} is a file. {argument} takes a folder.")
        folder.mkdir(parents=True, exist_ok=True)
        if any(name.startswith(f"{CHECKPOINTS}/") for name in names):
            (folder / CHECKPOINTS).mkdir()
        yield folder


def _extent_in_run(name: str) -> Extent | None:
    """The data may lie in the run's folder too."""
    return Extent.WHOLE if name in run_folder.OWN_FILES else None


def confirm(folder: Path) -> None:
    """Raises if another command has taken over the bucket's folder."""
    _leases[folder].confirm()


def publish(folder: Path, last: Collection[str] = (run_folder.RESULTS,)) -> None:
    """Sends what has changed in a copy that this process is `holding`, but for checkpoints. A disk needs nothing."""
    if folder in _leases:
        confirm(folder)
        copies.push(folder, last, without=(CHECKPOINTS, PREPARED))
