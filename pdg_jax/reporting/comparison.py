"""A sweep's folder, as a report reads it: what its rule chose for each variant, target and seed."""

import collections
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pdg_jax.evaluation.score_tables import MISSING, UNDEFINED, percent
from pdg_jax.files.storage import fingerprint
from pdg_jax.reporting.rules import Candidate, Choice, choose
from pdg_jax.reporting.runs import Run
from pdg_jax.reporting.statistics import standard_error
from pdg_jax.sweeps.plan import Job, read_listing

MEAN = ("mean",)
# A target's name, or MEAN.
Column = Any


@dataclass(frozen=True)
class Comparison:
    folder: Path
    rule: str
    jobs: list[Job]
    # By variant, target and seed.
    choices: dict[tuple[str, str, int], Choice]
    targets: list[str]
    # The variants and targets that lack some run.
    incomplete: set[tuple[str, str]]

    @classmethod
    def read(cls, folder: Path) -> "Comparison":
        rule, jobs = read_listing(folder)
        helpers, cells = collections.defaultdict[str, dict[str, Run]](dict), collections.defaultdict(list)
        for job in jobs:
            own = helpers[fingerprint([job.variant, job.target, job.seed, job.settings])]
            if job.also_held_out:
                own[job.also_held_out] = Run(folder / job.folder)
            else:
                cells[job.variant, job.seed, job.target].append(
                    Candidate(Run(folder / job.folder), job.settings, job.targets, own)
                )
        chosen = {key: choose(rule, candidates) for key, candidates in cells.items()}
        choices = {
            (variant, name, seed): each for (variant, seed, _), each in chosen.items() if each for name in each.scores
        }
        targets = sorted({name for job in jobs for name in job.targets} | {name for _, name, _ in choices})
        incomplete = {
            (variant, name)
            for (variant, _, _), candidates in cells.items()
            if not all(each.finished for each in candidates)
            for name in candidates[0].targets or targets
        }
        return cls(folder, rule, jobs, choices, targets, incomplete)

    @property
    def variants(self) -> list[str]:
        return list(dict.fromkeys(job.variant for job in self.jobs))

    @property
    def columns(self) -> list[Column]:
        return [*self.targets, MEAN] if len(self.targets) > 1 else list(self.targets)

    @property
    def metric(self) -> str:
        return next(iter(self.choices.values())).candidate.run.metric

    @property
    def unselected(self) -> bool:
        """Whether there was nothing to choose: one setting, and each run's last step."""
        fixed = self.rule == "validation" and not any(job.settings for job in self.jobs)
        return fixed and all(choice.candidate.run.keeps_last for choice in self.choices.values())

    def finished(self, variant: str) -> list[Run]:
        runs = (Run(self.folder / job.folder) for job in self.jobs if job.variant == variant and not job.also_held_out)
        return [run for run in runs if run.finished]

    def by_seed(
        self, variant: str, column: Column, read: Callable[[Choice, str], Any] | None = None
    ) -> dict[int, float]:
        """A seed has a mean only if it has every target."""
        names, found = self.targets if column == MEAN else [column], {}
        for seed in sorted({job.seed for job in self.jobs}):
            if all((variant, name, seed) in self.choices for name in names):
                picked = [(self.choices[variant, name, seed], name) for name in names]
                values = [read(choice, name) if read else choice.scores[name] for choice, name in picked]
                found[seed] = float(np.array(values, float).mean())
        return found

    def cell(self, variant: str, column: Column, read: Callable[[Choice, str], Any] | None = None) -> str:
        values = list(self.by_seed(variant, column, read).values())
        if not values or np.isnan(values).any():
            return UNDEFINED if values else MISSING
        partial = any((variant, name) in self.incomplete for name in (self.targets if column == MEAN else [column]))
        error = f" ± {percent(standard_error(values))}" if len(values) > 1 else ""
        return percent(float(np.mean(values))) + error + (" *" if partial else "")
