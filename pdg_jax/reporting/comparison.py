"""A sweep's folder, as a report reads it: the model that its rule selects for each variant, target and seed."""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from pdg_jax.reporting.runs import ReportedRun
from pdg_jax.reporting.verdicts import FEWEST_UNITS, Measured
from pdg_jax.scoring.paired import paired_interval
from pdg_jax.store import run_folder
from pdg_jax.store.listing import Job, read_listing
from pdg_jax.sweeps.logs import failure_of

CONTROL = "erm"
RUNNING, FAILED, WAITING = "running", "failed", "waiting"


class Choice(NamedTuple):
    """A run at one step, with the score that the rule maximises and the score on each target."""

    job: Job
    run: ReportedRun
    step: int
    selection_score: float
    scores: dict[str, float]


# Reads a number for one target of a choice.
Reader = Callable[[Choice, str], Any]


def _candidates(rule: str, job: Job, run: ReportedRun, helpers: dict[str, ReportedRun]) -> Iterator[Choice]:
    """What the rule may choose of one run. `helpers` are the same run, by the source that each holds out as well."""
    if rule == "validation":
        # The run has selected its own step.
        found = {name: run.results.targets[name][run.results.metric] for name in job.targets or run.results.targets}
        scores = {name: math.nan if score is None else score for name, score in found.items()}
        yield Choice(job, run, run.results.selected_step, run.validation_score, scores)
        return
    curves = {name: run.logged(f"target/{name}/{run.metric}") for name in job.targets}
    steps = curves[job.targets[0]].index
    if rule == "oracle":
        # Only the last step is a candidate.
        logged = (run.logged(f"oracle/{name}/{run.metric}") for name in job.targets)
        steps, judges = steps[-1:], [curve.iloc[-1:] for curve in logged if len(curve)]
    else:
        judges = [helper.logged(f"target/{name}/{run.metric}") for name, helper in helpers.items()]
    # Runs are matched evaluation by evaluation, because an epoch is shorter with one domain fewer.
    for step, *values in zip(steps, *judges, strict=False):
        # This mean skips NaN: a domain with one class has no AUC, and must not void the others'.
        mean = float(pd.Series(values, dtype=float).mean())
        yield Choice(job, run, int(step), mean, {name: curve[step] for name, curve in curves.items()})


def _select(rule: str, runs: Sequence[tuple[Job, ReportedRun]]) -> Choice | None:
    """Among the settings whose runs have all finished, for one variant, target and seed. The earliest wins a tie."""
    choices: list[Choice] = []
    for job, run in runs:
        if run.finished and not job.also_held_out:
            same = [(other, each) for other, each in runs if other.settings == job.settings]
            helpers = {other.also_held_out: each for other, each in same if other.also_held_out}
            if all(helper.finished for helper in helpers.values()):
                choices += _candidates(rule, job, run, helpers)
    return max(choices, key=lambda each: np.nan_to_num(each.selection_score, nan=-np.inf), default=None)


@dataclass(frozen=True)
class Gap:
    """One variant's mean over some targets minus another's, paired by seed. The intervals are 95%."""

    sweep: "Comparison"
    by_seed: list[float]
    # By target, the two runs of each seed.
    runs: dict[str, list[tuple[ReportedRun, ReportedRun]]]

    @property
    def mean(self) -> float:
        return float(np.mean(self.by_seed))

    @property
    def over_seeds(self) -> list[float] | None:
        if len(self.by_seed) < 2:
            return None
        half = float(stats.t.ppf(0.975, len(self.by_seed) - 1) * stats.sem(self.by_seed))
        return [self.mean - half, self.mean + half]

    @functools.cached_property
    def over_images(self) -> list[float] | None:
        # Under any other rule, a run's predictions may be from another step than the selected one.
        if self.sweep.rule != "validation" or any(pairs[0][0].stride > 1 for pairs in self.runs.values()):
            return None
        tables = [[(a.predictions[name], b.predictions[name]) for a, b in pairs] for name, pairs in self.runs.items()]
        return paired_interval(tables, self.sweep.metric)

    @property
    def is_gain(self) -> bool | None:
        """Whether both intervals lie above 0. None if the one over images does, and there is only one seed."""
        units = sum(Measured.target_of(pairs[0][0].results, name).units for name, pairs in self.runs.items())
        if units < FEWEST_UNITS or (self.over_seeds and self.over_seeds[0] <= 0):
            return False
        if self.over_images and self.over_images[0] <= 0:
            return False
        return True if self.over_seeds else None if self.over_images else False


class Comparison:
    def __init__(self, folder: Path) -> None:
        listing, sweep_running = read_listing(folder), run_folder.is_held(folder)
        self.rule, self.jobs = listing.rule, listing.jobs
        self.variants = list(dict.fromkeys(job.variant for job in self.jobs))
        self.seeds = sorted({job.seed for job in self.jobs})
        runs = [(job, ReportedRun(folder / job.folder)) for job in self.jobs]
        # The state of each run that has not finished, by its folder.
        self.unfinished = {run.folder: state for _, run in runs if (state := _state(run, sweep_running))}
        self.finished = [(job, run) for job, run in runs if run.folder not in self.unfinished]
        cells = collections.defaultdict(list)
        for job, run in runs:
            cells[job.variant, job.target, job.seed].append((job, run))
        selected = filter(None, (_select(self.rule, each) for each in cells.values()))
        self.choices = {(each.job.variant, name, each.job.seed): each for each in selected for name in each.scores}
        self.targets = tuple(sorted({name for job in self.jobs for name in job.targets} | {k[1] for k in self.choices}))
        # The variants and targets that lack some run.
        lacking = (job for job, run in runs if run.folder in self.unfinished)
        self.incomplete = {(job.variant, name) for job in lacking for name in job.targets or self.targets}
        # Cached, because a gap's bootstrap is slow.
        self.gap = functools.cache(self._gap)

    @property
    def metric(self) -> str:
        return next(iter(self.choices.values())).run.metric

    def runs_of(self, variant: str) -> list[ReportedRun]:
        """Those that have finished, without the helpers of the leave-one-out rule."""
        return [run for job, run in self.finished if job.variant == variant and not job.also_held_out]

    def by_seed(self, variant: str, targets: Sequence[str], read: Reader | None = None) -> dict[int, float]:
        """The mean over these targets, for each seed that has them all."""
        found = {}
        for seed in self.seeds:
            if all((variant, name, seed) in self.choices for name in targets):
                picked = [(self.choices[variant, name, seed], name) for name in targets]
                values = [read(choice, name) if read else choice.scores[name] for choice, name in picked]
                found[seed] = float(np.array(values, float).mean())
        return found

    def _gap(self, first: str, second: str, targets: tuple[str, ...]) -> Gap | None:
        """None if no seed has both."""
        ahead, behind, chosen = self.by_seed(first, targets), self.by_seed(second, targets), self.choices
        seeds = [seed for seed in ahead if seed in behind]
        runs = {name: [(chosen[first, name, s].run, chosen[second, name, s].run) for s in seeds] for name in targets}
        return Gap(self, [ahead[seed] - behind[seed] for seed in seeds], runs) if seeds else None


def _state(run: ReportedRun, sweep_running: bool) -> str | None:
    """None once it has finished. The lock is checked first, so that a run which ends just now is not "stopped"."""
    running = run_folder.is_held(run.folder)
    if run.finished:
        return None
    if running or failure_of(run.folder):
        return RUNNING if running else FAILED
    return WAITING if sweep_running else "stopped" if run.folder.exists() else "not started"
