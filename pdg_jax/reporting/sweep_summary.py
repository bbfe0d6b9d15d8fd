"""The summary that opens a sweep's page, and that the command line prints: what to do next, and then why."""

import collections
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pdg_jax.errors import UserError
from pdg_jax.reporting.comparison import CONTROL, FAILED, RUNNING, WAITING, Choice, Comparison
from pdg_jax.reporting.findings import BASELINE, Finding, counted, figure, in_words, paragraphs
from pdg_jax.reporting.run_summary import NOT_LEARNT, advice_to_adapt, learnt_nothing, no_new_site
from pdg_jax.reporting.runs import ReportedRun
from pdg_jax.reporting.verdicts import Measured
from pdg_jax.scoring.score_tables import SCORES

ENOUGH_SEEDS, MOST_NOTES = 3, 8
# The keys of a block that are no scores.
NESTED = ("labels", "recall_by_class")
ORACLE = "Do not quote these as fair scores. This is ORACLE selection: the targets' own labels chose the settings."


def sweep_summary(sweep: Comparison) -> list[str]:
    """Each string is a short paragraph."""
    steps, evidence = _compared(sweep) if sweep.choices else _on_validation(sweep)
    runs = (run for variant in sweep.variants for run in sweep.runs_of(variant))
    notes = list(dict.fromkeys(note for run in runs for note in run.record.earlier_notes))
    if rest := notes[MOST_NOTES:]:
        notes[MOST_NOTES:] = [f"The runs' results.json files have {counted(len(rest), 'more such note')}."]
    oracle = [ORACLE] if sweep.rule == "oracle" and sweep.choices else []
    return [*_progress(sweep), *oracle, *_unequal_terms(sweep), *steps, *notes, *evidence]


def _progress(sweep: Comparison) -> Iterator[str]:
    if states := collections.Counter(sweep.unfinished.values()):
        advice = "Wait for the sweep" if states[RUNNING] or states[WAITING] else "Repeat the sweep's command"
        counts = [f"{len(sweep.finished):,} finished", *(f"{count:,} {state}" for state, count in states.items())]
        text = f"{advice}: it is incomplete. Of its {counted(len(sweep.jobs), 'run')}: {in_words(counts)}."
        text += " The sweep's logs/ folder says why a run failed." if states[FAILED] else ""
        yield text + (" What follows is based on the finished runs, and may change." if sweep.choices else "")


def _unequal_terms(sweep: Comparison) -> Iterator[str]:
    """Budgets may differ with `train.budget=auto`, and precisions when the runs were trained on other devices."""
    budgets, precisions = collections.defaultdict[str, dict[str, str]](dict), collections.Counter[str]()
    for job, run in sweep.finished:
        if (train := run.settings.train).steps > 1:
            budgets[job.comparison][job.variant] = f"{train.steps:,} steps of {train.batch_size} images"
        used = {machine.get("precision", "auto") for machine in run.record.machines} or {run.settings.runtime.precision}
        precisions.update(sorted(used - {"auto"}))
    if unequal := next((each for each in budgets.values() if len(set(each.values())) > 1), None):
        example = in_words([f"{budget} for {variant}" for variant, budget in unequal.items()])
        yield f"Compare the methods with care: unequal budgets, such as {example}, may explain a difference."
    if len(precisions) > 1:
        counts = in_words([f"{counted(count, 'run')} trained in {name}" for name, count in precisions.items()])
        yield (
            f"Compare the runs with care: {counts}, and rounding alone can move a score by points. For equal terms, "
            "repeat the sweep in another --workdir with one value of --config.runtime.precision."
        )


def _on_validation(sweep: Comparison) -> tuple[list[str], list[str]]:
    """As `_compared`, for a sweep with no target. Each variant is represented by its first finished run."""
    runs = {variant: run for variant in sweep.variants for run in sweep.runs_of(variant)[:1]}
    if not runs or any(job.targets for job in sweep.jobs):
        return [], []
    first = next(iter(runs.values()))
    evidence = [no_new_site(first, first.results, "the methods")]
    found = {name: Finding.of(run, run.results, None) for name, run in runs.items() if run.results.validation}
    if names := [name for name, each in found.items() if each.at_chance]:
        evidence.append(f"On source validation, a run of {in_words(names)} is at chance, or not above {BASELINE}.")
    return [_advice_to_hold_out(first)], evidence


