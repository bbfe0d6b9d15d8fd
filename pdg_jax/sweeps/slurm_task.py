"""One run of a sweep as a Slurm job, which saves and is requeued when it times out or is preempted."""

import math
import signal
import subprocess
from dataclasses import dataclass
from typing import Any

import submitit
from submitit.core.utils import UncompletedJobError
from submitit.helpers import DelayedSubmission

from pdg_jax.sweeps import launch, logs
from pdg_jax.sweeps.arrays import squeue


@dataclass(frozen=True)
class SlurmTask:
    """submitit requeues a job as soon as Slurm warns it. This holds the warning back until the run has saved."""

    saving_seconds: float

    def __call__(self, pending: launch.PendingRun) -> None:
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
            if stopped and received and (signal.SIGTERM not in received or _is_still_running()):
                signal.raise_signal(signal.SIGALRM)
        except UncompletedJobError:
            logs.note_failure(pending.workdir, "Timed out too often. Raise --slurm timeout_min or max_num_timeout.")
        except subprocess.CalledProcessError:
            logs.note_failure(pending.workdir, "Slurm stopped the run, and refused to requeue it.")

    def checkpoint(self, pending: launch.PendingRun) -> DelayedSubmission:
        """What submitit requeues. The run resumes from its own folder."""
        return DelayedSubmission(self, pending)


def _is_still_running() -> bool:
    """A job that was cancelled, or that Slurm requeues by itself, is already COMPLETING."""
    job = submitit.JobEnvironment()
    return job.cluster != "slurm" or squeue(f"--jobs={job.job_id}", "--format=%T") == ["RUNNING"]
