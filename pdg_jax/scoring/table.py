"""A model's predictions for some images, or for groups of images, with their labels where those are known."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int, Shaped

from pdg_jax.errors import require
from pdg_jax.labels import UNKNOWN, LabelSpace
from pdg_jax.scoring.calibration import Calibration, rounded_grade
from pdg_jax.scoring.metrics import Decision, Scores

UNCALIBRATED = Calibration()


@dataclass(frozen=True, eq=False)
class PredictionTable:
    """Build one with `of_outputs`, `of_logits` or `of_probabilities`.

    They read the labels and groups from the `label` and `group` columns of `rows`, unless `labels` or `groups` is
    given. With neither, no label is known and each row is a group of its own.
    """

    space: LabelSpace
    calibration: Calibration
    # Any columns that describe the rows, such as a manifest's.
    rows: pd.DataFrame
    # UNKNOWN where a row has no label. Scores and losses refuse such rows.
    labels: Int[np.ndarray, " rows"]
    # Numbers or names. Rows with the same one are pooled, resampled and held out together.
    groups: Shaped[np.ndarray, " rows"]
    # Both are calibrated: the logits are already divided by the temperature.
    logits: Float[np.ndarray, "rows classes"]
    probabilities: Float[np.ndarray, "rows classes"]
    # What the threshold applies to. For an image, the summed probability of the positive classes.
    positive_probability: Float[np.ndarray, " rows"]
    # The width is 0 unless they were given.
    features: Float[np.ndarray, "rows width"]
    # From the nearest training class.
    distances: Float[np.ndarray, " rows"] | None = None
    domain_weights: Float[np.ndarray, "rows domains"] | None = None

    @classmethod
    def of_outputs(
        cls,
        space: LabelSpace,
        calibration: Calibration,
        rows: pd.DataFrame | None = None,
        *,
        logits: np.ndarray,
        features: np.ndarray | None = None,
        **arrays: Any,
    ) -> "PredictionTable":
        """From a model's raw outputs. The features give the distances, and are dropped to save memory."""
        require(np.isfinite(logits).all(), "The model's outputs are not finite. Train again with a lower optim.lr.")
        if features is not None and calibration.centres is not None:
            arrays["distances"] = calibration.distances(features)
        return cls.of_logits(logits.astype(np.float64) / calibration.temperature, space, calibration, rows, **arrays)

    @classmethod
    def of_logits(
        cls,
        logits: np.ndarray,
        space: LabelSpace,
        calibration: Calibration = UNCALIBRATED,
        rows: pd.DataFrame | None = None,
        **arrays: Any,
    ) -> "PredictionTable":
        """From logits that are already divided by the temperature."""
        # In float32, confident predictions would all round to 1 and lose their ranks.
        probabilities = space.probabilities(logits.astype(np.float64))
        return cls.of_probabilities(probabilities, space, calibration, rows, logits=logits, **arrays)

    @classmethod
    def of_probabilities(
        cls,
        probabilities: np.ndarray,
        space: LabelSpace,
        calibration: Calibration = UNCALIBRATED,
        rows: pd.DataFrame | None = None,
        **arrays: Any,
    ) -> "PredictionTable":
        count = len(probabilities)
        rows = pd.DataFrame(index=range(count)) if rows is None else rows.reset_index(drop=True)
        if "logits" not in arrays:
            arrays["logits"] = np.log(np.maximum(probabilities, np.finfo(probabilities.dtype).tiny))
        if "labels" not in arrays:
            arrays["labels"] = space.encode(rows["label"]).values if "label" in rows else np.full(count, UNKNOWN)
        if "groups" not in arrays:
            arrays["groups"] = group_numbers(rows) if "group" in rows else np.arange(count)
        arrays.setdefault("positive_probability", calibration.positive_probability(probabilities))
        arrays.setdefault("features", np.zeros((count, 0), np.float32))
        return cls(space, calibration, rows, probabilities=probabilities, **arrays)

    @classmethod
    def concatenate(cls, tables: Sequence["PredictionTable"]) -> "PredictionTable":
        """For tables of one model. Rows with equal `groups` are one group, whichever table they come from."""
        arrays: Any = {name: np.concatenate([getattr(each, name) for each in tables]) for name in tables[0]._arrays()}
        return replace(tables[0], rows=pd.concat([each.rows for each in tables], ignore_index=True), **arrays)

    def _arrays(self) -> list[str]:
        return [name for name, value in vars(self).items() if name != "rows" and hasattr(value, "shape")]

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def known(self) -> Bool[np.ndarray, " rows"]:
        return self.labels != UNKNOWN

    @property
    def predictions(self) -> Int[np.ndarray, " rows"]:
        """The most probable class, or the rounded expected grade if the calibration asks for that."""
        decide = rounded_grade if self.calibration.by_expected_grade else self.space.decide
        return decide(self.probabilities)

    @property
    def prediction_sets(self) -> Bool[np.ndarray, "rows classes"] | None:
        thresholds = self.calibration.set_thresholds
        return None if thresholds is None else self.probabilities >= thresholds

    @property
    def unfamiliar(self) -> Bool[np.ndarray, " rows"] | None:
        return None if self.distances is None else self.distances > self.calibration.farthest

    def take(self, rows: np.ndarray) -> "PredictionTable":
        """`rows` are positions or a mask."""
        arrays = {name: getattr(self, name)[rows] for name in self._arrays()}
        return replace(self, rows=self.rows.iloc[rows].reset_index(drop=True), **arrays)

    def by(self, column: str) -> dict[str, "PredictionTable"]:
        """A table for each value of this column of `rows`, in sorted order."""
        return {str(value): self.take(rows) for value, rows in self.rows.groupby(column).indices.items()}

    def with_logits(self, logits: np.ndarray) -> "PredictionTable":
        """The same rows, with other calibrated logits."""
        probabilities = self.space.probabilities(logits.astype(np.float64))
        positive = self.calibration.positive_probability(probabilities)
        return replace(self, logits=logits, probabilities=probabilities, positive_probability=positive)

    def pooled(self, rule: str) -> "PredictionTable":
        """A row for each group of each domain. No label affects a prediction.

        By "mean", a group has its images' mean probabilities. By "worst", it has those of the image with the most
        severe prediction, and the highest positive probability of any image. Its row is its first image's, with the
        number of `images` and whether their labels are `mixed`.
        """
        require(
            rule != "none", "This model has no rule for pooling a group's images. Add --config.data.group_rule=mean."
        )
        numbers, severity = pd.factorize(self.groups)[0], _severities(self.space, self.calibration.positive)
        if "domain" in self.rows:
            numbers = self.rows.groupby([self.rows["domain"].to_numpy(), numbers]).ngroup().to_numpy()
        first, labels = np.unique(numbers, return_index=True)[1], _pooled_labels(self.labels, numbers, severity, rule)
        arrays = {"labels": labels, "groups": self.groups[first]}
        if rule == "mean":
            probabilities = pd.DataFrame(self.probabilities).groupby(numbers).mean().to_numpy()
        else:
            require(severity.any(), "data.group_rule=worst needs a model with data.classes or data.positive. Use mean.")
            worst = _argmax_by_group(numbers, severity[self.predictions], self.probabilities @ severity)
            probabilities, positive = self.probabilities[worst], self.positive_probability
            arrays["positive_probability"] = positive[_argmax_by_group(numbers, positive)]
        mixed = np.bincount(numbers, self.known & (self.labels != labels[numbers])) > 0
        rows = self.rows.iloc[first].assign(label=self.space.decode(labels), images=np.bincount(numbers), mixed=mixed)
        # The guarantee of a prediction set holds for single images only.
        calibration = replace(self.calibration, set_thresholds=None)
        return self.of_probabilities(probabilities, self.space, calibration, rows, **arrays)

    def log_loss(self) -> float:
        return float(self.space.log_loss(self.logits, self.labels).mean())

    def scores(self) -> Scores:
        positive, threshold = self.calibration.positive, self.calibration.threshold
        decision = Decision(positive, self.positive_probability, threshold) if positive else None
        return Scores(self.labels, self.probabilities, decision, self.predictions, self.space.has_kappa)

    def block(self) -> dict[str, Any]:
        """The scores and the share of unfamiliar images, as `results.json` has them."""
        flagged = self.unfamiliar
        return self.scores().block() | {"unfamiliar": None if flagged is None else float(flagged.mean())}

    def intervals(self) -> dict[str, list[float] | None]:
        """Each score's 95% interval, from resampling whole groups."""
        return self.scores().intervals(pd.factorize(self.groups)[0])


