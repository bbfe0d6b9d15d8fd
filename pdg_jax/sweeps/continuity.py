"""What a sweep's new runs take from those that have begun: the defaults of their release, and their budget."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pdg_jax.config import AUTO
from pdg_jax.runs.experiment import Experiment
from pdg_jax.store import run_folder
from pdg_jax.store.former_defaults import pinned_keys, with_implied_keys
from pdg_jax.sweeps import plan
from pdg_jax.sweeps.studies import SHARED


@dataclass(frozen=True)
class Begun:
    """The runs that have begun in a sweep's folder, which may be none."""

    folder: Path

    @functools.cached_property
    def jobs(self) -> list[plan.Job]:
        return plan.begun_jobs(self.folder)

    @functools.cached_property
    def configs(self) -> plan.Configs:
        return plan.read_configs(self.folder) if self.jobs else {}

    def _record(self, job: plan.Job) -> dict[str, Any]:
        return run_folder.read_record(self.folder / job.folder)

    @property
    def budget(self) -> str | None:
        """Their `train.budget`."""
        return self.configs.get(SHARED.name, {}).get("train.budget", "auto") if self.jobs else None

    def with_former_defaults(self, variant: str, experiment: Experiment, given: Collection[str]) -> Experiment:
        """The keys that the command has `given` are left alone, and so compared with the stored ones."""
        if not self.jobs or self._record(self.jobs[0])["data"]["infer_roles"]:
            return experiment
        # What the record of this run would say, had it begun with the others.
        data = {"augmentation": experiment.settings.data.augmentation}
        stored = self.configs.get(variant) or self.configs.get(SHARED.name, {})
        pinned = pinned_keys(with_implied_keys({"requested": stored, "data": data}), experiment.plain())
        return experiment.with_keys({key: value for key, value in pinned.items() if key not in given})

    def with_same_batches(self, planned: Sequence[tuple[plan.Job, Experiment]]) -> list[tuple[plan.Job, Experiment]]:
        """Each run takes the batch and steps of one that it is compared with, though the devices may have changed."""
        if self.budget in (None, "auto"):
            return list(planned)
        by_run, by_comparison = {}, dict[str, dict[str, Any]]()
        for job in self.jobs:
            record = self._record(job)
            # A probe's one step says nothing about the budget.
            if record["train"]["steps"] > 1:
                by_run[job.folder] = record["train"]
                by_comparison.setdefault(job.comparison, record["train"])

        def settled(job: plan.Job, experiment: Experiment) -> Experiment:
            train, chosen = experiment.settings.train, by_run.get(job.folder) or by_comparison.get(job.comparison)
            if not chosen or not experiment.method.takes_steps or train.batch_size != AUTO:
                return experiment
            names = ["batch_size", "steps"] if train.steps == train.epochs == AUTO else ["batch_size"]
            return experiment.with_keys({f"train.{name}": chosen[name] for name in names})

        return [(job, settled(job, experiment)) for job, experiment in planned]
