"""Launching runs: each in a process of its own, in turn or one on each local GPU."""

import contextlib
import json
import logging
import os
import queue
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from pdg_jax.errors import require
from pdg_jax.files import lease
from pdg_jax.store import run_folder
from pdg_jax.sweeps import logs

log = logging.getLogger(__name__)

LAUNCHERS = ("serial", "gpus", "slurm")
# A run whose sweep was killed may still be saving.
SAVING_SECONDS = 120
# A run that one of these signals ends has not failed.
STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class PendingRun(NamedTuple):
    folder: Path
    config: dict[str, Any]
    # For a sweep in a bucket. `folder` is then in the sweep command's own copy, which the run does not touch.
    url: str | None = None

    @property
    def workdir(self) -> str:
        return self.url or str(self.folder)


def carry_out(pending: PendingRun, gpu: str | None = None, running: list[Any] | None = None) -> bool:
    """In a new process, so that a crash or a leak harms one run only. Returns whether a signal stopped it."""
    environment = os.environ | ({} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu})
    command = [sys.executable, "-m", "pdg_jax.sweeps.worker"]
    _wait_for_last_attempt(pending)
    with logs.new_attempt(pending.workdir) as output:
        began = output.tell()
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment) as process:
            assert process.stdin
            process.stdin.write(json.dumps({"config": pending.config, "workdir": pending.workdir}).encode() + b"\n")
            process.stdin.flush()
            if running is not None:
                running.append(process)
            status = process.wait()
        text = logs.written(output, began).decode(errors="replace").strip()
    stopped = -status in STOPS or status - 128 in STOPS
    if status and not stopped:
        cause = text.rpartition("\nError: ")[2] if "\nError: " in text else text.rpartition("\n")[2]
        cause = cause.removeprefix("Error: ") if status > 0 else f"Killed by signal {-status}. Did memory run out?"
        cause = cause[:1000] or f"Exit status {status}."
        logs.note_failure(pending.workdir, cause)
        log.warning("%s failed, and the sweep continues: %s", pending.folder.name, cause)
    return stopped


def _wait_for_last_attempt(pending: PendingRun) -> None:
    if pending.url:
        deadline = time.monotonic() + SAVING_SECONDS
        while lease.is_leased(pending.url) and time.monotonic() < deadline:
            time.sleep(lease.RENEWAL_SECONDS / 5)
    elif pending.folder.exists():
        with contextlib.suppress(filelock.Timeout), filelock.FileLock(pending.folder / run_folder.LOCK, SAVING_SECONDS):
            pass


def launch_locally(runs: Sequence[PendingRun], gpus: Sequence[str | None]) -> None:
    free: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    for gpu in gpus:
        free.put(gpu)
    running: list[Any] = []

    def attend(number: int, pending: PendingRun) -> None:
        gpu = free.get()
        try:
            output = logs.place_of(pending.workdir)
            log.info("Run %d of %d: %s. Follow it in %s", number, len(runs), pending.folder.name, output)
            carry_out(pending, gpu, running)
        finally:
            free.put(gpu)

    with ThreadPoolExecutor(len(gpus)) as pool:
        try:
            list(pool.map(attend, range(1, len(runs) + 1), runs))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for process in running:
                process.terminate()


def local_gpus() -> list[str]:
    """Asks the driver, because a process that started JAX would hold every GPU's memory."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        visible = subprocess.run(query, capture_output=True, text=True, check=True).stdout
    gpus = (visible or "").replace(",", " ").split()
    require(gpus, "--launcher gpus found no NVIDIA GPU. Use --launcher serial.")
    return gpus
