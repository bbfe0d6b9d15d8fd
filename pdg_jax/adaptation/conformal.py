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
# How far a threshold may lie below the score that sets it: a share of the log odds' deviation, with a minimum.
MARGIN, LEAST_MARGIN = 0.01, 1e-4


@dataclass(frozen=True)
class Guarantee:
    # How many groups there were, and how many the guarantee needs.
    groups: int
    needed: int
    # The rest is None if there were too few.
    threshold: float | None = None
    # The share that reaches the threshold: its mean over samples of labels, and the range for 95% of those.
    expected: float | None = None
    interval: tuple[float, float] | None = None


def guarantee(scores: np.ndarray, groups: np.ndarray, share: float) -> Guarantee:
    """From the first score of each group, so the order of the rows must not depend on the scores."""
    ranked = np.sort(scores[np.unique(groups, return_index=True)[1]])
    count, needed = len(ranked), math.ceil(1 / (1 - share) - ROUNDING) - 1
    rank = min(math.floor((count + 1) * (1 - share) + ROUNDING), count)
    if not rank:
        return Guarantee(count, needed)
    low, high = stats.beta.interval(0.95, count + 1 - rank, rank)
    return Guarantee(count, needed, float(ranked[rank - 1]), 1 - rank / (count + 1), (float(low), float(high)))


def safe_guarantee(
    held_out: np.ndarray, final: np.ndarray, members: np.ndarray, groups: np.ndarray, share: float
) -> Guarantee:
    """For the images that `members` marks. The threshold is only ever lowered, which cannot weaken the guarantee.

    It holds both for the `held_out` scores, which are out of fold, and for the `final` model's.
    """
    found, own = (guarantee(each[members], groups[members], share) for each in (held_out, final))
    if found.threshold is None or own.threshold is None:
        return found
    return replace(found, threshold=_between_scores(min(found.threshold, own.threshold), np.append(held_out, final)))


def _between_scores(level: float, scores: np.ndarray) -> float:
    """The middle of the widest gap just below `level`, so that rounding moves no image across it."""
    odds, top = (special.logit(np.clip(each, 1e-300, 1 - 1e-12)) for each in (scores, level))
    bottom = top - max(MARGIN * odds.std(), LEAST_MARGIN)
    edges = np.unique([bottom, *odds[(odds > bottom) & (odds < top)], top])
    widest = np.diff(edges).argmax()
    return min(float(special.expit(edges[widest : widest + 2].mean())), level)
