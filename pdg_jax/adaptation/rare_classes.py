"""Synthetic examples of the classes that a site's labels lack or barely have, so that a refit still predicts them.

Each is a labelled image's features, moved towards the rare class until the original model predicts that class. So it
has the site's appearance, and the class as the model learned it.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pdg_jax.adaptation.refits import MOST_FITTED
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.scoring.sampling import sample
from pdg_jax.scoring.table import PredictionTable

# A class is rare if it is labelled in fewer groups than this.
FEWEST_OF_A_CLASS = 5
# In all and for one class, from each of the two estimates of the class means.
MOST_SYNTHETIC, MOST_FOR_A_CLASS = 1000, 100
# Multiples of the distance between two classes. An example moves by the first at which its new class is predicted.
STRIDES = np.array([1, 1.25, 1.5, 2, 3, 5, 10])


def rare_classes(labelled: PredictionTable) -> np.ndarray:
    labels = np.unique(np.column_stack([labelled.labels, labelled.groups]), axis=0)[:, 0]
    return np.flatnonzero(np.bincount(labels, minlength=len(labelled.space)) < FEWEST_OF_A_CLASS)


def synthetic_examples(trained: TrainedModel, labelled: PredictionTable, classes: np.ndarray) -> PredictionTable:
    """Each has the group of the image that it was made from, and so stays in that image's fold."""
    kernel, parts = trained.params["head.kernel"] / trained.calibration.temperature, []
    estimates = _class_means(trained, labelled.take(sample(np.arange(len(labelled)), MOST_FITTED)))
    most = min(max(MOST_SYNTHETIC // len(classes), 2), MOST_FOR_A_CLASS)
    for means, label in itertools.product(estimates, classes):
        bases = labelled.take(sample(np.flatnonzero(labelled.labels != label), most))
        moves = means[label] - means[bases.labels]
        logits = bases.logits + STRIDES[:, None, None] * (moves @ kernel)
        predicted = np.array([bases.space.decide(each) == label for each in logits])
        first = predicted.argmax(0)
        moved = replace(
            bases, features=bases.features + STRIDES[first, None] * moves, labels=np.full(len(bases), label)
        )
        parts.append(moved.with_logits(logits[first, np.arange(len(bases))]).take(np.flatnonzero(predicted.any(0))))
    return PredictionTable.concatenate(parts)


def _class_means(trained: TrainedModel, images: PredictionTable) -> Iterator[np.ndarray]:
    """Two estimates of each class's mean feature at the site, up to an offset. A refit must suit both."""
    calibration, features = trained.calibration, images.features.astype(np.float64)
    logits = images.logits - images.logits.mean(1, keepdims=True)
    # The direction in which the site's features covary with the class's logit.
    at_site = (logits - logits.mean(0)).T @ features / len(features) / np.maximum(logits.std(0), 1e-12)[:, None]
    whitening, centres = calibration.whitening, calibration.centres
    if whitening is not None and centres is not None and len(centres) == logits.shape[1]:
        in_training = np.linalg.solve(whitening.T.astype(np.float64), centres.T).T
        in_training *= np.linalg.norm(features, axis=1).mean()
    else:
        # The class means were not stored, but the head's weights point towards them.
        kernel = trained.params["head.kernel"].T / calibration.temperature
        in_training = kernel * np.ptp(logits, axis=1).mean() / max((kernel**2).sum(1).mean(), 1e-12)
    for means in (at_site, in_training):
        # Classes lie closer together at a new site. The labelled ones show by how much.
        expected = means[images.labels] - means[images.labels].mean(0)
        yield means * np.clip((expected * features).sum() / max((expected**2).sum(), 1e-12), 0.25, 1)
