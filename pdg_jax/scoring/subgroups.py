"""Scores within subgroups, and each one's gap to the other images.

A bootstrap for every subgroup and label would take minutes. So a score's variance comes from each group's influence on
it, as in DeLong's method, and its interval is Clopper and Pearson's for the number of cases that has that variance. A
gap's interval is recovered from those of its two scores (Zou and Donner, 2008), with their correlation.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pdg_jax.errors import require
from pdg_jax.scoring.bootstrap import clopper_pearson
from pdg_jax.scoring.metrics import FEWEST_ON_A_SIDE
from pdg_jax.scoring.table import PredictionTable

FEWEST_GROUPS, MOST_SUBGROUPS, MOST_CLASSES = 10, 100, 50
# At chance, a ROC-AUC has the variance of a share of this many times its rarer side's cases.
AUC_CASES = 3


class Estimate(NamedTuple):
    value: float
    # For each group of the whole table. Their sum of squares is the variance.
    influence: np.ndarray
    # The most cases that it may count as, since a small sample can show too little variance.
    cases: float

    @classmethod
    def mean(cls, parts: Sequence["Estimate"]) -> "Estimate":
        cases = len(parts) ** 2 / sum(1 / each.cases for each in parts)
        return cls(
            float(np.mean([each.value for each in parts])), np.mean([each.influence for each in parts], 0), cases
        )

    def interval(self) -> list[float]:
        variance = self.influence @ self.influence
        cases = min(self.value * (1 - self.value) / variance, self.cases) if variance > 1e-18 else self.cases
        return clopper_pearson(self.value, cases)

    def interval_of_gap(self, other: "Estimate") -> list[float]:
        sizes = np.linalg.norm(self.influence) * np.linalg.norm(other.influence)
        correlation = self.influence @ other.influence / sizes if sizes > 1e-18 else 0
        (below, above), (other_below, other_above) = (np.abs(np.subtract(x.interval(), x.value)) for x in (self, other))
        down, up = (
            np.sqrt(max(a * a + b * b - 2 * correlation * a * b, 0))
            for a, b in ((below, other_above), (above, other_below))
        )
        return [float(self.value - other.value - down), float(self.value - other.value + up)]


# From a mask of rows. None if they are too few.
Estimator = Callable[[np.ndarray], Estimate | None]


def _count(groups: np.ndarray) -> int:
    return int(np.count_nonzero(np.bincount(groups)))


def _share(members: np.ndarray, hits: np.ndarray, groups: np.ndarray) -> Estimator:
    def estimate(rows: np.ndarray) -> Estimate | None:
        own, hit = groups[rows & members], hits[rows & members]
        if (count := _count(own)) < FEWEST_ON_A_SIDE:
            return None
        influence = np.bincount(own, hit - hit.mean(), groups.max() + 1) / len(own) * np.sqrt(count / (count - 1))
        return Estimate(float(hit.mean()), influence, count)

    return estimate


def _auc(known: np.ndarray, is_positive: np.ndarray, scores: np.ndarray, groups: np.ndarray) -> Estimator:
    levels = np.unique(scores, return_inverse=True)[1]

    def estimate(rows: np.ndarray) -> Estimate | None:
        sides = [rows & known & side for side in (is_positive, ~is_positive)]
        counts = [_count(groups[side]) for side in sides]
        if min(counts) < FEWEST_ON_A_SIDE:
            return None
        positives, negatives = (np.bincount(levels[side], minlength=levels.max() + 1) / side.sum() for side in sides)
        # For each image, the share of the other side that it is ranked rightly against. A tie counts a half.
        right = (
            (negatives.cumsum() - negatives / 2)[levels[sides[0]]],
            (1 - positives.cumsum() + positives / 2)[levels[sides[1]]],
        )
        value = float(np.clip(right[0].mean(), 0, 1))
        influence = sum(
            np.bincount(groups[side], each - value, groups.max() + 1) / len(each) * np.sqrt(count / (count - 1))
            for side, each, count in zip(sides, right, counts, strict=True)
        )
        return Estimate(value, np.asarray(influence), AUC_CASES * min(counts))

    return estimate


def _estimators(table: PredictionTable, groups: np.ndarray) -> Iterator[tuple[str, str, Estimator]]:
    """Each score's name, the label or class that a part of it is for, and that part. A score is its parts' mean."""
    space, called = table.space, table.calibration.called(table.answers)
    hits, known = (
        (each.T for each in space.indicators(table.labels))
        if len(space) <= MOST_CLASSES or space.multilabel
        else ((), ())
    )
    for name, truth, rows, scores in zip(space.names, hits, known, table.probabilities.T, strict=False):
        if space.multilabel or len(space) > 2 or name == space.names[1]:
            yield "auc", name, _auc(rows, truth, scores, groups)
    if space.multilabel:
        for name, truth, rows, flags in zip(space.names, hits, known, np.asarray(called).T, strict=True):
            yield "sensitivity", name, _share(truth, flags, groups)
            yield "specificity", name, _share(rows & ~truth, ~flags, groups)
        return
    if table.calibration.positive and len(space) > 2:
        yield "positive_auc", "", _auc(table.known, table.is_positive, table.positive_probability, groups)
    if called is not None:
        yield "sensitivity", "", _share(table.is_positive, called, groups)
        yield "specificity", "", _share(~table.is_positive, ~called, groups)
    yield "accuracy", "", _share(table.known, table.predictions == table.labels, groups)


def subgroup_scores(table: PredictionTable, column: str, values: pd.Categorical) -> dict[str, dict[str, Any]]:
    """A block for each of the rows' `values`. What has too few cases is None, with a `reason`."""
    groups, values = pd.factorize(table.groups)[0], values.remove_unused_categories()
    require(
        len(values.categories) <= MOST_SUBGROUPS,
        f"The column {column!r} has {len(values.categories):,} values, and scores are given by at most "
        f"{MOST_SUBGROUPS}. Merge some, or name another column.",
    )
    estimators = list(_estimators(table, groups))
    return {
        str(name): _block(estimators, np.asarray(values.codes == at), groups, table.space.multilabel)
        for at, name in enumerate(values.categories)
    }


