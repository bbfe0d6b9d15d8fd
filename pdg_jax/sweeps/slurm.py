"""Submitting a sweep's runs as one Slurm array, through submitit."""

import importlib.util
import logging
import os
import secrets
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from pdg_jax.errors import UserError, require
from pdg_jax.files.copies import url_of
from pdg_jax.files.paths import local_path
from pdg_jax.files.storage import cache_folder
from pdg_jax.sweeps import arrays
from pdg_jax.sweeps.launch import PendingRun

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
# Of the time between Slurm's warning and its limit, this share is for saving, and the rest for requeueing.
SAVING_SHARE = 2 / 3


def launch_on_slurm(
    folder: Path, runs: Sequence[PendingRun], queued: Collection[str], parameters: Mapping[str, Any]
) -> None:
    """Submits the runs that are not `queued`, and waits for all. `cluster=local` tries it without Slurm."""
    new = [run for run in runs if run.folder.name not in queued]
    if len(new) < len(runs):
        log.info("%d run(s) are already queued or running, and are not submitted again.", len(runs) - len(new))
    if new:
        _submit(folder, new, DEFAULTS | dict(parameters))
    arrays.wait_for(folder, {run.folder.name for run in runs})


def _submit(folder: Path, runs: Sequence[PendingRun], options: dict[str, Any]) -> None:
    require(importlib.util.find_spec("submitit"), "--launcher slurm needs the `slurm` extra: pip install submitit")
    import submitit

    from pdg_jax.sweeps.slurm_task import SlurmTask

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
        executor.update_parameters(**options)
        if cluster == "slurm":
            arrays.note(folder, name, [run.folder.name for run in runs])
        jobs = executor.map_array(task, runs)
    except (RuntimeError, NameError, ValueError, AssertionError) as error:
        raise UserError(f"submitit could not submit the sweep: {error}") from error
    log.info(
        "Submitted %d run(s) as job %s, named %s. They outlive this command. Slurm's own output is in %s",
        *(len(jobs), jobs[0].job_id.partition("_")[0], name, shared),
    )
    if cluster != "slurm":
        for job in jobs:
            job.wait()


def _name_uniquely(options: dict[str, Any]) -> str:
    name = options["name"] = f"{options.pop('slurm_job_name', options['name'])}-{secrets.token_hex(4)}"
    overruled = "SBATCH_JOB_NAME" in os.environ or {"job_name", "job-name"}.intersection(
        options.get("slurm_additional_parameters", ())
    )
    require(
        not overruled and "," not in name,
        "A sweep finds its jobs by their name. Give it only by --slurm name=NAME, with no comma, and unset "
        "SBATCH_JOB_NAME.",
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
