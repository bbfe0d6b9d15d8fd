"""Scores of predicted probabilities, and their intervals.

Every score takes a weight for each image, so a bootstrap resample costs a few sums. With scikit-learn's functions,
against which these are tested, each resample would check and sort its input again.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

CALIBRATION_BINS = 15
# Past this many images times classes, AUC gets no interval.
MOST_RESAMPLED_SCORES = 2_000_000
# Resamples are scored together, until their weights are this many.
WEIGHTS_AT_ONCE = 50_000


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

    def auc(self, weights: np.ndarray) -> np.ndarray:
        """For each row of weights."""
        running = np.zeros((len(weights), len(self.others) + 1))
        np.cumsum(weights.take(self.others, 1), axis=1, out=running[:, 1:])
        own, outranked = weights.take(self.members, 1), running.take(self.below, 1) + running.take(self.not_above, 1)
        return _ratio((own * outranked).sum(1) / 2, own.sum(1) * running[:, -1])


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

    def _weighted(self, weights: np.ndarray, rankings: Any) -> dict[str, np.ndarray]:
        """Each score for each row of `weights`, which is (resamples, images)."""
        classes, total = self.probabilities.shape[1], weights.sum(1)
        actual, predicted = (_sums_by(each, weights, classes) for each in (self.labels, self.predictions))
        right, grades = _sums_by(self.labels, weights * self.right, classes), np.arange(classes)
        by_chance = (actual + predicted) @ grades**2 - _ratio(2 * (actual @ grades) * (predicted @ grades), total)
        kappa = 1 - _ratio(weights @ (self.labels - self.predictions) ** 2, by_chance)
        f1 = np.where(actual > 0, _ratio(2 * right, actual + predicted), np.nan)
        aucs = np.reshape([ranking.auc(weights) for ranking in rankings], (-1, len(weights))).T
        overconfidence = _sums_by(self.bins, weights * (self.confidence - self.likeliest_right), self.bins.max() + 1)
        scores = {
            "accuracy": _ratio(right.sum(1), total),
            "balanced_accuracy": _mean_of_defined(_ratio(right, actual)),
            "macro_f1": _mean_of_defined(f1),
            "auc": _mean_of_defined(aucs),
            "kappa": kappa if self.ordered else np.full(len(weights), np.nan),
            "calibration_error": _ratio(np.abs(overconfidence).sum(1), total),
            "majority_rate": _ratio(actual.max(1), total),
        }
        if self.decision and classes > 2:
            scores["positive_auc"] = self._positive_ranking.auc(weights)
        if self.decision and self.decision.threshold is not None:
            is_positive, called = self._is_positive, self.decision.probability >= self.decision.threshold
            scores["sensitivity"] = _ratio(weights @ (is_positive & called), weights @ is_positive)
            scores["specificity"] = _ratio(weights @ (~is_positive & ~called), weights @ ~is_positive)
        return scores

    def _of_resamples(
        self, draw: Callable[[int], np.ndarray], count: int, groups: np.ndarray, rankings: list[_Ranking]
    ) -> dict[str, np.ndarray]:
        """Each score in `count` resamples. `draw` says how often a resample has each group, and is called in order."""
        size, parts = max(WEIGHTS_AT_ONCE // len(groups), 1), []
        for start in range(0, count, size):
            weights = np.array([draw(index)[groups] for index in range(count)[start : start + size]], float)
            parts.append(self._weighted(weights, rankings))
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def block(self) -> dict[str, Any]:
        scores = self._weighted(np.ones((1, len(self.labels))), self._rankings())
        return {"n": len(self.labels)} | {name: None if np.isnan(x) else float(x) for name, (x,) in scores.items()}

    def intervals(self, groups: np.ndarray) -> dict[str, list[float] | None]:
        """95% percentile intervals from resampling whole groups, which are numbered from 0."""
        count, rng = groups.max() + 1, np.random.default_rng(0)
        rankings = list(self._rankings()) if self.probabilities.size <= MOST_RESAMPLED_SCORES else []

        def draw(_: int) -> np.ndarray:
            return np.bincount(rng.integers(count, size=count), minlength=count)

        intervals: dict[str, list[float] | None] = {}
        for name, values in self._of_resamples(draw, resamples_for(len(groups)), groups, rankings).items():
            defined = count > 1 and np.isnan(values).mean() < 0.5
            intervals[name] = np.nanpercentile(values, (2.5, 97.5)).tolist() if defined else None
        # The largest of several equal shares is larger in almost every resample, so its interval would miss it.
        return intervals | {"majority_rate": None}

    def resampled(self, metric: str, draws: np.ndarray, groups: np.ndarray) -> list[float]:
        """One score for each row of `draws`, which says how often each group was drawn."""
        rankings = list(self._rankings()) if metric == "auc" else []
        return self._of_resamples(draws.__getitem__, len(draws), groups, rankings)[metric].tolist()

    def reliability(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each bin of confidence that has images: their number, mean confidence and accuracy."""
        summed = (None, self.confidence, self.likeliest_right)
        images, confidence, right = (np.bincount(self.bins, each) for each in summed)
        used = images > 0
        return images[used], confidence[used] / images[used], right[used] / images[used]


def _sums_by(kinds: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """`np.bincount(kinds, row, count)` for each row of weights."""
    places = kinds + count * np.arange(len(weights))[:, None]
    return np.bincount(places.ravel(), weights.ravel(), count * len(weights)).reshape(-1, count)


def _mean_of_defined(values: np.ndarray) -> np.ndarray:
    """Each row's mean without its NaNs."""
    defined = ~np.isnan(values)
    used = np.flatnonzero(defined.any(0))
    return _ratio(np.where(defined, values, 0).take(used, 1).sum(1), defined.sum(1))


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 1e-9, whole, np.nan)


def resamples_for(images: int) -> int:
    """How many a bootstrap draws. Large sets get fewer, to bound the time."""
    return 1000 if images <= 10_000 else 200


def selection_score(by_domain: Iterable[float | None], pooled: float | None, pool: bool) -> float | None:
    """The unweighted mean over the domains. Where no domain alone defines the score, it is the pooled one."""
    defined = [score for score in by_domain if score is not None]
    return pooled if pool or not defined else float(np.mean(defined))
