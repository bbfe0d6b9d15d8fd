"""How much a cue says of the label by itself. A cue is an image's domain, cluster or confounders, and is called c."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import stats

from pdg_jax.files.progress import Progress
from pdg_jax.labels import LabelSpace, strata_of
from pdg_jax.scoring.folds import draw_folds, out_of_fold
from pdg_jax.scoring.heads import REFIT, Regression
from pdg_jax.scoring.sampling import sample

# A category's shares of the classes are those of its own images, and of this many more at the overall shares.
PRIOR_IMAGES = 10
# A regression is fitted on at most this many images, and has a term for this many of a column's commonest categories.
MOST_FITTED, MOST_TERMS = 20_000, 100


@dataclass(frozen=True)
class Cue:
    # Images with the same values in all columns share a cell.
    cells: Int[np.ndarray, " images"]
    # For a regression on several columns, or on numbers. None if each cell is a category of its own.
    design: Float[np.ndarray, "cells terms"] | None = None

    @classmethod
    def of(cls, columns: Sequence[np.ndarray]) -> "Cue":
        """A column of floats holds measurements, with NaN where one is missing. Any other holds categories."""
        cells = pd.DataFrame(dict(enumerate(columns))).groupby(list(range(len(columns))), dropna=False).ngroup()
        if len(columns) == 1 and columns[0].dtype.kind != "f":
            return cls(cells.to_numpy())
        first = np.unique(cells, return_index=True)[1]
        return cls(cells.to_numpy(), np.hstack([_terms(column, first) for column in columns]))

    def logits(self, space: LabelSpace, labels: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Those of P(y | c) for each cell, fitted on `rows`, which these labels and weights belong to."""
        prior, cells = class_shares(space, labels, weights), self.cells[rows]
        if self.design is None:
            hits, known = (np.zeros((self.cells.max() + 1, len(space))) for _ in range(2))
            for sums, each in zip((hits, known), space.indicators(labels), strict=True):
                np.add.at(sums, cells, each * weights[:, None])
            return space.logits((hits + PRIOR_IMAGES * prior) / (known + PRIOR_IMAGES))
        chosen, inputs = (
            sample(np.arange(len(rows)), MOST_FITTED),
            np.column_stack([self.design, np.ones(len(self.design))]),
        )
        regression = Regression(space, inputs[cells[chosen]], labels[chosen], weights[chosen], space.logits(prior))
        zeros = np.zeros((inputs.shape[1], len(space)))
        with Progress("Fitting the offset", unit="iteration") as progress:
            return space.logits(
                space.probabilities(inputs @ regression.fit(zeros, zeros, REFIT, progress) + regression.offsets)
            )

    def held_out_probabilities(
        self, space: LabelSpace, labels: np.ndarray, rows: np.ndarray, groups: np.ndarray
    ) -> Float[np.ndarray, "rows classes"]:
        """P(y | c) for each of `rows`, from the other groups' labels."""

        def predict(fitted: np.ndarray, held_out: np.ndarray) -> np.ndarray:
            if not len(fitted):
                return np.full((len(held_out), len(space)), 1 / len(space))
            logits = self.logits(space, labels[fitted], rows[fitted], np.ones(len(fitted)))
            return space.probabilities(logits[self.cells[rows[held_out]]])

        return out_of_fold(predict, draw_folds(strata_of(labels), groups, seed=0))


def class_shares(space: LabelSpace, labels: np.ndarray, weights: np.ndarray) -> Float[np.ndarray, "1 classes"]:
    """P(y). It is never 0 or 1, so that its logits are finite."""
    hits, known = space.indicators(labels)
    return ((weights @ hits + 0.01) / (weights @ known + 0.01 * (2 if space.multilabel else len(space))))[None]


def _terms(column: np.ndarray, rows: np.ndarray) -> np.ndarray:
    if column.dtype.kind != "f":
        commonest = pd.Series(column).value_counts().sort_index().nlargest(MOST_TERMS).index.to_numpy()
        return (column[rows, None] == commonest).astype(np.float32)
    standardised = (column[rows] - np.nanmean(column)) / (np.nanstd(column) or 1)
    # A mistyped number must not give its image an enormous offset.
    return np.column_stack([np.nan_to_num(standardised).clip(-4, 4), np.isnan(standardised)])


def class_aucs(
    space: LabelSpace, labels: np.ndarray, probabilities: np.ndarray, positive: tuple[int, ...] = ()
) -> tuple[np.ndarray, np.ndarray]:
    """Each class's ROC-AUC against the rest, or only that of the `positive` classes; and its standard error at chance.

    Both are NaN for a class that all images have, or none.
    """
    hits, known = space.indicators(labels)
    if positive:
        hits, known = np.asarray(hits[:, positive].any(1, keepdims=True)), known[:, :1]
        probabilities = probabilities[:, positive].sum(1, keepdims=True)
    found = np.full((2, hits.shape[1]), np.nan)
    for index, (truth, rows, scores) in enumerate(zip(hits.T, known.T, probabilities.T, strict=True)):
        if pairs := (ones := int(truth.sum())) * int(rows.sum() - ones):
            ranks = stats.rankdata(scores[rows])[truth[rows]]
            found[:, index] = (ranks.sum() - ones * (ones + 1) / 2) / pairs, np.sqrt((rows.sum() + 1) / (12 * pairs))
    return found[0], found[1]
