"""Which of a data set's images are copies of each other. The search's result is cached beside the images."""

import contextlib

import numpy as np

from pdg_jax.data.identity import linked_rows, numbered
from pdg_jax.data.near_copies import HASH_BYTES, Copies, find_near_copies
from pdg_jax.data.prepare import Prepared
from pdg_jax.errors import UserError
from pdg_jax.files.storage import read_tensors, write_tensors

# Rename it when the search changes its results.
CACHED = "copies-2.safetensors"


def find_copies(prepared: Prepared, near: bool) -> Copies:
    """Identical files are copies, and with `near` so are near copies."""
    files = numbered(prepared.digests, b"")
    hashes = np.zeros((len(files), HASH_BYTES), np.uint8)
    if not near:
        return Copies(linked_rows(files), linked_rows(files), hashes)
    cached = prepared.records.folder / CACHED
    with contextlib.suppress(OSError, UserError):
        return Copies(**read_tensors(cached))
    readable = np.setdiff1d(np.arange(len(files)), list(prepared.faults))
    # One row for each distinct file, in the order of their digests, so that the order of the rows changes nothing.
    _, first, twin = np.unique(prepared.digests[readable], return_index=True, return_inverse=True)
    sets, upright_sets = np.full((2, len(files)), -1)
    found = find_near_copies(prepared.records.image, readable[first])
    sets[readable], upright_sets[readable], hashes[readable] = (each[twin] for each in found)
    copies = Copies(linked_rows(files, sets), linked_rows(files, upright_sets), hashes)
    with contextlib.suppress(UserError):
        write_tensors(cached, copies._asdict())
    return copies
