"""What a sweep's new runs take from those that have begun: their pinned keys, their backbone and their budget."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pdg_jax.config import AUTO, TrainConfig, flatten
from pdg_jax.pretrained.default import is_a_default
from pdg_jax.runs.experiment import Experiment
from pdg_jax.store.listing import Configs, Job, read_listing
from pdg_jax.store.records import pins_that_apply
from pdg_jax.store.run import Run
from pdg_jax.store.run_folder import LISTING
from pdg_jax.sweeps.studies import SHARED

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Begun:
    """The runs that have begun in a sweep's folder, which may be none, and the configs that it lists."""

    folder: Path
    runs: list[tuple[Job, Run]]
    configs: Configs
    _warned: set[str] = field(default_factory=set)

    @classmethod
    def read(cls, folder: Path) -> "Begun":
        if not (folder / LISTING).exists():
            return cls(folder, [], {})
        listing = read_listing(folder)
        runs = [(job, run) for job in listing.jobs if (run := Run(folder / job.folder)).begun]
        return cls(folder, runs, listing.configs)

    @property
    def budget(self) -> str | None:
        """Their `train.budget`."""
        return self.configs.get(SHARED.name, {}).get("train.budget", "auto") if self.runs else None

    @property
    def default_backbone(self) -> dict[str, Any]:
        """For `model.pretrained=auto`: the key that keeps a sweep on one backbone when it resumes on other devices."""
        names = (run.settings.model.pretrained for job, run in self.runs if "model.pretrained" not in job.settings)
        return {"model.pretrained": name} if is_a_default(name := next(names, "")) else {}

    def with_pinned(self, variant: str, experiment: Experiment, given: Collection[str]) -> Experiment:
        """The keys that the command has `given` are left alone, and so compared with the stored ones."""
        pinned = (pin for _, run in self.runs for pin in run.record.pinned if pin.key not in given)
        stored = self.configs.get(variant) or self.configs.get(SHARED.name, {})
        pins = pins_that_apply(pinned, stored, flatten(experiment.plain()))
        for pin in pins:
            if pin.warning and pin.key not in self._warned:
                self._warned.add(pin.key)
                log.warning("%s %s Its new runs too get %s=%s.", self.folder, pin.warning, pin.key, pin.value)
        return experiment.with_keys({pin.key: pin.value for pin in pins})

    def with_same_batches(self, planned: Sequence[tuple[Job, Experiment]]) -> list[tuple[Job, Experiment]]:
        """Each run takes the batch and steps of one that it is compared with, though the devices may have changed."""
        if self.budget in (None, "auto"):
            return list(planned)
        by_run, by_comparison = {}, dict[str, TrainConfig]()
        for job, run in self.runs:
            # A probe's one step says nothing about the budget.
            if run.settings.train.steps > 1:
                by_run[job.folder] = run.settings.train
                by_comparison.setdefault(job.comparison, run.settings.train)

        def with_batch(job: Job, experiment: Experiment) -> Experiment:
            train, chosen = experiment.settings.train, by_run.get(job.folder) or by_comparison.get(job.comparison)
            if not chosen or not experiment.method.takes_steps or train.batch_size != AUTO:
                return experiment
            names = ["batch_size", "steps"] if train.steps == train.epochs == AUTO else ["batch_size"]
            return experiment.with_keys({f"train.{name}": getattr(chosen, name) for name in names})

        return [(job, with_batch(job, experiment)) for job, experiment in planned]
