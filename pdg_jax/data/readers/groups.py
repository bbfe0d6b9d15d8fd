"""Replaced by `Source.groups`."""

import pandas as pd

from pdg_jax.config import DataConfig
from pdg_jax.data.manifest import ReaderLog
from pdg_jax.data.readers.sources import open_source


def listed_groups(config: DataConfig, log: ReaderLog) -> pd.DataFrame:
    return open_source(config).groups(log)
