"""Using a site's labels to score the model there, refit it, and set its thresholds."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, get_args

import numpy as np

from pdg_jax.adaptation.choosing import (
    NOTHING,
    PROMPT,
    TUNED,
    Choice,
    brier_scores,
    choose,
    keeps_ranks,
    lost_classes,
)
from pdg_jax.adaptation.refits import Refit, RefitKind, fit_refit, rare_classes, synthetic_examples
from pdg_jax.adaptation.site import Site
from pdg_jax.adaptation.site_prompt import PromptLearner
from pdg_jax.adaptation.thresholds import prediction_sets, site_threshold
from pdg_jax.adaptation.tuning import Tuner, why_not_tuned
from pdg_jax.errors import require
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.scoring.calibration import fit_temperature
from pdg_jax.scoring.folds import draw_folds, out_of_fold, rarest_class_strata
from pdg_jax.scoring.operating import decides_by_group
from pdg_jax.scoring.table import PredictionTable

log = logging.getLogger(__name__)

FEWEST_GROUPS = 10
# Few labels get more folds, so that each fold's refit is nearly the final one.
MANY_FOLDS, FEW_FOLDS, MANY_LABELS = 10, 5, 1000

# From the positions to learn from: a model, and its logits for all the labelled images.
Learner = Callable[[np.ndarray], tuple[TrainedModel, np.ndarray]]


@dataclass(frozen=True)
class FitOptions:
    # What a changed backbone must not lower, besides the Brier score.
    metric: str
    sensitivity: float | None
    coverage: float
    site_prompt: bool = False
    # None tunes the backbone where that is quick.
    tune: bool | None = None
    # Whether the user gave `data.group_rule`.
    rule_was_given: bool = False


class Fitted(NamedTuple):
    model: TrainedModel
    # Its entries in `site.json`.
    report: dict[str, Any]
    # For `Site.labelled`: the original model's predictions, and the adapted model's out of fold.
    before: PredictionTable
    after: PredictionTable


def require_enough_labels(labels: np.ndarray, groups: int) -> None:
    """`labels` are the class names of the labelled images."""
    without = "To check the site without labels, add --config.data.label_column=''."
    require(
        groups >= FEWEST_GROUPS,
        f"Too few labels: {len(labels):,} image(s) in {groups} group(s) are labelled, readable and new to the model, "
        f"and cross-validation needs at least {FEWEST_GROUPS} groups. Label more, from more groups. {without}",
    )
    require(
        len(set(labels)) > 1,
        f"All {len(labels):,} labelled images are of one class, {labels[0]}, so the model can be neither "
        f"scored nor fitted. Label more, until every class occurs. {without}",
    )


class Refitting:
    """Every step's predictions out of fold, for the labelled images of a task with one class for each."""

    def __init__(self, before: PredictionTable, count: int, refits: bool, synthetic: PredictionTable | None = None):
        self.before, self.synthetic, self.rows = before, synthetic, np.arange(len(before))
        self.folds = draw_folds(rarest_class_strata(before.labels, before.groups), before.groups, count)
        self.tables, self.temperatures = {NOTHING: before}, dict[str, float]()
        for kind in get_args(RefitKind) if refits else ():
            self.add(kind, functools.partial(self._refitted, kind))

    def _refitted(self, kind: RefitKind, fitted: np.ndarray, held_out: np.ndarray) -> np.ndarray:
        return self.refit(kind, fitted).logits(self.before, held_out)

    def refit(self, kind: RefitKind, fitted: np.ndarray) -> Refit:
        return fit_refit(kind, self.before, fitted, self.synthetic)

    def add(self, step: str, predict: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> None:
        """A step that can fit its labels well is overconfident on new ones, so it gets a temperature from those."""
        logits = out_of_fold(predict, self.folds)
        self.temperatures[step] = 1 if step in ("bias", "temperature") else fit_temperature(logits, self.before.labels)
        self.tables[step] = self.before.with_logits(logits / self.temperatures[step])

    def mean_refit(self, choice: Choice) -> Refit:
        """Of all the labels."""
        parts = [(choice.weights[NOTHING], Refit())]
        for kind in (kind for kind in get_args(RefitKind) if choice.weights.get(kind)):
            parts.append((choice.weights[kind] / self.temperatures[kind], self.refit(kind, self.rows)))
        return Refit.combined(parts)

    def described(self, choice: Choice, metric: str) -> list[dict[str, Any]]:
        """Each step's entry in `site.json`."""
        return [
            {
                "step": step,
                "weight": choice.weights[step],
                "brier": float(brier_scores(table).mean()),
                # Each fold has its own bias, which would add noise to an AUC that the step cannot change.
                "score": (self.before if metric == "auc" and keeps_ranks(step, table) else table).block()[metric],
                "lost_classes": lost_classes(self.before, table),
            }
            for step, table in self.tables.items()
        ]


def without_decision(table: PredictionTable) -> PredictionTable:
    """The old threshold suits no refit, so steps are compared by their most probable classes."""
    return replace(table, calibration=replace(table.calibration, threshold=None), faults=None)


def fit_site(trained: TrainedModel, site: Site, options: FitOptions) -> Fitted:
    before = site.images.take(site.labelled)
    require_enough_labels(before.space.decode(before.labels), len(np.unique(before.groups)))
    rare, not_tuned = rare_classes(before), why_not_tuned(trained, before.labels, options.tune)
    synthetic = synthetic_examples(trained, without_decision(before), rare) if len(rare) else None
    count = FEW_FOLDS if options.site_prompt or not not_tuned or len(before) > MANY_LABELS else MANY_FOLDS
    steps = Refitting(without_decision(before), count, uses_head(trained, site), synthetic)

    learners: dict[str, Learner] = {}
    # A prompt changes the features, so synthetic features could not show what it does to a rare class.
    if options.site_prompt and synthetic is None:
        learners[PROMPT] = functools.partial(_with_prompt, PromptLearner(trained, site, site.labelled))
    if not not_tuned:
        log.info("Tuning the backbone in each of %d folds. --no-tune leaves that out.", count)
        tuner = Tuner(trained, site, site.labelled)
        learners[TUNED] = lambda fitted: tuner.learn(fitted, steps.refit("head", fitted))
    for step, learn in learners.items():
        steps.add(step, lambda fitted, held_out, learn=learn: learn(fitted)[1][held_out])  # type: ignore[misc]
    choice = choose(steps.tables, steps.folds, options.metric)

    if choice.kept in learners:
        (model, logits), scale = learners[choice.kept](steps.rows), 1 / steps.temperatures[choice.kept]
        model, logits = Refit(scale).applied_to(model), scale * logits
    else:
        refit = steps.mean_refit(choice)
        model, logits = refit.applied_to(trained), refit.logits(before, steps.rows)
    # Thresholds need held-out scores. If the refit changed no rank, the final model's own are as good, and exact.
    same_ranks = choice.keeps_ranks(before)
    final, after = before.with_logits(logits), before.with_logits(choice.held_out)
    held_out, rule = final if same_ranks else after, deciding_rule(trained, before, options)
    threshold = site_threshold(held_out, final, options.sensitivity, rule)
    set_thresholds, sets = prediction_sets(held_out, final, options.coverage)
    model = with_site_threshold(model, threshold["threshold"] if threshold else None, rule)
    model = replace(model, calibration=replace(model.calibration, set_thresholds=set_thresholds))
    # A threshold that was set on the final model's scores applies only to those.
    after = replace(held_out if model.calibration.by_threshold else after, calibration=model.calibration)

    chosen = {
        "kept": choice.kept,
        "folds": len(np.unique(steps.folds)),
        "steps": steps.described(choice, options.metric),
    }
    chosen |= {"held_classes": before.space.decode(rare).tolist(), "prompt_asked": options.site_prompt}
    report = {"refit": chosen | {"not_tuned": not_tuned}, "threshold": threshold, "prediction_sets": sets}
    return Fitted(model, report | scores_before_and_after(before, after, same_ranks, rule), before, after)


def deciding_rule(trained: TrainedModel, labelled: PredictionTable, options: FitOptions) -> str | None:
    """The rule by which the site's groups are decided for, or None if its images are."""
    rule = trained.predictor.group_rule
    return rule if "group" in labelled.rows and decides_by_group(labelled, rule, options.rule_was_given) else None


def with_site_threshold(model: TrainedModel, threshold: Any, rule: str | None) -> TrainedModel:
    decides = threshold is not None
    moved = replace(model.calibration, threshold=threshold, operating_points=None)
    return replace(model, calibration=replace(moved, by_threshold=decides, by_group=decides and bool(rule)))


def uses_head(trained: TrainedModel, site: Site) -> bool:
    """Whether the logits come from the head, where a refit goes. A user's own `predict` may compute them otherwise."""
    if not trained.predictor.has_own_code:
        return True
    logits, features = site.images.logits[:1000] * trained.calibration.temperature, site.images.features[:1000]
    kernel, bias = trained.params["head.kernel"], trained.params["head.bias"]
    return bool(np.abs(features @ kernel + bias - logits).max() < 0.01 * np.abs(logits).max())


def _with_prompt(learner: PromptLearner, fitted: np.ndarray) -> tuple[TrainedModel, np.ndarray]:
    """Learns a prompt and then the head from these rows. Returns the model, and its logits for all the rows."""
    log.info("Learning a prompt from %d images.", len(fitted))
    model = learner.learn(fitted)
    images = learner.embed(model)
    refit = fit_refit("head", images, fitted)
    return refit.applied_to(model), refit.logits(images, np.arange(len(images)))


def scores_before_and_after(
    before: PredictionTable, after: PredictionTable, same_ranks: bool, rule: str | None
) -> dict[str, Any]:
    blocks: dict[str, Any] = {}
    for name, table in (("before", before), ("after", after)):
        blocks |= {name: table.scores_block(), f"{name}_intervals": table.intervals()}
        blocks[f"{name}_by_group"] = table.pooled(rule).scores_block() if rule else None
    # These same images set the threshold, so resampling them would understate the uncertainty.
    blocks["after_intervals"].pop("sensitivity", None)
    if same_ranks:
        blocks["after"]["auc"] = blocks["before"]["auc"]
        blocks["after_intervals"]["auc"] = blocks["before_intervals"]["auc"]
    return blocks
