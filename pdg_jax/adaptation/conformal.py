"""Thresholds with a guarantee, by split conformal prediction.

Of n scores of one class, the k-th lowest is reached by a share of that class's later images whose distribution is
Beta(n + 1 - k, k). Its mean is at least `share` if k = floor((n + 1)(1 - share)).
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import stats

# So that 10 * (1 - 0.9), which is just under 1 in floating point, counts as 1.
ROUNDING = 1e-9


@dataclass(frozen=True)
class Guarantee:
    # How many scores there were, and how many the share needs.
    groups: int
    needed: int
    # The rest is None if there were too few.
    threshold: float | None = None
    # The share that reaches the threshold: its mean over samples of labels, and the range for 95% of those.
    expected: float | None = None
    interval: tuple[float, float] | None = None


def guarantee(scores: np.ndarray, groups: np.ndarray, share: float) -> Guarantee:
    """From the first score of each group, so the rows must be in an order that the scores had no part in."""
    ranked = np.sort(scores[np.unique(groups, return_index=True)[1]])
    count, needed = len(ranked), math.ceil(1 / (1 - share) - ROUNDING) - 1
    rank = min(math.floor((count + 1) * (1 - share) + ROUNDING), count)
    if not rank:
        return Guarantee(count, needed)
    low, high = stats.beta.interval(0.95, count + 1 - rank, rank)
    return Guarantee(count, needed, float(ranked[rank - 1]), 1 - rank / (count + 1), (float(low), float(high)))


def class_guarantees(
    probabilities: np.ndarray, labels: np.ndarray, groups: np.ndarray, coverage: float
) -> list[Guarantee]:
    """For prediction sets: each class's own threshold on its own probability. They survive a change of prevalence."""
    members = (labels == label for label in range(probabilities.shape[1]))
    return [guarantee(probabilities[rows, label], groups[rows], coverage) for label, rows in enumerate(members)]
