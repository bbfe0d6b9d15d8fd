"""Which of a data set's images are copies of each other. The search's result is cached beside the images."""

import contextlib
from typing import NamedTuple

import numpy as np

from pdg_jax.data.identity import linked_rows, numbered
from pdg_jax.data.near_copies import HASH_BYTES, find_near_copies
from pdg_jax.data.prepare import Prepared
from pdg_jax.errors import UserError
from pdg_jax.files.storage import read_tensors, write_tensors

# Rename it when the search changes its results.
CACHED = "copies-1.safetensors"


class Copies(NamedTuple):
    # A number for each row, which identical files and near copies share.
    sets: np.ndarray
    # Each row's `picture_hash`.
    hashes: np.ndarray


def find_copies(prepared: Prepared, near: bool) -> Copies:
    """Without `near`, only identical files are copies."""
    files = numbered(prepared.digests, b"")
    sets, hashes = np.full(len(files), -1), np.zeros((len(files), HASH_BYTES), np.uint8)
    if not near:
        return Copies(linked_rows(files), hashes)
    cached = prepared.records.folder / CACHED
    with contextlib.suppress(OSError, UserError):
        return Copies(**read_tensors(cached))
    readable = np.setdiff1d(np.arange(len(files)), list(prepared.faults))
    # One row for each distinct file, in the order of their digests, so that the order of the rows changes nothing.
    _, first, twin = np.unique(prepared.digests[readable], return_index=True, return_inverse=True)
    sets[readable], hashes[readable] = (
        each[twin] for each in find_near_copies(prepared.records.image, readable[first])
    )
    copies = Copies(linked_rows(files, sets), hashes)
    with contextlib.suppress(UserError):
        write_tensors(cached, copies._asdict())
    return copies
