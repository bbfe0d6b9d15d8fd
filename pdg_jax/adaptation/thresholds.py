"""A site's threshold and prediction sets, from predictions that were held out."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from pdg_jax.adaptation.conformal import safe_guarantee
from pdg_jax.scoring.calibration import fit_threshold
from pdg_jax.scoring.table import PredictionTable


def site_threshold(
    held_out: PredictionTable, final: PredictionTable, sensitivity: float | None, rule: str | None
) -> dict[str, Any] | None:
    """Its entry in `site.json`. With a `rule` it is for groups. `final` has the final model's own predictions."""
    if not held_out.calibration.positive:
        return None
    if rule:
        held_out, final = (replace(each, faults=None).pooled(rule) for each in (held_out, final))
    scores, is_positive = held_out.positive_probability, held_out.is_positive
    if not sensitivity:
        return {"sensitivity": None, "threshold": fit_threshold(scores, is_positive, 0)}
    found = safe_guarantee(scores, final.positive_probability, is_positive, final.groups, sensitivity)
    return {"sensitivity": sensitivity, **asdict(found)}


def prediction_sets(
    held_out: PredictionTable, final: PredictionTable, coverage: float
) -> tuple[np.ndarray, dict[str, Any]]:
    """Each class's threshold, and their entry in `site.json`.

    A class has its own, so that its coverage holds when the prevalence changes. One with too few labels for that would
    be in every set. It gets the threshold that covers all the images together, or its own lowest score if that is less.
    Nothing is known of a class with no label, so that is in every set.
    """
    labels, groups, rows = final.labels, final.groups, np.arange(len(final))
    by_class = [
        safe_guarantee(*scores, labels == label, groups, coverage)
        for label, scores in enumerate(zip(held_out.probabilities.T, final.probabilities.T, strict=True))
    ]
    own = [each.probabilities[rows, labels] for each in (held_out, final)]
    shared = safe_guarantee(own[0], own[1], rows >= 0, groups, coverage).threshold or 0.0
    thresholds = np.zeros(len(by_class))
    for label in np.unique(labels):
        guaranteed = by_class[label].threshold
        thresholds[label] = min(own[0][labels == label].min(), shared) if guaranteed is None else guaranteed
    sizes = (held_out.probabilities >= thresholds).sum(1)
    return thresholds, {
        "coverage": coverage,
        "classes": [asdict(each) | {"in_use": float(used)} for each, used in zip(by_class, thresholds, strict=True)],
        "mean_size": float(sizes.mean()),
        "single": float(np.mean(sizes == 1)),
        "empty": float(np.mean(sizes == 0)),
    }
