"""What a site's labels allow: scoring the model there, refitting it, and setting its thresholds."""

import dataclasses
import functools
import logging
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
from scipy import special

from pdg_jax.adaptation.choosing import NOTHING, Trial, choose_step
from pdg_jax.adaptation.conformal import placed_guarantee
from pdg_jax.adaptation.folds import draw_folds, out_of_fold
from pdg_jax.adaptation.rare_classes import rare_classes, stand_ins
from pdg_jax.adaptation.refits import Freedom, Refit, fit_refit
from pdg_jax.adaptation.site import Site
from pdg_jax.adaptation.site_prompt import PromptLearner
from pdg_jax.errors import require
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.scoring.calibration import Calibration, fit_temperature, fit_threshold
from pdg_jax.scoring.metrics import Decision, Scores

log = logging.getLogger(__name__)

FREEDOMS: tuple[Freedom, ...] = ("bias", "temperature", "head")
PROMPT = "prompt"
FEWEST_GROUPS = 10
# Few labels get more folds, so that each fold's refit is nearly the final one.
MANY_FOLDS, FEW_FOLDS, MANY_LABELS = 10, 5, 1000


@dataclass(frozen=True)
class Wishes:
    # What the refits are judged by, beside the Brier score.
    metric: str
    sensitivity: float | None
    coverage: float
    site_prompt: bool = False


class Fitted(NamedTuple):
    model: TrainedModel
    # Its parts of `site.json`.
    account: dict[str, Any]
    # For `Site.labelled`: the source model's scores, and the adapted one's out of fold.
    before: Scores
    after: Scores


def require_enough(labels: np.ndarray, groups: int, classes: tuple[str, ...]) -> None:
    """Of the labelled images."""
    without = "To check the site without labels, add --config.data.label_column=''."
    require(
        groups >= FEWEST_GROUPS,
        f"Too few labels: {len(labels):,} image(s) in {groups} group(s) are labelled, readable and new to the model, "
        f"and cross-validation needs at least {FEWEST_GROUPS} groups. Label more, from more groups. {without}",
    )
    require(
        len(np.unique(labels)) > 1,
        f"All {len(labels):,} labelled images are of one class, {classes[labels[0]]}, so the model can be neither "
        f"scored nor fitted. Label more, until every class occurs. {without}",
    )


def fit_site(trained: TrainedModel, site: Site, wishes: Wishes) -> Fitted:
    rows, calibration = site.labelled, trained.calibration
    labels, groups = site.images.labels[rows], site.groups[rows]
    require_enough(labels, len(np.unique(groups)), trained.classes)
    folds = draw_folds(labels, groups, FEW_FOLDS if wishes.site_prompt or len(rows) > MANY_LABELS else MANY_FOLDS)

    rare = rare_classes(site.images, rows)
    held = stand_ins(trained, site.images, rows, rare) if len(rare) else None

    def refitted(freedom: Freedom, fitted: np.ndarray, held_out: np.ndarray) -> np.ndarray:
        return fit_refit(freedom, site.images, rows[fitted], held).logits(site.images, rows[held_out])

    logits = {NOTHING: Refit().logits(site.images, rows)}
    if answers_by_head(trained, site):
        logits |= {freedom: out_of_fold(functools.partial(refitted, freedom), folds) for freedom in FREEDOMS}
    # A prompt changes the features, and only real images could show what it does to a class.
    if wishes.site_prompt and held is None:
        learner = PromptLearner(trained, site, rows)
        logits[PROMPT] = out_of_fold(lambda fitted, held_out: with_prompt(learner, fitted)[1][held_out], folds)
    # A head is surer of the images that fitted it than it should be of others.
    temperatures = {step: fit_temperature(logits[step], labels) for step in ("head", PROMPT) if step in logits}
    logits = {step: each / temperatures.get(step, 1) for step, each in logits.items()}
    trial = Trial(labels, groups, logits, wishes.metric, calibration)
    kept, steps = choose_step(trial)

    model, in_sample = trained, logits[NOTHING]
    if kept == PROMPT:
        model, in_sample = with_prompt(learner, np.arange(len(rows)))
    elif kept != NOTHING:
        refit = fit_refit(cast(Freedom, kept), site.images, rows, held)
        model, in_sample = refit.applied_to(trained), refit.logits(site.images, rows)
    if kept in temperatures:
        model, in_sample = Refit(scale=1 / temperatures[kept]).applied_to(model), in_sample / temperatures[kept]
    # Thresholds need scores that no refit saw. Where the refit changed no rank, its own are as good, and exact.
    served = special.softmax(in_sample.astype(np.float64), axis=1)
    unseen = served if trial.keeps_ranks(kept) else special.softmax(logits[kept], axis=1)
    thresholded, promises = _with_thresholds(model.calibration, unseen, served, labels, groups, wishes)

    source_answers = special.softmax(logits[NOTHING], axis=1)
    before = _scores(trained, labels, source_answers, source_answers)
    model = dataclasses.replace(model, calibration=thresholded)
    after = _scores(model, labels, special.softmax(logits[kept], axis=1), unseen)
    account = {"refit": {"kept": kept, "folds": len(np.unique(folds)), "steps": steps}, **promises}
    account["refit"] |= {"held_classes": [trained.classes[each] for each in rare], "prompt_asked": wishes.site_prompt}
    account |= _described(before, after, np.unique(groups, return_inverse=True)[1], trial.keeps_ranks(kept))
    return Fitted(model, account, before, after)


