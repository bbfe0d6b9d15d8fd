"""A model's answers as `results.json` and as tables."""

import operator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import pandas as pd

from pdg_jax.inference.answers import Answers, answer_table, group_answers, group_labels, group_numbers
from pdg_jax.inference.predictor import Predictor
from pdg_jax.scoring.calibration import Calibration, kappa_by_grade_rule
from pdg_jax.scoring.metrics import Decision, Scores
from pdg_jax.scoring.score_tables import SCORES, Table, percent
from pdg_jax.store.records import Block, Intervals, Results

GROUP_RULES = {
    "mean": "A group's answer comes from its images' mean probabilities, and its label is their commonest.",
    "worst": "A group's answer is that of its worst image, and its label is the worst of its images' labels.",
}
GRADE_RULES = {"likeliest": "the likeliest grade", "expected": "the expected grade, rounded"}


@dataclass(frozen=True)
class Scored:
    """Labelled images and the answers for them. `rows` are a manifest's, with `domain` naming the set they count in."""

    rows: pd.DataFrame
    answers: Answers
    predictor: Predictor
    calibration: Calibration

    @property
    def labels(self) -> np.ndarray:
        return pd.Index(self.predictor.classes).get_indexer(self.rows["label"])

    @property
    def groups(self) -> np.ndarray:
        return group_numbers(self.rows)

    @property
    def has_groups(self) -> bool:
        """Whether there are groups, and a rule to answer them by."""
        return self.predictor.group_rule != "none" and bool((self.rows["group"] != "").any())

    def scores(self) -> Scores:
        found, fitted = self.answers, self.calibration
        decision = None if found.positive is None else Decision(fitted.positive, found.positive, fitted.threshold)
        return Scores(self.labels, found.probabilities, decision, found.predictions, self.predictor.ordered)

    def block(self) -> dict[str, Any]:
        distances = self.answers.distances
        flagged = None if distances is None else float(np.mean(distances > self.calibration.farthest))
        return self.scores().block() | {"unfamiliar": flagged}

    def by_domain(self) -> dict[str, "Scored"]:
        return {
            str(name): Scored(
                self.rows.iloc[members],
                jax.tree.map(operator.itemgetter(members), self.answers),
                self.predictor,
                self.calibration,
            )
            for name, members in self.rows.groupby("domain").indices.items()
        }

    def by_group(self) -> "Scored":
        """One row for each group of each domain, by the model's group rule."""
        groups = self.rows.groupby([self.rows["domain"].to_numpy(), self.groups]).ngroup().to_numpy()
        grouped, model = self.rows.groupby(groups), (self.predictor, self.calibration)
        labels = np.array(self.predictor.classes, object)[group_labels(self.labels, groups, *model)]
        rows = grouped.first().assign(label=labels, images=grouped.size(), mixed=grouped["label"].nunique() > 1)
        return Scored(rows, group_answers(self.answers, groups, *model), *model)

    def table(self, columns: tuple[str, ...] = ("path", "domain", "label")) -> pd.DataFrame:
        known = self.rows[list(columns)].reset_index(drop=True)
        return pd.concat([known, answer_table(self.answers, self.predictor, self.calibration)], axis=1)


def describe_validation(validation: Scored | None, metric: str) -> dict[str, Any]:
    """The parts of `results.json` about source validation."""
    blocks = {name: part.block() for name, part in validation.by_domain().items()} if validation else {}
    graded, grouped = validation and validation.predictor.grades, validation and validation.has_groups
    return {
        "validation": validation.block() if validation else None,
        "validation_domains": blocks,
        "validation_intervals": validation.scores().intervals(validation.groups) if validation else None,
        "validation_by_group": _group_block(validation.by_group()) if validation and grouped else None,
        "validation_kappa_by_grade_rule": (
            kappa_by_grade_rule(validation.labels, validation.answers.probabilities) if validation and graded else None
        ),
        "worst_validation_domain": _worst(blocks, metric),
    }


def describe_targets(targets: Scored | None, metric: str) -> dict[str, Any]:
    parts = targets.by_domain() if targets else {}
    blocks = {name: part.block() for name, part in parts.items()}
    grouped = {name: part.by_group() for name, part in parts.items() if part.has_groups}
    return {
        "targets": blocks,
        "target_intervals": {name: part.scores().intervals(part.groups) for name, part in parts.items()},
        "targets_by_group": {name: _group_block(part) for name, part in grouped.items()},
        "target_intervals_by_group": {name: part.scores().intervals(part.groups) for name, part in grouped.items()},
        "worst_target": _worst(blocks, metric),
    }


def _group_block(groups: Scored) -> dict[str, Any]:
    return groups.scores().block() | {"groups_with_mixed_labels": int(groups.rows["mixed"].sum())}


