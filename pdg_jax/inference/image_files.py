"""Decoding and classifying new image files, with no cache. An unreadable file keeps its row."""

import collections
import contextlib
import functools
import hashlib
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from pdg_jax.config import DataConfig
from pdg_jax.data.checks import sentences
from pdg_jax.data.images import decoding
from pdg_jax.data.readers import embedded
from pdg_jax.data.readers.patients import NO_PATTERN
from pdg_jax.data.readers.source import ImageFile, Source
from pdg_jax.data.readers.sources import open_source
from pdg_jax.devices.hardware import enable_compilation_cache
from pdg_jax.errors import UserError, require
from pdg_jax.files.paths import check_path, local_path
from pdg_jax.files.threads import threaded
from pdg_jax.inference.loading import load_model
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.runs.config_files import reading_settings
from pdg_jax.scoring.table import PredictionTable
from pdg_jax.store.opening import open_stored

log = logging.getLogger(__name__)

HEADINGS = ("path_column", "group_column", "domain_column")


class NewImages:
    """The `--data` of `predict` and `explain`. A table's columns are by default those that the model trained on."""

    def __init__(self, workdir: str | os.PathLike[str], data: str | os.PathLike[str], overrides: Mapping[str, Any]):
        folder = local_path(workdir, "--workdir")
        local = [] if check_path(data, "--data") else [local_path(data, "--data")]
        self.stored, self.overrides = open_stored(folder), overrides
        task = {key: getattr(self.stored.task, key) for key in (*HEADINGS, "group_pattern", "group_scope")}
        self.config, _ = reading_settings(DataConfig(path=os.fspath(data), **task), overrides)
        # What no output may replace.
        self.inputs = [*local, *self.stored.own_files, Path(self.config.path)]

    @functools.cached_property
    def source(self) -> Source:
        """The model's group pattern is used only if it fits these images' names."""
        source, pattern = self._with_headings(), self.config.group_pattern
        inherited = pattern not in ("", NO_PATTERN) and "data.group_pattern" not in self.overrides
        return source.with_keys(group_pattern="") if inherited and not source.fits_group_pattern(pattern) else source

    def _with_headings(self) -> Source:
        """Where the table lacks one of the model's headings, the default one is used."""
        source, own = open_source(self.config), vars(self.config)
        defaults = {key: getattr(DataConfig, key) for key in HEADINGS if f"data.{key}" not in self.overrides}
        inherited = {key: own[key] for key in defaults if own[key] not in ("", defaults[key])}
        if inherited:
            with contextlib.suppress(UserError):  # Reading the table raises it again.
                return source.with_keys(**{key: defaults[key] for key in inherited}).with_headings(inherited)
        return source

    def files(self) -> Iterator[ImageFile]:
        """Refuses at once if there are none."""
        files = self.stored.checking_decoding(self.source.files())
        first = list(itertools.islice(files, 1))
        require(first, f"{self.config.path} has no images.")
        return itertools.chain(first, files)

    def load_model(self) -> TrainedModel:
        enable_compilation_cache()
        runtime = {key: value for key, value in self.overrides.items() if key.startswith("runtime.")}
        return load_model(self.stored.folder, overrides=runtime).with_decoding(self.config)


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


def loaded_images(trained: TrainedModel, files: Iterable[ImageFile], preview_side: int = 0) -> Iterator[Loaded]:
    """In the order of `files`, decoded on all cores and two batches ahead. `preview_side` is a preview's longer one."""
    size, recipe = trained.predictor.architecture.image_size, trained.predictor.recipe

    def load(item: ImageFile) -> Loaded:
        name, file, missing = item
        if missing:
            return Loaded(name, None, missing)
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


def predicted_batches(
    trained: TrainedModel, files: Iterable[ImageFile], preview_side: int = 0
) -> Iterator[tuple[list[Loaded], PredictionTable]]:
    """Each table's rows have the `path` and the `error`. An unreadable image is predicted as a black one."""
    for images, outputs in trained.in_batches(loaded_images(trained, files, preview_side), lambda image: image.pixels):
        rows = pd.DataFrame([(each.path, each.error) for each in images], columns=["path", "error"], dtype=object)
        yield images, trained.table(outputs, rows, trained.quality([each.pixels for each in images]))


def _fitted(image: Image.Image, side: int) -> Image.Image:
    width, height = (max(round(each * side / max(image.size)), 1) for each in image.size)
    return image.resize((width, height), Image.Resampling.BILINEAR)
