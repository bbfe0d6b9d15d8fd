"""What a model's outputs stand for: classes, grades, or labels that can occur together. Nothing here imports JAX."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy import special

from pdg_jax.label_text import NO_LABELS, SEPARATOR, UNKNOWN_MARK, join_labels

# The value of a label that is not known.
UNKNOWN = -1
# Grades are classes that `data.classes` listed, from the lowest.
Kind = Literal["classes", "grades", "multilabel"]


class Labels(NamedTuple):
    """Each image's class, by its position in a `LabelSpace`. Where it is not `known`, the value is UNKNOWN."""

    values: Int[np.ndarray, " images"]
    known: Bool[np.ndarray, " images"]


@dataclass(frozen=True)
class LabelSpace:
    names: tuple[str, ...]
    kind: Kind = "classes"
    multilabel: ClassVar[bool] = False

    @staticmethod
    def of(names: tuple[str, ...], kind: Kind) -> "LabelSpace":
        return MultiLabelSpace(names) if kind == "multilabel" else LabelSpace(names, kind)

    @classmethod
    def numbered(cls, count: int, multilabel: bool = False) -> "LabelSpace":
        """For arithmetic that needs no names."""
        return cls.of(tuple(map(str, range(count))), "multilabel" if multilabel else "classes")

    def __len__(self) -> int:
        return len(self.names)

    @property
    def ordered(self) -> bool:
        """Whether the order of `names` means something: they are grades, or numbers."""
        return self.kind == "grades" or all_numbers(self.names)

    @property
    def has_kappa(self) -> bool:
        """Weighted kappa needs an order, except between two classes, where the order does not change it."""
        return self.ordered or len(self) == 2

    def severities(self, positive: tuple[int, ...]) -> Int[np.ndarray, " classes"]:
        """How severe each class is: its rank among grades, or else 1 for a positive class and 0 for the others."""
        ranks = np.arange(len(self))
        if positive and not (self.ordered and len(self) > 2):
            return np.isin(ranks, positive).astype(int)
        return ranks if self.has_kappa else np.zeros_like(ranks)

    def names_in(self, cells: pd.Series) -> pd.Series:
        """An entry for each class or label that a cell names, under the cell's index."""
        return cells

    def indicators(self, values: np.ndarray) -> tuple[Bool[np.ndarray, "images classes"], np.ndarray]:
        """Whether each image has each class, and whether that is known."""
        hits = values[:, None] == np.arange(len(self))
        return hits, np.broadcast_to(values[:, None] != UNKNOWN, hits.shape)

    def encode(self, cells: Iterable[str]) -> Labels:
        """A blank, or any other text that is not one of `names`, is not known."""
        values = pd.Index(self.names).get_indexer(pd.Index(cells, dtype=object))
        return Labels(values, values != UNKNOWN)

    def decode(self, values: Int[np.ndarray, " images"]) -> np.ndarray:
        """The names of these classes, with a blank for UNKNOWN."""
        return np.array([*self.names, ""], object)[values]

    def probabilities(self, logits: Float[np.ndarray, "images classes"]) -> Float[np.ndarray, "images classes"]:
        return special.softmax(logits, axis=1)

    def logits(self, probabilities: Float[np.ndarray, "images classes"]) -> Float[np.ndarray, "images classes"]:
        return np.log(np.maximum(probabilities, np.finfo(probabilities.dtype).tiny))

    def decide(self, probabilities: Float[np.ndarray, "images classes"]) -> Int[np.ndarray, " images"]:
        return probabilities.argmax(1)

    def log_loss(
        self, logits: Float[np.ndarray, "images classes"], labels: Int[np.ndarray, " images"]
    ) -> Float[np.ndarray, " images"]:
        """Each image's cross-entropy. All the labels must be known."""
        return -special.log_softmax(logits, axis=1)[_cells_of(labels)]

    def log_loss_and_gradient(
        self, logits: Float[np.ndarray, "images classes"], labels: Int[np.ndarray, " images"]
    ) -> tuple[Float[np.ndarray, " images"], Float[np.ndarray, "images classes"]]:
        """Each image's cross-entropy, and its gradient with respect to the logits."""
        logs, cells = special.log_softmax(logits, axis=1), _cells_of(labels)
        gradient = np.exp(logs)
        gradient[cells] -= 1
        return -logs[cells], gradient

    def brier_score(
        self, probabilities: Float[np.ndarray, "images classes"], labels: Int[np.ndarray, " images"]
    ) -> Float[np.ndarray, " images"]:
        """Each image's squared error, summed over the classes."""
        errors = probabilities.copy()
        errors[_cells_of(labels)] -= 1
        return (errors**2).sum(1)


