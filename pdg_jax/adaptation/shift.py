"""How a site differs from source validation, without labels. Each measure comes with the source's own value."""

from typing import Any

import numpy as np
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from pdg_jax.adaptation.site import Site
from pdg_jax.adaptation.source import Source, SourceSample
from pdg_jax.scoring.calibration import FAMILIAR_SHARE
from pdg_jax.scoring.folds import draw_folds, out_of_fold, rarest_class_strata
from pdg_jax.scoring.sampling import sample

MOST_COMPARED, FEWEST_GROUPS, MOST_DOMAINS = 500, 10, 8


def describe_shift(site: Site, source: Source) -> dict[str, Any]:
    """What cannot be measured is None."""
    shares = np.bincount(site.images.predictions, minlength=len(site.images.space)) / len(site.images)
    unfamiliar = None
    if (flagged := site.images.unfamiliar) is not None:
        at_source = (source.summary.get("validation") or {}).get("unfamiliar") or 1 - FAMILIAR_SHARE
        unfamiliar = {"site": float(flagged.mean()), "source": at_source}
    return {
        "unfamiliar": unfamiliar,
        "predicted_shares": {"site": shares.tolist(), "source": source.summary.get("predicted_shares")},
        "separability": _separabilities(site, source.sample) if source.sample else None,
    }


def _separabilities(site: Site, source: SourceSample) -> dict[str, float | None]:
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
