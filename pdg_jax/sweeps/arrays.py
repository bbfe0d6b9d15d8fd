"""The Slurm arrays that a sweep has submitted, and which of their runs are still queued or running.

An array is noted before it is submitted, under a job name of its own. So Slurm can be asked about it even if the
command that submitted it never learnt its id.
"""

import logging
import os
import shutil
import subprocess
import time
from pathlib import Path

from pdg_jax.errors import UserError, listing, require
from pdg_jax.files.storage import read_json, require_keys, write_json
from pdg_jax.store.workdir import publish

log = logging.getLogger(__name__)

NOTES = "logs/arrays.json"
# The pause between two questions to Slurm grows from the first to the second.
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 30.0
MOST_UNANSWERED = 20

# By each array's job name: the names of its runs' folders, in the order of its indices.
Arrays = dict[str, list[str]]


def squeue(*arguments: str) -> list[str]:
    """A word for each job that has not ended."""
    # A user's defaults, such as SQUEUE_STATES, would hide jobs.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    command = ["squeue", "--noheader", "--all", "--array", *arguments]
    answer = subprocess.run(command, capture_output=True, text=True, env=environment)
    require(not answer.returncode, f"squeue cannot tell which runs are queued: {answer.stderr.strip()[:300]}")
    return answer.stdout.split()


def note(folder: Path, name: str, runs: list[str]) -> None:
    _write_notes(folder, _read_notes(folder) | {name: runs})


def _write_notes(folder: Path, arrays: Arrays) -> None:
    write_json(folder / NOTES, {"arrays": arrays})
    publish(folder)


def _read_notes(folder: Path) -> Arrays:
    file, advice = folder / NOTES, "Delete it once none of the sweep's jobs is queued."
    if not file.exists():
        return {}
    notes = read_json(file)
    require_keys(notes, {"arrays": dict}, file, advice)
    require_keys(notes["arrays"], dict.fromkeys(notes["arrays"], list), file, advice)
    return notes["arrays"]


def _queued(arrays: Arrays) -> dict[str, str]:
    return {
        # One run alone is a plain job, whose id has no index.
        runs[int(job.partition("_")[2] or 0)]: name
        for name, runs in arrays.items()
        for job in squeue(f"--name={name}", "--format=%i")
    }


def under_way(folder: Path) -> dict[str, str]:
    """The job name of each run that Slurm still has. Arrays that have ended are forgotten."""
    arrays = _read_notes(folder)
    if arrays and not shutil.which("squeue"):
        log.warning("This machine has no squeue, so the Slurm jobs named %s are taken to have ended.", listing(arrays))
        return {}
    queued = _queued(arrays)
    if set(queued.values()) != set(arrays):
        _write_notes(folder, {name: arrays[name] for name in queued.values()})
    return queued


def wait_for(folder: Path, runs: set[str]) -> None:
    """A requeued job never leaves `squeue`, whereas submitit's own wait needs Slurm's optional accounting."""
    arrays = _read_notes(folder) if shutil.which("squeue") else {}
    pause, unanswered = FIRST_PAUSE, 0
    while True:
        try:
            queued, unanswered = _queued(arrays), 0
        except UserError as error:
            unanswered += 1
            require(
                unanswered < MOST_UNANSWERED, f"{error}\nThe jobs keep running. The same command waits for them again."
            )
            log.warning("%s\nAsking again.", error)
        else:
            if runs.isdisjoint(queued):
                break
        time.sleep(pause)
        pause = min(1.5 * pause, LONGEST_PAUSE)
    if arrays and not queued:
        _write_notes(folder, {})
