"""Choosing the block, the statistic and the number of clusters, with no domain label."""

import dataclasses
import itertools
import logging

import jax
import numpy as np

from pdg_jax.config import AUTO
from pdg_jax.devices.mesh import Layout
from pdg_jax.discovery.clusters import compiled, nmi, reduced, sharded, without_class_means
from pdg_jax.discovery.features import View, rescale_blocks
from pdg_jax.discovery.kmeans import kmeans
from pdg_jax.errors import require
from pdg_jax.methods.base import Discovery

log = logging.getLogger(__name__)

STATISTICS = ("class_token", "patch_statistics")
CLUSTER_COUNTS, RESAMPLES = (2, 3, 4, 5, 6), 6


def needs_choosing(discovery: Discovery) -> bool:
    """Whether any setting is still automatic."""
    return AUTO in (discovery.clusters, *discovery.blocks) or discovery.statistic == "auto"


def candidate_views(discovery: Discovery, depth: int) -> list[View]:
    blocks = rescale_blocks(depth, (1, 3, 5, 7, 9)) if AUTO in discovery.blocks else discovery.blocks
    return list(itertools.product(blocks, STATISTICS if discovery.statistic == "auto" else [discovery.statistic]))


def check_enough_to_choose(discovery: Discovery, images: int) -> None:
    require(images >= 4 * max(discovery.clusters, 2), "There are too few images to choose the clustering settings.")


def choose(
    discovery: Discovery, features: dict[View, np.ndarray], classes: np.ndarray, seed: int, layout: Layout
) -> Discovery:
    """Resolves the AUTO settings to those with the highest `clustering_score`. No domain label is read."""
    check_enough_to_choose(discovery, len(classes))
    counts = CLUSTER_COUNTS if discovery.clusters == AUTO else (discovery.clusters,)
    scores = {}
    for view, values in features.items():
        values = without_class_means(values, classes) if discovery.centre_classes else values
        points = layout.fetch(reduced(values, layout))[: len(classes)]
        for count in counts:
            if 4 * count <= len(classes):
                scores[view, count] = clustering_score(points, classes, count, seed, layout)
    (block, statistic), count = max(scores, key=scores.__getitem__)
    log.info("Chose %d clusters of the %s at block %d.", count, statistic.replace("_", " "), block)
    return dataclasses.replace(discovery, clusters=count, blocks=(block,), statistic=statistic)


def clustering_score(points: np.ndarray, classes: np.ndarray, clusters: int, seed: int, layout: Layout) -> float:
    """Stability (the mean NMI between clusterings fitted on random halves) minus their mean NMI with the classes."""
    rng, fit = np.random.default_rng(seed), compiled(kmeans, layout, count=len(points) // 2, clusters=clusters)
    labellings = []
    for resample in range(RESAMPLES):
        half = sharded(points[rng.permutation(len(points))[: len(points) // 2]], layout)
        centres = layout.fetch(fit(half, key=jax.random.key(resample)).centres)
        labellings.append(np.argmin(np.square(centres).sum(1) - 2 * points @ centres.T, axis=1))
    stability = np.mean([nmi(first, second) for first, second in itertools.combinations(labellings, 2)])
    return float(stability - np.mean([nmi(labels, classes) for labels in labellings]))
