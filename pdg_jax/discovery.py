"""Finding domains without labels: embed the images, cluster them, and choose how."""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from pdg_jax.config import AUTO
from pdg_jax.data.records import Records
from pdg_jax.errors import require
from pdg_jax.kmeans import kmeans, pca, relabel
from pdg_jax.methods.base import Discovery
from pdg_jax.metrics import nmi
from pdg_jax.models.architecture import Architecture
from pdg_jax.models.classifier import Params, binder
from pdg_jax.models.kernels import Kernels
from pdg_jax.models.vit import ViT
from pdg_jax.passes import Pass
from pdg_jax.sharding import Layout

log = logging.getLogger(__name__)

DIMENSIONS = 256
STATISTICS = ("class_token", "patch_statistics")
CLUSTER_COUNTS, RESAMPLES = (2, 3, 4, 5, 6), 6
# Above this NMI with the classes, clusters say more about what is shown than about how.
CLASS_LIKE = 0.3

# A block, counted from 1, and a statistic.
View = tuple[int, str]


class Embedder:
    """Statistics of the residual stream, with no prompt, dropout or augmentation."""

    def __init__(self, architecture: Architecture, kernels: Kernels, layout: Layout, views: Sequence[View]) -> None:
        deepest = max(block for block, _ in views)
        require(
            deepest <= architecture.depth,
            f"Clustering reads block {deepest}, and the backbone has {architecture.depth}. Lower method.cluster_block.",
        )
        self.views, self.special = tuple(views), 1 + architecture.registers
        self.bind = binder(nnx.eval_shape(lambda: ViT(architecture, nnx.Rngs(0), kernels)))
        self.forward = Pass(self._embed, architecture, layout)

    def _embed(self, params: Params, images: Array) -> list[Array]:
        backbone = self.bind(params)
        tokens, found = backbone.embed(backbone.architecture.from_bytes(images)), {}
        for start, stop in itertools.pairwise(sorted({0, *(block for block, _ in self.views)})):
            tokens = backbone.advance(tokens, start, stop)
            patches = tokens[:, self.special :]
            found[stop, "class_token"] = tokens[:, 0]
            found[stop, "patch_statistics"] = jnp.hstack([patches.mean(1), jnp.sqrt(patches.var(1) + 1e-5)])
        return [found[view] for view in self.views]

    def __call__(self, params: Params, records: Records, rows: np.ndarray) -> dict[View, np.ndarray]:
        backbone = {
            name.removeprefix("backbone."): each for name, each in params.items() if name.startswith("backbone.")
        }
        return dict(zip(self.views, self.forward.over(backbone, records, rows), strict=True))


def views_of(discovery: Discovery) -> list[View]:
    return [(block, discovery.statistic) for block in discovery.blocks]


def twelfths(depth: int, blocks: Sequence[int]) -> list[int]:
    """The blocks that lie as deep as these do among twelve."""
    return sorted({math.ceil(block * depth / 12) for block in blocks})


def without_class_means(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    sums = np.zeros((labels.max() + 1, features.shape[1]))
    np.add.at(sums, labels, features)
    return features - (sums / np.maximum(np.bincount(labels), 1)[:, None]).astype(np.float32)[labels]


def _placed(points: np.ndarray, layout: Layout) -> Array:
    padded = np.pad(points, ((0, layout.round_up(len(points)) - len(points)), (0, 0)))
    return jax.make_array_from_callback(padded.shape, layout.rows, padded.__getitem__)


def _reduced(features: np.ndarray, layout: Layout) -> Array:
    count = len(features)
    return pca(_placed(features, layout), count, max(min(DIMENSIONS, count - 1, features.shape[1]), 1))


def cluster(features: np.ndarray, clusters: int, seed: int, layout: Layout, previous: np.ndarray | None) -> np.ndarray:
    """Each image's cluster, numbered to agree with `previous`."""
    count = len(features)
    require(clusters <= count, f"method.clusters={clusters} is more than the {count} training images.")
    require(np.isfinite(features).all(), "The features to cluster are not finite. Lower optim.lr.")
    found = kmeans(_reduced(features, layout), count, clusters, jax.random.key(seed))
    labels = layout.fetch(found.labels)[:count]
    require(
        len(np.unique(labels)) == clusters,
        f"The training images have fewer than {clusters} distinct features. Are they copies? Lower method.clusters.",
    )
    return relabel(labels, previous, clusters)


def agreements(
    labels: np.ndarray, classes: np.ndarray, domains: np.ndarray, previous: np.ndarray | None
) -> dict[str, float]:
    """NMI with the classes, with the true domains if there are several, and with the clustering before."""
    scores = {"nmi_class": nmi(labels, classes)}
    scores |= {"nmi_domain": nmi(labels, domains)} if domains.any() else {}
    return scores | ({} if previous is None else {"nmi_previous": nmi(labels, previous, "arithmetic")})


def is_open(discovery: Discovery) -> bool:
    return AUTO in (discovery.clusters, *discovery.blocks) or discovery.statistic == "auto"


def candidate_views(discovery: Discovery, depth: int) -> list[View]:
    blocks = twelfths(depth, (1, 3, 5, 7, 9)) if AUTO in discovery.blocks else discovery.blocks
    return list(itertools.product(blocks, STATISTICS if discovery.statistic == "auto" else [discovery.statistic]))


def choose(
    discovery: Discovery, features: dict[View, np.ndarray], classes: np.ndarray, seed: int, layout: Layout
) -> Discovery:
    """Settles what is AUTO, by the highest stability less NMI with the classes. No domain label is read."""
    require(len(classes) >= 4 * max(discovery.clusters, 2), "There are too few images to choose how to cluster them.")
    counts = CLUSTER_COUNTS if discovery.clusters == AUTO else (discovery.clusters,)
    merits = {}
    for view, values in features.items():
        values = without_class_means(values, classes) if discovery.centre_classes else values
        points = layout.fetch(_reduced(values, layout))[: len(classes)]
        for count in counts:
            if 4 * count <= len(classes):
                merits[view, count] = merit(points, classes, count, seed, layout)
    (block, statistic), count = max(merits, key=merits.__getitem__)
    log.info("Chose %d clusters of the %s at block %d.", count, statistic.replace("_", " "), block)
    return dataclasses.replace(discovery, clusters=count, blocks=(block,), statistic=statistic)


def merit(points: np.ndarray, classes: np.ndarray, clusters: int, seed: int, layout: Layout) -> float:
    """Clusters random halves and assigns all points by each: their mean NMI with one another, less with the classes."""
    rng, fit = np.random.default_rng(seed), functools.partial(kmeans, count=len(points) // 2, clusters=clusters)
    labellings = []
    for resample in range(RESAMPLES):
        half = _placed(points[rng.permutation(len(points))[: len(points) // 2]], layout)
        centres = layout.fetch(fit(half, key=jax.random.key(resample)).centres)
        labellings.append(np.argmin(np.square(centres).sum(1) - 2 * points @ centres.T, axis=1))
    stability = np.mean([nmi(first, second) for first, second in itertools.combinations(labellings, 2)])
    return float(stability - np.mean([nmi(labels, classes) for labels in labellings]))
