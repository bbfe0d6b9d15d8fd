"""What a model's outputs stand for: the names of its classes, and whether they are grades. Nothing here imports JAX."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy import special

# The value of a label that is not known.
UNKNOWN = -1


class Labels(NamedTuple):
    """Each image's class, by its position in a `LabelSpace`. Where it is not `known`, the value is UNKNOWN."""

    values: Int[np.ndarray, " images"]
    known: Bool[np.ndarray, " images"]


@dataclass(frozen=True)
class LabelSpace:
    names: tuple[str, ...]
    # Grades are classes that `data.classes` listed, from the lowest.
    kind: Literal["classes", "grades"] = "classes"

    @classmethod
    def numbered(cls, count: int) -> "LabelSpace":
        """For arithmetic that needs no names."""
        return cls(tuple(map(str, range(count))))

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

    def encode(self, cells: Iterable[str]) -> Labels:
        """A blank, or any other text that is not one of `names`, is not known."""
        values = pd.Index(self.names).get_indexer(pd.Index(cells, dtype=object))
        return Labels(values, values != UNKNOWN)

    def decode(self, values: Int[np.ndarray, " images"]) -> np.ndarray:
        """The names of these classes, with a blank for UNKNOWN."""
        return np.array([*self.names, ""], object)[values]

    def probabilities(self, logits: Float[np.ndarray, "images classes"]) -> Float[np.ndarray, "images classes"]:
        return special.softmax(logits, axis=1)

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


def require_known(labels: Int[np.ndarray, " images"]) -> None:
    """As an index, UNKNOWN would silently stand for the last class."""
    if (labels == UNKNOWN).any():
        raise ValueError("Some images have no label. Leave them out first.")


def _cells_of(labels: Int[np.ndarray, " images"]) -> tuple[np.ndarray, np.ndarray]:
    require_known(labels)
    return np.arange(len(labels)), labels


def all_numbers(names: Iterable[str]) -> bool:
    return all(re.fullmatch(r"-?\d+(\.\d+)?", name) for name in names)
