"""Choosing the operating point: the threshold, and whether it decides for images or for groups."""

from dataclasses import replace

import numpy as np

from pdg_jax.errors import require
from pdg_jax.scoring.calibration import SENSITIVITIES, Calibration, fit_threshold, thresholds_for
from pdg_jax.scoring.metrics import FEWEST_ON_A_SIDE
from pdg_jax.scoring.results import can_pool
from pdg_jax.scoring.table import MultiLabelTable, PredictionTable

# Larger groups whose images differ in label are slides or the like, on which each image is a case of its own.
MOST_IMAGES_OF_A_PATIENT = 8


def decides_by_group(table: PredictionTable, rule: str, rule_was_given: bool) -> bool:
    """Whether these labelled images' groups are the cases to decide for, and are enough to fit a threshold on."""
    if not (table.findings() and can_pool(table, rule)):
        return False
    groups = table.pooled(rule)
    like_patients = rule == "worst" and groups.rows["images"].median() <= MOST_IMAGES_OF_A_PATIENT
    sides = [min(each.is_positive.sum(), (~each.is_positive).sum()) for each in groups.findings().values()]
    are_cases = rule_was_given or like_patients or not groups.rows["mixed"].any()
    return bool(are_cases and len(groups) < len(table) and max(sides) >= FEWEST_ON_A_SIDE)


def with_threshold(
    table: PredictionTable, sensitivity: float, rule: str | None, weights: np.ndarray | None = None
) -> Calibration:
    """The table's calibration, with the threshold fitted on its rows or, with a `rule`, on its groups.

    `weights` are shaped like the labels. A group has its first image's.
    """
    weights = np.ones(table.labels.shape) if weights is None else weights
    calibration = replace(table.calibration, by_group=rule is not None)
    if not isinstance(table, MultiLabelTable):
        threshold, points = _fitted(table, sensitivity, rule, weights) if calibration.positive else (None, None)
        return replace(calibration, threshold=threshold, operating_points=points)
    fits = [_fitted(table.one_label(at), sensitivity, rule, each) for at, each in enumerate(weights.T)]
    # A label that validation lacks is called where it is more probable than not.
    thresholds = np.array([0.5 if each is None else each for each, _ in fits])
    every = np.array([np.full(len(SENSITIVITIES), 0.5) if each is None else each for _, each in fits])
    return replace(calibration, threshold=thresholds, operating_points=every)


def _fitted(
    table: PredictionTable, sensitivity: float, rule: str | None, weights: np.ndarray
) -> tuple[float | None, np.ndarray | None]:
    """The threshold, and those for `SENSITIVITIES`. Images that cannot be judged are referred at any threshold."""
    table = replace(table, rows=table.rows.assign(weight=weights)).take(table.known & table.answers.judged)
    table = table.pooled(rule) if rule and len(table) else table
    scores, is_positive, weights = table.positive_probability, table.is_positive, table.rows["weight"].to_numpy()
    threshold = fit_threshold(scores, is_positive, sensitivity, weights)
    return threshold, None if threshold is None else thresholds_for(scores, is_positive, SENSITIVITIES, weights)


def at_operating_point(
    calibration: Calibration, sensitivity: float | None, threshold: float | None, labels: int = 0
) -> Calibration:
    """For `--sensitivity` or `--threshold`. `labels` is their number, if an image may have several."""
    if sensitivity is None and threshold is None:
        return calibration
    require(sensitivity is None or threshold is None, "Give --sensitivity or --threshold, not both.")
    require(
        labels or calibration.positive,
        "This model has no positive class, so it has no threshold to move. Train or adapt it with data.positive.",
    )
    if threshold is not None:
        require(0 <= threshold <= 1, f"--threshold takes a probability from 0 to 1, not {threshold}.")
        return replace(calibration, threshold=np.full(labels, threshold) if labels else threshold, by_threshold=True)
    assert sensitivity is not None
    require(0 < sensitivity <= 1, f"--sensitivity takes a fraction above 0, as in 0.9, not {sensitivity}.")
    points = calibration.operating_points
    require(
        points is not None,
        "This model keeps no validation scores, from which --sensitivity could find a threshold. Give --threshold, or "
        "give adapt --sensitivity some labelled images.",
    )
    found = np.asarray(points)[..., np.searchsorted(SENSITIVITIES, sensitivity - 1e-9)]
    return replace(calibration, threshold=found if labels else float(found), by_threshold=True)
