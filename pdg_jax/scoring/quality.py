"""Whether an image is fit to be judged: its brightness, contrast and sharpness, beside the training images'.

A bundle's `decide.py` holds this module, so it needs only NumPy.
"""

from collections.abc import Iterable

import numpy as np

# One for each measure.
FAULTS = ("too dark", "too little contrast", "blurred")
# A measure is too low if it is rarer than `RARE` in training, and also below its share of the median.
RARE, SHARES_OF_MEDIAN = 0.01, (0.5, 0.25, 0.5)


def measure_quality(images: Iterable[np.ndarray]) -> np.ndarray:
    """(images, 3), for RGB bytes at the model's size."""
    return np.array([_measures(image) for image in images], np.float32).reshape(-1, len(FAULTS))


def _measures(image: np.ndarray) -> tuple[float, float, float]:
    """Brightness is the 99th percentile, so a black surround does not lower it.

    Sharpness is the Laplacian's size over the gradient's, so it depends on neither of the other two.
    """
    grey = image @ np.full(3, 1 / 3, np.float32)
    padded = np.pad(grey, 1, "edge")
    up, down, left, right = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
    laplacian, gradient = 4 * grey - up - down - left - right, np.abs(up - down) + np.abs(left - right)
    sharpness = np.sqrt(np.square(laplacian).mean() / (np.square(gradient).mean() + 0.1))
    rank = grey.size * 99 // 100
    return np.partition(grey.ravel(), rank)[rank], grey.std(), sharpness


def fit_floors(measures: np.ndarray) -> np.ndarray:
    """From the training images' measures."""
    rare, median = np.quantile(measures, (RARE, 0.5), axis=0)
    return np.minimum(rare, median * SHARES_OF_MEDIAN)


def quality_faults(measures: np.ndarray, floors: np.ndarray) -> np.ndarray:
    """Each image's first fault, or a blank."""
    low = measures < floors
    return np.array([*FAULTS, ""], object)[np.where(low.any(1), low.argmax(1), -1)]
