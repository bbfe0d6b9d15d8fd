"""Using a site's labels to score the model there, refit it, and set its thresholds."""

import functools
import logging
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, cast, get_args

import numpy as np

from pdg_jax.adaptation.choosing import NOTHING, choose_step, keeps_ranks
from pdg_jax.adaptation.conformal import safe_guarantee
from pdg_jax.adaptation.refits import Refit, RefitKind, fit_refit, rare_classes, synthetic_examples
from pdg_jax.adaptation.site import Site
from pdg_jax.adaptation.site_prompt import PromptLearner
from pdg_jax.errors import require
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.scoring.calibration import Calibration, fit_temperature, fit_threshold
from pdg_jax.scoring.folds import draw_folds, out_of_fold, rarest_class_strata
from pdg_jax.scoring.table import PredictionTable

log = logging.getLogger(__name__)

PROMPT = "prompt"
FEWEST_GROUPS = 10
# Few labels get more folds, so that each fold's refit is nearly the final one.
MANY_FOLDS, FEW_FOLDS, MANY_LABELS = 10, 5, 1000


@dataclass(frozen=True)
class FitOptions:
    # What the refits are compared by, besides the Brier score.
    metric: str
    sensitivity: float | None
    coverage: float
    site_prompt: bool = False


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


def fit_site(trained: TrainedModel, site: Site, options: FitOptions) -> Fitted:
    before = site.images.take(site.labelled)
    labels, groups, rows = before.labels, before.groups, np.arange(len(before))
    require_enough_labels(before.space.decode(labels), len(np.unique(groups)))
    count = FEW_FOLDS if options.site_prompt or len(rows) > MANY_LABELS else MANY_FOLDS
    folds = draw_folds(rarest_class_strata(labels, groups), groups, count)
    rare = rare_classes(before)
    synthetic = synthetic_examples(trained, before, rare) if len(rare) else None

    def refitted(kind: RefitKind, fitted: np.ndarray, held_out: np.ndarray) -> np.ndarray:
        return fit_refit(kind, before, fitted, synthetic).logits(before, held_out)

    logits = {NOTHING: before.logits}
    if uses_head(trained, site):
        logits |= {kind: out_of_fold(functools.partial(refitted, kind), folds) for kind in get_args(RefitKind)}
    # A prompt changes the features, so synthetic features could not show what it does to a rare class.
    if options.site_prompt and synthetic is None:
        learner = PromptLearner(trained, site, site.labelled)
        logits[PROMPT] = out_of_fold(lambda fitted, held_out: _with_prompt(learner, fitted)[1][held_out], folds)
    # A refitted head is overconfident on new images, so it gets a temperature from its out-of-fold logits.
    temperatures = {step: fit_temperature(logits[step], labels) for step in ("head", PROMPT) if step in logits}
    tables = {step: before.with_logits(each / temperatures.get(step, 1)) for step, each in logits.items()}
    kept, steps = choose_step(tables, options.metric)

    model, in_sample = trained, before.logits
    if kept == PROMPT:
        model, in_sample = _with_prompt(learner, rows)
    elif kept != NOTHING:
        refit = fit_refit(cast(RefitKind, kept), before, rows, synthetic)
        model, in_sample = refit.applied_to(trained), refit.logits(before, rows)
    if kept in temperatures:
        model, in_sample = Refit(scale=1 / temperatures[kept]).applied_to(model), in_sample / temperatures[kept]
    # Thresholds need held-out scores. If the refit changed no rank, the final model's own are as good, and exact.
    final, same_ranks = before.with_logits(in_sample), keeps_ranks(kept, before)
    held_out = final if same_ranks else tables[kept]
    calibration, report = _with_thresholds(model.calibration, held_out, final, options)
    after = replace(tables[kept], calibration=calibration, positive_probability=held_out.positive_probability)

    chosen = {"kept": kept, "folds": len(np.unique(folds)), "steps": steps}
    chosen |= {"held_classes": before.space.decode(rare).tolist(), "prompt_asked": options.site_prompt}
    report = {"refit": chosen, **report, **_scores_before_and_after(before, after, same_ranks)}
    return Fitted(replace(model, calibration=calibration), report, before, after)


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


def _with_thresholds(
    calibration: Calibration, held_out: PredictionTable, final: PredictionTable, options: FitOptions
) -> tuple[Calibration, dict[str, Any]]:
    """The calibration with the site's thresholds, and their entries in `site.json`."""
    labels, groups = final.labels, final.groups
    # Each class has its own threshold, so that the coverage holds when the prevalence changes.
    by_class = [
        safe_guarantee(*scores, labels == label, groups, options.coverage)
        for label, scores in enumerate(zip(held_out.probabilities.T, final.probabilities.T, strict=True))
    ]
    scores, is_positive = held_out.positive_probability, np.isin(labels, calibration.positive)
    threshold: dict[str, Any] | None = None
    if options.sensitivity:
        found = safe_guarantee(scores, final.positive_probability, is_positive, groups, options.sensitivity)
        threshold = {"sensitivity": options.sensitivity, **asdict(found)}
    elif calibration.positive:
        threshold = {"sensitivity": None, "threshold": fit_threshold(scores, is_positive, 0)}
    # A class with too few labels is in every set.
    lowest = np.array([each.threshold or 0.0 for each in by_class])
    sizes = (held_out.probabilities >= lowest).sum(1)
    sets = {
        "coverage": options.coverage,
        "classes": [asdict(each) for each in by_class],
        "mean_size": float(sizes.mean()),
        "single": float(np.mean(sizes == 1)),
        "empty": float(np.mean(sizes == 0)),
    }
    calibration = replace(calibration, threshold=threshold["threshold"] if threshold else None, set_thresholds=lowest)
    return calibration, {"threshold": threshold, "prediction_sets": sets}


def _scores_before_and_after(before: PredictionTable, after: PredictionTable, same_ranks: bool) -> dict[str, Any]:
    blocks = {"before": before.scores().block(), "before_intervals": before.intervals()}
    blocks |= {"after": after.scores().block(), "after_intervals": after.intervals()}
    # These same images set the threshold, so resampling them would understate the uncertainty.
    blocks["after_intervals"].pop("sensitivity", None)
    if same_ranks:
        blocks["after"]["auc"] = blocks["before"]["auc"]
        blocks["after_intervals"]["auc"] = blocks["before_intervals"]["auc"]
    return blocks
