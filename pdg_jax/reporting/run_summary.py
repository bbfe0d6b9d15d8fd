"""The summary that opens a run's page, and that the command line prints: the decision, what to do next, and why."""

import shlex
from collections.abc import Iterator, Sequence

from pdg_jax.reporting.findings import MOST_DESCRIBED, Finding, in_words, paragraphs, with_command
from pdg_jax.store import run_folder
from pdg_jax.store.records import Results
from pdg_jax.store.run import Run

NOT_LEARNT = (
    "Do not use this model: it is not shown to beat chance even on source validation. Check the data with pdg-jax "
    "audit, and try more train.steps or another model.pretrained."
)


def run_summary(run: Run, results: Results | None = None) -> list[str]:
    """`results` are those of `evaluate`, or by default the run's own. Each string is a short paragraph."""
    # The lock is checked first, so that a run which ends just now is not reported as stopped.
    running = results is None and run_folder.is_held(run.folder)
    if results is None and not run.finished:
        if running:
            return ["Report on this run again when it has finished. It is still running, so it has no scores yet."]
        return ["Resume this run with the command that started it. It stopped early, so it has no scores yet."]
    results = results or run.results
    targets = [Finding.of(run, results, name) for name in results.targets]
    validation = Finding.of(run, results, None) if results.validation else None
    described = targets or ([validation] if validation else [])
    if learnt_nothing(targets, validation):
        summary = [NOT_LEARNT]
    else:
        decisions = [each.decision() for each in described] if len(described) <= MOST_DESCRIBED else []
        summary = [*filter(None, [" ".join(filter(None, decisions))]), *_next_steps(run, targets)]
    summary += run.record.earlier_notes
    if not any(each.new_site for each in targets):
        summary.append(no_new_site(run, results, "the model"))
    summary += paragraphs(described)
    return summary if validation else [*summary, "There are no scores on source validation."]


def no_new_site(run: Run, results: Results, subject: str) -> str:
    """For a run that has no target, or only the test parts of domains that trained or validated it."""
    text = f"No domain was held out, so nothing here says how {subject} will do at a new site."
    if validators := [name for name in results.validation_domains if name not in run.sources]:
        used = "selected and calibrated" if run.validation_chose(results) else "calibrated"
        text = (
            f"No domain was held out as a target. The images of {in_words(validators)} did not train {subject}, but "
            f"they {used} the result, so their scores are optimistic for a new site."
        )
    if results.targets:
        text += " Each target is the test part of a domain that was used in training or validation."
    return text


def learnt_nothing(targets: Sequence[Finding], validation: Finding | None) -> bool:
    return bool(validation and validation.at_chance and not any(each.beats_chance for each in targets))


def advice_to_adapt(run: Run, sites: Sequence[Finding]) -> str:
    command = f"adapt --workdir {shlex.quote(str(run.folder))} --data PATH --out DIR"
    names = in_words([each.name for each in sites]) + (", one at a time," if len(sites) > 1 else "")
    advice = f"Adapt the model to {names} before you use it there, with some labelled images from the site"
    if asked := sites[0].sensitivity:
        command += f" --sensitivity {asked:g}"
    elif any(each.threshold_moved for each in sites):
        advice += ", and set its threshold for the sensitivity S that you need"
        command += " --sensitivity S"
    return with_command(advice, command)


def _next_steps(run: Run, targets: Sequence[Finding]) -> Iterator[str]:
    flags = f"--workdir {shlex.quote(str(run.folder))} --data PATH"
    if sites := [each for each in targets if each.needs_adapting]:
        yield advice_to_adapt(run, sites)
    elif unjudged := [each.name for each in targets if each.cannot_be_judged]:
        advice = f"To judge the model, score more labelled images from {in_words(unjudged)}, including every class"
        yield with_command(advice, f"evaluate {flags}")
    elif not any(each.new_site for each in targets):
        either = "hold a domain out of a new run (--config.data.target=NAME), or " if len(run.sources) > 1 else ""
        yield with_command(f"To judge the model, {either}score labelled images from another site", f"evaluate {flags}")
    yield with_command("Before you rely on the model, check what it looks at", f"explain {flags} --out DIR")
