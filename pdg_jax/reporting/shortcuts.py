"""Showing what predicts the label besides the thing itself, and how a model does where that misleads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from PIL import Image

from pdg_jax.config import RuntimeConfig
from pdg_jax.data.dataset import Dataset
from pdg_jax.data.images.decoding import resize
from pdg_jax.data.positive import positive_indices
from pdg_jax.devices.hardware import choose_kernels
from pdg_jax.devices.mesh import Layout
from pdg_jax.discovery.shortcuts import Shortcut, find_shortcuts
from pdg_jax.inference.frozen import FrozenBackbone
from pdg_jax.models.architecture import Architecture
from pdg_jax.pretrained.weights import Weights
from pdg_jax.reporting.findings import counted, in_words
from pdg_jax.reporting.mistakes import gallery_of_mistakes, worst_mistakes
from pdg_jax.reporting.page import ENLARGED, Gallery, Item
from pdg_jax.scoring.cues import class_aucs
from pdg_jax.scoring.metrics import FEWEST_ON_A_SIDE
from pdg_jax.scoring.sampling import sample
from pdg_jax.scoring.score_tables import UNDEFINED, Table, percent
from pdg_jax.scoring.table import PredictionTable

# Clusters are of this many training and scored images, at about this size.
CLUSTERED, CLUSTERED_SCORED, IMAGE_SIZE = 2000, 1000, 112
# A cue with this ROC-AUC is worth a look.
NOTABLE = 0.6
MOST_DESCRIBED, MOST_VALUES, SHOWN = 3, 8, 7


def measure_shortcuts(
    dataset: Dataset, weights: Weights | None, runtime: RuntimeConfig, layout: Layout, scored: np.ndarray | None = None
) -> list[Shortcut]:
    """With pretrained `weights`, clusters are among them. Those also take in a sample of the `scored` rows."""
    if not (weights and weights.params and len(dataset.train_rows) > 1):
        return find_shortcuts(dataset, None, layout)
    if isinstance(weights.architecture, Architecture) and weights.architecture.image_size > IMAGE_SIZE:
        weights = weights.resized(IMAGE_SIZE - IMAGE_SIZE % weights.architecture.patch_size)
    rows = np.union1d(
        sample(dataset.train_rows, CLUSTERED), sample(scored, CLUSTERED_SCORED) if scored is not None else []
    )
    backbone = FrozenBackbone(weights, choose_kernels(runtime, layout, weights.architecture), layout)
    return find_shortcuts(
        dataset, (rows := rows.astype(int), backbone.features(dataset.prepared.records, rows)), layout
    )


def shortcuts_in_words(names_and_aucs: Sequence[tuple[str, float]]) -> str:
    if not (notable := [f"{name} ({100 * auc:.0f})" for name, auc in names_and_aucs if auc >= NOTABLE]):
        return f"No shortcut stands out. These were tried: {in_words([name for name, _ in names_and_aucs])}."
    return f"Possible shortcuts, which predict the training label by themselves (ROC-AUC): {in_words(notable)}."


@dataclass(frozen=True)
class ShortcutPages:
    dataset: Dataset
    # From `ReportedRun.scored`, if there is a model.
    scored: PredictionTable | None = None

    def items(self, shortcuts: Sequence[Shortcut]) -> Iterator[Item]:
        if not shortcuts:
            yield "There is nothing to check: one domain, no other column, and no backbone to cluster with."
            return
        yield shortcuts_in_words([(each.name, each.auc) for each in shortcuts])
        names, several = self.dataset.manifest.classes, self.dataset.manifest.space.multilabel
        rows = [[each.name, percent(each.auc), *([names[each.label or 0]] * several)] for each in shortcuts]
        caption = "How well each predicts the label alone, on training images that it was not fitted on. Chance is 50."
        yield Table("shortcuts", caption, ["cue", "ROC-AUC", *["best predicted label"] * several], rows)
        described = [each for each in shortcuts if each.auc >= NOTABLE][:MOST_DESCRIBED]
        if described:
            yield (
                "A cue may be a real sign, as age is for some diseases. If it will not hold at the next site, "
                "remove it: name a column in data.confounders, or set train.debias to domains or clusters."
            )
        described += [
            each for each in shortcuts if each.kind == "cluster" and all(each is not one for one in described)
        ]
        for number, each in enumerate(described, 1):
            yield from self._described(each, f"shortcut{number}")

    def _described(self, shortcut: Shortcut, file: str) -> Iterator[Item]:
        finding, shares = self._finding(shortcut)
        # The values that say most of the label are shown, from the highest share.
        telling = np.argsort(-np.abs(shares[:-1] - shares[-1]) * shortcut.images, kind="stable")[:MOST_VALUES]
        values = [at for at in telling[np.argsort(-shares[telling], kind="stable")] if shortcut.images[at]]
        names, scored = shortcut.values.categories, self._scored(shortcut)
        rows = [[str(names[at]), f"{shortcut.images[at]:,}", percent(shares[at])] for at in values]
        header = [shortcut.name, "training images", f"labelled {finding}"]
        if scored:
            header += ["scored images", "the model's ROC-AUC"]
            for row, at in zip(rows, values, strict=True):
                within = scored[0].take(scored[1] == at)
                row += [f"{len(within):,}", _auc(within)]
        caption = f"By {shortcut.name}, in percent. Overall, {shares[-1]:.0%} are labelled {finding}."
        yield Table(file, caption, header, rows)
        if scored and shortcut.auc >= NOTABLE:
            yield from self._against(shortcut, *scored, file)
        for at in values if shortcut.kind == "cluster" else dict.fromkeys([values[0], values[-1]]):
            name = names[at] if shortcut.kind == "cluster" else f"{shortcut.name} {names[at]}"
            yield self._typical(
                shortcut, at, f"Typical training images of {name}, where {shares[at]:.0%} are labelled {finding}."
            )

    def _finding(self, shortcut: Shortcut) -> tuple[str, np.ndarray]:
        """The classes to speak of, and their share for each value and overall."""
        dataset, space = self.dataset, self.dataset.manifest.space
        if space.multilabel:
            classes = [shortcut.label or 0]
        else:
            # The class that the cue moves most for its size, so of two, the rarer.
            moved = shortcut.images @ np.abs(shortcut.shares[:-1] - shortcut.shares[-1]) / np.sqrt(shortcut.shares[-1])
            classes = list(positive_indices(dataset.config.positive, space.names)) or [int(moved.argmax())]
        hits, known = (np.asarray(each[:, classes].any(1)) for each in space.indicators(dataset.train_labels))
        codes = shortcut.values.codes[dataset.train_rows]
        has = pd.Series(hits[known & (codes >= 0)])
        shares = has.groupby(codes[known & (codes >= 0)]).mean().reindex(range(len(shortcut.images)), fill_value=0)
        return " or ".join(space.names[each] for each in classes), np.append(shares, has.mean())

    def _scored(self, shortcut: Shortcut) -> tuple[PredictionTable, np.ndarray] | None:
        """The scored images whose value training has, and those values."""
        if self.scored is None:
            return None
        table = (
            list(self.scored.findings().values())[shortcut.label or 0] if self.scored.space.multilabel else self.scored
        )
        codes = np.asarray(shortcut.values.codes)[table.rows["row"]]
        usable = (codes >= 0) & (np.append(shortcut.images, 0)[codes] > 0)
        return (table.take(usable), codes[usable]) if usable.any() else None

    def _against(self, shortcut: Shortcut, table: PredictionTable, codes: np.ndarray, file: str) -> Iterator[Item]:
        """An image goes against a shortcut if its value makes its true class less likely than it is overall."""
        shares = shortcut.shares
        if self.dataset.manifest.space.multilabel:
            shares = np.column_stack([1 - shares[:, shortcut.label or 0], shares[:, shortcut.label or 0]])
        against = shares[codes, table.labels] < shares[-1, table.labels]
        sides = {"points to the true class": table.take(~against), "points away from it": table.take(against)}
        rows = [
            [name, f"{len(each):,}", percent(np.mean(each.predictions == each.labels)), _auc(each)]
            for name, each in sides.items()
            if len(each)
        ]
        caption = f"Where the cue ({shortcut.name}) helps and misleads. A model that relies on it has a wide gap."
        yield Table(f"{file}-against", caption, ["the cue", "scored images", "accuracy", "ROC-AUC"], rows)
        misled = sides["points away from it"]
        if len(misled) and len((wrong := worst_mistakes(misled)).rows):
            caption = f"The worst of {counted(len(wrong.rows), 'mistake')} where the cue ({shortcut.name}) misleads."
            yield gallery_of_mistakes(caption, misled, wrong, self.dataset, most=SHOWN)

    def _typical(self, shortcut: Shortcut, value: int, caption: str) -> Gallery:
        dataset = self.dataset
        members = dataset.train_rows[shortcut.values.codes[dataset.train_rows] == value]
        if shortcut.distances is None:
            shown = sample(members, SHOWN)
        else:
            shown = members[np.argsort(shortcut.distances[members], kind="stable")[:SHOWN]]
        rows = dataset.manifest.rows.iloc[shown]
        images = [Image.fromarray(resize(dataset.prepared.records.image(row), ENLARGED)) for row in shown]
        return Gallery(caption, list(zip(images, "Labelled " + rows["label"], strict=True)), rows["path"].tolist())


def _auc(table: PredictionTable) -> str:
    if (np.bincount(table.labels) >= FEWEST_ON_A_SIDE).sum() < 2:
        return UNDEFINED
    aucs = class_aucs(table.space, table.labels, table.probabilities, table.calibration.positive)[0]
    return UNDEFINED if np.isnan(aucs).all() else percent(float(np.nanmean(aucs)))
