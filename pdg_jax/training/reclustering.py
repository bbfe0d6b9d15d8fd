"""Clustering during a run: to find the domains that it trains with, and for the log of `train.track_clusters`."""

import logging
from typing import Any

import numpy as np

from pdg_jax.data.dataset import Dataset
from pdg_jax.data.loader import PlainImages
from pdg_jax.discovery.clusters import agreements, cluster, without_class_means
from pdg_jax.discovery.features import Embedder, rescale_blocks, views_of
from pdg_jax.scoring.sampling import sample
from pdg_jax.training.budget import clustering_steps
from pdg_jax.training.run_step import RunState, RunStep

log = logging.getLogger(__name__)

TRACKED_BLOCKS, TRACKED_CLUSTERS, MAX_TRACKED_IMAGES = (1, 5, 8, 12), 4, 5000
# Above this NMI with the classes, the clusters reflect the images' content more than their style.
CLASS_LIKE = 0.3


class Reclustering:
    def __init__(self, step: RunStep, dataset: Dataset) -> None:
        self.step, self.dataset = step, dataset
        # Both are checkpointed: each clustering by the updates done before it, and each tracked block's last clusters.
        self.history: dict[str, np.ndarray] = {}
        self.tracked: dict[str, np.ndarray] = {}
        self.discovery, task = step.method.discovery, step.task
        self.steps = clustering_steps(step.method, task.steps, task.steps_per_epoch)
        parts = (step.architecture, step.spec.kernels, step.layout)
        if self.discovery:
            self.embedder = Embedder(*parts, views_of(self.discovery))
        if step.settings.train.track_clusters:
            statistic = self.discovery.statistic if self.discovery else "class_token"
            blocks = rescale_blocks(step.architecture.depth, TRACKED_BLOCKS)
            self.tracker = Embedder(*parts, [(block, statistic) for block in blocks])

    def before_update(self, state: RunState, done: int) -> tuple[RunState, dict[str, Any]]:
        """The state with any new clusters, and what to log. If a stop abandons a pass, nothing has changed."""
        notes: dict[str, Any] = {}
        tracked = self.tracked
        if self.step.settings.train.track_clusters and done % self.step.task.steps_per_epoch == 0:
            tracked, notes = self._track(state)
        if done in self.steps:
            state, found = self._recluster(state, done)
            notes |= found
        self.tracked = tracked
        return state, notes

    def clusters_at(self, selected: int, state: RunState, done: int) -> np.ndarray | None:
        """The clusters that the model of step `selected` last trained with, in a run that ended after `done`."""
        if not self.discovery:
            return None
        made = max(step for step in self.steps if step < max(selected, 1))
        if str(made) in self.history:
            return self.history[str(made)]
        if any(made < step < done for step in self.steps):
            log.warning("clusters.csv has the run's last clusters, because its checkpoint holds no earlier ones.")
        return self.step.layout.fetch(state.clusters)

    def _recluster(self, state: RunState, done: int) -> tuple[RunState, dict[str, Any]]:
        assert self.discovery
        dataset, records, layout = self.dataset, self.dataset.prepared.records, self.step.layout
        views = self.embedder(self.step.compiled_finished(state), PlainImages(records, dataset.train_rows))
        previous = layout.fetch(state.clusters) if done > self.steps[0] else None
        labels = self._cluster(np.hstack(list(views.values())), dataset.train_strata, self.discovery.clusters, previous)
        sizes = np.bincount(labels)
        scores = agreements(labels, dataset.train_strata, dataset.train_domains, previous)
        described = ", ".join(f"{name} {value:.2f}" for name, value in scores.items())
        log.info("Clustered before step %d: sizes %s, %s", done + 1, sizes.tolist(), described)
        # Only reported, because correcting it would change the method.
        if (agreement := scores["nmi_class"]) > CLASS_LIKE:
            fix = "" if self.discovery.centre_classes else " method.centre_classes=True counters that."
            log.warning("The clusters follow the classes (NMI %.2f) rather than domains.%s", agreement, fix)
        self.history[str(done)] = labels.astype(np.min_scalar_type(self.discovery.clusters))
        state = state.replace(clusters=layout.put_state(labels))
        if self.discovery.sizes_in_state:
            state = state.replace(method=state.method | {"sizes": layout.put_state(sizes.astype(np.float32))})
        return state, {"cluster_sizes": sizes.tolist(), **scores}

    def _cluster(
        self, features: np.ndarray, classes: np.ndarray, count: int, previous: np.ndarray | None
    ) -> np.ndarray:
        if self.discovery and self.discovery.centre_classes:
            features = without_class_means(features, classes)
        return cluster(features, count, self.step.settings.seed, self.step.layout, previous)

    def _track(self, state: RunState) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        dataset, tracked, notes = self.dataset, {}, dict[str, float]()
        chosen = sample(np.arange(len(dataset.train_rows)), MAX_TRACKED_IMAGES)
        classes, domains = dataset.train_strata[chosen], dataset.train_domains[chosen]
        images = PlainImages(dataset.prepared.records, dataset.train_rows[chosen])
        for (block, _), features in self.tracker(self.step.compiled_finished(state), images).items():
            name, count = f"block_{block}", self.discovery.clusters if self.discovery else TRACKED_CLUSTERS
            previous = self.tracked.get(name)
            tracked[name] = self._cluster(features, classes, count, previous)
            scores = agreements(tracked[name], classes, domains, previous)
            notes |= {f"{name}/{kind}": value for kind, value in scores.items()}
        return tracked, notes
