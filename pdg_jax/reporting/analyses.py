"""The figures that run the model: distances between domains, prompts and clusters."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import stats
from sklearn.manifold import TSNE

from pdg_jax.data.dataset import Dataset
from pdg_jax.data.loader import PlainImages
from pdg_jax.devices.passes import BatchedForward
from pdg_jax.discovery.clusters import without_class_means
from pdg_jax.discovery.features import Embedder, views_of
from pdg_jax.errors import require
from pdg_jax.inference.trained import TrainedModel, announce_import
from pdg_jax.methods.base import Prediction
from pdg_jax.reporting.drawing import COLOURS, MOST_SETS, chart, short
from pdg_jax.reporting.page import Chart, Gallery, Item
from pdg_jax.reporting.runs import ReportedRun, positions
from pdg_jax.runs.experiment import parse_method
from pdg_jax.scoring.sampling import sample
from pdg_jax.scoring.score_tables import UNDEFINED, Table, percent
from pdg_jax.store import run_folder

# Images from each domain, or this many for each class if that is more.
SAMPLE, FOR_EACH_CLASS = 300, 5
MOST_EMBEDDED, SHOWN = 2000, 8


@dataclass(frozen=True)
class Analysis:
    run: ReportedRun
    dataset: Dataset
    trained: TrainedModel

    def items(self) -> Iterator[Item]:
        parts, most = self.dataset.parts, max(SAMPLE, FOR_EACH_CLASS * len(self.run.predictor.space))
        targets = {f"{name} (target)": sample(rows, most) for name, rows in list(parts.targets.items())[:MOST_SETS]}
        sets = {name: sample(rows, most) for name, rows in list(parts.validation.items())[:MOST_SETS]} | targets
        outputs = {name: self.trained.outputs(self.dataset.prepared.records, rows) for name, rows in sets.items()}
        yield f"These analyses use up to {most} images of each target, and of each source's validation set."
        if len(sets) > 1:
            yield from self._distances(sets, outputs)
        if weights := {name: each.domain_weights for name, each in outputs.items() if each.domain_weights is not None}:
            prompts = self.trained.predictor.domains
            rows = [
                [name, *(f"{each[:, k].mean():.2f} ({np.mean(each.argmax(1) == k):.0%})" for k in range(len(prompts)))]
                for name, each in weights.items()
            ]
            caption = "The adapter's mean weight for each prompt, and the share of images in which it is the largest."
            yield Table("adapter", caption, ["images", *prompts], rows)
        if targets and self.trained.predictor.members == 1 and self.trained.predictor.spec.method.has_domain_prompts:
            yield from self._prompts(targets, outputs)
        if (self.run.folder / run_folder.CLUSTERS).exists():
            yield from self._clusters()

    @functools.cached_property
    def _training_clusters(self) -> np.ndarray:
        file = self.run.folder / run_folder.CLUSTERS
        listed = run_folder.read_table(file, ["domain", "path", "cluster"])
        found = positions(self.dataset.manifest.rows.iloc[self.dataset.train_rows], listed)
        clusters = pd.to_numeric(listed["cluster"], errors="coerce")
        require(
            (found >= 0).all() and clusters.isin(range(len(clusters))).all(),
            f"{file} was truncated or edited, and lacks some training image's cluster. {run_folder.FINISH_AGAIN}",
        )
        return clusters.to_numpy(int)[found]

    def _over(self, function: Any) -> Any:
        """Returns a function that applies `function(model, standardised images)` to some rows."""
        trained, predictor, records = self.trained, self.trained.predictor, self.dataset.prepared.records
        forward = BatchedForward(
            lambda params, images: function(predictor.spec.bind(params), predictor.architecture.from_bytes(images)),
            predictor.architecture,
            trained.layout,
        )
        return lambda rows, params=trained.placed: forward.over(params, PlainImages(records, rows))

    def _distances(self, sets: dict[str, np.ndarray], outputs: dict[str, Prediction]) -> Iterator[Item]:
        features = [np.asarray(each.features, np.float64) for each in outputs.values()]
        labels, names = [self.dataset.strata[rows] for rows in sets.values()], list(sets)
        found = {title: np.full((len(sets),) * 2, np.nan) for title in ("domain distance", "class distance")}
        pairs = list(itertools.combinations(range(len(sets)), 2))
        for a, b in pairs:
            found["domain distance"][b, a] = domain_distance(features[a], features[b])
            found["class distance"][b, a] = class_distance(features[a], labels[a], features[b], labels[b])

        def draw(axes: Axes, title: str) -> None:
            values = found[title][1:, :-1]
            top = np.nan_to_num(values).max() or 1
            axes.imshow(values, cmap="Blues", vmin=0, vmax=1.6 * top)
            axes.set_xticks(range(len(values)), map(short, names[:-1]))
            axes.set_yticks(range(len(values)), map(short, names[1:]))
            axes.set_title(title)
            for row, column in np.argwhere(~np.isnan(values)):
                axes.text(column, row, f"{values[row, column]:.2f}", ha="center", va="center", fontsize=8)

        def text(value: float) -> str:
            return UNDEFINED if np.isnan(value) else f"{value:.3f}"

        caption = "Cosine distance between domains' mean features, divided by their spread; also within each class."
        yield chart("distances", caption, list(found), draw, (3.6, 3.6))
        rows = [[f"{names[a]}, {names[b]}", *(text(each[b, a]) for each in found.values())] for a, b in pairs]
        rows.append(["mean", *(text(np.mean([each[b, a] for a, b in pairs])) for each in found.values())])
        yield Table("distances", "The same distances.", ["domains", *found], rows)

    def _prompts(self, targets: dict[str, np.ndarray], outputs: dict[str, Prediction]) -> Iterator[Item]:
        method: Any = self.trained.predictor.spec.method
        plain = self._over(lambda model, images: model.backbone(images))
        prompted = self._over(lambda model, images: model.head(method.features_with(model, images, model.prompts()[0])))
        params, names = self.trained.params, self.trained.predictor.domains
        single = dict(zip((f"{name} alone" for name in names), params["prompts.tokens"], strict=True))
        single["mean prompt"] = params["prompts.tokens"].mean(0)
        features = {name: plain(rows) for name, rows in targets.items()}
        logits: dict[str, Any] = {"as the model predicts": [outputs[name].logits for name in targets]}
        if self.trained.predictor.flips != "none":
            unflipped = self._over(lambda model, images: method.predict(model, images).logits)
            logits["the same without flips, as below"] = [unflipped(rows) for rows in targets.values()]
        for title, prompt in single.items():
            swapped = self.trained.placed | {"prompts.tokens": jnp.asarray(prompt[None])}
            logits[title] = [prompted(rows, swapped) for rows in targets.values()]
        logits["no prompt"] = [each @ params["head.kernel"] + params["head.bias"] for each in features.values()]
        space, labels = self.run.predictor.space, [self.dataset.labels[rows] for rows in targets.values()]
        rows = [
            [
                title,
                *(
                    percent((space.decide(space.probabilities(np.asarray(own))) == truth)[truth >= 0].mean())
                    for own, truth in zip(each, labels, strict=True)
                ),
            ]
            for title, each in logits.items()
        ]
        yield Table("prompts", "Accuracy in percent with one prompt for every image.", ["prompt", *targets], rows)
        if method.discovery is None or (self.run.folder / run_folder.CLUSTERS).exists():
            members = self._training_clusters if method.discovery else self.dataset.train_domains
            yield from self._frechet(plain, members, features, outputs)

    def _frechet(
        self, plain: Any, members: np.ndarray, targets: dict[str, np.ndarray], outputs: dict[str, Prediction]
    ) -> Iterator[Item]:
        """Small sets inflate the distance, so every source gives as many images as the smallest."""
        names = self.trained.predictor.domains
        size = min(np.bincount(members, minlength=len(names)).min(), SAMPLE)
        panels = [name for name, each in targets.items() if len(each) > 1 and outputs[name].domain_weights is not None]
        if size < 2 or len(names) < 2 or not panels:
            return
        sources = [plain(sample(self.dataset.train_rows[members == k], size)) for k in range(len(names))]

        def draw(axes: Axes, target: str) -> None:
            distances = [frechet_distance(each.astype(float), targets[target].astype(float)) for each in sources]
            weights = np.mean(outputs[target].domain_weights, axis=0)  # type: ignore[arg-type]
            # A legend names the points, which may lie too close together for a name beside each.
            for place, name in enumerate(names):
                marker = "os^"[place // len(COLOURS) % 3]
                axes.plot(distances[place], weights[place], linestyle="", marker=marker, label=short(name))
            rho = stats.spearmanr(distances, weights).statistic if np.ptp(weights) and np.ptp(distances) else np.nan
            axes.set_title(f"{short(target)}: Spearman {rho:.2f}")
            axes.set(xlabel="Frechet distance", ylabel="mean adapter weight")
            axes.margins(0.2)

        caption = f"Do nearer sources get more weight? From {size} images of each: a description, not a test."
        yield chart("frechet", caption, panels, draw, (3.9, 3.4))

    def _clusters(self) -> Iterator[Item]:
        announce_import(self.run, self.run.record.method["name"])
        plan, dataset, trained = parse_method(self.run.record.method).discovery, self.dataset, self.trained
        assert plan
        chosen = sample(np.arange(len(dataset.train_rows)), MOST_EMBEDDED)
        rows, clusters, predictor = dataset.train_rows[chosen], self._training_clusters[chosen], trained.predictor
        embed = Embedder(predictor.architecture, predictor.kernels, trained.layout, views_of(plan))
        features = np.hstack(list(embed(trained.placed, PlainImages(dataset.prepared.records, rows)).values()))
        if plan.centre_classes:
            features = without_class_means(features, dataset.strata[rows])
        known = dataset.manifest.rows.iloc[rows]
        if len(rows) > 3:
            points = TSNE(perplexity=min(30, (len(rows) - 1) / 3), random_state=0).fit_transform(features)
            domains, labels = known["domain"].to_numpy(), known["label"].to_numpy()
            yield tsne_chart(points, {"cluster": clusters, "true domain": domains, "class": labels})
        words = (known["domain"] + ", " + known["label"]).to_numpy()
        for cluster in np.unique(clusters):
            members = np.flatnonzero(clusters == cluster)
            central = members[np.argsort(np.square(features[members] - features[members].mean(0)).sum(1))[:SHOWN]]
            images = [(dataset.prepared.records.image(rows[at]), words[at]) for at in central]
            yield Gallery(f"The images nearest the centre of cluster {cluster}.", images)


def tsne_chart(points: np.ndarray, colourings: dict[str, np.ndarray]) -> Chart:
    def draw(axes: Axes, title: str) -> None:
        for name in np.unique(colourings[title]):
            axes.plot(*points[colourings[title] == name].T, linestyle="", marker=".", markersize=3, label=short(name))
        axes.set(title=f"by {title}", xticks=[], yticks=[])

    panels = [title for title, values in colourings.items() if title == "cluster" or 1 < len(set(values)) <= 8]
    caption = "t-SNE of the selected model's features that are used for clustering."
    return chart("tsne", caption, panels, draw, (4.2, 4.2), markerscale=3)


def _cosine_distance(rows: np.ndarray, other: np.ndarray) -> np.ndarray:
    return 1 - rows @ other / (np.linalg.norm(rows, axis=-1) * np.linalg.norm(other))


def domain_distance(first: np.ndarray, second: np.ndarray) -> float:
    """The cosine distance between the means, over the mean cosine distance of each set's rows from its own mean."""
    spread = np.mean([_cosine_distance(each, each.mean(0)).mean() for each in (first, second)])
    return float(_cosine_distance(first.mean(0), second.mean(0)) / spread) if spread > 1e-12 else np.nan


def class_distance(first: np.ndarray, first_labels: np.ndarray, second: np.ndarray, second_labels: np.ndarray) -> float:
    """The mean `domain_distance` within the classes that have two images or more on both sides."""
    pairs = [(first[first_labels == each], second[second_labels == each]) for each in np.unique(first_labels)]
    distances = [domain_distance(*pair) for pair in pairs if min(map(len, pair)) > 1]
    return float(np.mean(distances)) if distances else np.nan


def frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Squared. The root's trace is the nuclear norm of the centred rows' products, also for singular covariances."""
    scaled = [(each - each.mean(0)) / np.sqrt(len(each) - 1) for each in (first, second)]
    root = np.linalg.norm(scaled[0] @ scaled[1].T, "nuc")
    return float(
        np.square(first.mean(0) - second.mean(0)).sum() + sum(np.square(each).sum() for each in scaled) - 2 * root
    )
