"""A model's answers as `results.json` and as tables."""

import operator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import pandas as pd

from pdg_jax.evaluation.calibration import Calibration
from pdg_jax.evaluation.metrics import Scores
from pdg_jax.evaluation.predictor import Predictor
from pdg_jax.evaluation.trained import Answers


def answer_table(answers: Answers, predictor: Predictor, calibration: Calibration) -> pd.DataFrame:
    """The columns that `predictions.csv` and `predict` share."""
    probabilities = answers.probabilities
    columns: dict[str, Any] = {"prediction": np.array(predictor.classes, object)[probabilities.argmax(1)]}
    columns |= {f"p_{name}": values for name, values in zip(predictor.classes, probabilities.T, strict=True)}
    if decision := calibration.decision:
        columns["above_threshold"] = probabilities[:, decision.positive] >= decision.threshold
    if answers.domain_weights is not None:
        columns |= {
            f"weight_{name}": each for name, each in zip(predictor.domains, answers.domain_weights.T, strict=True)
        }
    if answers.distances is not None:
        columns |= {"distance": answers.distances, "unfamiliar": answers.distances > calibration.farthest}
    return pd.DataFrame(columns)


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
        """A number for each row. A row with no group is one of its own."""
        named = pd.factorize(self.rows["group"])[0]
        return pd.factorize(np.where(self.rows["group"] == "", -1 - np.arange(len(named)), named))[0]

    def scores(self) -> Scores:
        return Scores(self.labels, self.answers.probabilities, self.calibration.decision)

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
        """One row for each group, or for each of its labels if it has several, with its mean probabilities."""
        keys = [self.rows["domain"].to_numpy(), self.groups, self.labels]
        means = pd.DataFrame(self.answers.probabilities).groupby(keys).mean().to_numpy()
        grouped = self.rows.groupby(keys)
        rows = grouped.first().assign(images=grouped.size()).reset_index(drop=True)
        return Scored(rows, Answers(means, None, None), self.predictor, self.calibration)

    def table(self, columns: tuple[str, ...] = ("path", "domain", "label")) -> pd.DataFrame:
        known = self.rows[list(columns)].reset_index(drop=True)
        return pd.concat([known, answer_table(self.answers, self.predictor, self.calibration)], axis=1)


def describe_validation(validation: Scored | None, metric: str) -> dict[str, Any]:
    """The parts of `results.json` about source validation."""
    blocks = {name: part.block() for name, part in validation.by_domain().items()} if validation else {}
    return {
        "validation": validation.block() if validation else None,
        "validation_domains": blocks,
        "validation_intervals": validation.scores().intervals(validation.groups) if validation else None,
        "worst_validation_domain": _worst(blocks, metric),
    }


def describe_targets(targets: Scored | None, metric: str) -> dict[str, Any]:
    parts = targets.by_domain() if targets else {}
    blocks = {name: part.block() for name, part in parts.items()}
    grouped = {name: part.by_group() for name, part in parts.items() if (part.rows["group"] != "").any()}
    return {
        "targets": blocks,
        "target_intervals": {name: part.scores().intervals(part.groups) for name, part in parts.items()},
        "targets_by_group": {name: part.scores().block() for name, part in grouped.items()},
        "worst_target": _worst(blocks, metric),
    }


def describe_calibration(calibration: Calibration, classes: tuple[str, ...]) -> dict[str, Any]:
    return {
        "temperature": calibration.temperature,
        "positive": None if calibration.positive is None else classes[calibration.positive],
        "threshold": calibration.threshold,
        "distance_threshold": calibration.farthest,
    }


def _worst(blocks: dict[str, Any], metric: str) -> dict[str, Any] | None:
    defined = {name: block[metric] for name, block in blocks.items() if block[metric] is not None}
    worst = min(defined, key=defined.__getitem__, default=None)
    return None if worst is None else {"domain": worst, metric: defined[worst]}


def summary(results: dict[str, Any]) -> str:
    """A few lines for the terminal."""
    sets = {"source validation": (results["validation"], results["validation_intervals"])}
    sets |= {f"target {name}": (block, results["target_intervals"][name]) for name, block in results["targets"].items()}
    if not any(block for block, _ in sets.values()):
        return f"{results['method']} at step {results['selected_step']} has no validation or target images to score."
    shown = dict.fromkeys([results["metric"], "accuracy", "balanced_accuracy", "auc", "sensitivity", "specificity"])
    lines = [f"{results['method']} at step {results['selected_step']}, in percent with 95% intervals:"]
    for title, (block, intervals) in sets.items():
        if block:
            lines.append(f"  {title}, {block['n']:,} images")
            lines += [
                f"    {name:<18}{100 * block[name]:5.1f}"
                + ("  ({:.1f} to {:.1f})".format(*np.multiply(100, intervals[name])) if intervals[name] else "")
                for name in shown
                if block.get(name) is not None
            ]
    if positive := results["calibration"]["positive"]:
        lines.append(f"  Sensitivity is about the class {positive!r}; data.positive chooses it.")
    return "\n".join(lines)
