"""The data that a run was trained on: reading them again, and making sure that they are the same."""

import dataclasses
import zlib
from pathlib import Path

from pdg_jax.config import PINNED_ONLY, DataConfig
from pdg_jax.data.dataset import Collection, Dataset
from pdg_jax.data.prepare import Preparing, prepare
from pdg_jax.data.readers.sources import SCHEMES, read_manifest
from pdg_jax.data.splits import Split
from pdg_jax.errors import UserError, bucket_url, listing, require
from pdg_jax.store.records import ModelTask
from pdg_jax.store.run import Run
from pdg_jax.store.run_folder import RECORD, RESTORE
from pdg_jax.store.upgrade.first_decoder import warning_of_changed_decoding as warning_of_changed_decoding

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


def reading_of(path: str, run: Run) -> DataConfig:
    """The config for other data at `path`, before `with_task` adds the headings and the label map that fit."""
    kept = {key: getattr(run.settings.data, key) for key in ("sheet", "encoding", "skip_unreadable", "near_copies")}
    kept["group_rule"] = run.task.group_rule
    return DataConfig(path=path, **kept)


def _levels_hint(run: Run, config: DataConfig) -> str:
    if not run.record.folder_levels or config.benchmark or not Path(config.path).is_dir():
        return ""
    return (
        f" If they have not changed, read the folders as the run did: --config.data.levels={run.record.folder_levels}"
    )
