"""Choosing a refit by cross-validation. Each must beat the simpler one that was kept before it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pdg_jax.scoring.table import PredictionTable

NOTHING = "nothing"
# With fewer correct images of a class than this, losing half of them may be chance.
FEWEST_CORRECT = 3


class Candidate(NamedTuple):
    """How one refit did on the labelled images, out of fold."""

    step: str
    # Each image's Brier score. It is bounded, so a few confident mistakes cannot hide a gain on the rest.
    losses: np.ndarray
    groups: np.ndarray
    # In the run's metric.
    score: float | None
    lost_classes: list[int]


def keeps_ranks(step: str, table: PredictionTable) -> bool:
    """Whether the step leaves the images in the same order, by their probability of each class."""
    return step in (NOTHING, "bias", "temperature") and len(table.space) == 2


def score_steps(tables: Mapping[str, PredictionTable], metric: str) -> list[Candidate]:
    """`tables` has each step's out-of-fold predictions, from the simplest step on."""
    original, candidates = tables[NOTHING], []
    for step, table in tables.items():
        # Each fold has its own bias, which would add noise to an AUC that the step cannot change.
        score = (original if metric == "auc" and keeps_ranks(step, table) else table).block()[metric]
        losses = table.space.brier_score(table.probabilities, table.labels)
        candidates.append(Candidate(step, losses, table.groups, score, _lost_classes(original, table)))
    return candidates


def _lost_classes(original: PredictionTable, refitted: PredictionTable) -> list[int]:
    """The classes whose recall falls by more than half.

    Of two classes the positive one is exempt: the threshold detects it, so its predictions may follow its prevalence.
    """
    before, after = (np.bincount(each.labels, each.predictions == each.labels) for each in (original, refitted))
    lost = np.flatnonzero((after < before / 2) & (before >= FEWEST_CORRECT))
    return np.setdiff1d(lost, original.calibration.positive if len(original.space) == 2 else ()).tolist()


def choose_step(candidates: Sequence[Candidate]) -> tuple[str, list[dict[str, Any]]]:
    """The step to keep, and each step's entry in `site.json`.

    A step must lower the Brier score by more than one standard error. Better probabilities can come with worse
    predictions, so it must also neither lower the run's metric nor lose a class.
    """
    kept, entries = candidates[0], []
    for each in candidates:
        gain, error = mean_and_error(kept.losses - each.losses, each.groups)
        better = gain > error and not each.lost_classes and (each.score or 0) >= (kept.score or 0)
        entries.append(
            {
                "step": each.step,
                "compared_with": None if each.step == NOTHING else kept.step,
                "brier": float(each.losses.mean()),
                "brier_fall": [gain, error],
                "score": each.score,
                "lost_classes": each.lost_classes,
                "earned": better,
            }
        )
        kept = each if better else kept
    return kept.step, entries


def mean_and_error(values: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """The mean over images, and its standard error if only the groups are independent."""
    sums = np.bincount(pd.factorize(groups)[0], values - values.mean())
    return float(values.mean()), float(np.sqrt((sums**2).sum() * len(sums) / (len(sums) - 1)) / len(values))