def group_numbers(rows: pd.DataFrame) -> np.ndarray:
    """Numbers the groups from 0, in order of appearance. A row with no group is a group of its own."""
    named = pd.factorize(rows["group"])[0]
    return pd.factorize(np.where(rows["group"] == "", -1 - np.arange(len(named)), named))[0]


def _severities(space: LabelSpace, positive: tuple[int, ...]) -> np.ndarray:
    """How severe each class is: its rank among grades, or else 1 for a positive class and 0 for the others."""
    ranks = np.arange(len(space))
    if positive and not (space.ordered and len(space) > 2):
        return np.isin(ranks, positive).astype(int)
    return ranks if space.has_kappa else np.zeros_like(ranks)


def _pooled_labels(labels: np.ndarray, groups: np.ndarray, severity: np.ndarray, rule: str) -> np.ndarray:
    """Each group's most common known label for "mean", and its most severe for "worst". The other rule breaks ties."""
    counts = pd.Series(labels).groupby([groups, labels]).transform("size").to_numpy()
    keys = (counts, severity[labels]) if rule == "mean" else (severity[labels], counts)
    return labels[_argmax_by_group(groups, labels != UNKNOWN, *keys, labels)]


def _argmax_by_group(groups: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """Each group's row with the highest first key. Later keys break ties. Groups are numbered from 0."""
    order = np.lexsort((*reversed(keys), groups))
    return order[np.cumsum(np.bincount(groups)) - 1]
