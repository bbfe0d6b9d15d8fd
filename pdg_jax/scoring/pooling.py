"""The arithmetic of pooling the images of a patient, or of another group, into one prediction and one label."""

import numpy as np
import pandas as pd

from pdg_jax.labels import UNKNOWN, LabelSpace


def group_numbers(rows: pd.DataFrame) -> np.ndarray:
    """Numbers the groups from 0, in order of appearance. A row with no group is a group of its own."""
    named = pd.factorize(rows["group"])[0]
    return pd.factorize(np.where(rows["group"] == "", -1 - np.arange(len(named)), named))[0]


def severities(space: LabelSpace, positive: tuple[int, ...]) -> np.ndarray:
    """How severe each class is: its rank among grades, or else 1 for a positive class and 0 for the others."""
    ranks = np.arange(len(space))
    if positive and not (space.ordered and len(space) > 2):
        return np.isin(ranks, positive).astype(int)
    return ranks if space.has_kappa else np.zeros_like(ranks)


def pooled_labels(labels: np.ndarray, groups: np.ndarray, severity: np.ndarray, rule: str) -> np.ndarray:
    """Each group's commonest known label for "mean", and its most severe for "worst". The other rule breaks ties."""
    counts = pd.Series(labels).groupby([groups, labels]).transform("size").to_numpy()
    keys = (counts, severity[labels]) if rule == "mean" else (severity[labels], counts)
    return labels[argmax_by_group(groups, labels != UNKNOWN, *keys, labels)]


def argmax_by_group(groups: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """Each group's row with the highest first key. Later keys break ties. Groups are numbered from 0."""
    order = np.lexsort((*reversed(keys), groups))
    return order[np.cumsum(np.bincount(groups)) - 1]
