"""The checkpoints of a run whose folder is a local copy of one in a bucket. For a run on a disk these do nothing.

A bucket cannot rename a folder. So a step holds the object `ARRIVING` from before its first file is sent until after
its last, and again while it is deleted. A step that holds it does not count, in the bucket or in a copy on a disk.
"""

import shutil
from collections.abc import Collection
from pathlib import Path

from pdg_jax.errors import require
from pdg_jax.files import buckets, copies
from pdg_jax.files.copies import ARRIVING, Extent
from pdg_jax.store.run_folder import CHECKPOINTS
from pdg_jax.store.workdir import confirm, publish


def stored_steps(run: Path) -> list[int] | None:
    """The complete checkpoints in the bucket, or None for a run on a disk."""
    url = copies.url_of(run / CHECKPOINTS)
    return [step for step, names in _files_by_step(url).items() if ARRIVING not in names] if url else None


def has_checkpoints(run: Path) -> bool:
    """Whether the run has a folder of them, here or in its bucket."""
    return (run / CHECKPOINTS).is_dir() or bool(stored_steps(run))


def fetch_checkpoint(run: Path, step: int, with_state: bool) -> None:
    """Puts the step in the local copy. Without `with_state`, its `state` folder may be absent."""
    folder = run / CHECKPOINTS
    if not (url := copies.url_of(folder)):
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
    if not (url := copies.url_of(run / CHECKPOINTS)):
        return
    publish(run)
    there, folder = _files_by_step(url), run / CHECKPOINTS / str(step)
    _empty(f"{url}/{step}", there.pop(step, ()))
    files = [file for file in folder.rglob("*") if file.is_file()]
    copies.in_parallel(lambda file: buckets.upload(file, f"{url}/{step}/{file.relative_to(folder)}"), files)
    confirm(run)
    buckets.delete(f"{url}/{step}/{ARRIVING}")
    for old in there.keys() - kept:
        _delete(f"{url}/{old}", there[old])


def discard_checkpoint(run: Path, step: int) -> None:
    """Deletes from the bucket a step that is damaged, or that is about to be saved again. Process 0 calls it.

    Every process then deletes its own copy of the step, so a later fetch must download it again.
    """
    if url := copies.url_of(run / CHECKPOINTS / str(step)):
        confirm(run)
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
