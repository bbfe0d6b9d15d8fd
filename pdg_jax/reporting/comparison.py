"""A sweep's folder, as a report reads it: what its rule chose for each variant, target and seed."""

import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pdg_jax.files.storage import fingerprint
from pdg_jax.reporting.rules import Candidate, Choice, choose
from pdg_jax.reporting.runs import ReportedRun
from pdg_jax.reporting.statistics import paired_interval, standard_error, t_interval
from pdg_jax.reporting.verdicts import FEWEST_UNITS, Measured
from pdg_jax.scoring.score_tables import MISSING, UNDEFINED, percent
from pdg_jax.store import run_folder
from pdg_jax.store.listing import Job, read_listing
from pdg_jax.sweeps.logs import failure_of

MEAN = ("mean",)
# A target's name, or MEAN.
Column = Any
CONTROL = "erm"
RUNNING, FAILED, WAITING, STOPPED, NOT_STARTED = "running", "failed", "waiting", "stopped", "not started"


@dataclass(frozen=True)
class Gap:
    """One variant's mean over some targets, less another's, paired by seed. The intervals are 95%."""

    by_seed: list[float]
    # By target, the two runs of each seed.
    runs: dict[str, list[tuple[ReportedRun, ReportedRun]]]
    metric: str
    # Only under the first rule are a run's predictions those of the chosen step.
    has_predictions: bool

    @property
    def mean(self) -> float:
        return float(np.mean(self.by_seed))

    @property
    def too_few(self) -> bool:
        """Whether the targets together are too small for any interval."""
        units = (Measured.target_of(pairs[0][0].results, name).units for name, pairs in self.runs.items())
        return sum(units) < FEWEST_UNITS

    @property
    def over_seeds(self) -> list[float] | None:
        return t_interval(self.by_seed)

    @functools.cached_property
    def over_images(self) -> list[float] | None:
        if not self.has_predictions or any(pairs[0][0].stride > 1 for pairs in self.runs.values()):
            return None
        answers = [[(a.answered[name], b.answered[name]) for a, b in pairs] for name, pairs in self.runs.items()]
        return paired_interval(answers, self.metric)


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
    # The state of each run that has not finished, by its folder.
    unfinished: dict[Path, str]
    _gaps: dict[tuple[str, str, tuple[str, ...]], Gap | None] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "Comparison":
        listing = read_listing(folder)
        rule, jobs = listing.rule, listing.jobs
        at_work = run_folder.is_held(folder)
        unfinished = {folder / job.folder: state for job in jobs if (state := _state(folder / job.folder, at_work))}
        helpers, cells = collections.defaultdict[str, dict[str, ReportedRun]](dict), collections.defaultdict(list)
        for job in jobs:
            own = helpers[fingerprint([job.variant, job.target, job.seed, job.settings])]
            if job.also_held_out:
                own[job.also_held_out] = ReportedRun(folder / job.folder)
            else:
                cells[job.variant, job.seed, job.target].append(
                    Candidate(ReportedRun(folder / job.folder), job.settings, job.targets, own)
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
        return cls(folder, rule, jobs, choices, targets, incomplete, unfinished)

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

    @functools.cached_property
    def follows_domainbed(self) -> bool:
        """Whether its table is for comparing with DomainBed's published ones: one of its data sets, by its split."""
        data = [choice.candidate.run.settings.data for choice in list(self.choices.values())[:1]]
        return any(each.benchmark and each.split == "domainbed" for each in data)

    @property
    def error_name(self) -> str:
        return "standard error by DomainBed's formula" if self.follows_domainbed else "standard error"

    def error(self, by_seed: Sequence[float]) -> float:
        return standard_error(by_seed, self.follows_domainbed)

    def finished(self, variant: str) -> list[ReportedRun]:
        runs = (
            ReportedRun(self.folder / job.folder)
            for job in self.jobs
            if job.variant == variant and not job.also_held_out
        )
        return [run for run in runs if run.finished]

    def by_seed(
        self, variant: str, column: Column, read: Callable[[Choice, str], Any] | None = None
    ) -> dict[int, float]:
        return self.mean_by_seed(variant, self.targets if column == MEAN else [column], read)

    def mean_by_seed(
        self, variant: str, names: Sequence[str], read: Callable[[Choice, str], Any] | None = None
    ) -> dict[int, float]:
        """A seed has a mean only if it has every one of these targets."""
        found = {}
        for seed in sorted({job.seed for job in self.jobs}):
            if all((variant, name, seed) in self.choices for name in names):
                picked = [(self.choices[variant, name, seed], name) for name in names]
                values = [read(choice, name) if read else choice.scores[name] for choice, name in picked]
                found[seed] = float(np.array(values, float).mean())
        return found

    def gap(self, first: str, second: str, targets: tuple[str, ...]) -> Gap | None:
        """None if no seed has both. It is kept, because its bootstrap takes a while."""
        if (first, second, targets) not in self._gaps:
            ahead, behind = (self.mean_by_seed(variant, targets) for variant in (first, second))
            seeds = [seed for seed in ahead if seed in behind]
            runs = {
                name: [
                    (self.choices[first, name, seed].candidate.run, self.choices[second, name, seed].candidate.run)
                    for seed in seeds
                ]
                for name in targets
            }
            gap = Gap([ahead[seed] - behind[seed] for seed in seeds], runs, self.metric, self.rule == "validation")
            self._gaps[first, second, targets] = gap if seeds else None
        return self._gaps[first, second, targets]

    def cell(self, variant: str, column: Column, read: Callable[[Choice, str], Any] | None = None) -> str:
        values = list(self.by_seed(variant, column, read).values())
        if not values or np.isnan(values).any():
            return UNDEFINED if values else MISSING
        partial = any((variant, name) in self.incomplete for name in (self.targets if column == MEAN else [column]))
        error = f" ± {percent(self.error(values))}" if len(values) > 1 else ""
        return percent(float(np.mean(values))) + error + (" *" if partial else "")


def _state(run: Path, sweep_at_work: bool) -> str | None:
    """None once it has finished. The lock is asked first, so that a run which ends just now is not called stopped."""
    running = run_folder.is_held(run)
    if ReportedRun(run).finished:
        return None
    if running:
        return RUNNING
    if failure_of(run):
        return FAILED
    if sweep_at_work:
        return WAITING
    return STOPPED if run.exists() else NOT_STARTED
