"""Scores of predicted probabilities, and their intervals.

Every score takes a weight for each image, so a bootstrap resample costs a few sums. With scikit-learn's functions,
against which these are tested, each resample would check and sort its input again.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pdg_jax.labels import require_known
from pdg_jax.scoring.bootstrap import (
    Resampled,
    clopper_pearson,
    draw_weights,
    interval_of_score,
    resamples_for,
    widening,
)

CALIBRATION_BINS = 15
# Past this many images times classes, AUC gets no interval.
MOST_RESAMPLED_SCORES = 2_000_000
# Noise raises these in almost every resample, so an interval would lie above the score itself.
WITHOUT_INTERVAL = ("calibration_error", "majority_rate")
# A misclassified group seldom ranks below every other image. One that ranks at random costs an AUC half as much.
AUC_SHARE = 0.5
# A label, or a subgroup's class, is scored only if this many groups have it and as many do not.
FEWEST_ON_A_SIDE = 5
COUNTS = ("true_positives", "false_negatives", "false_positives", "true_negatives")
MEANS_OVER_CLASSES = ("balanced_accuracy", "macro_f1", "auc")


@dataclass(frozen=True)
class Decision:
    """An image is called positive if its `probability` of being in the classes `positive` reaches `threshold`."""

    positive: tuple[int, ...]
    probability: np.ndarray
    threshold: float | None
    # The rows that are called positive, where more than the threshold decides that.
    called: np.ndarray | None = None


class _AddedGroup(NamedTuple):
    """The group that an interval adds to the sample; see `scoring.bootstrap`."""

    label: int
    mistaken_for: int
    # In images: for each score that is a share, and under "class" for the others.
    sizes: dict[str, float]
    groups_by_class: np.ndarray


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

    `predictions` are by default the most probable classes. Calibration is always about those.
    """

    def __init__(
        self,
        labels: np.ndarray,
        probabilities: np.ndarray,
        decision: Decision | None = None,
        predictions: np.ndarray | None = None,
        ordered: bool = True,
    ) -> None:
        require_known(labels)
        self.labels, self.probabilities, self.decision, self.ordered = labels, probabilities, decision, ordered
        likeliest = probabilities.argmax(1)
        self.predictions = likeliest if predictions is None else predictions
        self.right, self.likeliest_right = self.predictions == labels, likeliest == labels
        self.confidence = probabilities.max(1)
        self.bins = np.minimum(self.confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
        self._classes_present = np.unique(labels)
        self._is_positive = np.isin(labels, decision.positive if decision else ())
        # For each score that is a share of some images: which those are, and which images count as hits.
        self._shares = {"accuracy": (np.ones(len(labels), bool), self.right)}
        self._counts = {}
        if decision and decision.threshold is not None:
            called = decision.probability >= decision.threshold if decision.called is None else decision.called
            positive, negative = self._is_positive, ~self._is_positive
            self._shares |= {"sensitivity": (positive, called), "specificity": (negative, ~called)}
            self._shares |= {"ppv": (called, positive), "npv": (~called, negative)}
            cells = (positive & called, positive & ~called, negative & called, negative & ~called)
            self._counts = dict(zip(COUNTS, cells, strict=True))

    def _rankings(self) -> Any:
        """AUC is the mean of each class's against the rest; with two classes, that of the second."""
        scored = [1] if self.probabilities.shape[1] == 2 else self._classes_present
        return (_Ranking(self.labels == each, self.probabilities[:, each]) for each in scored)

    @functools.cached_property
    def _positive_ranking(self) -> _Ranking:
        assert self.decision
        return _Ranking(self._is_positive, self.decision.probability)

    def _weighted(self, weights: np.ndarray, rankings: Any, added: _AddedGroup) -> dict[str, np.ndarray]:
        """Each score as (3, resamples), in the order of `Resampled`. `weights` is (resamples, 1 + images), and its
        first column is the added group's."""
        classes, none, weights, extra = self.probabilities.shape[1], 0 * weights[:, 0], weights[:, 1:], weights[:, 0]
        misses, hits, grades = np.array([extra, none, none]), np.array([none, none, extra]), np.arange(classes)

        def with_added(score: np.ndarray, members: np.ndarray, size: float) -> np.ndarray:
            """For a score that is a mean over `members`."""
            total = weights @ members
            return _ratio(score * total + size * hits, total + size * (hits + misses))

        scores = {
            name: with_added(_ratio(weights @ (members & hit), weights @ members), members, added.sizes[name])
            for name, (members, hit) in self._shares.items()
        }
        size, own, other = added.sizes["class"], grades == added.label, grades == added.mistaken_for
        wrong, correct = size * misses[..., None], size * hits[..., None]
        actual = _sums_by(self.labels, weights, classes) + (wrong + correct) * own
        predicted = _sums_by(self.predictions, weights, classes) + wrong * other + correct * own
        right = _sums_by(self.labels, weights * self.right, classes) + correct * own
        chance_disagreement = (actual + predicted) @ grades**2
        chance_disagreement -= _ratio(2 * (actual @ grades) * (predicted @ grades), actual.sum(-1))
        disagreement = (
            weights @ (self.labels - self.predictions) ** 2 + size * misses * (added.label - added.mistaken_for) ** 2
        )
        aucs = np.tile(np.reshape([each.auc(weights) for each in rankings], (-1, len(weights))).T, (3, 1, 1))
        if aucs.size:
            at = 0 if classes == 2 else np.searchsorted(self._classes_present, added.label)
            aucs[..., at] = with_added(aucs[1, :, at], self.labels == added.label, size * AUC_SHARE)
        scores |= {
            "balanced_accuracy": _mean_of_defined(_ratio(right, actual)),
            "macro_f1": _mean_of_defined(np.where(actual > 0, _ratio(2 * right, actual + predicted), np.nan)),
            "auc": _mean_of_defined(aucs),
            "kappa": 1 - _ratio(disagreement, chance_disagreement) if self.ordered else np.full(hits.shape, np.nan),
        }
        if self.decision and classes > 2:
            rarer = self._is_positive if self._is_positive.mean() < 0.5 else ~self._is_positive
            scores["positive_auc"] = with_added(self._positive_ranking.auc(weights), rarer, size * AUC_SHARE)
        return scores

    def _added_group(self, groups: np.ndarray) -> _AddedGroup:
        """It is of the class that a group can move most: the one with the fewest, given their sizes."""
        cells, counts = np.unique(groups * self.probabilities.shape[1] + self.labels, return_counts=True)
        present, classes = self._classes_present, cells % self.probabilities.shape[1]
        images, squares = (np.bincount(classes, counts**power)[present] for power in (1, 2))
        at = np.argmax(squares / images**2)
        others = present if len(present) > 1 else np.arange(self.probabilities.shape[1])
        sizes = {name: _usual_size(groups[members]) for name, (members, _) in self._shares.items()}
        mistaken_for = others[np.abs(others - present[at]).argmax()]
        by_class = np.bincount(classes)[present]
        return _AddedGroup(present[at], mistaken_for, sizes | {"class": squares[at] / images[at]}, by_class)

    def _resampled(
        self, groups: np.ndarray, rankings: list[_Ranking], total: int, count: int, seed: int
    ) -> dict[str, Resampled]:
        added = self._added_group(groups)
        unweighted = self._weighted(np.ones((1, 1 + len(groups))), rankings, added)
        parts = [self._weighted(weights, rankings, added) for weights in draw_weights(groups, total, count, seed)]
        found = {}
        for name, ((_,), (estimate,), (_,)) in unweighted.items():
            low, plain, high = np.hstack([part[name] for part in parts])
            spread = (plain - estimate) * (widening(added.groups_by_class) - 1 if name in MEANS_OVER_CLASSES else 0)
            found[name] = Resampled(estimate, low + spread, plain + spread, high + spread, total)
        return found

    def block(self) -> dict[str, Any]:
        count = len(self.labels)
        nothing = _AddedGroup(self.labels[0], 0, dict.fromkeys((*self._shares, "class"), 0), np.zeros(0))
        found = self._weighted(np.ones((1, 1 + count)), self._rankings(), nothing)
        scores = {name: each[1, 0] for name, each in found.items()} | {
            "calibration_error": np.abs(np.bincount(self.bins, self.confidence - self.likeliest_right)).sum() / count,
            "majority_rate": np.bincount(self.labels).max() / count,
        }
        counts = {name: int(rows.sum()) for name, rows in self._counts.items()}
        return {"n": count} | {name: None if np.isnan(x) else float(x) for name, x in scores.items()} | counts

    def all_resampled(self, groups: np.ndarray, total: int, count: int, seed: int) -> dict[str, Resampled]:
        """`resampled`, for every score at once."""
        rankings = list(self._rankings()) if self.probabilities.size <= MOST_RESAMPLED_SCORES else []
        return self._resampled(groups, rankings, total, count, seed)

    def intervals(self, groups: np.ndarray, found: dict[str, Resampled] | None = None) -> dict[str, list[float] | None]:
        """95% intervals that take each group as one case. Groups are numbered from 0.

        `found` is `all_resampled`, if that is at hand. A share's interval is never narrower than Clopper and Pearson's.
        """
        found = found or self.all_resampled(groups, groups.max() + 1, resamples_for(len(groups)), seed=0)
        intervals = {name: interval_of_score(name, [each]) for name, each in found.items()}
        for name, (members, hit) in self._shares.items():
            images, hits = np.bincount(groups[members]), np.bincount(groups[members], hit[members])
            # Groups of one size that are wholly right or wrong are single images, for which there is a closed form.
            if len(set(images) - {0}) == 1 and ((hits == 0) | (hits == images)).all():
                intervals[name] = clopper_pearson(hits.sum() / images.sum(), int(np.count_nonzero(images)))
            elif drawn := intervals[name]:
                exact = clopper_pearson(hits.sum() / images.sum(), int(images.sum()))
                intervals[name] = [min(drawn[0], exact[0]), max(drawn[1], exact[1])]
        return (intervals if np.ptp(groups) else dict.fromkeys(intervals)) | dict.fromkeys(WITHOUT_INTERVAL)

    def resampled(self, metric: str, groups: np.ndarray, total: int, count: int, seed: int) -> Resampled:
        """In `count` resamples of `total` groups. Calls with the same three numbers draw the same resamples."""
        rankings = list(self._rankings()) if metric == "auc" else []
        return self._resampled(groups, rankings, total, count, seed)[metric]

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


def _usual_size(groups: np.ndarray) -> float:
    """Of the group that an image is in, on average over the images."""
    return float(np.square(np.bincount(groups)).sum() / max(len(groups), 1))


def _mean_of_defined(values: np.ndarray) -> np.ndarray:
    """The mean over the last axis, without its NaNs."""
    return _ratio(np.nansum(values, -1), (~np.isnan(values)).sum(-1))


def _ratio(part: np.ndarray, total: np.ndarray) -> np.ndarray:
    return part / np.where(total > 1e-9, total, np.nan)


def net_benefit(is_positive: np.ndarray, probability: np.ndarray, risks: np.ndarray) -> np.ndarray:
    """TP / n - (FP / n) t / (1 - t), on treating those whose probability reaches each risk t (Vickers and Elkin)."""
    true, false = (
        side.sum() - np.searchsorted(np.sort(probability[side]), risks) for side in (is_positive, ~is_positive)
    )
    return (true - false * risks / (1 - risks)) / len(probability)


def selection_score(by_domain: Iterable[float | None], pooled: float | None, pool: bool) -> float | None:
    """The unweighted mean over the domains. Where no domain alone defines the score, it is the pooled one."""
    defined = [score for score in by_domain if score is not None]
    return pooled if pool or not defined else float(np.mean(defined))
