"""Replaced by `Source.files`."""

from collections.abc import Iterator

from pdg_jax.config import DataConfig
from pdg_jax.data.readers.source import ImageFile
from pdg_jax.data.readers.sources import open_source

Unlabelled = ImageFile


def unlabelled_files(config: DataConfig) -> Iterator[ImageFile]:
    return open_source(config).files()
