"""A run's images are prepared once, by process 0, however many hosts train on them and however often they restart."""

from pathlib import Path

import jax

from pdg_jax.config import DataConfig
from pdg_jax.data import handover
from pdg_jax.data.prepare import Prepared, cache_key, is_cached, prepare_as, shared_cache, take_prepared
from pdg_jax.devices.processes import gathered, together
from pdg_jax.errors import as_urls, listing, require
from pdg_jax.files.copies import url_of
from pdg_jax.store import run_folder
from pdg_jax.store.workdir import PREPARED


def prepare_for(run: Path, files: list[str], config: DataConfig, image_size: int) -> Prepared:
    """They pass through a `PDG_JAX_CACHE` in a bucket, or else, where that is needed, through the run's folder."""
    first = jax.process_index() == 0
    with together():
        key, counts = gathered(cache_key(files, config, image_size) if first else None)[0], gathered(len(files))
        require(
            len(set(counts)) == 1,
            f"The processes find different numbers of images at data.path: {listing(counts)}. Give each host the same "
            "data, or put them in a bucket.",
        )
        # A machine that reads from a bucket into a bucket may lose its disk at any time.
        outlasts_disk = url_of(run) and url_of(files[0]) and not (run / run_folder.RESULTS).exists()
        store = shared_cache() or (_in_run(run) if outlasts_disk else None)
        prepared = prepare_as(key, files, config, image_size, store) if first else None
    with together():
        if not all(gathered(is_cached(key))) and not store:
            store = _in_run(run)
            if prepared:
                handover.send(prepared.records.folder, f"{store}/{key}")
    with together():
        return prepared or take_prepared(key, store)


def discard_handover(run: Path) -> None:
    """Once the run has finished."""
    handover.discard(_in_run(run))


def _in_run(run: Path) -> str:
    return as_urls(str(run / PREPARED))