def _advice_to_hold_out(run: ReportedRun) -> str:
    if len(run.sources) > 1:
        return "To compare the methods, hold out each domain in turn, with --targets all."
    return "To compare the methods, score labelled images from another site, with pdg-jax evaluate --data PATH."


def _without_new_site(sweep: Comparison) -> ReportedRun | None:
    """One of the runs, if every target is the test part of a domain that trained or validated its model."""
    scored = [(choice.run, name) for (_, name, _), choice in sweep.choices.items()]
    return None if any(Finding.of(run, run.results, name).new_site for run, name in scored) else scored[0][0]


def _compared(sweep: Comparison) -> tuple[list[str], list[str]]:
    """The next steps, and the evidence for them."""
    evidence = [no_new_site(run, run.results, "the methods")] if (run := _without_new_site(sweep)) else []
    metric, (variants, among) = sweep.metric, _contenders(sweep)
    scored = {name for (_, name, _), choice in sweep.choices.items() if not math.isnan(choice.scores[name])}
    if undefined := sorted({name for _, name, _ in sweep.choices} - scored):
        evidence.append(f"No {SCORES[metric]} is defined on {in_words(undefined)}, so this summary leaves that out.")
    if not (targets := tuple(name for name in sweep.targets if name in scored)):
        return [], evidence
    by_seed = {variant: list(sweep.by_seed(variant, targets).values()) for variant in variants}
    means = {variant: float(np.mean(each)) for variant, each in by_seed.items() if each and not np.isnan(each).any()}
    if not means:
        return [], [*evidence, "No method has a score on every target with one seed, so none is compared."]

    leader = max(means, key=means.__getitem__)
    seeds, others = len(by_seed[leader]), [variant for variant in variants if variant != leader]
    where = f"on average over {len(targets):,} targets" if len(targets) > 1 else f"on {targets[0]}"
    level = f"{figure(metric, means[leader])} {where}, with {counted(seeds, 'seed')}"
    equal = [variant for variant in means if math.isclose(means[variant], means[leader])]
    lead = f"{among}{in_words(equal)} {'has' if len(equal) == 1 else 'share'} the highest {SCORES[metric]}: {level}."
    sentences = [lead if len(means) > 1 else f"The {SCORES[metric]} of {leader} is {level}."]
    try:
        sentences += list(_significance(sweep, leader, others, targets))
    except UserError:
        sentences.append("Some run's predictions are damaged, so the methods are not compared further.")
    evidence.append(" ".join(sentences))

    findings = {variant: list(_findings(sweep, variant, targets)) for variant in variants}
    if len(sweep.variants) > 1 or seeds > 1:
        averaged = ", with scores and intervals averaged over its seeds" if seeds > 1 else ""
        evidence.append(f"Target by target for {leader}{averaged}:")
    evidence += paragraphs(findings[leader])
    at_chance = {variant: [each.name for each in findings[variant] if each.at_chance] for variant in others}
    if poor := [f"{variant} on {in_words(names)}" for variant, names in at_chance.items() if names]:
        evidence.append(f"Of the others, these are at chance, or not shown to beat {BASELINE}: {'; '.join(poor)}.")
    return list(_next_steps(sweep, leader, findings[leader])), evidence


def _contenders(sweep: Comparison) -> tuple[list[str], str]:
    """The variants to compare, and the words that open a sentence about them.

    Variants along a key of the data are scored on different images, so only those at its highest value are compared.
    """
    along = {job.variant: job.curve[1:] for job in sweep.jobs if job.curve and job.curve[1].startswith("data.")}
    if not along:
        return sweep.variants, ""
    key, value = highest = max(along.values())
    return [variant for variant, point in along.items() if point == highest], f"At {key}={value}, "


def _significance(sweep: Comparison, leader: str, others: Sequence[str], targets: tuple[str, ...]) -> Iterator[str]:
    # A leader may owe its place to seeds that the other has yet to run.
    paired = {other: gap for other in others if (gap := sweep.gap(leader, other, targets)) and gap.mean > -1e-9}
    sentences = {
        True: "beats {}.",
        None: "leads {} by more than the choice of images explains, but one seed cannot show that this would repeat.",
        False: "cannot be distinguished from {}.",
    }
    for outcome, sentence in sentences.items():
        gaps = {other: gap.mean for other, gap in paired.items() if gap.is_gain is outcome}
        if listed := [f"{other} ({100 * mean:z.1f} points lower)" for other, mean in gaps.items()]:
            yield f"{leader} {sentence.format(in_words(listed))}"
    if unpaired := [other for other in others if other not in paired]:
        yield f"Too few runs of {in_words(unpaired)} have a score to compare with."
    if CONTROL in paired and len(paired) > 1 and len(next(iter(paired.values())).by_seed) > 1:
        over_control = {other: sweep.gap(other, CONTROL, targets) for other in paired if other != CONTROL}
        if better := [other for other, gap in over_control.items() if gap and gap.is_gain]:
            yield f"{in_words(better)} {'beats' if len(better) == 1 else 'beat'} {CONTROL}."
        elif not paired[CONTROL].is_gain:
            yield f"No method is shown to beat {CONTROL}."


