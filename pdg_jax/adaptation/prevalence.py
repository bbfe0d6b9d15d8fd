"""Corrections that need no labels, only the prevalence of each class that the user states."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from pdg_jax.adaptation.fitting import uses_head
from pdg_jax.adaptation.refits import Refit
from pdg_jax.adaptation.site import Site
from pdg_jax.adaptation.source import Source
from pdg_jax.data.manifest import normalise_name
from pdg_jax.errors import UserError, listing, require
from pdg_jax.inference.heat_maps import class_number
from pdg_jax.inference.trained import TrainedModel

# In place of shares: those of source validation.
SAME = "same"
EXAMPLE = "as in --prevalence melanoma=0.05,benign=0.95"


def parse_prevalence(stated: str | Mapping[str, float], classes: tuple[str, ...]) -> np.ndarray | None:
    """None stands for `SAME`. One class may be left out, and gets what remains."""
    if isinstance(stated, str) and normalise_name(stated) == SAME:
        return None
    pairs = [pair.rpartition("=")[::2] for pair in stated.split(",")] if isinstance(stated, str) else stated.items()
    shares = np.full(len(classes), np.nan)
    for name, share in pairs:
        require(str(name).strip(), f"--prevalence takes each class's share, {EXAMPLE}, or the word {SAME}.")
        index = class_number(name, classes, "class in --prevalence")
        require(np.isnan(shares[index]), f"--prevalence names {name} twice.")
        try:
            shares[index] = float(share)
        except (TypeError, ValueError) as error:
            raise UserError(f"--prevalence takes fractions, {EXAMPLE}, and not {share!r}.") from error
    missing = [name for name, share in zip(classes, shares, strict=True) if np.isnan(share)]
    require(len(missing) <= 1, f"--prevalence lacks the shares of {listing(missing)}.")
    shares[np.isnan(shares)] = 1 - np.nansum(shares)
    require(
        (shares > 0).all() and abs(shares.sum() - 1) < 0.011,
        f"--prevalence takes fractions above 0 that add up to 1, {EXAMPLE}.",
    )
    return shares / shares.sum()


def require_correctable(source: Source, classes: tuple[str, ...], recentre: bool) -> None:
    fix = "Adapt a run that has validation images and whose data are in place."
    require(
        "mean_prediction" in source.summary, f"--prevalence needs the model's predictions on source validation. {fix}"
    )
    if recentre:
        if not source.sample:
            raise UserError(f"--recentre needs the features of source validation. {fix}")
        absent = [name for index, name in enumerate(classes) if index not in source.sample.labels]
        require(not absent, f"--recentre needs every class in source validation, which lacks {listing(absent)}.")


def corrected(
    trained: TrainedModel, site: Site, source: Source, shares: np.ndarray | None, recentre: bool
) -> TrainedModel:
    """Adds log(q / s) to the logits, where q is the stated prevalence and s the mean prediction on source validation.

    Re-centring first moves the site's mean feature to where the source's would be at that prevalence.
    """
    require(uses_head(trained, site), "--prevalence changes the head, which this method's `predict` does not use.")
    at_source, calibration = np.array(source.summary["mean_prediction"]), trained.calibration
    bias = np.zeros(len(at_source)) if shares is None else np.log(shares / at_source)
    if recentre:
        assert source.sample
        features, labels = source.sample.features, source.sample.labels
        means = np.stack([features[labels == label].mean(0) for label in range(len(at_source))])
        expected = features.mean(0) if shares is None else shares @ means
        move = expected - site.images.features.mean(0, dtype=np.float64)
        bias += move @ trained.params["head.kernel"] / calibration.temperature
    if shares is not None and calibration.threshold is not None:
        # Sensitivity does not depend on prevalence, so the threshold moves with the probabilities.
        new, old = (each[list(calibration.positive)].sum() for each in (shares, at_source))
        raised = calibration.threshold * (new / old) * (1 - old) / (1 - new)
        calibration = dataclasses.replace(calibration, threshold=float(raised / (raised + 1 - calibration.threshold)))
    calibration = dataclasses.replace(calibration, operating_points=None)
    return Refit(bias=bias).applied_to(dataclasses.replace(trained, calibration=calibration))