def describe_calibration(calibration: Calibration, predictor: Predictor) -> dict[str, Any]:
    """`positive` is written as `data.positive` is. `grade_rule` is None unless the classes are grades."""
    positive = [predictor.classes[index] for index in calibration.positive]
    rule = "expected" if calibration.by_expected_grade else "likeliest"
    return calibration.fitted_numbers() | {
        "positive": ",".join(positive) or None,
        "positive_classes": positive,
        "grade_rule": rule if predictor.grades else None,
    }


def rules_in_words(results: Results) -> list[str]:
    """Sentences that say how probabilities became answers, for the terminal, the report and the model card."""
    fitted, positive, sentences = results.calibration, results.calibration.positive_classes, []
    if fitted.threshold is not None:
        summed = "summed probability" if len(positive) > 1 else "probability"
        sentences.append(
            f"Sensitivity and specificity are for calling {' or '.join(positive)} (data.positive) at a {summed} of "
            f"{fitted.threshold:.4g} or more."
        )
    if rule := fitted.grade_rule:
        sentences.append(f"The prediction is {GRADE_RULES[rule]}.")
        kappas: dict[str, Any] | None = results.validation_kappa_by_grade_rule
        if kappas and None not in kappas.values():
            sentences[-1] += (
                f" On source validation, kappa was {100 * kappas['expected']:.1f} by the expected grade and "
                f"{100 * kappas['likeliest']:.1f} by the likeliest."
            )
    grouped = list(filter(None, [results.validation_by_group, *results.targets_by_group.values()]))
    if grouped and results.group_rule:
        sentences.append(GROUP_RULES[results.group_rule])
        if mixed := sum(block["groups_with_mixed_labels"] for block in grouped):
            sentences[-1] += f" {mixed:,} group(s) have images that differ in label; see data.group_rule."
    return sentences


def _worst(blocks: dict[str, Any], metric: str) -> dict[str, Any] | None:
    defined = {name: block[metric] for name, block in blocks.items() if block[metric] is not None}
    worst = min(defined, key=defined.__getitem__, default=None)
    return None if worst is None else {"domain": worst, metric: defined[worst]}


def summary(results: Results) -> str:
    """A few lines for the terminal."""
    sets: dict[str, tuple[Any, Any]] = {"source validation": (results.validation, results.validation_intervals)}
    sets |= {f"target {name}": (block, results.target_intervals[name]) for name, block in results.targets.items()}
    for name, block in results.targets_by_group.items():
        sets[f"target {name}, by group"] = (block, results.target_intervals_by_group.get(name, {}))
    sets |= {f"{name}, not new to the model": (block, {}) for name, block in (results.not_new or {}).items()}
    if not any(block for block, _ in sets.values()):
        return f"{results.method} at step {results.selected_step} has no validation or target images to score."
    kappa = ["kappa"] if results.calibration.grade_rule else []
    shown = [results.metric, "accuracy", "balanced_accuracy", *kappa, "auc", "positive_auc"]
    lines = [f"{results.method} at step {results.selected_step}, in percent with 95% intervals:"]
    for title, (block, intervals) in sets.items():
        if block:
            lines.append(f"  {title}, {block['n']:,} {'groups' if title.endswith(', by group') else 'images'}")
            lines += [
                f"    {name:<18}{100 * block[name]:5.1f}"
                + ("  ({:.1f} to {:.1f})".format(*np.multiply(100, intervals[name])) if intervals.get(name) else "")
                for name in dict.fromkeys([*shown, "sensitivity", "specificity"])
                if block.get(name) is not None
            ]
    return "\n".join(lines + [f"  {sentence}" for sentence in (*rules_in_words(results), *results.notes)])


def score_table(results: Results) -> Table:
    """A run's `results.json`, with a column for each set of images."""
    sets: dict[str, tuple[Block, Intervals]] = {}
    if results.validation:
        sets["source validation"] = (results.validation, results.validation_intervals or {})
    sets |= {f"target {name}": (block, results.target_intervals[name]) for name, block in results.targets.items()}
    if results.validation_by_group:
        sets["source validation, by group"] = (results.validation_by_group, {})
    for name, block in results.targets_by_group.items():
        sets[f"target {name}, by group"] = (block, results.target_intervals_by_group.get(name, {}))
    rows = [["n", *(f"{block['n']:,}" for block, _ in sets.values())]]
    rows += [
        [title, *(percent(block.get(name), intervals.get(name)) for block, intervals in sets.values())]
        for name, title in SCORES.items()
        if any(block.get(name) is not None for block, _ in sets.values())
    ]
    caption = "Scores in percent. The 95% intervals take each group as one case, or each image if there are no groups."
    return Table("scores", caption, ["score", *sets], rows)
