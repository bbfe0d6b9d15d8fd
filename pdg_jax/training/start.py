"""What a new run fits on the initial backbone's features: whether to flip, how to cluster, and a warm-started head."""

import dataclasses
import logging

import jax
import numpy as np
import pandas as pd
from jax import Array

from pdg_jax.config import AUTO
from pdg_jax.data.dataset import Dataset
from pdg_jax.data.loader import PlainImages
from pdg_jax.devices.hardware import choose_kernels
from pdg_jax.devices.mesh import Layout
from pdg_jax.devices.passes import BatchedForward
from pdg_jax.discovery.clusters import MAX_IMAGES_FOR_CHOOSING, choose, needs_choosing
from pdg_jax.discovery.features import Embedder, candidate_views
from pdg_jax.errors import listing
from pdg_jax.inference.frozen import FrozenBackbone
from pdg_jax.methods.model import build_backbone, keys_of
from pdg_jax.models.arrays import Params, parameters, within
from pdg_jax.pretrained.weights import Weights
from pdg_jax.runs.experiment import Experiment
from pdg_jax.scoring.heads import FOR_EACH_CLASS, MOST_FOR_HEAD, Examples, fit_probe, out_of_fold_predictions
from pdg_jax.scoring.sampling import sample, sample_order
from pdg_jax.training.run_step import RunState, RunStep

log = logging.getLogger(__name__)

# The flip probe sees about this many images, shared equally among the classes, but at least 20 of each.
PROBED_IMAGES, PROBED_PER_CLASS = 280, 20
MIN_PER_CLASS, MIN_RECALL = 10, 0.4
# If a flip turns a class into another, the probe confuses the two, in plain images or in mirrored ones. So it must give
# a class's images their own class this many times as often as any one other.
MIN_LEAD = 2
# The share of a class's recognised images that the probe may miss once they are mirrored.
MAX_LOST = 0.2
# Random features are small and about to change. A head scaled up to fit them would make the first steps unstable.
SCRATCH_C = 0.01


def with_chosen_flips(experiment: Experiment, weights: Weights, dataset: Dataset, layout: Layout) -> Experiment:
    """Turns on horizontal flips if `data.flips` is auto and a linear probe shows that they keep the label."""
    data = experiment.settings.data
    matters = experiment.method.takes_steps or experiment.settings.model.test_flips == "auto"
    if data.flips != "auto" or data.augmentation != "trivial" or data.benchmark or not (weights.params and matters):
        return experiment
    if unproven := _unproven_classes(initial_backbone(experiment, weights, layout), dataset):
        log.info(
            "Images are not flipped, because a probe could not show that a mirrored image keeps its class: %s. "
            "If it does, set data.flips=horizontal.",
            listing(unproven, 3),
        )
    else:
        log.info("Images are flipped horizontally, because a probe recognises every class in mirrored images too.")
    return experiment.with_keys({"data.flips": "none" if unproven else "horizontal"})


def initial_backbone(experiment: Experiment, weights: Weights, layout: Layout) -> FrozenBackbone:
    """From scratch, it has the random weights with which the run starts."""
    architecture, settings = weights.architecture, experiment.settings
    kernels = choose_kernels(settings.runtime, layout, architecture)
    if not weights.params:
        drawn = build_backbone(architecture, kernels, None, keys_of(settings.seed)[0])
        weights = Weights(architecture, jax.device_get(parameters(drawn)))
    return FrozenBackbone(weights, kernels, layout)


