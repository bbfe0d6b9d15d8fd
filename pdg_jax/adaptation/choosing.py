"""Which refit a site's labels call for. Each must earn its place against the simpler one that was kept before it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from pdg_jax.adaptation.folds import mean_and_error
from pdg_jax.scoring.calibration import Calibration
from pdg_jax.scoring.metrics import Scores

NOTHING = "nothing"
# Between two classes, these leave the order of the images as it was.
KEEP_RANKS = (NOTHING, "bias", "temperature")
# To lose half of fewer images than this may be chance.
FEWEST_FOUND = 3


@dataclass(frozen=True)
class Trial:
    """The labelled images, and each step's logits for them out of fold, from the simplest step on."""

    labels: np.ndarray
    groups: np.ndarray
    logits: Mapping[str, np.ndarray]
    metric: str
    calibration: Calibration

    def keeps_ranks(self, step: str) -> bool:
        return step in KEEP_RANKS and self.logits[step].shape[1] == 2

    def losses(self, step: str) -> np.ndarray:
        """Each image's Brier score. It is bounded, so a few confident mistakes cannot hide a gain on the rest."""
        errors = special.softmax(self.logits[step], axis=1)
        errors[np.arange(len(self.labels)), self.labels] -= 1
        return (errors**2).sum(1)

    def lost_classes(self, step: str) -> np.ndarray:
        """Those of which the step finds under half the images that the model found as it came.

        Of two classes, the positive one is found by its threshold, so its predictions may follow its prevalence.
        """
        before, after = (np.bincount(self.labels, self._answers(each) == self.labels) for each in (NOTHING, step))
        lost = np.flatnonzero((after < before / 2) & (before >= FEWEST_FOUND))
        return np.setdiff1d(lost, self.calibration.positive) if self.logits[step].shape[1] == 2 else lost

    def _answers(self, step: str) -> np.ndarray:
        return self.calibration.predictions(special.softmax(self.logits[step], axis=1))

    def score(self, step: str) -> float | None:
        """In the run's metric. Each fold has a bias of its own, which would blur an AUC that the step cannot change."""
        unchanged = self.metric == "auc" and self.keeps_ranks(step)
        probabilities = special.softmax(self.logits[NOTHING if unchanged else step], axis=1)
        predictions = self.calibration.predictions(probabilities)
        return Scores(self.labels, probabilities, predictions=predictions).block()[self.metric]


def choose_step(trial: Trial) -> tuple[str, list[dict[str, Any]]]:
    """The step to keep, and an account of each.

    A step must lower the Brier score by more than the standard error of that fall. Better probabilities can come
    with worse answers, so it must not lower the run's metric either, nor gain by giving up a class.
    """
    kept, account = NOTHING, []
    for step in trial.logits:
        fall, error = mean_and_error(trial.losses(kept) - trial.losses(step), trial.groups)
        lost = trial.lost_classes(step).tolist()
        earned = fall > error and not lost and (trial.score(step) or 0) >= (trial.score(kept) or 0)
        account.append(
            {
                "step": step,
                "compared_with": None if step == NOTHING else kept,
                "brier": float(trial.losses(step).mean()),
                "brier_fall": [fall, error],
                "score": trial.score(step),
                "lost_classes": lost,
                "earned": earned,
            }
        )
        kept = step if earned else kept
    return kept, account
