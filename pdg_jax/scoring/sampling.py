"""Seeded samples of rows."""

import numpy as np


def sample(rows: np.ndarray, most: int, seed: int = 0) -> np.ndarray:
    """Up to `most` of the rows, in their order."""
    return rows if len(rows) <= most else rows[np.sort(np.random.default_rng(seed).permutation(len(rows))[:most])]
