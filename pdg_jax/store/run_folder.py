"""A run folder: the names of its files, its lock, and its tables and log."""

import contextlib
import fcntl
import json
import os
import platform
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import pandas as pd

from pdg_jax.errors import UserError, brief, listing, require
from pdg_jax.files import lease
from pdg_jax.files.spreadsheets import read_csv
from pdg_jax.files.storage import require_keys
from pdg_jax.urls import url_of

RECORD, METRICS, RESULTS, COST = "config.json", "metrics.jsonl", "results.json", "cost.json"
CALIBRATION, PREDICTIONS, VALIDATION = "calibration.safetensors", "predictions.csv", "validation.csv"
GROUPS, IMAGE_GROUPS, CLUSTERS = "groups.csv", "image_groups.csv", "clusters.csv"
SEEN, OFFSETS, DIGESTS, CHECKPOINTS = "seen.safetensors", "offsets.safetensors", "digests.json", "checkpoints"
OWN_FILES = (
    *(RECORD, METRICS, RESULTS, COST, CALIBRATION, PREDICTIONS, VALIDATION),
    *(GROUPS, IMAGE_GROUPS, CLUSTERS, SEEN, OFFSETS, DIGESTS),
)
RESTORE = "Restore it from a copy of the run."
# The fix for any file that the end of a run writes.
FINISH_AGAIN = f"To write it again, delete the run's {RESULTS} and repeat the command that trained it."
# What marks the folder of a sweep.
LISTING = "sweep.json"
LOCK, HOLDER = ".lock", ".holder"
# A process that was just killed may take a moment to release its lock.
LOCK_SECONDS = 3


def require_no_own_files(folder: Path, argument: str) -> None:
    """A folder that holds no run may hold a user's own files, under names that a run would write."""
    taken = [name for name in (*OWN_FILES, CHECKPOINTS) if (folder / name).exists()]
    require(not taken, f"{folder} has {listing(taken)} but no {RECORD}. Choose another {argument}.")


@contextlib.contextmanager
def holding(folder: Path, argument: str = "--workdir") -> Iterator[None]:
    """The system frees the lock when its process dies, so a crash leaves nothing to clean up."""
    require(not folder.is_file(), f"{folder} is a file. {argument} takes a folder.")
    new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / LOCK)
    try:
        lock.acquire(LOCK_SECONDS)
    except filelock.Timeout as error:
        holder = (folder / HOLDER).read_text()
        raise UserError(f"{folder} is in use by {holder}. Stop that, or choose another {argument}.") from error
    try:
        (folder / HOLDER).write_text(f"process {os.getpid()} on {platform.node()}")
        yield
    finally:
        (folder / HOLDER).unlink(missing_ok=True)
        if new and list(folder.iterdir()) == [folder / LOCK]:
            (folder / LOCK).unlink()
            folder.rmdir()
        lock.release()


def is_held(folder: Path) -> bool:
    """Whether some process is `holding` the folder.

    `filelock` can ask only by making the file and taking the lock for itself, which a read-only folder forbids and
    another reader would mistake for a run. This takes a shared lock for an instant, and only where a holder has left
    its name. A run that starts in that instant waits.
    """
    if url := url_of(folder):
        return lease.is_leased(url)
    if not (folder / HOLDER).exists():
        return False
    try:
        with (folder / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:  # It is held; or this user or file system cannot ask, and the holder's name must be believed.
        return True
    return False


def read_table(file: Path, columns: Sequence[str], stride: int = 1) -> pd.DataFrame:
    """Every `stride`-th row of one of a finished run's CSV files, which must still have these columns."""
    require(file.is_file(), f"{file} is missing. {FINISH_AGAIN}")
    try:
        table = read_csv(file, stride)
    except ValueError as error:
        raise UserError(f"{file} is damaged or was edited ({brief(error)}). {FINISH_AGAIN}") from error
    for name in columns:
        alike = [each for each in table if each not in columns and each.casefold() == name.casefold()]
        if name not in table and len(alike) == 1:
            table = table.rename(columns={alike[0]: name})
    lacking = [name for name in columns if name not in table]
    require(not lacking, f"{file} was edited, and lacks the column(s) {listing(lacking, 3)}. {FINISH_AGAIN}")
    return table


def read_metrics(run: Path) -> list[dict[str, Any]]:
    """The complete lines: a crash may have cut the last one short."""
    text = (run / METRICS).read_bytes() if (run / METRICS).exists() else b""
    lines = []
    for number, line in enumerate(text.split(b"\n")[:-1], 1):
        try:
            lines.append(json.loads(line))
        except ValueError as error:
            raise UserError(f"Line {number} of {run / METRICS} is damaged. Delete that line.") from error
        require_keys(lines[-1], {"step": int}, run / METRICS, f"Delete line {number}.")
    return lines