def rows_of_each_class(dataset: Dataset) -> np.ndarray:
    """A sample of the training images, on which a probe decides something before the run."""
    by_class = [dataset.train_rows[dataset.train_strata == each] for each in np.unique(dataset.train_strata)]
    per_class = max(PROBED_IMAGES // len(by_class), PROBED_PER_CLASS)
    return np.sort(np.concatenate([sample(each, per_class) for each in by_class]))


def _unproven_classes(backbone: FrozenBackbone, dataset: Dataset) -> list[str]:
    """The classes that a probe on the backbone's features misses, in plain images or in mirrored ones."""
    names, rows = dataset.strata_names, rows_of_each_class(dataset)
    labels = dataset.strata[rows]
    present, counts = np.unique(labels, return_counts=True)
    if rare := [names[label] for label in present[counts < MIN_PER_CLASS]]:
        return rare
    features, mirrored_features = (backbone.features(dataset.prepared.records, rows, axes) for axes in ((), (2,)))
    examples = Examples(features, labels, np.zeros(len(rows)), dataset.ties[rows])
    plain, mirrored = out_of_fold_predictions(examples, len(names), mirrored_features)
    return [names[each] for each in present if not _keeps_class(each, plain[labels == each], mirrored[labels == each])]


def _keeps_class(label: int, plain: np.ndarray, mirrored: np.ndarray) -> bool:
    """From the probe's predictions for the images of one class, and for their mirror images."""

    def recognised(predictions: np.ndarray) -> bool:
        mistakes = np.unique(predictions[predictions != label], return_counts=True)[1]
        return (predictions == label).sum() >= max(MIN_RECALL * len(predictions), MIN_LEAD * mistakes.max(initial=0))

    few_lost = (mirrored == label).sum() >= (1 - MAX_LOST) * (plain == label).sum()
    return recognised(plain) and recognised(mirrored) and few_lost


def with_chosen_discovery(experiment: Experiment, weights: Weights, dataset: Dataset, layout: Layout) -> Experiment:
    discovery, seed, architecture = experiment.method.discovery, experiment.settings.seed, weights.architecture
    if not (discovery and needs_choosing(discovery)):
        return experiment
    backbone, rows = initial_backbone(experiment, weights, layout), sample(dataset.train_rows, MAX_IMAGES_FOR_CHOOSING)
    embedder = Embedder(architecture, backbone.kernels, layout, candidate_views(discovery, architecture.depth))
    features = embedder(
        layout.put_state(in_model(backbone.weights.params)), PlainImages(dataset.prepared.records, rows)
    )
    chosen = choose(discovery, features, dataset.strata[rows], seed, layout)
    return dataclasses.replace(experiment, method=experiment.method.with_discovery(chosen))


def in_model(backbone: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {f"backbone.{name}": value for name, value in backbone.items()}


def probe_rows(dataset: Dataset, most: int) -> np.ndarray:
    """The training images for `train.probe_images`: a random sample that has some of even the rarest class."""
    rows, labels = dataset.train_rows, dataset.train_strata
    if not most:
        return sample(rows, max(MOST_FOR_HEAD, FOR_EACH_CLASS * len(dataset.manifest.classes)))
    # In `sample`'s own order, so that the outlier distance finds its images' features in the cache.
    order = sample_order(len(rows))
    rank = pd.Series(order).groupby(labels[order]).cumcount().to_numpy()
    return rows[np.sort(order[np.argsort(np.minimum(rank, MIN_PER_CLASS), kind="stable")[:most]])]


def first_state(step: RunStep, weights: Weights, inherited: Params, dataset: Dataset) -> RunState:
    """`inherited` are an earlier model's head and prompts, in continued training."""
    settings, architecture = step.settings, step.architecture
    state = step.initial_state(keys_of(settings.seed)[0], in_model(weights.params) | inherited)
    if not settings.train.warm_start:
        return state

    def with_prompts(params: Params, images: Array) -> Array:
        return step.method.predict(step.train_step.bind(params), architecture.from_bytes(images)).features

    rows, records = probe_rows(dataset, settings.train.probe_images), dataset.prepared.records
    # Untrained prompts would only add noise, but trained ones are part of the features that the head reads.
    if any(name.startswith("prompts.") for name in inherited):
        forward = BatchedForward(with_prompts, architecture, step.layout)
        features = forward.over(state.params | state.variables, PlainImages(records, rows), "Embedding")
    else:
        params = weights.params or step.layout.fetch(within("backbone", state.params))
        features = FrozenBackbone(Weights(architecture, params), step.spec.kernels, step.layout).features(records, rows)
    domains = dataset.manifest.rows["domain"].to_numpy()
    offsets = dataset.offsets.of(rows) if dataset.offsets else None
    examples = Examples(features, dataset.labels[rows], domains[rows], dataset.ties[rows], offsets)
    earlier = inherited if "head.kernel" in inherited else None
    c = settings.train.probe_c
    if c == AUTO and not weights.params and step.method.takes_steps:
        c = SCRATCH_C
    head = fit_probe(examples, step.task.classes, c, settings.data.balance != "none", earlier)
    return state.replace(params=state.params | step.layout.put_state(head))