def _block(
    estimators: list[tuple[str, str, Estimator]], rows: np.ndarray, groups: np.ndarray, by_label: bool
) -> dict[str, Any]:
    count, others = _count(groups[rows]), _count(groups[~rows])
    metrics = list(dict.fromkeys(metric for metric, _, _ in estimators))
    block: dict[str, Any] = {"n": int(rows.sum()), "groups": count, **dict.fromkeys(metrics)}
    block |= {name: dict.fromkeys(metrics) for name in ("intervals", "gaps", "gap_intervals")}
    if count < FEWEST_GROUPS:
        return block | {"reason": f"It has {count} group(s), and scores need {FEWEST_GROUPS}."}
    lacking, labels = False, dict[str, dict[str, float | None]]()
    for metric in metrics:
        parts = {
            name: (each(rows), each(~rows) if others >= FEWEST_GROUPS else None)
            for of, name, each in estimators
            if of == metric
        }
        for name, (own, _) in parts.items():
            labels.setdefault(name, {})[metric] = own and own.value
        found = [own for own, _ in parts.values() if own]
        lacking |= len(found) < len(parts)
        if found:
            block[metric], block["intervals"][metric] = Estimate.mean(found).value, Estimate.mean(found).interval()
        # A gap is over the labels that both sides can score.
        if pairs := [(own, rest) for own, rest in parts.values() if own and rest]:
            here, there = (Estimate.mean(side) for side in zip(*pairs, strict=True))
            block["gaps"][metric], block["gap_intervals"][metric] = (
                here.value - there.value,
                here.interval_of_gap(there),
            )
    reason = (
        f"A class or label that under {FEWEST_ON_A_SIDE} of its groups have, or lack, has no score and is in no mean."
    )
    return block | ({"labels": labels} if by_label else {}) | ({"reason": reason} if lacking else {})
