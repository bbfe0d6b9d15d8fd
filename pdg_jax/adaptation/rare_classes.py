"""Stand-ins for the classes that a site's labels lack or barely have, so that a refit goes on finding them.

A stand-in is a labelled image's features, moved towards such a class until the source model names that class. So it
has the site's look, and the source's idea of the class.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from pdg_jax.adaptation.refits import MOST_FITTED, Embedded
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.scoring.sampling import sample

# Labels speak for a class if they have it in this many groups.
FEWEST_OF_A_CLASS = 5
# In all, and for one class, in each of two directions.
MOST_STAND_INS, MOST_FOR_A_CLASS = 1000, 100
# Multiples of the distance between two classes. A stand-in takes the first at which the source model names its class.
STRIDES = np.array([1, 1.25, 1.5, 2, 3, 5, 10])


def rare_classes(images: Embedded, rows: np.ndarray) -> np.ndarray:
    labels = np.unique(np.column_stack([images.labels[rows], images.groups[rows]]), axis=0)[:, 0]
    return np.flatnonzero(np.bincount(labels, minlength=images.logits.shape[1]) < FEWEST_OF_A_CLASS)


def stand_ins(trained: TrainedModel, images: Embedded, rows: np.ndarray, classes: np.ndarray) -> Embedded:
    """Each has the group of the image that it was made from, and so stays in that image's fold."""
    kernel = trained.params["head.kernel"] / trained.calibration.temperature
    parts = []
    for means, label in itertools.product(_class_means(trained, images.taken(sample(rows, MOST_FITTED))), classes):
        others = rows[images.labels[rows] != label]
        bases = sample(others, min(max(MOST_STAND_INS // len(classes), 2), MOST_FOR_A_CLASS))
        moves = means[label] - means[images.labels[bases]]
        logits = images.logits[bases] + STRIDES[:, None, None] * (moves @ kernel)
        named = logits.argmax(2) == label
        kept = np.flatnonzero(named.any(0))
        first = named.argmax(0)[kept]
        features = images.features[bases[kept]] + STRIDES[first, None] * moves[kept]
        parts.append(Embedded(logits[first, kept], features, np.full(len(kept), label), images.groups[bases[kept]]))
    return Embedded.joined(parts)


def _class_means(trained: TrainedModel, images: Embedded) -> Iterator[np.ndarray]:
    """Two guesses at each class's mean feature at the site, up to an offset. A refit must suit both."""
    calibration, features = trained.calibration, images.features.astype(np.float64)
    logits = images.logits - images.logits.mean(1, keepdims=True)
    # The features that go with the class's logit here.
    at_site = (logits - logits.mean(0)).T @ features / len(features) / np.maximum(logits.std(0), 1e-12)[:, None]
    whitening, centres = calibration.whitening, calibration.centres
    if whitening is not None and centres is not None and len(centres) == logits.shape[1]:
        in_training = np.linalg.solve(whitening.T.astype(np.float64), centres.T).T
        in_training *= np.linalg.norm(features, axis=1).mean()
    else:
        # The model has not kept its classes' means, but its head points to them.
        kernel = trained.params["head.kernel"].T / calibration.temperature
        in_training = kernel * np.ptp(logits, axis=1).mean() / max((kernel**2).sum(1).mean(), 1e-12)
    for means in (at_site, in_training):
        # Classes lie closer together at a new site. The labelled ones show by how much.
        expected = means[images.labels] - means[images.labels].mean(0)
        yield means * np.clip((expected * features).sum() / max((expected**2).sum(), 1e-12), 0.25, 1)
