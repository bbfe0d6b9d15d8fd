"""What is known of a model's source data, and how a site differs from them. A run knows more than a bundle."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from pdg_jax.adaptation.site import Site
from pdg_jax.data.splits import joined
from pdg_jax.errors import UserError, brief
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.runs.run_data import own_dataset
from pdg_jax.scoring.calibration import FAMILIAR_SHARE
from pdg_jax.scoring.folds import draw_folds, out_of_fold, rarest_class_strata
from pdg_jax.scoring.heads import Examples
from pdg_jax.scoring.sampling import sample
from pdg_jax.scoring.table import group_numbers
from pdg_jax.store.run import Run
from pdg_jax.store.seen import Seen
from pdg_jax.store.stored import Stored

# This many validation images are embedded, or this many for each class if that is more.
MOST_EMBEDDED, FOR_EACH_CLASS = 500, 10
MOST_COMPARED, FEWEST_GROUPS, MOST_DOMAINS = 500, 10, 8


@dataclass(frozen=True)
class Source:
    # As `Stored.source_summary` gives it. It may be empty.
    summary: dict[str, Any]
    seen: Seen
    # Some of source validation.
    sample: Examples | None = None
    # What is missing, and the fix.
    notes: list[str] = field(default_factory=list)


def source_of(stored: Stored, trained: TrainedModel) -> Source:
    summary, seen = stored.source_summary(), stored.seen()
    if not isinstance(stored, Run):
        note = "A bundle holds no images, so the site's features cannot be compared with the source's. The run's can."
        return Source(summary, seen, notes=[note, *stored.record.notes])
    try:
        dataset = own_dataset(stored)
    except UserError as error:
        cause = brief(error).partition(". ")[0].rstrip(".:")
        note = f"The site's features cannot be compared with the source's without the run's own data. {cause}."
        return Source(summary, seen, notes=[note])
    if not seen.tensors:
        seen = Seen.of(dataset, [seen] if stored.record.earlier_model else [])
    if not dataset.parts.validation:
        return Source(summary, seen, notes=["The run has no validation images to compare the site with."])
    rows = sample(joined(dataset.parts.validation), max(MOST_EMBEDDED, FOR_EACH_CLASS * len(trained.classes)))
    listed = dataset.manifest.rows.iloc[rows]
    features = np.asarray(trained.outputs(dataset.prepared.records, rows).features)
    domains = pd.factorize(listed["domain"])[0]
    return Source(summary, seen, Examples(features, dataset.labels[rows], domains, group_numbers(listed)))


def describe_shift(site: Site, source: Source) -> dict[str, Any]:
    """Each measure comes with the source's own value. What cannot be measured is None."""
    images = site.images
    shares = images.space.indicators(images.predictions[images.answers.judged])[0].sum(0) / len(images)
    unfamiliar = None
    if (flagged := site.images.unfamiliar) is not None:
        at_source = (source.summary.get("validation") or {}).get("unfamiliar") or 1 - FAMILIAR_SHARE
        unfamiliar = {"site": float(flagged.mean()), "source": at_source}
    return {
        "unfamiliar": unfamiliar,
        "not_judged": int((~images.answers.judged).sum()),
        "predicted_shares": {"site": shares.tolist(), "source": source.summary.get("predicted_shares")},
        "separability": _separabilities(site, source.sample) if source.sample else None,
    }


def _separabilities(site: Site, source: Examples) -> dict[str, float | None]:
    rows = sample(site.shuffled, MOST_COMPARED)
    features = np.concatenate([source.features, site.images.features[rows]])
    groups = np.concatenate([source.groups, source.groups.max() + 1 + site.groups[rows]])
    in_first_half = np.random.default_rng(0).permutation(source.groups.max() + 1)[source.groups] % 2 == 0
    domains = np.unique(source.domains)[:MOST_DOMAINS]
    by_domain = [separability(source.features, source.domains == each, source.groups) for each in domains]
    measured = [each for each in by_domain if each is not None]
    return {
        "site": separability(features, np.arange(len(features)) >= len(source.features), groups),
        "source_halves": separability(source.features, in_first_half, source.groups),
        "source_domains": float(np.mean(measured)) if measured else None,
    }


def separability(features: np.ndarray, sides: np.ndarray, groups: np.ndarray) -> float | None:
    """The ROC-AUC, out of fold, of a ridge regression that separates two sets of images. Chance is 0.5."""
    if min(len(np.unique(groups[side])) for side in (sides, ~sides)) < FEWEST_GROUPS:
        return None
    centred = features.astype(np.float64) - features.mean(0, dtype=np.float64)
    centred /= max(np.sqrt(centred.var(0).sum()), 1e-12)

    def predict(fitted: np.ndarray, held_out: np.ndarray) -> np.ndarray:
        # The intercept is left out: it varies with each fold's class balance, and would distort the ranks.
        return centred[held_out] @ Ridge().fit(centred[fitted], sides[fitted]).coef_

    folds = draw_folds(rarest_class_strata(sides.astype(int), groups), groups)
    return float(roc_auc_score(sides, out_of_fold(predict, folds)))
