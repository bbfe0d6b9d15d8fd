"""The sentences with which a run's page opens, and which the command line prints."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pdg_jax.reporting.findings import Finding, adapting, in_words, paragraphs, validating_domains, with_command
from pdg_jax.reporting.runs import Run
from pdg_jax.store import run_folder

NOT_LEARNT = (
    "The model is not shown to beat chance even on source validation. Next, check the data with pdg-jax audit, and "
    "try more train.steps or another model.pretrained."
)


def run_summary(run: Run) -> list[str]:
    # The lock is asked first, so that a run which ends just now is not called stopped.
    running = run_folder.is_held(run.folder)
    if run.finished:
        return results_summary(run.folder, run.record, run.results)
    if running:
        return ["This run is still running, so it has no scores yet. Report on it again when it has finished."]
    return ["This run stopped before its end, so it has no scores yet. The command that started it resumes it."]


def results_summary(run: Path, record: dict[str, Any], results: dict[str, Any]) -> list[str]:
    """`results` are the run's own, or those of `evaluate`. Each string is a short paragraph."""
    targets = [Finding.of(record, results, name) for name in results["targets"]]
    validation = Finding.of(record, results, None) if results["validation"] else None
    told = earlier_notes(record)
    if not any(each.new_site for each in targets):
        told.append(no_new_site(record, results, "the model"))
    if targets:
        told += paragraphs(targets)
        if validation is None:
            told.append("There are no scores on source validation to compare with.")
    else:
        told.append(validation.paragraph() if validation else "No images validated the model either.")
    return [*told, *_next_steps(run, targets, validation, sources=len(record["training_images"]))]


def earlier_notes(record: dict[str, Any]) -> list[str]:
    """Which of a run's scored images were not new to the model that it started from."""
    return list(record.get(run_folder.EARLIER_MODEL, {}).get("notes", ()))


def no_new_site(record: dict[str, Any], results: dict[str, Any], subject: str) -> str:
    """For a run that has no target, or only the test parts of domains that trained or validated it."""
    if validators := validating_domains(record, results):
        used = "selected and calibrated" if run_folder.validation_chose(record, results) else "calibrated"
        text = (
            f"No domain was held out as a target. The images of {in_words(validators)} did not train {subject}, but "
            f"they {used} the result, so their scores are optimistic for a new site."
        )
    else:
        text = f"No domain was held out, so nothing here says how {subject} will do at a new site."
    if results["targets"]:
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
