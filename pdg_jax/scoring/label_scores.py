"""Scores where an image has several labels: each label's, over its known cells, and their means."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from pdg_jax.labels import UNKNOWN
from pdg_jax.scoring.bootstrap import Resampled, interval_of_score, resamples_for
from pdg_jax.scoring.metrics import FEWEST_ON_A_SIDE, WITHOUT_INTERVAL, Decision, Scores

MEANS = ("auc", "balanced_accuracy", "macro_f1", "sensitivity", "specificity", "ppv", "npv", "calibration_error")
# These are defined however rare a label is.
OF_ALL_LABELS = ("accuracy", "majority_rate")


class LabelScores:
    """Has the methods of `Scores`. A label that is too rare to score gets None and a reason, and is in no mean."""

    def __init__(
        self,
        names: Sequence[str],
        labels: np.ndarray,
        probabilities: np.ndarray,
        predictions: np.ndarray,
        groups: np.ndarray,
    ) -> None:
        self.count, self.known = len(labels), dict(zip(names, labels.T != UNKNOWN, strict=True))
        self.scores: dict[str, Scores] = {}
        self.reasons: dict[str, str] = {}
        numbers = pd.factorize(groups)[0]
        for index, (name, known) in enumerate(self.known.items()):
            truth, chances, called = (each[known, index] for each in (labels, probabilities, predictions))
            if known.any():
                decision = Decision((1,), chances, 0.5, called.astype(bool))
                self.scores[name] = Scores(truth, np.column_stack([1 - chances, chances]), decision, called, False)
            absent, present = (len(np.unique(numbers[known][truth == side])) for side in (0, 1))
            if min(absent, present) < FEWEST_ON_A_SIDE:
                found = f"It is present in {present:,} group(s) and absent in {absent:,}"
                self.reasons[name] = f"{found}, and scores need {FEWEST_ON_A_SIDE} of each."

    def _averaged(self, metric: str) -> list[str]:
        """The labels in this score's mean."""
        return [name for name in self.scores if metric in OF_ALL_LABELS or name not in self.reasons]

    def block(self) -> dict[str, Any]:
        blocks = {name: self.scores[name].block() if name in self.scores else {"n": 0} for name in self.known}
        means = {}
        for metric in (*OF_ALL_LABELS, *MEANS):
            values = [value for name in self._averaged(metric) if (value := blocks[name][metric]) is not None]
            means[metric] = float(np.mean(values)) if values else None
        for name, reason in self.reasons.items():
            blocks[name] |= dict.fromkeys(MEANS) | {"reason": reason}
        return {"n": self.count, **means, "kappa": None, "labels": blocks}

    def intervals(self, groups: np.ndarray) -> dict[str, Any]:
        """The means' intervals, and each label's under `labels`."""
        total, count = groups.max() + 1, resamples_for(len(groups))
        found = {
            name: each.all_resampled(groups[self.known[name]], total, count, 0) for name, each in self.scores.items()
        }
        intervals: dict[str, Any] = {}
        for metric in (*OF_ALL_LABELS, *MEANS):
            parts = [] if metric in WITHOUT_INTERVAL else [found[name][metric] for name in self._averaged(metric)]
            parts = [each for each in parts if not np.isnan(each.estimate)]
            intervals[metric] = interval_of_score(metric, [_mean(parts)]) if parts and total > 1 else None
        own = {
            name: self.scores[name].intervals(groups[self.known[name]], found[name]) for name in self._averaged("auc")
        }
        return intervals | {"labels": own}

    def resampled(self, metric: str, groups: np.ndarray, total: int, count: int, seed: int) -> Resampled:
        names = self._averaged(metric) or list(self.scores)
        return _mean(
            [self.scores[name].resampled(metric, groups[self.known[name]], total, count, seed) for name in names]
        )


def _mean(labels: Sequence[Resampled]) -> Resampled:
    """As in `interval_of_mean`, a group is added only to the label where it matters most."""
    mean = Resampled.mean(labels)
    lowered = min((each.low - each.plain for each in labels), key=np.mean)
    raised = max((each.high - each.plain for each in labels), key=np.mean)
    return mean._replace(low=mean.plain + lowered / len(labels), high=mean.plain + raised / len(labels))
