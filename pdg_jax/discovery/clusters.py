"""Clustering features, and measuring how well clusters agree with other labellings."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from pdg_jax.devices.mesh import Layout
from pdg_jax.discovery.kmeans import kmeans, pca, relabel
from pdg_jax.errors import require

DIMENSIONS = 256
# Above this NMI with the classes, the clusters reflect the images' content more than their style.
CLASS_LIKE = 0.3


def without_class_means(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    sums = np.zeros((labels.max() + 1, features.shape[1]))
    np.add.at(sums, labels, features)
    return features - (sums / np.maximum(np.bincount(labels), 1)[:, None]).astype(np.float32)[labels]


@functools.lru_cache(maxsize=32)
def compiled(function: Callable[..., Any], layout: Layout, **static: int) -> Callable[..., Any]:
    """Compiled with the layout's options, so that a deterministic run finds the same clusters again."""
    return layout.jit(functools.partial(function, **static))


def sharded(points: np.ndarray, layout: Layout) -> Array:
    padded = np.pad(points, ((0, layout.round_up(len(points)) - len(points)), (0, 0)))
    return jax.make_array_from_callback(padded.shape, layout.rows, padded.__getitem__)


def reduced(features: np.ndarray, layout: Layout) -> Array:
    count = len(features)
    dimensions = max(min(DIMENSIONS, count - 1, features.shape[1]), 1)
    return compiled(pca, layout, count=count, dimensions=dimensions)(sharded(features, layout))


def check_enough_to_cluster(clusters: int, images: int) -> None:
    require(clusters <= images, f"method.clusters={clusters} is more than the {images} training images.")


def cluster(features: np.ndarray, clusters: int, seed: int, layout: Layout, previous: np.ndarray | None) -> np.ndarray:
    """Each image's cluster, numbered to agree with `previous`."""
    count = len(features)
    check_enough_to_cluster(clusters, count)
    require(np.isfinite(features).all(), "The features to cluster are not finite. Lower optim.lr.")
    found = compiled(kmeans, layout, count=count, clusters=clusters)(
        reduced(features, layout), key=jax.random.key(seed)
    )
    labels = layout.fetch(found.labels)[:count]
    require(
        len(np.unique(labels)) == clusters,
        f"The training images have fewer than {clusters} distinct features. Are they copies? Lower method.clusters.",
    )
    return relabel(labels, previous, clusters)


def agreements(
    labels: np.ndarray, classes: np.ndarray, domains: np.ndarray, previous: np.ndarray | None
) -> dict[str, float]:
    """NMI with the classes, with the true domains if there are several, and with the previous clustering."""
    scores = {"nmi_class": nmi(labels, classes)}
    scores |= {"nmi_domain": nmi(labels, domains)} if domains.any() else {}
    return scores | ({} if previous is None else {"nmi_previous": nmi(labels, previous, "arithmetic")})


def notes_on_clusters(labels: np.ndarray | None, classes: np.ndarray) -> list[str]:
    """A note for the results if the clusters follow the classes. Correcting that would change the method."""
    if labels is None or (agreement := nmi(labels, classes)) <= CLASS_LIKE:
        return []
    return [f"The clusters follow the classes (NMI {agreement:.2f}), so they do not represent domains."]


def nmi(first: np.ndarray, second: np.ndarray, normaliser: str = "geometric") -> float:
    """Normalised mutual information: 0 if exactly one labelling is constant, and 1 if both are."""
    from sklearn.metrics import normalized_mutual_info_score

    return float(normalized_mutual_info_score(first, second, average_method=normaliser))
