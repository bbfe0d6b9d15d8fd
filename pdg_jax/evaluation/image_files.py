"""Files to the pixels that a trained model takes, with no cache. A file that cannot be read keeps its place."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from pdg_jax.data.images import decoding
from pdg_jax.data.readers import embedded
from pdg_jax.data.readers.unlabelled import Unlabelled
from pdg_jax.evaluation.trained import TrainedModel
from pdg_jax.files.threads import threaded


class Loaded(NamedTuple):
    path: str
    # None if `error` says why.
    pixels: np.ndarray | None
    error: str = ""
    # Of the file's bytes, as `Prepared.digests` has it.
    digest: bytes = b""


def loaded_images(trained: TrainedModel, files: Iterable[Unlabelled]) -> Iterator[Loaded]:
    """In the order of `files`, decoded on all cores and two batches ahead."""
    size, preprocess = trained.predictor.architecture.image_size, trained.predictor.preprocess

    def load(item: Unlabelled) -> Loaded:
        name, file, fault = item
        if fault:
            return Loaded(name, None, fault)
        try:
            raw = embedded.read_bytes(file)
            pixels = decoding.resize(decoding.decode(decoding.compact(raw, size, preprocess)), size)
        except decoding.UnreadableImage as error:
            return Loaded(name, None, str(error))
        return Loaded(name, pixels, digest=hashlib.sha256(raw).digest()[:16])

    return threaded(load, files, ahead=2 * trained.forward.batch_size)
