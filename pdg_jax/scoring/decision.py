"""From probabilities to the decision for an image or a patient, and to `predict`'s columns.

Every output decides through this module. A bundle's `decide.py` holds it, so it needs only NumPy.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pdg_jax.label_text import join_labels

NOT_JUDGED = "cannot be judged"
UNREADABLE = "unreadable"
NO_READABLE_IMAGE = "none of its images can be read"


class Answers(NamedTuple):
    """Each array has a row for each image, or for each group."""

    probabilities: np.ndarray
    # What the threshold applies to. With several labels for an image, it has a column for each.
    positive_probability: np.ndarray
    # Why a row cannot be judged, or a blank. None if the model does not check that.
    faults: np.ndarray | None = None
    # Each row's own threshold, where the rows come from several models.
    thresholds: np.ndarray | None = None

    @property
    def multilabel(self) -> bool:
        return self.positive_probability.ndim == 2

    @property
    def judged(self) -> np.ndarray:
        return np.ones(len(self.probabilities), bool) if self.faults is None else self.faults == ""


@dataclass(frozen=True)
class Rule:
    """With several labels for an image, `temperature` and `threshold` are arrays, and `positive` is empty."""

    temperature: Any = 1.0
    # The classes whose probabilities are summed, and the sum at which a row is called positive.
    positive: tuple[int, ...] = ()
    threshold: Any = None
    # Whether the prediction is on the threshold's side, even where a class on the other side is more probable.
    by_threshold: bool = False
    # Whether the prediction is the rounded expected grade, and not the most probable class.
    by_expected_grade: bool = False
    # A class is in an image's prediction set if its probability reaches its entry here.
    set_thresholds: np.ndarray | None = None
    # An image at a greater distance from the training classes is unfamiliar.
    farthest: float | None = None
    # As `quality.fit_floors` gives them.
    quality_floors: np.ndarray | None = None

    def positive_probability(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities[:, list(self.positive)].sum(1)

    def called(self, answers: Answers) -> np.ndarray | None:
        """Whether each row is called positive. One that cannot be judged is referred, and so counts as positive."""
        threshold = self.threshold if answers.thresholds is None else answers.thresholds
        if answers.multilabel:
            return (answers.positive_probability >= (0.5 if threshold is None else threshold)) | ~answers.judged[
                :, None
            ]
        if threshold is None or not self.positive:
            return None
        return (answers.positive_probability >= threshold) | ~answers.judged

    def predictions(self, answers: Answers) -> np.ndarray:
        """Each row's class or, with several labels, a 0 or 1 for each."""
        probabilities, called = answers.probabilities, self.called(answers)
        if answers.multilabel:
            return np.asarray(called, int)
        usual = rounded_grade(probabilities) if self.by_expected_grade else probabilities.argmax(1)
        if called is None or not self.by_threshold:
            return usual
        allowed = np.isin(np.arange(probabilities.shape[1]), self.positive) == called[:, None]
        return np.where(allowed[np.arange(len(usual)), usual], usual, np.where(allowed, probabilities, -1).argmax(1))

    def pooled(self, answers: Answers, groups: np.ndarray, rule: str, severity: np.ndarray) -> Answers:
        """A row for each of the `groups`, which are numbered from 0. Only the images that can be judged count.

        By "mean", a group has its images' mean probabilities. By "worst", it has those of the image with the most
        severe prediction, and the highest positive probability of any. It is then negative only if all were judged.
        """
        counted = answers.judged | (np.bincount(groups, answers.judged) == 0)[groups]
        probabilities, positive = answers.probabilities, answers.positive_probability
        if rule == "mean":
            probabilities, positive = (_mean_by_group(each, groups, counted) for each in (probabilities, positive))
        else:
            positive = np.zeros((groups.max(initial=-1) + 1, *positive.shape[1:]))
            np.maximum.at(positive, groups[counted], answers.positive_probability[counted])
            if answers.multilabel:
                probabilities = positive
            else:
                keys = (counted, severity[self.predictions(answers)], probabilities @ severity)
                probabilities = probabilities[argmax_by_group(groups, *keys)]
        best, worst = argmax_by_group(groups, answers.judged), argmax_by_group(groups, ~answers.judged)
        thresholds = None if answers.thresholds is None else answers.thresholds[best]
        if answers.faults is None:
            return Answers(probabilities, positive, None, thresholds)
        pooled = Answers(probabilities, positive, answers.faults[best], thresholds)
        if rule == "mean":
            return pooled
        called = self.called(pooled)
        found = severity[self.predictions(pooled)] > 0 if called is None else called.reshape(len(best), -1).any(1)
        return pooled._replace(faults=answers.faults[np.where(found, best, worst)])

    def columns(self, answers: Answers, classes: Sequence[str], grades: bool) -> dict[str, np.ndarray]:
        """`predict`'s columns, up to `quality`. A flag is None in a row that cannot be judged."""
        probabilities, predictions, called = answers.probabilities, self.predictions(answers), self.called(answers)
        names = [join_labels(classes, row) if answers.multilabel else classes[row] for row in predictions]
        columns = {"prediction": np.where(answers.judged, np.array(names, object), NOT_JUDGED)}
        columns |= {f"p_{name}": each for name, each in zip(classes, probabilities.T, strict=True)}
        if grades:
            columns["expected_grade"] = expected_grade(probabilities)
        if len(self.positive) > 1:
            columns["positive_probability"] = answers.positive_probability

        def by_label(heading: str, values: np.ndarray) -> dict[str, np.ndarray]:
            if not answers.multilabel:
                return {heading: values}
            return {f"{heading}_{name}": each for name, each in zip(classes, values.T, strict=True)}

        if answers.thresholds is not None:
            columns |= by_label("threshold", answers.thresholds)
        if called is not None:
            columns |= by_label("above_threshold", np.where(answers.judged, called.T.astype(object), np.array(None)).T)
        if self.set_thresholds is not None:
            sets = (probabilities >= self.set_thresholds) | ~answers.judged[:, None]
            columns["prediction_set"] = np.array(["|".join(itertools.compress(classes, row)) for row in sets], object)
            columns["set_size"] = sets.sum(1)
        return columns if answers.faults is None else columns | {"quality": answers.faults}


def expected_grade(probabilities: np.ndarray) -> np.ndarray:
    """The sum of k p_k, where k counts the grades from 0."""
    return probabilities @ np.arange(probabilities.shape[1])


def rounded_grade(probabilities: np.ndarray) -> np.ndarray:
    """The grade nearest the expected one. A half goes up."""
    return np.floor(expected_grade(probabilities) + 0.5).astype(int)


def argmax_by_group(groups: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """Each group's row with the highest first key. Later keys break ties. Groups are numbered from 0."""
    order = np.lexsort((*reversed(keys), groups))
    return order[np.cumsum(np.bincount(groups)) - 1]


def _mean_by_group(values: np.ndarray, groups: np.ndarray, counted: np.ndarray) -> np.ndarray:
    sums = np.zeros((groups.max(initial=-1) + 1, *values.shape[1:]))
    np.add.at(sums, groups[counted], values[counted])
    return (sums.T / np.bincount(groups[counted])).T
