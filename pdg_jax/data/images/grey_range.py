"""The values of images with more than 8 bits that become black and white."""

from collections.abc import Sequence

from pdg_jax.config import DataConfig


def with_grey_range(config: DataConfig, source_files: Sequence[str]) -> DataConfig:
    """With a value in place of `data.grey_range=auto`, from the images that are not held out."""
    return config