def held_out_scores(trained: TrainedModel, site: Site) -> dict[str, Any]:
    """Of the labelled images of a `site` that `trained` has embedded, and that had no part in fitting it."""
    probabilities = special.softmax(Refit().logits(site.images, site.labelled), axis=1)
    return _scores(trained, site.images.labels[site.labelled], probabilities, probabilities).block()


def answers_by_head(trained: TrainedModel, site: Site) -> bool:
    """Whether a refit can go into the head. A user's own `predict` may make its logits in another way."""
    if not trained.predictor.has_own_code:
        return True
    logits, features = site.images.logits[:1000] * trained.calibration.temperature, site.images.features[:1000]
    kernel, bias = trained.params["head.kernel"], trained.params["head.bias"]
    return bool(np.abs(features @ kernel + bias - logits).max() < 0.01 * np.abs(logits).max())


def with_prompt(learner: PromptLearner, fitted: np.ndarray) -> tuple[TrainedModel, np.ndarray]:
    """A prompt and then the head, learnt from these positions; and their logits for all the learner's images."""
    log.info("Learning a prompt from %d images.", len(fitted))
    model, positions = learner.learn(fitted), np.arange(len(learner.labels))
    images = learner.embed(model)
    refit = fit_refit("head", images, fitted)
    return refit.applied_to(model), refit.logits(images, positions)


def _with_thresholds(
    calibration: Calibration,
    probabilities: np.ndarray,
    served: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    wishes: Wishes,
) -> tuple[Calibration, dict[str, Any]]:
    # Each class's own threshold on its own probability, so that the sets survive a change of prevalence.
    by_class = [
        placed_guarantee(probabilities[:, label], served[:, label], labels == label, groups, wishes.coverage)
        for label in range(served.shape[1])
    ]
    sets = {"coverage": wishes.coverage, "classes": [dataclasses.asdict(each) for each in by_class]}
    scores, is_positive = calibration.positive_probability(probabilities), np.isin(labels, calibration.positive)
    threshold: dict[str, Any] | None = None
    if wishes.sensitivity:
        found = placed_guarantee(
            scores, calibration.positive_probability(served), is_positive, groups, wishes.sensitivity
        )
        threshold = {"sensitivity": wishes.sensitivity, **dataclasses.asdict(found)}
    elif calibration.positive:
        threshold = {"sensitivity": None, "threshold": fit_threshold(scores, is_positive, 0)}
    # A class with too few labels is in every set.
    lowest = np.array([each.threshold or 0.0 for each in by_class])
    calibration = dataclasses.replace(
        calibration, threshold=threshold["threshold"] if threshold else None, set_thresholds=lowest
    )
    sizes = (probabilities >= lowest).sum(1)
    sets |= {
        "mean_size": float(sizes.mean()),
        "single": float(np.mean(sizes == 1)),
        "empty": float(np.mean(sizes == 0)),
    }
    return calibration, {"threshold": threshold, "prediction_sets": sets}


def _scores(model: TrainedModel, labels: np.ndarray, probabilities: np.ndarray, thresholded: np.ndarray) -> Scores:
    """`thresholded` are the probabilities that the model's threshold applies to."""
    fitted = model.calibration
    decision = Decision(fitted.positive, fitted.positive_probability(thresholded), fitted.threshold)
    predictions = fitted.predictions(probabilities)
    return Scores(labels, probabilities, decision if fitted.positive else None, predictions, model.predictor.ordered)


def _described(before: Scores, after: Scores, groups: np.ndarray, same_ranks: bool) -> dict[str, Any]:
    blocks = {"before": before.block(), "before_intervals": before.intervals(groups)}
    blocks |= {"after": after.block(), "after_intervals": after.intervals(groups)}
    # These very images set the threshold, so resampling them would understate the doubt.
    blocks["after_intervals"].pop("sensitivity", None)
    if same_ranks:
        for suffix in ("", "_intervals"):
            blocks[f"after{suffix}"]["auc"] = blocks[f"before{suffix}"]["auc"]
    return blocks