def _findings(sweep: Comparison, variant: str, targets: Sequence[str]) -> Iterator[Finding]:
    """For each target that has a score, the mean over the seeds."""
    for name in targets:
        seeds = [seed for seed, score in sweep.by_seed(variant, [name]).items() if not math.isnan(score)]
        if each := [_finding(sweep, sweep.choices[variant, name, seed], name) for seed in seeds]:
            validations = [one.validation for one in each if one.validation]
            validation = _averaged(validations) if validations else None
            yield replace(each[0], measured=_averaged([one.measured for one in each]), validation=validation)


def _finding(sweep: Comparison, choice: Choice, target: str) -> Finding:
    """Source validation gets the score by which a run selects, which is the one in the sweep's tables."""
    run, metric, selecting = choice.run, sweep.metric, choice.selection_score
    finding = Finding.of(run, run.results, target, by_image=True)
    measured, validation = finding.measured, finding.validation
    if sweep.rule != "validation":
        # The results are from the run's own step. At the step that the rule selected, only one score was logged.
        measured = _only(measured, metric, choice.scores[target])
        selecting = run.logged(f"validation/{metric}").get(choice.step, math.nan)
        validation = validation and _only(validation, metric, selecting)
    if validation is None or not validation.has(metric) or math.isnan(selecting):
        return replace(finding, measured=measured, validation=None)
    interval, shift = validation.intervals.get(metric), selecting - validation.block[metric]
    intervals = validation.intervals | {metric: interval and [bound + shift for bound in interval]}
    validation = replace(validation, block=validation.block | {metric: selecting}, intervals=intervals)
    return replace(finding, measured=measured, validation=validation)


def _only(measured: Measured, metric: str, value: float) -> Measured:
    block = {"n": measured.block["n"], "majority_rate": measured.block.get("majority_rate"), metric: float(value)}
    return replace(measured, block=block, intervals={})


def _averaged(each: Sequence[Measured]) -> Measured:
    """A mean of runs varies no more with the images than its runs do, so their mean interval is wide enough."""

    def mean(values: list[Any]) -> Any:
        return None if None in values else np.mean(values, axis=0).tolist()

    block = {key: mean([one.block.get(key) for one in each]) for key in each[0].block if key not in NESTED}
    intervals = {key: mean([one.intervals.get(key) for one in each]) for key in each[0].intervals if key not in NESTED}
    return Measured(each[0].name, block | {"n": round(block["n"])}, intervals, round(mean([one.units for one in each])))


def _next_steps(sweep: Comparison, leader: str, findings: Sequence[Finding]) -> Iterator[str]:
    first_seeds = {each.name: min(sweep.by_seed(leader, [each.name])) for each in findings}
    runs = {name: sweep.choices[leader, name, seed].run for name, seed in first_seeds.items()}
    validations = [Finding.of(run, run.results, None) for run in runs.values() if run.results.validation]
    if validations and all(learnt_nothing(findings, each) for each in validations):
        yield NOT_LEARNT
        return
    if len(seeds := sweep.seeds) < ENOUGH_SEEDS and len(sweep.variants) > 1:
        more = [*seeds, *range(seeds[-1] + 1, seeds[-1] + 1 + ENOUGH_SEEDS - len(seeds))]
        yield f"Before you choose a method, repeat the sweep's command with --seeds {','.join(map(str, more))}."
    elif run := _without_new_site(sweep):
        yield _advice_to_hold_out(run)
    elif any(job.targets for job in sweep.jobs) and not sweep.unfinished and all(one.beats_chance for one in findings):
        yield "Train the model that you will deploy on all the domains, with data.target empty."
    # Each target has a model of its own, so the command is for the worst.
    if worst := min((each for each in findings if each.needs_adapting), key=lambda each: each.value, default=None):
        yield advice_to_adapt(runs[worst.name], [worst])
