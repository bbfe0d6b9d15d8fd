"""Running a sweep as Slurm job arrays, through submitit, which is optional and so imported where it is used.

An array is recorded under a unique job name before it is submitted. So Slurm can be asked about it even if the command
that submitted it never learnt its id.
"""

import importlib.util
import logging
import math
import os
import secrets
import shutil
import signal
import subprocess
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pdg_jax.errors import UserError, listing, require
from pdg_jax.files.paths import local_path
from pdg_jax.files.storage import cache_folder, read_json, require_keys, write_json
from pdg_jax.store.workdir import publish
from pdg_jax.sweeps import launch, logs
from pdg_jax.sweeps.launch import PendingRun
from pdg_jax.urls import url_of

log = logging.getLogger(__name__)

DEFAULTS = {
    "timeout_min": 720,
    "gpus_per_node": 1,
    "cpus_per_task": 8,
    "mem_gb": 32,
    "name": "pdg_jax",
    "slurm_signal_delay_s": 90,
    "max_num_timeout": 10,
}
# From Slurm 22.05 to 23.02, srun does not inherit --cpus-per-task from sbatch, and may bind the run to one core.
PASS_ON_CORES = '[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK'
# Of the time between Slurm's warning and its limit, this share is for saving, and the rest for requeueing.
SAVING_SHARE = 2 / 3
# The seconds between two calls of squeue grow from the first to the second.
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 30.0
MOST_UNANSWERED = 20
ARRAYS = "logs/arrays.json"
# By each array's job name: the names of its runs' folders, in the order of its indices.
Arrays = dict[str, list[str]]


def launch_on_slurm(
    folder: Path, runs: Sequence[PendingRun], queued: Collection[str], parameters: Mapping[str, Any]
) -> None:
    """Submits the runs that are not `queued`, and waits for all. `cluster=local` tries it without Slurm."""
    new = [run for run in runs if run.folder.name not in queued]
    if len(new) < len(runs):
        log.info("%d run(s) are already queued or running, and are not submitted again.", len(runs) - len(new))
    if new:
        _submit(folder, new, DEFAULTS | dict(parameters))
    _wait_for(folder, {run.folder.name for run in runs})


def require_none_queued(folder: Path, launcher: str) -> Collection[str]:
    """The runs that Slurm still has, for which only its own launcher can wait."""
    queued = queued_runs(folder)
    require(
        launcher == "slurm" or not queued,
        f"Slurm still has {len(queued)} of this sweep's runs. Wait for them with --launcher slurm, or cancel them: "
        + "; ".join(f"scancel --name={name}" for name in sorted(set(queued.values()))),
    )
    return queued


def _submit(folder: Path, runs: Sequence[PendingRun], options: dict[str, Any]) -> None:
    require(importlib.util.find_spec("submitit"), "--launcher slurm needs the `slurm` extra: pip install submitit")
    import submitit

    cluster, timeouts = str(options.pop("cluster", "slurm")), options.pop("max_num_timeout")
    for key, value in (("max_num_timeout", timeouts), ("slurm_signal_delay_s", options["slurm_signal_delay_s"])):
        require(isinstance(value, int), f"--slurm {key} takes a whole number, not {value!r}.")
    task = SlurmTask(SAVING_SHARE * options["slurm_signal_delay_s"])
    # submitit hands the jobs their work in files, so it needs a disk that the nodes share.
    default = cache_folder("slurm") if url_of(folder) else folder / "logs" / "slurm"
    shared = local_path(options.pop("folder", default), "--slurm folder").absolute()
    try:
        executor = submitit.AutoExecutor(shared, cluster, slurm_max_num_timeout=timeouts)
        name = _name_uniquely(options)
        _allow_requeueing(options)
        setup = options.get("slurm_setup") or []
        options["slurm_setup"] = [PASS_ON_CORES, *([setup] if isinstance(setup, str) else setup)]
        executor.update_parameters(**options)
        if cluster == "slurm":
            _write_arrays(folder, _read_arrays(folder) | {name: [run.folder.name for run in runs]})
        jobs = executor.map_array(task, runs)
    except (RuntimeError, NameError, ValueError, AssertionError) as error:
        raise UserError(f"submitit could not submit the sweep: {error}") from error
    array = f"{len(jobs)} run(s) as job {jobs[0].job_id.partition('_')[0]}, named {name}"
    log.info("Submitted %s. They outlive this command. Slurm's own output is in %s", array, shared)
    if cluster != "slurm":
        for job in jobs:
            job.wait()


