"""Discovery during a run: the clusters that train, and those that are only watched."""

import logging
from typing import Any

import numpy as np

from pdg_jax.data.dataset import Dataset
from pdg_jax.data.loader import PlainImages
from pdg_jax.discovery.clusters import agreements, cluster, notes_on_clusters, without_class_means
from pdg_jax.discovery.features import Embedder, rescale_blocks, views_of
from pdg_jax.scoring.sampling import sample
from pdg_jax.training.budget import clustering_steps
from pdg_jax.training.run_step import RunState, RunStep

log = logging.getLogger(__name__)

WATCHED_BLOCKS, WATCHED_CLUSTERS, MOST_WATCHED = (1, 5, 8, 12), 4, 5000


class Reclustering:
    def __init__(self, step: RunStep, dataset: Dataset) -> None:
        self.step, self.dataset = step, dataset
        # Both are checkpointed: each clustering by the updates done before it, and each watched block's last clusters.
        self.history: dict[str, np.ndarray] = {}
        self.watched: dict[str, np.ndarray] = {}
        self.plan, task = step.method.discovery, step.task
        self.steps = clustering_steps(step.method, task.steps, task.steps_per_epoch)
        parts = (step.architecture, step.spec.kernels, step.layout)
        if self.plan:
            self.embedder = Embedder(*parts, views_of(self.plan))
        if step.settings.train.track_clusters:
            statistic = self.plan.statistic if self.plan else "class_token"
            blocks = rescale_blocks(step.architecture.depth, WATCHED_BLOCKS)
            self.watcher = Embedder(*parts, [(block, statistic) for block in blocks])

    def before_update(self, state: RunState, done: int) -> tuple[RunState, dict[str, Any]]:
        """The state with any new clusters, and what to log. If a stop abandons a pass, nothing has changed."""
        notes: dict[str, Any] = {}
        watched = self.watched
        if self.step.settings.train.track_clusters and done % self.step.task.steps_per_epoch == 0:
            watched, notes = self._watch(state)
        if done in self.steps:
            state, found = self._recluster(state, done)
            notes |= found
        self.watched = watched
        return state, notes

    def clusters_at(self, selected: int, state: RunState, done: int) -> np.ndarray | None:
        """The clusters that the model of step `selected` last trained with, in a run that ended after `done`."""
        if not self.plan:
            return None
        made = max(step for step in self.steps if step < max(selected, 1))
        if str(made) in self.history:
            return self.history[str(made)]
        if any(made < step < done for step in self.steps):
            log.warning("clusters.csv has the run's last clusters, because its checkpoint holds no earlier ones.")
        return self.step.layout.fetch(state.clusters)

    def _recluster(self, state: RunState, done: int) -> tuple[RunState, dict[str, Any]]:
        assert self.plan
        dataset, layout = self.dataset, self.step.layout
        views = self.embedder(
            self.step.compiled_finished(state), PlainImages(dataset.prepared.records, dataset.train_rows)
        )
        previous = layout.fetch(state.clusters) if done > self.steps[0] else None
        labels = self._cluster(np.hstack(list(views.values())), dataset.train_labels, self.plan.clusters, previous)
        sizes = np.bincount(labels)
        scores = agreements(labels, dataset.train_labels, dataset.train_domains, previous)
        described = ", ".join(f"{name} {value:.2f}" for name, value in scores.items())
        log.info("Clustered before step %d: sizes %s, %s", done + 1, sizes.tolist(), described)
        for note in notes_on_clusters(labels, dataset.train_labels):
            log.warning("%s%s", note, "" if self.plan.centre_classes else " method.centre_classes=True counters that.")
        self.history[str(done)] = labels.astype(np.min_scalar_type(self.plan.clusters))
        state = state.replace(clusters=layout.put_state(labels))
        if self.plan.sizes_in_state:
            state = state.replace(method=state.method | {"sizes": layout.put_state(sizes.astype(np.float32))})
        return state, {"cluster_sizes": sizes.tolist(), **scores}

    def _cluster(
        self, features: np.ndarray, classes: np.ndarray, count: int, previous: np.ndarray | None
    ) -> np.ndarray:
        if self.plan and self.plan.centre_classes:
            features = without_class_means(features, classes)
        return cluster(features, count, self.step.settings.seed, self.step.layout, previous)

    def _watch(self, state: RunState) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        dataset, watched, notes = self.dataset, {}, dict[str, float]()
        chosen = sample(np.arange(len(dataset.train_rows)), MOST_WATCHED)
        classes, domains = dataset.train_labels[chosen], dataset.train_domains[chosen]
        views = self.watcher(
            self.step.compiled_finished(state), PlainImages(dataset.prepared.records, dataset.train_rows[chosen])
        )
        for (block, _), features in views.items():
            name, count = f"block_{block}", self.plan.clusters if self.plan else WATCHED_CLUSTERS
            previous = self.watched.get(name)
            watched[name] = self._cluster(features, classes, count, previous)
            scores = agreements(watched[name], classes, domains, previous)
            notes |= {f"{name}/{kind}": value for kind, value in scores.items()}
        return watched, notes
