"""95% intervals that also hold for ten positives, and for a perfect score.

They come from the Bayesian bootstrap, which gives each group a random weight. No bootstrap can draw a mistake that the
sample happens to lack. So the lower bound counts one more group, which is misclassified, and the upper bound one
that is classified correctly. For a share of independent images, that is exactly Clopper and Pearson's interval.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

# Resamples are drawn and scored in batches of about this many weights.
WEIGHTS_AT_ONCE = 50_000


def resamples_for(images: int) -> int:
    """How many a bootstrap draws. Large sets get fewer, to bound the time."""
    return 1000 if images <= 10_000 else 200


def draw_weights(groups: np.ndarray, total: int, count: int, seed: int) -> Iterator[np.ndarray]:
    """`count` resamples of `total` groups, in batches of (resamples, 1 + images). The added group comes first."""
    rng, size, columns = np.random.default_rng(seed), max(WEIGHTS_AT_ONCE // len(groups), 1), np.r_[0, 1 + groups]
    for start in range(0, count, size):
        yield np.asarray(rng.standard_exponential((min(size, count - start), 1 + total)))[:, columns]


class Resampled(NamedTuple):
    """A score, and its value in each resample: with a wrong group added, with none, and with a right one."""

    estimate: float
    low: np.ndarray
    plain: np.ndarray
    high: np.ndarray
    groups: int

    def minus(self, other: "Resampled") -> "Resampled":
        """For two models on the same resamples. The added group is one that only one of them gets right."""
        differences = (self.low - other.high, self.plain - other.plain, self.high - other.low)
        return Resampled(self.estimate - other.estimate, *differences, self.groups)

    @classmethod
    def mean(cls, models: Sequence["Resampled"]) -> "Resampled":
        """For several models on the same resamples."""
        estimate, low, plain, high, groups = (np.mean(each, axis=0) for each in zip(*models, strict=True))
        return cls(float(estimate), low, plain, high, int(groups))


def interval_of_mean(sets: Sequence[Resampled]) -> list[float] | None:
    """For the mean over separate sets of images. The group is added to the set where it matters most."""
    estimate, plain = np.mean([each.estimate for each in sets]), np.mean([each.plain for each in sets], axis=0)
    lowered = min((each.low - each.plain for each in sets), key=np.mean)
    raised = max((each.high - each.plain for each in sets), key=np.mean)
    plain = estimate + (plain - estimate) * widening(np.array([each.groups for each in sets]))
    if np.isnan(plain).any():
        return None
    # Of all the rules for a quantile, Weibull's is the one that leaves 2.5% outside however few the resamples are.
    low = np.quantile(plain + lowered / len(sets), 0.025, method="weibull")
    high = np.quantile(plain + raised / len(sets), 0.975, method="weibull")
    return [float(min(low, estimate)), float(max(high, estimate))]


def interval_of_score(metric: str, sets: Sequence[Resampled]) -> list[float] | None:
    """`interval_of_mean`, within the values that the score can take."""
    interval = interval_of_mean(sets)
    return interval and np.clip(interval, -1 if metric == "kappa" else 0, 1).tolist()


def widening(groups: np.ndarray) -> float:
    """For a mean over classes or sites with these numbers of groups: its true deviation over the bootstrap's.

    Among n groups the bootstrap finds (n - 1) / (n + 1) of the variance. The added group makes up for that in one or
    two parts, but not in many.
    """
    found = ((groups - 1) / (groups + 1) / groups).sum()
    return float(np.sqrt((1 / groups).sum() / found)) if len(groups) > 2 and found else 1.0


def clopper_pearson(share: float, count: float) -> list[float]:
    hits, misses = share * count, (1 - share) * count
    low = special.betaincinv(hits, misses + 1, 0.025) if hits > 0 else 0
    high = special.betaincinv(hits + 1, misses, 0.975) if misses > 0 else 1
    return [float(low), float(high)]
