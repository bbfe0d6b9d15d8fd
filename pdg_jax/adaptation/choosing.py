"""Weighing the refits by cross-validation, and deciding whether a model with a changed backbone beats their mean.

Both are done again without each fold, so that the scores which are reported were not helped by the choice.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from pdg_jax.scoring.folds import out_of_fold
from pdg_jax.scoring.table import PredictionTable

NOTHING = "nothing"
# These change the features, so they cannot be averaged with the refits into one model.
PROMPT, TUNED = "prompt", "tuned"
# With fewer correct images of a class than this, losing half of them may be chance.
FEWEST_CORRECT = 3
# A refit whose Brier score, summed over the groups, is this much higher gets 1 / e of the weight.
SOFTNESS = 2.0
LEAST_WEIGHT = 0.05


class Choice(NamedTuple):
    # By step. They sum to 1.
    weights: dict[str, float]
    # Each row's logits, by the weights that the other folds gave.
    held_out: np.ndarray

    def keeps_ranks(self, table: PredictionTable) -> bool:
        return all(keeps_ranks(step, table) for step, weight in self.weights.items() if weight)

    @property
    def kept(self) -> str:
        """The step with the most weight. The simpler one wins a tie."""
        return max(self.weights, key=self.weights.__getitem__)


def choose(tables: Mapping[str, PredictionTable], folds: np.ndarray, metric: str) -> Choice:
    """`tables` are out of fold, from the simplest step on."""

    def predict(fitted: np.ndarray, held_out: np.ndarray) -> np.ndarray:
        weights = step_weights({step: table.take(fitted) for step, table in tables.items()}, metric)
        return _mean_logits(tables, weights)[held_out]

    return Choice(step_weights(tables, metric), out_of_fold(predict, folds))


def step_weights(tables: Mapping[str, PredictionTable], metric: str) -> dict[str, float]:
    """The refits are weighted by their Brier scores, which a few confident mistakes cannot dominate.

    A prompt or a tuned backbone takes all the weight if it lowers their mean's by over a standard error, and does not
    lower the run's metric. A step that loses a class gets none.
    """
    original = tables[NOTHING]
    usable = {step: table for step, table in tables.items() if not lost_classes(original, table)}
    refits = [step for step in usable if step not in (PROMPT, TUNED)]
    sums = np.array([brier_scores(tables[step]).mean() for step in refits]) * len(np.unique(original.groups))
    shares = special.softmax(-sums / SOFTNESS)
    shares[shares < LEAST_WEIGHT] = 0
    weights = dict(zip(refits, (shares / shares.sum()).tolist(), strict=True))
    best = original.with_logits(_mean_logits(tables, weights))
    for step in (step for step in (PROMPT, TUNED) if step in usable):
        gain, error = mean_and_error(brier_scores(best) - brier_scores(tables[step]), original.groups)
        if gain > error and (tables[step].block()[metric] or 0) >= (best.block()[metric] or 0):
            weights, best = {step: 1.0}, tables[step]
    return dict.fromkeys(tables, 0.0) | weights


def _mean_logits(tables: Mapping[str, PredictionTable], weights: Mapping[str, float]) -> np.ndarray:
    return np.sum([weight * tables[step].logits for step, weight in weights.items()], axis=0)


def brier_scores(table: PredictionTable) -> np.ndarray:
    return table.space.brier_score(table.probabilities, table.labels)


def keeps_ranks(step: str, table: PredictionTable) -> bool:
    """Whether the step leaves the images in the same order, by their probability of each class."""
    return step in (NOTHING, "bias", "temperature") and len(table.space) == 2


def lost_classes(original: PredictionTable, refitted: PredictionTable) -> list[int]:
    """The classes whose recall, as the most probable class, falls by more than half.

    Of two classes the positive one is exempt: the threshold detects it, so its predictions may follow its prevalence.
    """
    before, after = (
        np.bincount(each.labels, each.probabilities.argmax(1) == each.labels) for each in (original, refitted)
    )
    lost = np.flatnonzero((after < before / 2) & (before >= FEWEST_CORRECT))
    return np.setdiff1d(lost, original.calibration.positive if len(original.space) == 2 else ()).tolist()


def mean_and_error(values: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """The mean over images, and its standard error if only the groups are independent."""
    sums = np.bincount(pd.factorize(groups)[0], values - values.mean())
    return float(values.mean()), float(np.sqrt((sums**2).sum() * len(sums) / (len(sums) - 1)) / len(values))
