"""Deciding, from the training images, whether a horizontal flip keeps the label."""

import dataclasses
import logging

import numpy as np
from jax import Array

from pdg_jax.data.dataset import Dataset
from pdg_jax.data.loader import PlainImages
from pdg_jax.devices.mesh import Layout
from pdg_jax.devices.passes import BatchedForward
from pdg_jax.errors import listing
from pdg_jax.models.arrays import Params
from pdg_jax.models.binders import backbone_binder
from pdg_jax.models.kernels import Kernels
from pdg_jax.pretrained.weights import Weights
from pdg_jax.runs.experiment import Experiment
from pdg_jax.scoring.heads import Examples, out_of_fold_predictions
from pdg_jax.scoring.sampling import sample

log = logging.getLogger(__name__)

# The probe sees about this many images, shared equally among the classes, but at least 20 of each.
PROBED_IMAGES, PROBED_PER_CLASS = 280, 20
MIN_PER_CLASS, MIN_RECALL = 10, 0.4
# If a flip turns a class into another, the probe confuses the two, in plain images or in mirrored ones. So it must give
# a class's images their own class this many times as often as any one other.
MIN_LEAD = 2
# The share of a class's recognised images that the probe may miss once they are mirrored.
MAX_LOST = 0.2


def with_chosen_flips(
    experiment: Experiment, weights: Weights, dataset: Dataset, kernels: Kernels, layout: Layout
) -> Experiment:
    """Turns on horizontal flips if `data.flips` is auto and a linear probe shows that they keep the label."""
    data = experiment.settings.data
    if data.flips != "auto" or data.augmentation != "trivial" or data.benchmark or not weights.params:
        return experiment
    unproven = _unproven_classes(weights, dataset, kernels, layout)
    if unproven:
        log.info(
            "Images are not flipped, because a probe could not show that a mirrored image keeps its class: %s. "
            "If it does, set data.flips=horizontal.",
            listing(unproven, 3),
        )
    else:
        log.info("Images are flipped horizontally, because a probe recognises every class in mirrored images too.")
    data = dataclasses.replace(data, flips="none" if unproven else "horizontal")
    return dataclasses.replace(experiment, settings=dataclasses.replace(experiment.settings, data=data))


def _unproven_classes(weights: Weights, dataset: Dataset, kernels: Kernels, layout: Layout) -> list[str]:
    """The classes that a probe on the backbone's features misses, in plain images or in mirrored ones."""
    names, architecture = dataset.manifest.classes, weights.architecture
    by_class = {label: dataset.train_rows[dataset.train_labels == label] for label in np.unique(dataset.train_labels)}
    if rare := [names[label] for label, rows in by_class.items() if len(rows) < MIN_PER_CLASS]:
        return rare
    per_class = max(PROBED_IMAGES // len(by_class), PROBED_PER_CLASS)
    rows = np.sort(np.concatenate([sample(each, per_class) for each in by_class.values()]))
    bind = backbone_binder(architecture, kernels)

    def embed(params: Params, images: Array) -> list[Array]:
        backbone, pixels = bind(params), architecture.from_bytes(images)
        return [backbone(pixels), backbone(pixels[:, :, ::-1])]

    plain, mirrored = BatchedForward(embed, architecture, layout).over(
        layout.put_state(weights.params), PlainImages(dataset.prepared.records, rows), "Testing flips"
    )
    labels = dataset.labels[rows]
    examples = Examples(plain, labels, np.zeros(len(rows)), dataset.ties[rows])
    predictions = out_of_fold_predictions(examples, len(names), mirrored)
    return [
        names[label] for label in by_class if not _keeps_class(label, *(each[labels == label] for each in predictions))
    ]


def _keeps_class(label: int, plain: np.ndarray, mirrored: np.ndarray) -> bool:
    """From the probe's predictions for the images of one class, and for their mirror images."""

    def recognised(predictions: np.ndarray) -> bool:
        mistakes = np.unique(predictions[predictions != label], return_counts=True)[1]
        return (predictions == label).sum() >= max(MIN_RECALL * len(predictions), MIN_LEAD * mistakes.max(initial=0))

    few_lost = (mirrored == label).sum() >= (1 - MAX_LOST) * (plain == label).sum()
    return recognised(plain) and recognised(mirrored) and few_lost
