"""Finding what predicts the label besides the thing itself: a domain, a column of the table, or a cluster."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pdg_jax.data.covariates import Covariate, headings_of
from pdg_jax.data.dataset import Dataset
from pdg_jax.data.positive import positive_indices
from pdg_jax.devices.mesh import Layout
from pdg_jax.discovery.clusters import cluster, without_class_means
from pdg_jax.errors import UserError
from pdg_jax.labels import strata_of
from pdg_jax.scoring.cues import MOST_FITTED, Cue, class_aucs, class_shares
from pdg_jax.scoring.sampling import sample

# On the trap sets 4 to 16 clusters did about as well. Small data get one for this many images.
CLUSTERS, IMAGES_PER_CLUSTER = 8, 20
# A column with more values than this is an id or a note.
MOST_VALUES = 200


def look_alikes(features: np.ndarray, labels: np.ndarray, seed: int, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """Each image's cluster, and its distance from that cluster's centre.

    Each class's mean is taken from the features first. So a cluster is of what varies within the classes.
    """
    centred = without_class_means(features, strata_of(labels))
    count = min(CLUSTERS, max(len(labels) // IMAGES_PER_CLUSTER, 2), len(np.unique(centred[:, 0])))
    clusters = cluster(centred, count, seed, layout, None)
    return clusters, np.linalg.norm(without_class_means(centred, clusters), axis=1)


def predictive_power(cue: Cue, dataset: Dataset, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`class_aucs` of the cue alone on these rows, out of fold."""
    rows, space = sample(rows, MOST_FITTED), dataset.manifest.space
    positive = () if space.multilabel else positive_indices(dataset.config.positive, space.names)
    probabilities = cue.held_out_probabilities(space, dataset.labels[rows], rows, dataset.ties[rows])
    return class_aucs(space, dataset.labels[rows], probabilities, positive)


@dataclass(frozen=True)
class Shortcut:
    """A possible one: `auc` says whether it is."""

    name: str
    # "domain", "column" or "cluster".
    kind: str
    # For each row of the manifest. It is missing for an image that was not clustered.
    values: pd.Categorical
    # How well it alone predicts the label; with several labels, the one that it predicts best, which is `label`.
    auc: float
    label: int | None
    # For each value: its training images, and P(y | value). The last row of `shares` is P(y).
    images: np.ndarray
    shares: np.ndarray
    # For a cluster: each row's distance from its centre.
    distances: np.ndarray | None = None

    @classmethod
    def measure(
        cls, name: str, kind: str, values: pd.Categorical, dataset: Dataset, distances: np.ndarray | None = None
    ) -> "Shortcut":
        space, codes = dataset.manifest.space, np.asarray(values.codes, int)
        rows = dataset.train_rows[codes[dataset.train_rows] >= 0]
        cue, labels, ones = Cue(codes), dataset.labels[rows], np.ones(len(rows))
        aucs = pd.Series(predictive_power(cue, dataset, rows)[0]).dropna()
        label = int(aucs.idxmax()) if space.multilabel and len(aucs) else None
        auc = 0.5 if aucs.empty else max(aucs.max() if space.multilabel else aucs.mean(), 0.5)
        shares = np.vstack(
            [space.probabilities(cue.logits(space, labels, rows, ones)), class_shares(space, labels, ones)]
        )
        return cls(
            name,
            kind,
            values,
            float(auc),
            label,
            np.bincount(codes[rows], minlength=len(shares) - 1),
            shares,
            distances,
        )

    def to_json(self, dataset: Dataset) -> dict[str, Any]:
        """Each value that training has, with its training images of each class."""
        space, codes = dataset.manifest.space, self.values.codes[dataset.train_rows]
        hits = space.indicators(dataset.train_labels)[0]
        values = {
            str(self.values.categories[at]): dict(zip(space.names, hits[codes == at].sum(0).tolist(), strict=True))
            for at in np.flatnonzero(self.images)
        }
        label = None if self.label is None else space.names[self.label]
        return {"name": self.name, "kind": self.kind, "auc": self.auc, "label": label, "counts": values}


def find_shortcuts(dataset: Dataset, clustered: tuple[np.ndarray, np.ndarray] | None, layout: Layout) -> list[Shortcut]:
    """The strongest first. `clustered` are some rows and their features."""
    found = list(_in_table(dataset))
    if clustered:
        rows, features = clustered
        codes, distances = np.full(len(dataset.labels), -1), np.full(len(dataset.labels), np.inf)
        codes[rows], distances[rows] = look_alikes(features, dataset.labels[rows], 0, layout)
        values = pd.Categorical.from_codes(codes, pd.Index([f"cluster {at + 1}" for at in range(codes.max() + 1)]))
        found.append(Shortcut.measure("clusters of similar images", "cluster", values, dataset, distances))
    return sorted(found, key=lambda each: -each.auc)


def _in_table(dataset: Dataset) -> Iterator[Shortcut]:
    manifest = dataset.manifest
    if len(dataset.sources) > 1:
        yield Shortcut.measure("domain", "domain", pd.Categorical(manifest.rows["domain"]), dataset)
    for name in headings_of(manifest.rows):
        try:
            values = Covariate.in_rows(manifest.rows, name, "data.subgroups").categories()
        except UserError:  # The report's subgroups say why.
            continue
        if 1 < len(np.unique(values.codes[dataset.train_rows])) <= MOST_VALUES:
            yield Shortcut.measure(name, "column", values, dataset)
