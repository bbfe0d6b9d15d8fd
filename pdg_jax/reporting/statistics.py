"""The formulas of the comparisons and the analyses. Features are rows, and everything is float64."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import stats

from pdg_jax.evaluation.metrics import resamples_for
from pdg_jax.reporting.runs import Answered


def standard_error(values: Sequence[float] | np.ndarray) -> float:
    """DomainBed's, from the population's deviation. For three seeds it is 18% below the usual one."""
    return float(np.std(values) / np.sqrt(len(values)))


def t_interval(values: Sequence[float] | np.ndarray) -> list[float] | None:
    if len(values) < 2:
        return None
    half = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return [float(np.mean(values) - half), float(np.mean(values) + half)]


def paired_interval(targets: Sequence[Sequence[tuple[Answered, Answered]]], metric: str) -> list[float] | None:
    """For the mean over targets, and over each one's pairs of runs, of first - second.

    All runs of a target are scored on the same resample of its groups. The spread between seeds is not included.
    """
    rng, means = np.random.default_rng(0), []
    count = resamples_for(max(len(pairs[0][0].units) for pairs in targets))
    for pairs in targets:
        runs = [run for pair in pairs for run in pair]
        units = pd.Index(np.unique(np.concatenate([run.units for run in runs])))
        draws = rng.multinomial(len(units), np.full(len(units), 1 / len(units)), count)
        scores = np.array([run.scores.resampled(metric, draws, units.get_indexer(run.units)) for run in runs])
        means.append((scores[::2] - scores[1::2]).mean(0))
    differences = np.mean(means, axis=0)
    return np.nanpercentile(differences, (2.5, 97.5)).tolist() if np.isnan(differences).mean() < 0.5 else None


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
