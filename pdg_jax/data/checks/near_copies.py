"""Images that are one picture saved twice: resized, re-compressed, or changed in brightness."""

import numpy as np
from PIL import Image
from scipy import fft
from scipy.sparse import coo_array, csgraph

from pdg_jax.data.records import Records
from pdg_jax.files.threads import threaded

SIDE, FREQUENCIES = 48, 16
# Resized and re-compressed copies lie above this. Different lesions inside one dermoscope's dark ring reach 0.97.
SIMILARITY = 0.98
BLOCK = 2048


def signature(image: Image.Image) -> np.ndarray:
    """Low frequencies of the grey image, as a unit vector; zero for a flat image.

    Each is weighted by its frequency. Otherwise all pictures of a dark spot on a light ground would match.
    """
    grey = np.asarray(image.convert("L").resize((SIDE, SIDE), Image.Resampling.BILINEAR), np.float32)
    weights = np.hypot(*np.indices((FREQUENCIES, FREQUENCIES), np.float32)) ** 1.5
    vector = (fft.dctn(grey, norm="ortho")[:FREQUENCIES, :FREQUENCIES] * weights).ravel()
    return vector / max(float(np.linalg.norm(vector)), 100.0)


def near_copy_sets(records: Records, rows: np.ndarray) -> np.ndarray:
    """A number for each row, shared by near copies. Every pair is compared, a block at a time."""
    signatures = np.stack(list(threaded(lambda row: signature(records.image(row)), rows)))
    pairs = [
        np.argwhere(signatures[first : first + BLOCK] @ signatures[second : second + BLOCK].T > SIMILARITY)
        + np.array([first, second])
        for first in range(0, len(rows), BLOCK)
        for second in range(first, len(rows), BLOCK)
    ]
    starts, ends = np.concatenate(pairs).T
    graph = coo_array((np.ones(len(starts)), (starts, ends)), shape=(len(rows), len(rows)))
    return csgraph.connected_components(graph, directed=False)[1]
