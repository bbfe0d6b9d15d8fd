"""k-means beside scikit-learn's: 4 clusters, 10 restarts, 256 dimensions."""

import argparse

import numpy as np

from measure.sides import Side, alternate, running, show, spread

WIDTH, CLUSTERS, RESTARTS = 256, 4, 10


class Rival:
    def __init__(self, rows: int, ours: bool) -> None:
        """Overlapping blobs with a falling spectrum, like features after PCA, so that no run converges at once."""
        rng, self.ours = np.random.default_rng(0), ours
        centres = rng.normal(size=(12, WIDTH))[rng.integers(12, size=rows)]
        self.points = ((centres + rng.normal(size=(rows, WIDTH))) / np.sqrt(1 + np.arange(WIDTH))).astype(np.float32)

    def fit(self) -> float:
        if self.ours:
            import jax

            from pdg_jax.discovery.kmeans import kmeans

            return float(kmeans(self.points, len(self.points), CLUSTERS, jax.random.key(0), RESTARTS).inertia)
        from sklearn.cluster import KMeans

        return float(KMeans(CLUSTERS, n_init=RESTARTS, random_state=0).fit(self.points).inertia_)


def clustering(flags: argparse.Namespace) -> None:
    with running() as sides:
        sides |= {name: Side("clustering:Rival", flags.rows, name == "pdg_jax") for name in ("pdg_jax", "scikit-learn")}
        inertias = {name: side.ask("fit")[0] for name, side in sides.items()}
        seconds = alternate(sides, "fit", flags.rounds)
    show([{"side": name, "seconds": spread(seconds[name]), "inertia": f"{inertias[name]:.0f}"} for name in seconds])
