"""Cross-validation that keeps each group on one side."""

from collections.abc import Callable

import numpy as np
import pandas as pd


def draw_folds(labels: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """Each image's fold. The groups, which are numbered in a random order, are dealt out class by class."""
    rarity = np.bincount(labels)[labels]
    by_rarest_class = pd.DataFrame({"rarity": rarity, "label": labels, "group": groups})
    dealt = by_rarest_class.sort_values(["rarity", "label", "group"])["group"].unique()
    return pd.Index(dealt).get_indexer(groups) % count


def out_of_fold(answer: Callable[[np.ndarray, np.ndarray], np.ndarray], folds: np.ndarray) -> np.ndarray:
    """`answer(fitted, held_out)` takes two sets of positions, and gives a row for each of the second."""
    parts = [answer(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)) for fold in np.unique(folds)]
    return np.concatenate(parts)[np.argsort(np.argsort(folds, kind="stable"))]
