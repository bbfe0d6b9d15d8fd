"""Choosing a refit by cross-validation. Each must beat the simpler one that was kept before it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pdg_jax.scoring.table import PredictionTable

NOTHING = "nothing"
# With fewer correct images of a class than this, losing half of them may be chance.
FEWEST_CORRECT = 3


def keeps_ranks(step: str, table: PredictionTable) -> bool:
    """Whether the step leaves the images in the same order, by their probability of each class."""
    return step in (NOTHING, "bias", "temperature") and len(table.space) == 2


def choose_step(tables: Mapping[str, PredictionTable], metric: str) -> tuple[str, list[dict[str, Any]]]:
    """The step to keep, and each step's entry in `site.json`. `tables` are out of fold, from the simplest step on.

    A step must lower the Brier score by more than one standard error. That score is bounded, so a few confident
    mistakes cannot hide a gain on the rest. Better probabilities can come with worse predictions, so a step must also
    neither lower the run's metric nor lose a class.
    """
    original, kept, entries = tables[NOTHING], NOTHING, dict[str, dict[str, Any]]()
    losses = {step: table.space.brier_score(table.probabilities, table.labels) for step, table in tables.items()}
    for step, table in tables.items():
        gain, error = mean_and_error(losses[kept] - losses[step], table.groups)
        entry = entries[step] = {
            "step": step,
            "compared_with": None if step == NOTHING else kept,
            "brier": float(losses[step].mean()),
            "brier_fall": [gain, error],
            # Each fold has its own bias, which would add noise to an AUC that the step cannot change.
            "score": (original if metric == "auc" and keeps_ranks(step, table) else table).block()[metric],
            "lost_classes": _lost_classes(original, table),
        }
        no_worse = not entry["lost_classes"] and (entry["score"] or 0) >= (entries[kept]["score"] or 0)
        entry["earned"] = gain > error and no_worse
        kept = step if entry["earned"] else kept
    return kept, list(entries.values())


def _lost_classes(original: PredictionTable, refitted: PredictionTable) -> list[int]:
    """The classes whose recall falls by more than half.

    Of two classes the positive one is exempt: the threshold detects it, so its predictions may follow its prevalence.
    """
    before, after = (np.bincount(each.labels, each.predictions == each.labels) for each in (original, refitted))
    lost = np.flatnonzero((after < before / 2) & (before >= FEWEST_CORRECT))
    return np.setdiff1d(lost, original.calibration.positive if len(original.space) == 2 else ()).tolist()


def mean_and_error(values: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """The mean over images, and its standard error if only the groups are independent."""
    sums = np.bincount(pd.factorize(groups)[0], values - values.mean())
    return float(values.mean()), float(np.sqrt((sums**2).sum() * len(sums) / (len(sums) - 1)) / len(values))
