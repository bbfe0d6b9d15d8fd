"""Stratified cross-validation that never splits a group."""

from collections.abc import Callable

import numpy as np
import pandas as pd

FOLDS = 5


def draw_folds(strata: np.ndarray, groups: np.ndarray, count: int = FOLDS, seed: int | None = None) -> np.ndarray:
    """Each image's fold. Groups go to the folds in turn, one stratum after another, so each fold has its share.

    A group is in the stratum of its first image. Without a `seed`, the groups must be numbered in a random order.
    """
    _, first_rows, numbers = np.unique(groups, return_index=True, return_inverse=True)
    shuffle = () if seed is None else (np.random.default_rng(seed).random(len(first_rows)),)
    return (np.argsort(np.lexsort((*shuffle, strata[first_rows]))) % count)[numbers]


def rarest_class_strata(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Strata that count each group under the rarest class that it has, so that every fold gets some of that class."""
    rank = np.bincount(labels).argsort(kind="stable").argsort()
    return pd.Series(rank[labels]).groupby(groups).transform("min").to_numpy()


def out_of_fold(predict: Callable[[np.ndarray, np.ndarray], np.ndarray], folds: np.ndarray) -> np.ndarray:
    """`predict(fitted, held_out)` takes two sets of positions, and returns a row for each of the second."""
    parts = [predict(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)) for fold in np.unique(folds)]
    return np.concatenate(parts)[np.argsort(np.argsort(folds, kind="stable"))]
