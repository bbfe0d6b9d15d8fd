"""From a model's outputs to its answer for each image, and from those to one answer for each patient or other group."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pdg_jax.errors import require
from pdg_jax.inference.predictor import Predictor
from pdg_jax.scoring.calibration import Calibration, expected_grade


class Answers(NamedTuple):
    """A row for each image, or for each group."""

    probabilities: np.ndarray
    # The likeliest class, or the rounded expected grade if source validation preferred that.
    predictions: np.ndarray
    # The summed probability of the classes in `data.positive`, if there are any.
    positive: np.ndarray | None
    # From the nearest training class, once the run has finished.
    distances: np.ndarray | None = None
    domain_weights: np.ndarray | None = None
    # Whether each class is in the prediction set. Its guarantee is about images, so groups have none.
    sets: np.ndarray | None = None

    @classmethod
    def of(cls, probabilities: np.ndarray, calibration: Calibration) -> "Answers":
        positive = calibration.positive_probability(probabilities) if calibration.positive else None
        return cls(probabilities, calibration.predictions(probabilities), positive)


def answers(outputs: Any, calibration: Calibration) -> Answers:
    """`outputs` is a `Prediction` or a `GraphPrediction`, on the host."""
    require(np.isfinite(outputs.logits).all(), "The model's outputs are not finite. Train again with a lower optim.lr.")
    if outputs.features is None:
        distances = outputs.distances
    else:
        distances = None if calibration.centres is None else calibration.distances(outputs.features)
    found = Answers.of(calibration.probabilities(outputs.logits), calibration)
    sets = None if calibration.set_thresholds is None else found.probabilities >= calibration.set_thresholds
    return found._replace(distances=distances, domain_weights=outputs.domain_weights, sets=sets)


def answer_table(found: Answers, predictor: Predictor, calibration: Calibration) -> pd.DataFrame:
    """The columns that `predictions.csv`, `groups.csv` and `predict` share."""
    columns: dict[str, Any] = {"prediction": np.array(predictor.classes, object)[found.predictions]}
    columns |= {f"p_{name}": values for name, values in zip(predictor.classes, found.probabilities.T, strict=True)}
    if predictor.grades:
        columns["expected_grade"] = expected_grade(found.probabilities)
    if len(calibration.positive) > 1:
        columns["positive_probability"] = found.positive
    if found.positive is not None and calibration.threshold is not None:
        columns["above_threshold"] = found.positive >= calibration.threshold
    if found.sets is not None:
        columns["prediction_set"] = ["|".join(itertools.compress(predictor.classes, row)) for row in found.sets]
        columns["set_size"] = pd.array(found.sets.sum(1), "Int64")
    if found.domain_weights is not None:
        columns |= {
            f"weight_{name}": each for name, each in zip(predictor.domains, found.domain_weights.T, strict=True)
        }
    if found.distances is not None:
        columns |= {"distance": found.distances, "unfamiliar": found.distances > calibration.farthest}
    return pd.DataFrame(columns)


def group_numbers(rows: pd.DataFrame) -> np.ndarray:
    """Numbers the groups from 0, in order of appearance. A row with no group is one of its own."""
    named = pd.factorize(rows["group"])[0]
    return pd.factorize(np.where(rows["group"] == "", -1 - np.arange(len(named)), named))[0]


def severities(predictor: Predictor, calibration: Calibration) -> np.ndarray:
    """How bad each class is: its place among grades, or else 1 for a positive class and 0 for the others."""
    ranks = np.arange(len(predictor.classes))
    if calibration.positive and not (predictor.ordered and len(ranks) > 2):
        return np.isin(ranks, calibration.positive).astype(int)
    return ranks if predictor.ordered else np.zeros_like(ranks)


def group_answers(found: Answers, groups: np.ndarray, predictor: Predictor, calibration: Calibration) -> Answers:
    """One answer for each of `groups`, which are numbered from 0, by `predictor.group_rule`. No label is read.

    By "mean", the group is answered as one image with its images' mean probabilities. By "worst", it takes the answer
    of the image with the worst prediction, and the highest positive probability of any of its images.
    """
    require(
        predictor.group_rule != "none",
        "This model has no rule to make one answer of a group's images. Add --config.data.group_rule=mean.",
    )
    if predictor.group_rule == "mean":
        return Answers.of(pd.DataFrame(found.probabilities).groupby(groups).mean().to_numpy(), calibration)
    severity = severities(predictor, calibration)
    require(severity.any(), "data.group_rule=worst needs a model with data.classes or data.positive. Use mean.")
    worst = _last_of_each(groups, severity[found.predictions], found.probabilities @ severity)
    positive = None if found.positive is None else found.positive[_last_of_each(groups, found.positive)]
    return Answers(found.probabilities[worst], found.predictions[worst], positive)


def group_table(
    members: pd.DataFrame, images: pd.DataFrame, predictor: Predictor, calibration: Calibration
) -> pd.DataFrame:
    """A row for each group, from `predict`'s rows for the `images` and each one's `group` and perhaps `domain`.

    Unreadable images are counted and left out. An image with no group is one of its own, named by its path.
    """
    keys = [group_numbers(members), *(members[name].to_numpy() for name in members if name != "group")]
    groups, read = members.groupby(keys, sort=False).ngroup().to_numpy(), (images["error"] == "").to_numpy()
    table = members.assign(group=members["group"].where(members["group"] != "", images["path"])).groupby(groups).first()
    table["images"], table["unreadable_images"] = np.bincount(groups), np.bincount(groups, ~read).astype(int)
    if "unfamiliar" in images:
        table["unfamiliar_images"] = images["unfamiliar"].groupby(groups).sum()
    answered, numbers = np.unique(groups[read], return_inverse=True)
    probabilities = images.loc[read, [f"p_{name}" for name in predictor.classes]].to_numpy(float)
    pooled = group_answers(Answers.of(probabilities, calibration), numbers, predictor, calibration)
    table = table.join(with_nullable_flags(answer_table(pooled, predictor, calibration)).set_axis(answered))
    return table.assign(error=np.where(table.index.isin(answered), "", "none of its images can be read"))


def with_nullable_flags(table: pd.DataFrame) -> pd.DataFrame:
    """So that a blank row does not turn True into 1.0."""
    return table.astype(dict.fromkeys(table.select_dtypes(bool), "boolean"))


def group_labels(labels: np.ndarray, groups: np.ndarray, predictor: Predictor, calibration: Calibration) -> np.ndarray:
    """By "mean" each group's commonest label, and by "worst" its worst. The other rule settles a tie."""
    counts = pd.Series(labels).groupby([groups, labels]).transform("size").to_numpy()
    severity = severities(predictor, calibration)[labels]
    keys = (counts, severity) if predictor.group_rule == "mean" else (severity, counts)
    return labels[_last_of_each(groups, *keys, labels)]


def _last_of_each(groups: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """For each group, the row that sorts last by these keys, of which the first counts most."""
    order = np.lexsort((*reversed(keys), groups))
    return order[np.cumsum(np.bincount(groups)) - 1]
