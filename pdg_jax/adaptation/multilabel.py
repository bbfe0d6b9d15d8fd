"""Fitting a model with several labels to a site. Each label is refitted, and gets its threshold, by itself."""

from dataclasses import replace
from typing import Any

import numpy as np

from pdg_jax.adaptation.choosing import NOTHING, choose
from pdg_jax.adaptation.fitting import (
    FEW_FOLDS,
    FitOptions,
    Fitted,
    Refitting,
    deciding_rule,
    require_enough_labels,
    scores_before_and_after,
    uses_head,
    with_site_threshold,
    without_decision,
)
from pdg_jax.adaptation.refits import Refit, rare_classes
from pdg_jax.adaptation.site import Site
from pdg_jax.adaptation.thresholds import site_threshold
from pdg_jax.adaptation.tuning import why_not_tuned
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.scoring.table import MultiLabelTable, PredictionTable


def fit_each_label(trained: TrainedModel, site: Site, options: FitOptions) -> Fitted:
    """A label that too few groups have, or lack, stays as it was. So does one with too few for the sensitivity."""
    before = site.images.take(site.labelled)
    assert isinstance(before, MultiLabelTable)
    require_enough_labels(before.space.decode(before.labels), len(np.unique(before.groups)))
    not_tuned, rule = why_not_tuned(trained, before.labels, options.tune), deciding_rule(trained, before, options)
    count, logits, labels = len(before.space), before.logits.astype(np.float64), dict[str, Any]()
    scales, biases, kernel = np.ones(count), np.zeros(count), np.zeros((before.features.shape[1], count))
    thresholds = np.array([before.one_label(index).calibration.threshold for index in range(count)])
    for index, name in enumerate(before.space.names):
        table = before.one_label(index)
        if fitted := _fit_label(table.take(table.known), uses_head(trained, site), options, rule):
            refit, held_out, labels[name] = fitted
            scales[index], biases[index] = refit.scale, np.diff(np.broadcast_to(refit.bias, 2))[0]
            kernel[:, index] = 0 if refit.kernel is None else np.diff(refit.kernel)[:, 0]
            logits[table.known, index], thresholds[index] = np.diff(held_out)[:, 0], labels[name]["threshold"]
    model = with_site_threshold(Refit(scales, biases, kernel).applied_to(trained), thresholds, rule)
    after = replace(before.with_logits(logits), calibration=model.calibration)
    chosen = {"kept": "each label" if labels else NOTHING, "folds": FEW_FOLDS, "labels": labels, "not_tuned": not_tuned}
    chosen |= {"held_classes": [name for name in before.space.names if name not in labels]}
    report = {"refit": chosen, "threshold": None, "prediction_sets": None}
    return Fitted(model, report | scores_before_and_after(before, after, False, rule), before, after)


def _fit_label(
    table: PredictionTable, refits: bool, options: FitOptions, rule: str | None
) -> tuple[Refit, np.ndarray, dict[str, Any]] | None:
    """The refit, its held-out logits, and the label's entry in `site.json`."""
    if len(rare_classes(table)):
        return None
    steps = Refitting(without_decision(table), FEW_FOLDS, refits)
    choice = choose(steps.tables, steps.folds, options.metric)
    refit = steps.mean_refit(choice)
    final = table.with_logits(refit.logits(table, steps.rows))
    held_out = final if choice.keeps_ranks(table) else table.with_logits(choice.held_out)
    found = site_threshold(held_out, final, options.sensitivity, rule)
    return (
        (refit, held_out.logits, found | {"weights": choice.weights})
        if found and found["threshold"] is not None
        else None
    )
