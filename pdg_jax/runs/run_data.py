"""A run's data: preparing them once for all its processes, and checking that they are the same when read again."""

import dataclasses
import zlib
from pathlib import Path

import jax

from pdg_jax.config import PINNED_ONLY, DataConfig
from pdg_jax.data import cache
from pdg_jax.data.dataset import Collection, Dataset
from pdg_jax.data.prepare import (
    Prepared,
    Preparing,
    cache_key,
    is_cached,
    prepare,
    prepare_as,
    shared_cache,
    take_prepared,
)
from pdg_jax.data.readers.sources import SCHEMES, read_manifest
from pdg_jax.data.splits import Split
from pdg_jax.devices.processes import gathered, together
from pdg_jax.errors import UserError, listing, require
from pdg_jax.store.records import ModelTask
from pdg_jax.store.run import Run
from pdg_jax.store.run_folder import RECORD, RESTORE, RESULTS
from pdg_jax.store.stored import Stored
from pdg_jax.store.workdir import PREPARED
from pdg_jax.urls import as_urls, bucket_url, url_of

# Where a config leaves one of these at its default, the value that the run inherited or resolved is used.
RESOLVED = {*PINNED_ONLY, "errata", "preprocess", "grey_range", "frame", *ModelTask().data_keys()}


def own_dataset(run: Run, config: DataConfig | None = None, preparing: Preparing = prepare) -> Dataset:
    """The data and the split that a run was trained on. `config` is by default the run's own."""
    collection = own_collection(run, config or run.settings.data, preparing)
    if run.record.split is None:
        return collection.split(collection.config, run.settings.seed)
    try:
        return collection.with_split(Split.from_json(run.record.split, collection.manifest, collection.order))
    except (KeyError, TypeError, ValueError, zlib.error) as error:
        raise UserError(f'The "split" of {run.folder / RECORD} is damaged or was edited. {RESTORE}') from error


def own_collection(run: Run, config: DataConfig, preparing: Preparing = prepare) -> Collection:
    """Refuses, with the cause, unless `config` gives the same images, labels and classes that the run had."""
    require(
        config.path.startswith(SCHEMES) or bucket_url(config.path) or Path(config.path).exists(),
        f"The run's data are no longer at {config.path}. Put them back, or say where they are: --config.data.path=PATH",
    )
    own, classes = run.settings.data, run.predictor.classes
    config = dataclasses.replace(config, **{key: getattr(own, key) for key in RESOLVED & config.left_at_default()})
    try:
        manifest = read_manifest(config)
    except UserError as error:
        raise UserError(f"{error}{_levels_hint(run, config)}") from error
    collection = Collection.of(manifest, config, run.settings.model.image_size, preparing)
    require(
        manifest.classes == classes or config.classes == own.classes,
        f"{run.folder} was begun with the classes {listing(classes, 12)}, in that order, and data.classes gives "
        "others. Leave it out, or train again in another --workdir.",
    )
    if run.trained_on(collection):
        return collection
    source = "that data.sources gives" if config.sources else f"at {config.path}"
    raise UserError(
        f"The images or labels {source} have changed since the run in {run.folder} began, so its splits cannot be "
        "drawn again. Restore them, or start again in another --workdir. To score them as they are now, give evaluate "
        f"--data PATH.{_levels_hint(run, config)}"
    )


def reading_of(path: str, stored: Stored) -> DataConfig:
    """The config for other data at `path`, before `with_task` adds the headings and the label map that fit."""
    keys = ("sheet", "encoding", "skip_unreadable", "near_copies")
    kept = {key: getattr(stored.settings.data, key) for key in keys} if isinstance(stored, Run) else {}
    kept |= {"group_rule": stored.task.group_rule, "multilabel": stored.predictor.multilabel}
    return DataConfig(path=path, **kept)


def _levels_hint(run: Run, config: DataConfig) -> str:
    levels = run.record.folder_levels
    if not levels or config.benchmark or not Path(config.path).is_dir():
        return ""
    return f" If they have not changed, read the folders as the run did: --config.data.levels={levels}"


def prepare_for(run: Path, files: list[str], config: DataConfig, image_size: int) -> Prepared:
    """Process 0 prepares the images. Other hosts get them from a `PDG_JAX_CACHE` in a bucket, or the run's folder."""
    first, in_run = jax.process_index() == 0, as_urls(str(run / PREPARED))
    with together():
        key, counts = gathered(cache_key(files, config, image_size) if first else None)[0], gathered(len(files))
        require(
            len(set(counts)) == 1,
            f"The processes find different numbers of images at data.path: {listing(counts)}. Give each host the same "
            "data, or put them in a bucket.",
        )
        # A machine that reads from a bucket into a bucket may lose its disk at any time.
        outlasts_disk = url_of(run) and url_of(files[0]) and not (run / RESULTS).exists()
        store = shared_cache() or (in_run if outlasts_disk else None)
        prepared = prepare_as(key, files, config, image_size, store) if first else None
    with together():
        if not all(gathered(is_cached(key))) and not store:
            store = in_run
            if prepared:
                cache.send(prepared.records.folder, f"{store}/{key}")
    with together():
        return prepared or take_prepared(key, store)
