"""A model's predictions for some images, or for groups of images, with their labels where those are known."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int, Shaped

from pdg_jax.errors import require
from pdg_jax.labels import UNKNOWN, LabelSpace
from pdg_jax.scoring.calibration import Calibration
from pdg_jax.scoring.decision import Answers, argmax_by_group
from pdg_jax.scoring.label_scores import LabelScores
from pdg_jax.scoring.metrics import Decision, Scores

UNCALIBRATED = Calibration()


@dataclass(frozen=True, eq=False)
class PredictionTable:
    """Build one with `of_outputs`, `of_logits` or `of_probabilities`, which give a `MultiLabelTable` where that fits.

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
    # As in `Answers`.
    faults: Shaped[np.ndarray, " rows"] | None = None
    thresholds: Float[np.ndarray, " rows"] | None = None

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

    @staticmethod
    def of_probabilities(
        probabilities: np.ndarray,
        space: LabelSpace,
        calibration: Calibration = UNCALIBRATED,
        rows: pd.DataFrame | None = None,
        **arrays: Any,
    ) -> "PredictionTable":
        count, kind = len(probabilities), MultiLabelTable if space.multilabel else PredictionTable
        rows = pd.DataFrame(index=range(count)) if rows is None else rows.reset_index(drop=True)
        if "logits" not in arrays:
            arrays["logits"] = space.logits(probabilities)
        if "labels" not in arrays:
            arrays["labels"] = space.encode(rows["label"] if "label" in rows else [""] * count).values
        if "groups" not in arrays:
            arrays["groups"] = group_numbers(rows) if "group" in rows else np.arange(count)
        arrays.setdefault("positive_probability", kind._thresholded(probabilities, calibration))
        arrays.setdefault("features", np.zeros((count, 0), np.float32))
        return kind(space, calibration, rows, probabilities=probabilities, **arrays)

    @staticmethod
    def _thresholded(probabilities: np.ndarray, calibration: Calibration) -> np.ndarray:
        return calibration.positive_probability(probabilities)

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
    def answers(self) -> Answers:
        return Answers(self.probabilities, self.positive_probability, self.faults, self.thresholds)

    @property
    def predictions(self) -> Int[np.ndarray, " rows"]:
        return self.calibration.predictions(self.answers)

    @property
    def leading_classes(self) -> Int[np.ndarray, " rows"]:
        """The class that a row's heat map explains."""
        return self.predictions

    @property
    def is_positive(self) -> Bool[np.ndarray, " rows"]:
        return np.isin(self.labels, self.calibration.positive)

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

    def findings(self) -> dict[str, "PredictionTable"]:
        """A table with positive classes for each thing that the model detects, by its name. There may be none."""
        names = [self.space.names[index] for index in self.calibration.positive]
        return {" or ".join(names): self} if names else {}

    def with_logits(self, logits: np.ndarray) -> "PredictionTable":
        """The same rows, with other calibrated logits."""
        probabilities = self.space.probabilities(logits.astype(np.float64))
        positive = self._thresholded(probabilities, self.calibration)
        return replace(self, logits=logits, probabilities=probabilities, positive_probability=positive)

    def pooled(self, rule: str) -> "PredictionTable":
        """A row for each group of each domain, as `Rule.pooled` gives it. No label affects a prediction.

        A group's row is its first image's, with the number of `images` and whether their labels are `mixed`.
        """
        require(
            rule != "none", "This model has no rule for pooling a group's images. Add --config.data.group_rule=mean."
        )
        numbers, severity = pd.factorize(self.groups)[0], self.space.severities(self.calibration.positive)
        if "domain" in self.rows:
            numbers = self.rows.groupby([self.rows["domain"].to_numpy(), numbers]).ngroup().to_numpy()
        require(
            rule == "mean" or severity.any(),
            "data.group_rule=worst needs a model with data.classes or data.positive. Use mean.",
        )
        first, labels = np.unique(numbers, return_index=True)[1], self._pooled_labels(numbers, severity, rule)
        differs = (self.labels != UNKNOWN) & (self.labels != labels[numbers])
        mixed = np.bincount(numbers, differs if differs.ndim == 1 else differs.any(1)) > 0
        rows = self.rows.iloc[first].assign(label=self.space.decode(labels), images=np.bincount(numbers), mixed=mixed)
        arrays = self.calibration.pooled(self.answers, numbers, rule, severity)._asdict()
        # The guarantee of a prediction set holds for single images only.
        calibration = replace(self.calibration, set_thresholds=None)
        return self.of_probabilities(
            space=self.space, calibration=calibration, rows=rows, labels=labels, groups=self.groups[first], **arrays
        )

    def _pooled_labels(self, groups: np.ndarray, severity: np.ndarray, rule: str) -> np.ndarray:
        return _pooled_labels(self.labels, groups, severity, rule)

    def log_loss(self) -> float:
        return float(self.space.log_loss(self.logits, self.labels).mean())

    def scores(self) -> Any:
        """`Scores`, or `LabelScores`."""
        positive, threshold = self.calibration.positive, self.calibration.threshold
        called = self.calibration.called(self.answers)
        decision = Decision(positive, self.positive_probability, threshold, called) if positive else None
        return Scores(self.labels, self.probabilities, decision, self.predictions, self.space.has_kappa)

    def scores_block(self) -> dict[str, Any]:
        """`block`, without what only single images have."""
        block, called = self.scores().block(), self.calibration.called(self.answers)
        if called is not None and not self.space.multilabel and len(self.space) > 2:
            recalls = pd.Series(called == self.is_positive).groupby(self.labels).mean()
            block["recall_by_class"] = dict(zip(self.space.decode(recalls.index.to_numpy()), recalls, strict=True))
        return block if self.faults is None else block | {"not_judged": int((self.faults != "").sum())}

    def block(self) -> dict[str, Any]:
        """The scores and the share of unfamiliar images, as `results.json` has them."""
        flagged = self.unfamiliar
        return self.scores_block() | {"unfamiliar": None if flagged is None else float(flagged.mean())}

    def intervals(self) -> dict[str, Any]:
        """Each score's 95% interval, from resampling whole groups."""
        return self.scores().intervals(pd.factorize(self.groups)[0])


