"""Files to the pixels that a trained model takes, with no cache. A file that cannot be read keeps its place."""

import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from pdg_jax.config import DataConfig
from pdg_jax.data.images import decoding
from pdg_jax.data.readers import embedded
from pdg_jax.data.readers.unlabelled import Unlabelled, unlabelled_files
from pdg_jax.errors import require
from pdg_jax.evaluation import bundle
from pdg_jax.evaluation.trained import TrainedModel, is_bundle
from pdg_jax.files.paths import check_path, local_path
from pdg_jax.files.threads import threaded
from pdg_jax.runs import run_folder
from pdg_jax.runs.config_files import reading_settings
from pdg_jax.runs.run_data import is_of_first_release, warning_of_changed_decoding


def made_by_first_release(model: Path, record: dict[str, Any] | None) -> bool:
    """Of a run, whose `record` is given, or of a bundle. Only the first release's bundles have no digests."""
    return is_of_first_release(record) if record else "sha256" not in bundle.read_description(model)


class NewImages(NamedTuple):
    """The `--data` of `predict` and `explain`. A table's columns are by default those of the run's own."""

    # A run's folder, or a bundle.
    model: Path
    record: dict[str, Any] | None
    config: DataConfig
    # What no output may replace.
    spared: list[Path]

    @classmethod
    def of(
        cls, workdir: str | os.PathLike[str], data: str | os.PathLike[str], overrides: Mapping[str, Any]
    ) -> "NewImages":
        folder = local_path(workdir, "--workdir")
        spared = [] if check_path(data, "--data") else [local_path(data, "--data")]
        record = None if is_bundle(folder) else run_folder.read_record(folder)
        reading = {"path": os.fspath(data)}
        if record:
            reading |= {key: record["data"][key] for key in ("path_column", "group_column", "domain_column")}
            spared += run_folder.own_files(folder, record)
        config, _ = reading_settings(reading, record, overrides)
        return cls(folder, record, config, [*spared, Path(config.path)])

    def files(self) -> Iterator[Unlabelled]:
        """Refuses at once if there are none."""
        files = unlabelled_files(self.config)
        if made_by_first_release(self.model, self.record):
            files = warning_of_changed_decoding(files)
        first = list(itertools.islice(files, 1))
        require(first, f"{self.config.path} has no images.")
        return itertools.chain(first, files)


class Loaded(NamedTuple):
    path: str
    # None if `error` says why.
    pixels: np.ndarray | None
    error: str = ""
    # Of the file's bytes, as `Prepared.digests` has it.
    digest: bytes = b""
    # If it was asked for: what the model sees, but sharper and in its own proportions.
    preview: Image.Image | None = None


def loaded_images(trained: TrainedModel, files: Iterable[Unlabelled], preview_side: int = 0) -> Iterator[Loaded]:
    """In the order of `files`, decoded on all cores and two batches ahead. `preview_side` is a preview's longer one."""
    size, preprocess = trained.predictor.architecture.image_size, trained.predictor.preprocess

    def load(item: Unlabelled) -> Loaded:
        name, file, fault = item
        if fault:
            return Loaded(name, None, fault)
        try:
            raw = embedded.read_bytes(file)
            image = decoding.decode(decoding.compact(raw, size, preprocess))
            pixels = decoding.resize(image, size)
        except decoding.UnreadableImage as error:
            return Loaded(name, None, str(error))
        preview = _fitted(image, preview_side) if preview_side else None
        return Loaded(name, pixels, digest=hashlib.sha256(raw).digest()[:16], preview=preview)

    rest = iter(files)
    first = list(itertools.islice(rest, 1))
    threads = embedded.reading_threads(first[0].file) if first else 0
    return threaded(load, itertools.chain(first, rest), 2 * trained.forward.batch_size, threads)


def _fitted(image: Image.Image, side: int) -> Image.Image:
    width, height = (max(round(each * side / max(image.size)), 1) for each in image.size)
    return image.resize((width, height), Image.Resampling.BILINEAR)
