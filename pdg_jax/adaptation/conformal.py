"""Thresholds with a guarantee, by split conformal prediction.

Of n scores of one class, the k-th lowest is reached by a share of that class's later images whose distribution is
Beta(n + 1 - k, k). Its mean is at least `share` if k = floor((n + 1)(1 - share)).
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import special, stats

# So that 10 * (1 - 0.9), which is just under 1 in floating point, counts as 1.
ROUNDING = 1e-9
# How far a threshold may lie below the score that sets it: as a share of the log odds' deviation, and at the least.
ROOM, LEAST_ROOM = 0.01, 1e-4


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


def placed_guarantee(
    unseen: np.ndarray, served: np.ndarray, members: np.ndarray, groups: np.ndarray, share: float
) -> Guarantee:
    """For the images that `members` marks. The threshold is only ever lowered, which cannot weaken the guarantee.

    Args:
        unseen: Every labelled image's score, from a refit that did not see it.
        served: The same from the final model. It catches at least as many of the members.
        members: Whether each image is of the class.
        groups: Each image's group.
        share: The share of the class to catch.
    """
    found, own = (guarantee(each[members], groups[members], share) for each in (unseen, served))
    if found.threshold is None or own.threshold is None:
        return found
    return replace(found, threshold=between_scores(min(found.threshold, own.threshold), np.append(unseen, served)))


def between_scores(level: float, scores: np.ndarray) -> float:
    """The middle of the widest gap just below `level`, so that rounding moves no image across it."""
    odds, top = (special.logit(np.clip(each, 1e-300, 1 - 1e-12)) for each in (scores, level))
    bottom = top - max(ROOM * odds.std(), LEAST_ROOM)
    edges = np.unique([bottom, *odds[(odds > bottom) & (odds < top)], top])
    widest = np.diff(edges).argmax()
    return min(float(special.expit(edges[widest : widest + 2].mean())), level)
