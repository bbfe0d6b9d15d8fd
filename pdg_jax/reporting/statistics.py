"""The formulas of the comparisons and the analyses. Features are rows, and everything is float64."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import stats

from pdg_jax.reporting.runs import Answered
from pdg_jax.scoring.intervals import Resampled, interval_of_mean
from pdg_jax.scoring.metrics import resamples_for


def standard_error(values: Sequence[float] | np.ndarray, domainbed: bool = False) -> float:
    """From the sample's deviation. DomainBed's is from the population's, and is 18% smaller for three seeds."""
    return float(np.std(values, ddof=0 if domainbed or len(values) < 2 else 1) / np.sqrt(len(values)))


def t_interval(values: Sequence[float] | np.ndarray) -> list[float] | None:
    if len(values) < 2:
        return None
    half = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return [float(np.mean(values) - half), float(np.mean(values) + half)]


def paired_interval(targets: Sequence[Sequence[tuple[Answered, Answered]]], metric: str) -> list[float] | None:
    """For the mean over targets, and over each one's pairs of runs, of first - second.

    All runs of a target are scored on the same resample of its groups. The spread between seeds is not included.
    """
    count, differences = resamples_for(max(len(pairs[0][0].units) for pairs in targets)), []
    for seed, pairs in enumerate(targets):
        runs = [run for pair in pairs for run in pair]
        units = pd.Index(np.unique(np.concatenate([run.units for run in runs])))
        each = [run.scores.resampled(metric, units.get_indexer(run.units), len(units), count, seed) for run in runs]
        differences.append(Resampled.mean(each[::2]).minus(Resampled.mean(each[1::2])))
    return interval_of_mean(differences)


def _cosine_distance(rows: np.ndarray, other: np.ndarray) -> np.ndarray:
    return 1 - rows @ other / (np.linalg.norm(rows, axis=-1) * np.linalg.norm(other))


def domain_distance(first: np.ndarray, second: np.ndarray) -> float:
    """The cosine distance between the means, over the mean cosine distance of each set's rows from its own mean."""
    spread = np.mean([_cosine_distance(each, each.mean(0)).mean() for each in (first, second)])
    return float(_cosine_distance(first.mean(0), second.mean(0)) / spread) if spread > 1e-12 else np.nan


def class_distance(first: np.ndarray, first_labels: np.ndarray, second: np.ndarray, second_labels: np.ndarray) -> float:
    """The mean `domain_distance` within the classes that have two images or more on both sides."""
    pairs = [(first[first_labels == each], second[second_labels == each]) for each in np.unique(first_labels)]
    distances = [domain_distance(*pair) for pair in pairs if min(map(len, pair)) > 1]
    return float(np.mean(distances)) if distances else np.nan


def frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Squared. The root's trace is the nuclear norm of the centred rows' products, also for singular covariances."""
    scaled = [(each - each.mean(0)) / np.sqrt(len(each) - 1) for each in (first, second)]
    root = np.linalg.norm(scaled[0] @ scaled[1].T, "nuc")
    return float(
        np.square(first.mean(0) - second.mean(0)).sum() + sum(np.square(each).sum() for each in scaled) - 2 * root
    )