def _name_uniquely(options: dict[str, Any]) -> str:
    name = options["name"] = f"{options.pop('slurm_job_name', options['name'])}-{secrets.token_hex(4)}"
    overruled = {"job_name", "job-name"}.intersection(options.get("slurm_additional_parameters", ()))
    require(
        not overruled and "SBATCH_JOB_NAME" not in os.environ and "," not in name,
        "Name the jobs only with --slurm name=NAME, with no comma, and unset SBATCH_JOB_NAME. They are found by name.",
    )
    return name


def _allow_requeueing(options: dict[str, Any]) -> None:
    more = {"requeue": True} | dict(options.get("slurm_additional_parameters", {}))
    if isinstance(options.get("slurm_time"), str):
        more["time"] = options.pop("slurm_time")
    if "time" in more:
        # submitit tells a time-out from a preemption by the limit in minutes. With 0, it counts every requeueing.
        options["timeout_min"] = 0
    options["slurm_additional_parameters"] = more


def _squeue(*arguments: str) -> list[str]:
    """One field for each job that has not ended."""
    # A user's defaults, such as SQUEUE_STATES, would hide jobs.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    command = ["squeue", "--noheader", "--all", "--array", *arguments]
    answer = subprocess.run(command, capture_output=True, text=True, env=environment)
    require(not answer.returncode, f"squeue cannot tell which runs are queued: {answer.stderr.strip()[:300]}")
    return answer.stdout.split()


def _write_arrays(folder: Path, arrays: Arrays) -> None:
    write_json(folder / ARRAYS, {"arrays": arrays})
    publish(folder)


def _read_arrays(folder: Path) -> Arrays:
    file, advice = folder / ARRAYS, "Delete it once none of the sweep's jobs is queued."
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
        for job in _squeue(f"--name={name}", "--format=%i")
    }


def queued_runs(folder: Path) -> dict[str, str]:
    """The job name of each run that Slurm still has. Arrays that have ended are forgotten."""
    arrays = _read_arrays(folder)
    if arrays and not shutil.which("squeue"):
        log.warning("This machine has no squeue, so the Slurm jobs named %s are taken to have ended.", listing(arrays))
        return {}
    queued = _queued(arrays)
    if set(queued.values()) != set(arrays):
        _write_arrays(folder, {name: arrays[name] for name in queued.values()})
    return queued


def _wait_for(folder: Path, runs: set[str]) -> None:
    """A requeued job never leaves `squeue`, whereas submitit's own wait needs Slurm's optional accounting."""
    arrays = _read_arrays(folder) if shutil.which("squeue") else {}
    pause, unanswered = FIRST_PAUSE, 0
    while True:
        try:
            queued, unanswered = _queued(arrays), 0
        except UserError as error:
            unanswered += 1
            require(unanswered < MOST_UNANSWERED, f"{error}\nThe jobs keep running. Repeat the command to wait again.")
            log.warning("%s\nAsking again.", error)
        else:
            if runs.isdisjoint(queued):
                break
        time.sleep(pause)
        pause = min(1.5 * pause, LONGEST_PAUSE)
    if arrays and not queued:
        _write_arrays(folder, {})


@dataclass(frozen=True)
class SlurmTask:
    """One run as a job. submitit requeues it as soon as Slurm warns it; this delays that until it has saved."""

    saving_seconds: float

    def __call__(self, pending: PendingRun) -> None:
        import submitit

        warning = signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"]
        requeue = signal.getsignal(warning)
        running: list[Any] = []
        received: set[int] = set()

        def stop(number: int, frame: object) -> None:
            if number == signal.SIGTERM:
                signal.alarm(0)  # The job may have been cancelled.
            elif not received:
                signal.alarm(math.ceil(self.saving_seconds))
            received.add(number)
            while running:
                running.pop().terminate()

        # From here on, submitit's handler answers the alarm: once the run has saved, or has had its time to.
        signal.signal(signal.SIGALRM, requeue)
        signal.signal(warning, stop)
        signal.signal(signal.SIGTERM, stop)
        try:
            stopped = launch.carry_out(pending, None, running)
            signal.alarm(0)
            if stopped and received and (signal.SIGTERM not in received or _is_running(submitit.JobEnvironment())):
                signal.raise_signal(signal.SIGALRM)
        except submitit.core.utils.UncompletedJobError:
            logs.note_failure(pending.workdir, "Timed out too often. Raise --slurm timeout_min or max_num_timeout.")
        except subprocess.CalledProcessError:
            logs.note_failure(pending.workdir, "Slurm stopped the run, and refused to requeue it.")

    def checkpoint(self, pending: PendingRun) -> Any:
        """What submitit requeues. The run resumes from its own folder."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, pending)


def _is_running(job: Any) -> bool:
    """A job that was cancelled, or that Slurm requeues by itself, is already COMPLETING."""
    return job.cluster != "slurm" or _squeue(f"--jobs={job.job_id}", "--format=%T") == ["RUNNING"]