@dataclass(frozen=True)
class MultiLabelSpace(LabelSpace):
    """An image's values are a 1, a 0 or UNKNOWN for each label. Its text is as `join_labels` gives it.

    Each label has a sigmoid of its own, and an image's loss is the sum over its known labels.
    """

    kind: Kind = "multilabel"
    multilabel: ClassVar[bool] = True

    @property
    def ordered(self) -> bool:
        return False

    @property
    def has_kappa(self) -> bool:
        return False

    def severities(self, positive: tuple[int, ...]) -> np.ndarray:
        return np.ones(len(self), int)

    def names_in(self, cells: pd.Series) -> pd.Series:
        names = cells.str.split(SEPARATOR, regex=False).explode()
        return names[names.isin(self.names)]

    def indicators(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return values == 1, values != UNKNOWN

    def encode(self, cells: Iterable[str]) -> Labels:
        """Nothing is known of an image whose cell is blank, or has another name than `names`."""
        meanings = {name: (at, 1) for at, name in enumerate(self.names)}
        meanings |= {UNKNOWN_MARK + name: (at, UNKNOWN) for at, name in enumerate(self.names)}
        numbers, distinct = pd.factorize(pd.Index(cells, dtype=object))
        values = np.zeros((len(distinct), len(self)), np.int8)
        for row, cell in zip(values, distinct, strict=True):
            parts = [] if cell == NO_LABELS else cell.split(SEPARATOR)
            if all(part in meanings for part in parts):
                for at, value in map(meanings.__getitem__, parts):
                    row[at] = value
            else:
                row[:] = UNKNOWN
        return Labels(values[numbers], (values != UNKNOWN).any(1)[numbers])

    def decode(self, values: np.ndarray) -> np.ndarray:
        distinct, numbers = np.unique(values, axis=0, return_inverse=True)
        cells = [join_labels(self.names, row) if (row != UNKNOWN).any() else "" for row in distinct]
        return np.array(cells, object)[numbers.ravel()]

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return special.expit(logits)

    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        return special.logit(np.clip(probabilities, 1e-300, 1 - 1e-16))

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        return (probabilities >= 0.5).astype(int)

    def log_loss(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        hits, known = self.indicators(labels)
        return (known * (np.logaddexp(0, logits) - hits * logits)).sum(1)

    def log_loss_and_gradient(self, logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        hits, known = self.indicators(labels)
        return self.log_loss(logits, labels), known * (special.expit(logits) - hits)

    def brier_score(self, probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
        hits, known = self.indicators(labels)
        return (known * (probabilities - hits) ** 2).sum(1)


def strata_of(labels: np.ndarray, counted: np.ndarray | slice = slice(None)) -> Int[np.ndarray, " images"]:
    """One number for each image, by which to sample and split: its class, or its rarest label, or one past the last."""
    if labels.ndim == 1:
        return labels
    present = labels == 1
    rarest = np.where(present, present[counted].sum(0), np.inf).argmin(1)
    return np.where(present.any(1), rarest, labels.shape[1]).astype(np.int32)


def require_known(labels: Int[np.ndarray, " images"]) -> None:
    """As an index, UNKNOWN would silently stand for the last class."""
    if (labels == UNKNOWN).any():
        raise ValueError("Some images have no label. Leave them out first.")


def _cells_of(labels: Int[np.ndarray, " images"]) -> tuple[np.ndarray, np.ndarray]:
    require_known(labels)
    return np.arange(len(labels)), labels


def all_numbers(names: Iterable[str]) -> bool:
    return all(re.fullmatch(r"-?\d+(\.\d+)?", name) for name in names)
