"""The data that a run was trained on: reading them again, and making sure that they are the same."""

import dataclasses
import logging
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pdg_jax.config import PINNED_ONLY, DataConfig, parse_section
from pdg_jax.data.dataset import Collection, Dataset
from pdg_jax.data.images.decoding import UnreadableImage
from pdg_jax.data.images.first_decoder import Change, change_in, may_differ
from pdg_jax.data.manifest import ONLY_DOMAIN
from pdg_jax.data.prepare import Preparing, prepare
from pdg_jax.data.readers import embedded
from pdg_jax.data.readers.sources import SCHEMES, read_manifest
from pdg_jax.data.readers.unlabelled import Unlabelled
from pdg_jax.data.splits import Split
from pdg_jax.errors import UserError, bucket_url, listing, require
from pdg_jax.files.threads import threaded
from pdg_jax.store.run_folder import READING_RULES, RECORD, RESTORE, SPLIT
from pdg_jax.store.task import TASK_KEYS, task_of_run

log = logging.getLogger(__name__)

SETTLED = (*PINNED_ONLY, "preprocess", "grey_range", "frame", *TASK_KEYS)


def own_dataset(run: Path, record: dict[str, Any], config: DataConfig, preparing: Preparing = prepare) -> Dataset:
    """The data and the split that a run was trained on."""
    collection = own_collection(run, record, config, preparing)
    if SPLIT not in record:
        return collection.split(collection.config, record["seed"])
    try:
        return collection.with_split(Split.from_json(record[SPLIT], collection.manifest, collection.order))
    except (KeyError, TypeError, ValueError, zlib.error) as error:
        raise UserError(f'The "{SPLIT}" of {run / RECORD} is damaged or was edited. {RESTORE}') from error


def own_collection(run: Path, record: dict[str, Any], config: DataConfig, preparing: Preparing = prepare) -> Collection:
    """Refuses, with the cause, unless `config` gives the very images, labels and classes that `record` describes."""
    require(
        config.path.startswith(SCHEMES) or bucket_url(config.path) or Path(config.path).exists(),
        f"The run's data are no longer at {config.path}. Put them back, or say where they are: --config.data.path=PATH",
    )
    # What the run inherited or settled stands in for what `config` leaves open.
    left_open = {key for key, default in vars(DataConfig()).items() if getattr(config, key) == default}
    config = parse_section(
        DataConfig,
        dataclasses.asdict(config)
        | {key: record["data"][key] for key in SETTLED if key in left_open and key in record["data"]},
    )
    if predates_errata(record):
        if config.errata and config.benchmark == "retinopathy":
            log.warning("%s was begun by an earlier release, so it goes without Messidor-1's errata.", run)
        config = dataclasses.replace(config, errata=False)
    try:
        manifest = read_manifest(config)
    except UserError as error:
        raise UserError(f"{error}{_levels_hint(record, config)}") from error
    collection = Collection.of(manifest, config, record["model"]["image_size"], preparing)
    recorded, classes = record["fingerprints"]["data"], tuple(record["predictor"]["classes"])
    require(
        manifest.classes == classes or config.classes == record["data"].get("classes", ""),
        f"{run} was begun with the classes {listing(classes, 12)}, in that order, and data.classes gives others. "
        "Leave it out, or train again in another --workdir.",
    )
    if collection.fingerprint_for(recorded) == recorded:
        return collection
    source = "that data.sources gives" if config.sources else f"at {config.path}"
    raise UserError(
        f"The images or labels {source} have changed since the run in {run} began, so its splits cannot be drawn "
        "again. Restore them, or start again in another --workdir. To score them as they are now, give evaluate "
        f"--data PATH.{_levels_hint(record, config)}"
    )


def reading_of(path: str, record: dict[str, Any]) -> dict[str, Any]:
    """The `data` keys for other data at `path`, before `with_task` adds the headings and the label map that fit."""
    kept = {
        key: record["data"][key]
        for key in ("sheet", "encoding", "skip_unreadable", "near_copies")
        if key in record["data"]
    }
    return kept | {"path": path, "group_rule": task_of_run(record)["group_rule"]}


def is_of_first_release(record: dict[str, Any]) -> bool:
    return READING_RULES not in record


def predates_errata(record: dict[str, Any]) -> bool:
    """Whether the run read its benchmark as `data.errata=False` does, before there was such a key."""
    return "errata" not in record["data"]


def warning_of_changed_decoding(files: Iterator[Unlabelled]) -> Iterator[Unlabelled]:
    """Passes on the images that a model of the first release is to classify. Warns at the end."""

    def compared(image: Unlabelled) -> tuple[Unlabelled, bool]:
        try:
            raw = embedded.read_bytes(image.file)
        except UnreadableImage:
            return image, False
        return image, may_differ(raw) and change_in(raw) == Change.PIXELS

    changed = []
    for image, differs in threaded(compared, files):
        if differs:
            changed.append(image.name)
        yield image
    if changed:
        log.warning(
            "This model was made by an earlier release, which decoded %d of these images differently: %s. If it "
            "learnt from files of their kind, these answers cannot be trusted; train it again.",
            *(len(changed), listing(changed, 3)),
        )


def _levels_hint(record: dict[str, Any], config: DataConfig) -> str:
    if not is_of_first_release(record) or config.benchmark or not Path(config.path).is_dir():
        return ""
    levels = "class" if list(record["training_images"]) == [ONLY_DOMAIN] else "domain/class"
    return f" If they have not changed, read the folders as the run did: --config.data.levels={levels}"
