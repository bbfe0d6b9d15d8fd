"""Files to the pixels that a trained model takes, with no cache. A file that cannot be read keeps its place."""

import collections
import dataclasses
import hashlib
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from pdg_jax.config import DataConfig
from pdg_jax.data.checks.decoded import sentences
from pdg_jax.data.images import decoding
from pdg_jax.data.readers import embedded, parquet
from pdg_jax.data.readers.folders import Contents
from pdg_jax.data.readers.sources import SCHEMES, TABLES, existing
from pdg_jax.data.readers.tables import open_table
from pdg_jax.data.readers.unlabelled import Unlabelled, unlabelled_files
from pdg_jax.data.readers.walking import all_files
from pdg_jax.errors import UserError, require
from pdg_jax.files.paths import check_path, local_path
from pdg_jax.files.threads import threaded
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.runs.config_files import reading_settings
from pdg_jax.store.opening import open_stored
from pdg_jax.store.stored import Stored

log = logging.getLogger(__name__)

HEADINGS = ("path_column", "group_column", "domain_column")
# What else of a model's task bears on images that have no labels.
GROUP_KEYS = ("group_pattern", "group_scope")


class NewImages(NamedTuple):
    """The `--data` of `predict` and `explain`. A table's columns are by default those that the model trained on."""

    model: Stored
    config: DataConfig
    # What no output may replace.
    spared: list[Path]

    @classmethod
    def of(
        cls, workdir: str | os.PathLike[str], data: str | os.PathLike[str], overrides: Mapping[str, Any]
    ) -> "NewImages":
        folder = local_path(workdir, "--workdir")
        spared = [] if check_path(data, "--data") else [local_path(data, "--data")]
        model = open_stored(folder)
        task = {key: getattr(model.task, key) for key in (*HEADINGS, *GROUP_KEYS)}
        config, _ = reading_settings(DataConfig(path=os.fspath(data), **task), model.runtime, overrides)
        config = _with_headings_found(config, [key for key in HEADINGS if f"data.{key}" not in overrides])
        return cls(model, config, [*spared, *model.own_files, Path(config.path)])

    def files(self) -> Iterator[Unlabelled]:
        """Refuses at once if there are none."""
        files = self.model.checking_decoding(unlabelled_files(self.config))
        first = list(itertools.islice(files, 1))
        require(first, f"{self.config.path} has no images.")
        return itertools.chain(first, files)


def _with_headings_found(config: DataConfig, inherited: list[str]) -> DataConfig:
    """Each `inherited` heading that the table lacks gives way to the default one."""
    defaults = {key: getattr(DataConfig, key) for key in inherited}
    defaults = {key: name for key, name in defaults.items() if getattr(config, key) not in ("", name)}
    if not defaults or config.path.startswith(SCHEMES):
        return config
    path = existing(config.path)
    if not path.is_dir():
        shards = [str(path)] if parquet.is_parquet(path.name) else []
    elif any(map(parquet.is_parquet, all_files(path))) and (contents := Contents.of(path)).are_shards:
        shards = contents.parquet
    else:
        return config
    if not shards and path.suffix.lower() not in TABLES:
        return config
    # The header is found by the heading of the paths.
    for heading in (config.path_column, defaults.get("path_column", config.path_column)):
        try:
            table, _ = open_table(path, dataclasses.replace(config, path_column=heading), shards)
        except UserError:
            continue
        lacking = {key: name for key, name in defaults.items() if not table.has(getattr(config, key))}
        return dataclasses.replace(config, **lacking)
    return config


class Loaded(NamedTuple):
    path: str
    # None if `error` says why.
    pixels: np.ndarray | None
    error: str = ""
    # Of the file's bytes, as `Prepared.digests` has it.
    digest: bytes = b""
    # If it was asked for: what the model sees, but sharper and in its own proportions.
    preview: Image.Image | None = None
    traits: frozenset[decoding.Trait] = frozenset()


def loaded_images(trained: TrainedModel, files: Iterable[Unlabelled], preview_side: int = 0) -> Iterator[Loaded]:
    """In the order of `files`, decoded on all cores and two batches ahead. `preview_side` is a preview's longer one."""
    size, recipe = trained.predictor.architecture.image_size, trained.predictor.recipe

    def load(item: Unlabelled) -> Loaded:
        name, file, fault = item
        if fault:
            return Loaded(name, None, fault)
        try:
            raw = embedded.read_bytes(file)
            compacted, traits = decoding.compact_with_traits(raw, size, recipe)
            image = decoding.decode(compacted)
            pixels = decoding.resize(image, size)
        except decoding.UnreadableImage as error:
            return Loaded(name, None, str(error))
        preview = _fitted(image, preview_side) if preview_side else None
        return Loaded(name, pixels, "", hashlib.sha256(raw).digest()[:16], preview, frozenset(traits))

    rest = iter(files)
    first = list(itertools.islice(rest, 1))
    threads = embedded.reading_threads(first[0].file) if first else 0
    counts: collections.Counter[decoding.Trait] = collections.Counter()
    for image in threaded(load, itertools.chain(first, rest), 2 * trained.forward.batch_size, threads):
        counts.update(image.traits)
        yield image
    for sentence in sentences(counts, recipe.grey_range).values():
        log.info("%s", sentence)


def _fitted(image: Image.Image, side: int) -> Image.Image:
    width, height = (max(round(each * side / max(image.size)), 1) for each in image.size)
    return image.resize((width, height), Image.Resampling.BILINEAR)
