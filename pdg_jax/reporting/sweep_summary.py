"""The sentences with which a sweep's page opens, and which the command line prints."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pdg_jax.errors import UserError
from pdg_jax.reporting.comparison import CONTROL, FAILED, RUNNING, WAITING, Comparison, Gap
from pdg_jax.reporting.findings import COMMONEST, Finding, adapting, counted, figure, in_words, paragraphs
from pdg_jax.reporting.rules import Choice
from pdg_jax.reporting.run_summary import NOT_LEARNT, learnt_nothing, no_new_site
from pdg_jax.reporting.runs import ReportedRun
from pdg_jax.reporting.verdicts import Measured
from pdg_jax.scoring.score_tables import SCORES

ENOUGH_SEEDS = 3
MOST_NOTES = 8


def sweep_summary(sweep: Comparison) -> list[str]:
    """Each string is a short paragraph."""
    told = [*_earlier_notes(sweep), *_progress(sweep), *_unequal_budgets(sweep)]
    if sweep.choices:
        told += _compared(sweep)
    elif not any(job.targets for job in sweep.jobs):
        told += _on_validation(sweep)
    return told


def earlier_notes_of(sweep: Comparison) -> list[str]:
    runs = (run for variant in sweep.variants for run in sweep.finished(variant))
    return list(dict.fromkeys(note for run in runs for note in run.record.earlier_notes))


def _earlier_notes(sweep: Comparison) -> Iterator[str]:
    notes = earlier_notes_of(sweep)
    yield from notes[:MOST_NOTES]
    if rest := notes[MOST_NOTES:]:
        yield f"The runs' results.json files have {counted(len(rest), 'more such note')}."


def _progress(sweep: Comparison) -> Iterator[str]:
    if not sweep.unfinished:
        return
    states, total = collections.Counter(sweep.unfinished.values()), len(sweep.jobs)
    counts = [f"{total - states.total():,} finished", *(f"{count:,} {state}" for state, count in states.items())]
    sentences = [f"This sweep is incomplete. Of its {counted(total, 'run')}: {in_words(counts)}."]
    if sweep.choices:
        sentences.append("What follows rests on the finished runs, and may change.")
    if states[FAILED]:
        sentences.append("The sweep's logs/ folder says why a run failed.")
    if not states[RUNNING] and not states[WAITING]:
        sentences.append("The command that started the sweep runs the rest.")
    yield " ".join(sentences)


def _unequal_budgets(sweep: Comparison) -> Iterator[str]:
    """As with `train.budget=auto`."""
    budgets = collections.defaultdict[str, dict[str, str]](dict)
    for job in sweep.jobs:
        if (run := ReportedRun(sweep.folder / job.folder)).finished and (train := run.settings.train).steps > 1:
            budgets[job.comparison][job.variant] = f"{train.steps:,} steps of {train.batch_size} images"
    if unequal := next((each for each in budgets.values() if len(set(each.values())) > 1), None):
        told = in_words([f"{budget} for {variant}" for variant, budget in unequal.items()])
        yield f"The methods had unequal budgets, such as {told}. That alone may explain a difference between them."


def _on_validation(sweep: Comparison) -> Iterator[str]:
    """With no target, each variant is represented by its first finished run."""
    runs = {variant: run for variant in sweep.variants for run in sweep.finished(variant)[:1]}
    if not runs:
        return
    first = next(iter(runs.values()))
    yield no_new_site(first, first.results, "the methods")
    found = {name: Finding.of(run.record, run.results, None) for name, run in runs.items() if run.results.validation}
    if names := [name for name, each in found.items() if each.at_chance]:
        yield f"On source validation, a run of {in_words(names)} is at chance, or not shown to beat {COMMONEST}."
    yield _finding_a_new_site(first)


def _finding_a_new_site(run: ReportedRun) -> str:
    if len(run.sources) > 1:
        return "Next, hold out each domain in turn, with --targets all."
    return "Next, score labelled images from another site, with pdg-jax evaluate --data PATH."


def _without_new_site(sweep: Comparison) -> ReportedRun | None:
    """One of the runs, if every target is the test part of a domain that trained or validated its model."""
    scored = [(choice.candidate.run, name) for (_, name, _), choice in sweep.choices.items()]
    return None if any(Finding.of(run.record, run.results, name).new_site for run, name in scored) else scored[0][0]


def _compared(sweep: Comparison) -> Iterator[str]:
    if sweep.rule == "oracle":
        yield "ORACLE selection: the targets' own labels chose the settings, so these are not fair scores."
    if run := _without_new_site(sweep):
        yield no_new_site(run, run.results, "the methods")
    metric, (variants, among) = sweep.metric, _contenders(sweep)
    scored = {name for (_, name, _), choice in sweep.choices.items() if not math.isnan(choice.scores[name])}
    if undefined := sorted({name for _, name, _ in sweep.choices} - scored):
        yield f"No {SCORES[metric]} is defined on {in_words(undefined)}, so these sentences leave that out."
    targets = tuple(name for name in sweep.targets if name in scored)
    by_seed = {variant: list(sweep.mean_by_seed(variant, targets).values()) for variant in variants} if targets else {}
    means = {variant: float(np.mean(each)) for variant, each in by_seed.items() if each and not np.isnan(each).any()}
    if not means:
        if targets:
            yield "No method has a score on every target with one seed, so none is compared."
        return

    leader = max(means, key=means.__getitem__)
    seeds, others = len(by_seed[leader]), [variant for variant in variants if variant != leader]
    where = f"on average over {len(targets):,} targets" if len(targets) > 1 else f"on {targets[0]}"
    level = f"{figure(metric, means[leader])} {where}, with {counted(seeds, 'seed')}"
    if len(means) == 1:
        sentences = [f"The {SCORES[metric]} of {leader} is {level}."]
    else:
        equal = [variant for variant in means if math.isclose(means[variant], means[leader])]
        verb = "has" if len(equal) == 1 else "share"
        sentences = [f"{among}{in_words(equal)} {verb} the highest {SCORES[metric]}: {level}."]
    try:
        sentences += list(_told_apart(sweep, leader, others, targets))
    except UserError:
        sentences.append("Some run's predictions are damaged, so the methods are not compared further.")
    yield " ".join(sentences)

    findings = {variant: _findings(sweep, variant, targets) for variant in variants}
    told = paragraphs(findings[leader])
    if len(sweep.variants) > 1 or seeds > 1:
        averaged = ", with scores and intervals averaged over its seeds" if seeds > 1 else ""
        yield f"Target by target for {leader}{averaged}:"
    yield from told
    if poor := [
        f"{variant} on {in_words(names)}"
        for variant in others
        if (names := [each.name for each in findings[variant] if each.at_chance])
    ]:
        yield f"Of the others, these are at chance, or not shown to beat {COMMONEST}: {'; '.join(poor)}."
    yield from _next_steps(sweep, leader, findings[leader])


def _contenders(sweep: Comparison) -> tuple[list[str], str]:
    """The variants to compare, and the words that open a sentence about them.

    Variants along a key of the data are scored on different images, so only those at its highest value are compared.
    """
    along = {job.variant: job.curve[1:] for job in sweep.jobs if job.curve and job.curve[1].startswith("data.")}
    if not along:
        return sweep.variants, ""
    key, value = highest = max(along.values())
    return [variant for variant, point in along.items() if point == highest], f"At {key}={value}, "


def _told_apart(sweep: Comparison, leader: str, others: Sequence[str], targets: tuple[str, ...]) -> Iterator[str]:
    gaps = {other: sweep.gap(leader, other, targets) for other in others}
    # A leader may owe its place to seeds that the other has yet to run.
    paired = {other: gap for other, gap in gaps.items() if gap and gap.mean > -1e-9}
    kinds = collections.defaultdict[bool | None, list[str]](list)
    for other, gap in paired.items():
        kinds[_is_gain(gap)].append(f"{other} ({100 * gap.mean:z.1f} points lower)")
    if kinds[True]:
        yield f"{leader} beats {in_words(kinds[True])}."
    if kinds[None]:
        yield (
            f"{leader} leads {in_words(kinds[None])} by more than the choice of images explains, but one seed cannot "
            "show that this would repeat."
        )
    if kinds[False]:
        yield f"{leader} cannot be told apart from {in_words(kinds[False])}."
    if unpaired := [other for other in others if other not in paired]:
        yield f"Too few runs of {in_words(unpaired)} have a score to compare with."
    if CONTROL in paired and len(paired) > 1 and len(next(iter(paired.values())).by_seed) > 1:
        over_control = {other: sweep.gap(other, CONTROL, targets) for other in paired if other != CONTROL}
        if better := [other for other, gap in over_control.items() if gap and _is_gain(gap)]:
            yield f"{in_words(better)} {'beats' if len(better) == 1 else 'beat'} {CONTROL}."
        elif not _is_gain(paired[CONTROL]):
            yield f"No method is shown to beat {CONTROL}."


def _is_gain(gap: Gap) -> bool | None:
    """Whether both intervals lie above 0. None if that over the images does, and there is only one seed."""
    if gap.too_few or (gap.over_seeds and gap.over_seeds[0] <= 0) or (gap.over_images and gap.over_images[0] <= 0):
        return False
    if gap.over_seeds:
        return True
    return None if gap.over_images else False


def _findings(sweep: Comparison, variant: str, targets: Sequence[str]) -> list[Finding]:
    """For each target that has a score, the mean over the seeds."""
    found = []
    for name in targets:
        choices = [sweep.choices[variant, name, seed] for seed in sweep.by_seed(variant, name)]
        each = [_finding(sweep, choice, name) for choice in choices if not math.isnan(choice.scores[name])]
        if each:
            measured = _averaged([one.measured for one in each])
            validations = [one.validation for one in each if one.validation]
            validation = _averaged(validations) if validations else None
            found.append(dataclasses.replace(each[0], measured=measured, validation=validation))
    return found


def _finding(sweep: Comparison, choice: Choice, target: str) -> Finding:
    """Source validation gets the score by which a run selects, which is the one in the sweep's tables."""
    run, metric = choice.candidate.run, sweep.metric
    finding = Finding.of(run.record, run.results, target)
    measured, validation = finding.measured, finding.validation
    if sweep.rule == "validation":
        selecting = choice.selection_score
    else:
        # The results are those of the run's own step. Of the step that the rule chose, one score was logged.
        measured = _only(measured, metric, choice.scores[target])
        selecting = run.logged(f"validation/{metric}").get(choice.step, math.nan)
        validation = validation and _only(validation, metric, selecting)
    if validation is None or not validation.has(metric) or math.isnan(selecting):
        return dataclasses.replace(finding, measured=measured, validation=None)
    interval, shift = validation.intervals.get(metric), selecting - validation.block[metric]
    validation = dataclasses.replace(
        validation,
        block=validation.block | {metric: selecting},
        intervals=validation.intervals | {metric: interval and [bound + shift for bound in interval]},
    )
    return dataclasses.replace(finding, measured=measured, validation=validation)


