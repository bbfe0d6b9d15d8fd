"""The three model selection rules, each applied to one method, target and seed."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from pdg_jax.reporting.runs import ReportedRun

TITLES = {
    "validation": "selected on source validation",
    "leave_one_out": "selected by leaving one source domain out",
    "oracle": "ORACLE: selected on the target's own labels, so not a fair score",
}


@dataclass(frozen=True)
class Candidate:
    """One setting of the hyper-parameters."""

    run: ReportedRun
    settings: dict[str, str]
    targets: list[str]
    # By the source domain that each holds out as well.
    helpers: dict[str, ReportedRun]

    @property
    def finished(self) -> bool:
        return self.run.finished and all(helper.finished for helper in self.helpers.values())


class Choice(NamedTuple):
    selection_score: float
    candidate: Candidate
    step: int
    scores: dict[str, float]


def _mean_of_defined(scores: Sequence[float]) -> float:
    """A domain with one class has no AUC, and must not void the others'."""
    return float(pd.Series(scores, dtype=float).mean())


def _at(candidate: Candidate, selection_score: float, evaluation: int) -> Choice:
    curves = {name: candidate.run.logged(f"target/{name}/{candidate.run.metric}") for name in candidate.targets}
    step = curves[candidate.targets[0]].index[evaluation]
    return Choice(selection_score, candidate, int(step), {name: curve[step] for name, curve in curves.items()})


def _final(candidate: Candidate, selection_score: float) -> Choice:
    results = candidate.run.results
    scores = {name: results.targets[name][results.metric] for name in candidate.targets or results.targets}
    defined = {name: math.nan if score is None else score for name, score in scores.items()}
    return Choice(selection_score, candidate, results.selected_step, defined)


def _by_validation(candidate: Candidate) -> Iterator[Choice]:
    """The run has chosen its own step."""
    yield _final(candidate, candidate.run.validation_score)


def _by_leaving_one_out(candidate: Candidate) -> Iterator[Choice]:
    """Runs are matched evaluation by evaluation, because an epoch is shorter with a domain less."""
    metric = candidate.run.metric
    curves = [helper.logged(f"target/{name}/{metric}") for name, helper in candidate.helpers.items()]
    own = candidate.run.logged(f"target/{candidate.targets[0]}/{metric}")
    for evaluation, (_, *scores) in enumerate(zip(own, *curves, strict=False)):
        yield _at(candidate, _mean_of_defined(scores), evaluation)


def _by_oracle(candidate: Candidate) -> Iterator[Choice]:
    """Only the last step is a candidate."""
    curves = [candidate.run.logged(f"oracle/{name}/{candidate.run.metric}") for name in candidate.targets]
    yield _at(candidate, _mean_of_defined([curve.iloc[-1] for curve in curves if len(curve)]), -1)


RULES: dict[str, Callable[[Candidate], Iterator[Choice]]] = {
    "validation": _by_validation,
    "leave_one_out": _by_leaving_one_out,
    "oracle": _by_oracle,
}


def choose(rule: str, candidates: Sequence[Candidate]) -> Choice | None:
    """The best of those that have finished. The earliest wins a tie."""
    choices = [choice for candidate in candidates if candidate.finished for choice in RULES[rule](candidate)]
    return max(
        choices,
        key=lambda choice: -math.inf if math.isnan(choice.selection_score) else choice.selection_score,
        default=None,
    )