class MultiLabelTable(PredictionTable):
    """`labels`, `positive_probability`, `predictions` and `thresholds` have a column for each label."""

    @staticmethod
    def _thresholded(probabilities: np.ndarray, calibration: Calibration) -> np.ndarray:
        return probabilities

    @property
    def known(self) -> Bool[np.ndarray, " rows"]:
        return (self.labels != UNKNOWN).any(1)

    @property
    def leading_classes(self) -> Int[np.ndarray, " rows"]:
        """The most probable of the labels that are called or, if none is, of all."""
        return (self.probabilities + self.predictions).argmax(1)

    def one_label(self, index: int) -> PredictionTable:
        """The label as a task of two classes, for all the rows."""
        name, threshold = self.space.names[index], self.calibration.threshold
        threshold = 0.5 if threshold is None else float(threshold[index])
        chances, logits = self.probabilities[:, index], self.logits[:, index]
        return PredictionTable(
            LabelSpace((f"no {name}", name)),
            Calibration(1.0, (1,), threshold, by_threshold=True),
            *(self.rows, self.labels[:, index], self.groups),
            *(np.column_stack([-logits, logits]) / 2, np.column_stack([1 - chances, chances]), chances, self.features),
            faults=self.faults,
            thresholds=None if self.thresholds is None else self.thresholds[:, index],
        )

    def findings(self) -> dict[str, PredictionTable]:
        """Each has the rows in which its label is known."""
        tables = {name: self.one_label(index) for index, name in enumerate(self.space.names)}
        return {name: each if each.known.all() else each.take(each.known) for name, each in tables.items()}

    def _pooled_labels(self, groups: np.ndarray, severity: np.ndarray, rule: str) -> np.ndarray:
        return np.column_stack([_pooled_labels(each, groups, np.arange(2), rule) for each in self.labels.T])

    def scores(self) -> LabelScores:
        return LabelScores(self.space.names, self.labels, self.probabilities, self.predictions, self.groups)


def group_numbers(rows: pd.DataFrame) -> np.ndarray:
    """Numbers the groups from 0, in order of appearance. A row with no group is a group of its own."""
    named = pd.factorize(rows["group"])[0]
    return pd.factorize(np.where(rows["group"] == "", -1 - np.arange(len(named)), named))[0]


def _pooled_labels(labels: np.ndarray, groups: np.ndarray, severity: np.ndarray, rule: str) -> np.ndarray:
    """Each group's most common known label for "mean", and its most severe for "worst". The other rule breaks ties."""
    counts = pd.Series(labels).groupby([groups, labels]).transform("size").to_numpy()
    keys = (counts, severity[labels]) if rule == "mean" else (severity[labels], counts)
    return labels[argmax_by_group(groups, labels != UNKNOWN, *keys, labels)]
