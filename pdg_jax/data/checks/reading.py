"""Checks of how the data were read and split."""

from pdg_jax.data.dataset import Dataset
from pdg_jax.data.manifest import Remark


def reading_remarks(dataset: Dataset) -> list[Remark]:
    return list(dataset.manifest.remarks)
