"""The sentences with which a run's page opens, and which the command line prints."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from pdg_jax.reporting.findings import Finding, adapting, in_words, paragraphs, validating_domains, with_command
from pdg_jax.reporting.runs import ReportedRun
from pdg_jax.store import run_folder
from pdg_jax.store.records import Results
from pdg_jax.store.run import Run

NOT_LEARNT = (
    "The model is not shown to beat chance even on source validation. Next, check the data with pdg-jax audit, and "
    "try more train.steps or another model.pretrained."
)


def run_summary(run: ReportedRun) -> list[str]:
    # The lock is asked first, so that a run which ends just now is not called stopped.
    running = run_folder.is_held(run.folder)
    if run.finished:
        return results_summary(run, run.results)
    if running:
        return ["This run is still running, so it has no scores yet. Report on it again when it has finished."]
    return ["This run stopped before its end, so it has no scores yet. The command that started it resumes it."]


def results_summary(run: Run, results: Results) -> list[str]:
    """`results` are the run's own, or those of `evaluate`. Each string is a short paragraph."""
    targets = [Finding.of(run.record, results, name) for name in results.targets]
    validation = Finding.of(run.record, results, None) if results.validation else None
    told = list(run.record.earlier_notes)
    if not any(each.new_site for each in targets):
        told.append(no_new_site(run, results, "the model"))
    if targets:
        told += paragraphs(targets)
        if validation is None:
            told.append("There are no scores on source validation to compare with.")
    else:
        told.append(validation.paragraph() if validation else "No images validated the model either.")
    return [*told, *_next_steps(run.folder, targets, validation, len(run.sources))]


def no_new_site(run: Run, results: Results, subject: str) -> str:
    """For a run that has no target, or only the test parts of domains that trained or validated it."""
    if validators := validating_domains(run.record, results):
        used = "selected and calibrated" if run.validation_chose(results) else "calibrated"
        text = (
            f"No domain was held out as a target. The images of {in_words(validators)} did not train {subject}, but "
            f"they {used} the result, so their scores are optimistic for a new site."
        )
    else:
        text = f"No domain was held out, so nothing here says how {subject} will do at a new site."
    if results.targets:
        text += " Each target is the test part of a domain that was used in training or validation."
    return text


def learnt_nothing(targets: Sequence[Finding], validation: Finding | None) -> bool:
    return bool(validation and validation.at_chance and not any(each.beats_chance for each in targets))


def _next_steps(run: Path, targets: Sequence[Finding], validation: Finding | None, sources: int) -> Iterator[str]:
    if learnt_nothing(targets, validation):
        yield NOT_LEARNT
        return
    workdir = f"--workdir {shlex.quote(str(run))}"
    unjudged = [each.name for each in targets if each.cannot_be_judged]
    if advice := adapting(targets, run):
        yield advice
    elif unjudged:
        advice = f"Next, score more labelled images from {in_words(unjudged)}, with every class among them"
        yield with_command(advice, f"evaluate {workdir} --data PATH")
    elif not any(each.new_site for each in targets):
        advice = "Next, score labelled images from another site"
        if sources > 1:
            advice = "Next, hold a domain out of a new run (--config.data.target=NAME), or score another site"
        yield with_command(advice, f"evaluate {workdir} --data PATH")
    advice = "Before you rely on the model, see what it looks at"
    yield with_command(advice, f"explain {workdir} --data PATH --out DIR")
