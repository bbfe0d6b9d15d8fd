"""What `train.debias` adds to each image's logits in training. `training.debiasing` fits it."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int


@dataclass(frozen=True)
class Offsets:
    # For each row of the manifest. Images with the same domain, cluster and confounders share a cell.
    cells: Int[np.ndarray, " rows"]
    # For images in their own proportions, as a probe and validation have them.
    pooled: Float[np.ndarray, "cells classes"]
    # For the proportions in which batches draw them.
    sampled: Float[np.ndarray, "cells classes"]
    # P(y) / P(y | cell). Under these weights an image's cell says nothing of its class. With several labels, those
    # for each label's absence come first, and those for its presence follow.
    weights: Float[np.ndarray, "cells outcomes"]

    def of(self, rows: np.ndarray) -> Float[np.ndarray, "rows classes"]:
        return self.pooled[self.cells[rows]]

    def weights_of(self, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Shaped like `labels`."""
        own = self.weights[self.cells[rows]]
        return own[np.arange(len(rows)), labels] if labels.ndim == 1 else np.choose(labels == 1, np.hsplit(own, 2))

    def tensors(self, order: np.ndarray) -> dict[str, np.ndarray]:
        """`order` is the data's `content_order`, so that sorting their table changes nothing."""
        return vars(self) | {"cells": self.cells[order]}

    @classmethod
    def from_tensors(cls, tensors: dict[str, np.ndarray], order: np.ndarray) -> "Offsets":
        return cls(**tensors | {"cells": tensors["cells"][np.argsort(order)]})