def _only(measured: Measured, metric: str, value: float) -> Measured:
    block = {"n": measured.block["n"], "majority_rate": measured.block.get("majority_rate"), metric: float(value)}
    return dataclasses.replace(measured, block=block, intervals={})


def _averaged(each: Sequence[Measured]) -> Measured:
    """A mean of runs varies no more with the images than its runs do, so their mean interval is wide enough."""

    def mean(values: list[Any]) -> Any:
        return None if None in values else np.mean(values, axis=0).tolist()

    block = {key: mean([one.block.get(key) for one in each]) for key in each[0].block}
    intervals = {key: mean([one.intervals.get(key) for one in each]) for key in each[0].intervals}
    units = round(mean([one.units for one in each]))
    return Measured(each[0].name, block | {"n": round(block["n"])}, intervals, units)


def _next_steps(sweep: Comparison, leader: str, findings: Sequence[Finding]) -> Iterator[str]:
    first_seeds = {each.name: min(sweep.by_seed(leader, each.name)) for each in findings}
    runs = {name: sweep.choices[leader, name, seed].candidate.run for name, seed in first_seeds.items()}
    validations = [Finding.of(run.record, run.results, None) for run in runs.values() if run.results.validation]
    if validations and all(learnt_nothing(findings, each) for each in validations):
        yield NOT_LEARNT
        return
    # Each target has a model of its own, so the command is for the worst.
    for finding in sorted(findings, key=lambda each: each.value):
        if advice := adapting([finding], runs[finding.name].folder):
            yield advice
            break
    planned = sorted({job.seed for job in sweep.jobs})
    if len(planned) < ENOUGH_SEEDS and len(sweep.variants) > 1:
        more = [*planned, *range(planned[-1] + 1, planned[-1] + 1 + ENOUGH_SEEDS - len(planned))]
        yield f"Before you choose a method, repeat the sweep's command with --seeds {','.join(map(str, more))}."
    elif run := _without_new_site(sweep):
        yield _finding_a_new_site(run)
    elif (
        any(job.targets for job in sweep.jobs) and not sweep.unfinished and all(each.beats_chance for each in findings)
    ):
        yield "For the model that you ship, train on all the domains, with data.target empty."
