"""Scores of predicted probabilities, and their intervals.

Every score takes a weight for each image, so a bootstrap resample costs a few sums. With scikit-learn's functions,
against which these are tested, each resample would check and sort its input again.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

CALIBRATION_BINS = 15
# Past this many images times classes, AUC gets no interval.
MOST_RESAMPLED_SCORES = 2_000_000


@dataclass(frozen=True)
class Decision:
    """An image is called positive if its `probability` of being in the classes `positive` reaches `threshold`."""

    positive: tuple[int, ...]
    probability: np.ndarray
    threshold: float | None


class _Ranking:
    """Where each image of one class ranks among the other images, by its probability of that class."""

    def __init__(self, members: np.ndarray, scores: np.ndarray) -> None:
        self.members, others = np.flatnonzero(members), np.flatnonzero(~members)
        self.others = others[np.argsort(scores[others])]
        self.below, self.not_above = (
            np.searchsorted(scores[self.others], scores[self.members], side) for side in ("left", "right")
        )

    def auc(self, weights: np.ndarray) -> float:
        running, own = np.cumsum(np.append(0, weights[self.others])), weights[self.members]
        return _ratio(own @ (running[self.below] + running[self.not_above]) / 2, own.sum() * running[-1])


class Scores:
    """Means over classes cover those that occur in `labels`. What is undefined is None, as kappa is unless `ordered`.

    `predictions` are by default the likeliest classes. Calibration is always about those.
    """

    def __init__(
        self,
        labels: np.ndarray,
        probabilities: np.ndarray,
        decision: Decision | None = None,
        predictions: np.ndarray | None = None,
        ordered: bool = True,
    ) -> None:
        self.labels, self.probabilities, self.decision, self.ordered = labels, probabilities, decision, ordered
        likeliest = probabilities.argmax(1)
        self.predictions = likeliest if predictions is None else predictions
        self.right, self.likeliest_right = self.predictions == labels, likeliest == labels
        self.confidence = probabilities.max(1)
        self.bins = np.minimum(self.confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)

    def _rankings(self) -> Any:
        """AUC is the mean of each class's against the rest; with two classes, that of the second."""
        scored = [1] if self.probabilities.shape[1] == 2 else np.unique(self.labels)
        return (_Ranking(self.labels == each, self.probabilities[:, each]) for each in scored)

    @functools.cached_property
    def _is_positive(self) -> np.ndarray:
        assert self.decision
        return np.isin(self.labels, self.decision.positive)

    @functools.cached_property
    def _positive_ranking(self) -> _Ranking:
        assert self.decision
        return _Ranking(self._is_positive, self.decision.probability)

    def _weighted(self, weights: np.ndarray, rankings: Any) -> dict[str, float]:
        classes, total = self.probabilities.shape[1], weights.sum()
        actual, predicted = (np.bincount(each, weights, classes) for each in (self.labels, self.predictions))
        right, present, grades = np.bincount(self.labels, weights * self.right, classes), actual > 0, np.arange(classes)
        aucs = [auc for ranking in rankings if not np.isnan(auc := ranking.auc(weights))]
        by_chance = (actual + predicted) @ grades**2 - 2 * (actual @ grades) * (predicted @ grades) / total
        overconfidence = np.bincount(self.bins, weights * (self.confidence - self.likeliest_right))
        scores = {
            "accuracy": right.sum() / total,
            "balanced_accuracy": np.mean(right[present] / actual[present]),
            "macro_f1": np.mean(2 * right[present] / (actual + predicted)[present]),
            "auc": np.mean(aucs) if aucs else np.nan,
            "kappa": 1 - _ratio(weights @ (self.labels - self.predictions) ** 2, by_chance) if self.ordered else np.nan,
            "calibration_error": np.abs(overconfidence).sum() / total,
            "majority_rate": actual.max() / total,
        }
        if self.decision and classes > 2:
            scores["positive_auc"] = self._positive_ranking.auc(weights)
        if self.decision and self.decision.threshold is not None:
            is_positive, called = self._is_positive, self.decision.probability >= self.decision.threshold
            scores["sensitivity"] = _ratio(weights @ (is_positive & called), weights @ is_positive)
            scores["specificity"] = _ratio(weights @ (~is_positive & ~called), weights @ ~is_positive)
        return scores

    def block(self) -> dict[str, Any]:
        scores = self._weighted(np.ones(len(self.labels)), self._rankings())
        return {"n": len(self.labels)} | {name: None if np.isnan(x) else float(x) for name, x in scores.items()}

    def intervals(self, groups: np.ndarray) -> dict[str, list[float] | None]:
        """95% percentile intervals from resampling whole groups, which are numbered from 0."""
        count, rng = groups.max() + 1, np.random.default_rng(0)
        rankings = list(self._rankings()) if self.probabilities.size <= MOST_RESAMPLED_SCORES else []
        resamples = [
            self._weighted(np.bincount(rng.integers(count, size=count), minlength=count)[groups] * 1.0, rankings)
            for _ in range(resamples_for(len(groups)))
        ]
        intervals: dict[str, list[float] | None] = {}
        for name in resamples[0]:
            values = np.array([each[name] for each in resamples])
            defined = count > 1 and np.isnan(values).mean() < 0.5
            intervals[name] = np.nanpercentile(values, (2.5, 97.5)).tolist() if defined else None
        # The largest of several equal shares is larger in almost every resample, so its interval would miss it.
        return intervals | {"majority_rate": None}

    def resampled(self, metric: str, draws: np.ndarray, groups: np.ndarray) -> list[float]:
        """One score for each row of `draws`, which says how often each group was drawn."""
        rankings = list(self._rankings()) if metric == "auc" else []
        weights = (counts[groups] * 1.0 for counts in draws)
        return [self._weighted(each, rankings)[metric] if each.any() else np.nan for each in weights]

    def reliability(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each bin of confidence that has images: their number, mean confidence and accuracy."""
        summed = (None, self.confidence, self.likeliest_right)
        images, confidence, right = (np.bincount(self.bins, each) for each in summed)
        used = images > 0
        return images[used], confidence[used] / images[used], right[used] / images[used]


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole > 1e-9 else np.nan


def resamples_for(images: int) -> int:
    """How many a bootstrap draws. Large sets get fewer, to bound the time."""
    return 1000 if images <= 10_000 else 200


def selection_score(by_domain: Iterable[float | None], pooled: float | None, pool: bool) -> float | None:
    """The unweighted mean over the domains. Where no domain alone defines the score, it is the pooled one."""
    defined = [score for score in by_domain if score is not None]
    return pooled if pool or not defined else float(np.mean(defined))
