"""Carrying out runs: in turn, one on each local GPU, or as a Slurm array."""

import contextlib
import json
import logging
import os
import queue
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from pdg_jax.errors import UserError, require
from pdg_jax.runs import run_folder

log = logging.getLogger(__name__)

LAUNCHERS = ("serial", "gpus", "slurm")
SLURM_DEFAULTS = {"timeout_min": 720, "gpus_per_node": 1, "cpus_per_task": 8, "mem_gb": 32, "name": "pdg_jax"}
# A run whose sweep was killed may still be saving.
SAVING_SECONDS = 120
# A run that these end has not failed.
STOPS = (signal.SIGINT, signal.SIGTERM)


class PendingRun(NamedTuple):
    folder: Path
    config: dict[str, Any]


def log_of(run: Path) -> Path:
    return run.parent / "logs" / f"{run.name}.log"


def failure_of(run: Path) -> str:
    """Why the run's last attempt failed, or nothing if it did not."""
    marker = log_of(run).with_suffix(".failed")
    return marker.read_text(encoding="utf-8") if marker.exists() else ""


def carry_out(pending: PendingRun, gpu: str | None = None, running: list[Any] | None = None) -> None:
    """In a new process, so that a crash or a leak harms one run only."""
    path, environment = log_of(pending.folder), os.environ | ({} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu})
    path.parent.mkdir(exist_ok=True)
    path.with_suffix(".failed").unlink(missing_ok=True)
    if pending.folder.exists():
        with contextlib.suppress(filelock.Timeout), filelock.FileLock(pending.folder / run_folder.LOCK, SAVING_SECONDS):
            pass
    command = [sys.executable, "-m", "pdg_jax.sweeps.worker"]
    with (
        path.open("ab") as output,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment) as process,
    ):
        assert process.stdin
        began = output.tell()
        process.stdin.write(json.dumps({"config": pending.config, "workdir": str(pending.folder)}).encode() + b"\n")
        process.stdin.flush()
        if running is not None:
            running.append(process)
        status = process.wait()
    if status and -status not in STOPS and status - 128 not in STOPS:
        text = path.read_bytes()[began:].decode(errors="replace").strip()
        cause = text.rpartition("\nError: ")[2] if "\nError: " in text else text.rpartition("\n")[2]
        cause = cause.removeprefix("Error: ") if status > 0 else f"Killed by signal {-status}. Did memory run out?"
        path.with_suffix(".failed").write_text(cause[:1000] or f"Exit status {status}.", encoding="utf-8")


def launch_locally(runs: Sequence[PendingRun], gpus: Sequence[str | None]) -> None:
    free: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    for gpu in gpus:
        free.put(gpu)
    running: list[Any] = []

    def attend(number: int, pending: PendingRun) -> None:
        gpu = free.get()
        try:
            log.info(
                "Run %d of %d: %s. Follow it in %s", number, len(runs), pending.folder.name, log_of(pending.folder)
            )
            carry_out(pending, gpu, running)
        finally:
            free.put(gpu)
        if cause := failure_of(pending.folder):
            log.warning("%s failed, and the sweep goes on: %s", pending.folder.name, cause)

    with ThreadPoolExecutor(len(gpus)) as pool:
        try:
            list(pool.map(attend, range(1, len(runs) + 1), runs))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for process in running:
                process.terminate()


def local_gpus() -> list[str]:
    """Asks the driver, because a process that started JAX would hold every card's memory."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        visible = subprocess.run(query, capture_output=True, text=True, check=True).stdout
    gpus = (visible or "").replace(",", " ").split()
    require(gpus, "--launcher gpus found no NVIDIA GPU. Use --launcher serial.")
    return gpus


def launch_on_slurm(runs: Sequence[PendingRun], parameters: Mapping[str, Any]) -> None:
    """Waits for the array. `cluster=local` among the parameters tries it without Slurm."""
    try:
        import submitit
    except ImportError as error:
        raise UserError("--launcher slurm needs the `slurm` extra: pip install submitit") from error

    options = SLURM_DEFAULTS | dict(parameters)
    try:
        executor = submitit.AutoExecutor(runs[0].folder.parent / "logs" / "slurm", str(options.pop("cluster", "slurm")))
        executor.update_parameters(**options)
        jobs = executor.map_array(carry_out, runs)
    except (RuntimeError, NameError, ValueError, AssertionError) as error:
        raise UserError(f"submitit could not submit the sweep: {error}") from error
    log.info("Submitted %d runs as %s. They go on if this command is stopped.", len(jobs), jobs[0].job_id)
    for job in jobs:
        job.wait()
