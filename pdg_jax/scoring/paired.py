"""Comparing models on the same resamples of the same groups."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from pdg_jax.scoring.bootstrap import Resampled, interval_of_mean, resamples_for
from pdg_jax.scoring.table import PredictionTable


def resample_together(tables: Sequence[PredictionTable], metric: str, count: int, seed: int) -> list[Resampled]:
    """Each table's score in `count` resamples. A group has the same weights in all, whatever the order of the rows."""
    groups = pd.Index(np.unique(np.concatenate([each.groups for each in tables])))
    return [
        each.scores().resampled(metric, groups.get_indexer(each.groups), len(groups), count, seed) for each in tables
    ]


def paired_interval(
    targets: Sequence[Sequence[tuple[PredictionTable, PredictionTable]]], metric: str
) -> list[float] | None:
    """For the mean of first - second over each target's pairs, and over targets. It omits the spread between seeds."""
    count, differences = resamples_for(max(len(pairs[0][0]) for pairs in targets)), []
    for seed, pairs in enumerate(targets):
        scores = resample_together([table for pair in pairs for table in pair], metric, count, seed)
        differences.append(Resampled.mean(scores[::2]).minus(Resampled.mean(scores[1::2])))
    return interval_of_mean(differences)
