"""`load_model`: a run or a bundle as an object."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from pdg_jax.config import DataConfig
from pdg_jax.errors import listing, require
from pdg_jax.files.arguments import in_buckets, read
from pdg_jax.files.paths import local_path
from pdg_jax.inference.assessment import open_model
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.runs.config_files import reading_settings
from pdg_jax.store.opening import open_stored

log = logging.getLogger(__name__)


@in_buckets(path=read)
def load_model(path: str | os.PathLike[str], *, overrides: Mapping[str, Any] | None = None) -> TrainedModel:
    """Opens a trained model, to classify images from Python. It changes no setting of JAX.

    Args:
        path: A run's folder, a bundle, or a folder that `adapt` wrote.
        overrides: `runtime.*` keys, such as {"runtime.precision": "bfloat16"}. By default the model computes in
            float32, as its exported graphs do.

    Returns:
        A `TrainedModel`, which gives the same probabilities as the `predict` command.

    Example:
        >>> import numpy as np, pdg_jax
        >>> model = pdg_jax.load_model("runs/demo")
        >>> model.predict(np.zeros((2, 64, 48, 3), np.uint8)).shape == (2, len(model.classes))
        True
    """
    folder, overrides = local_path(path, "path"), overrides or {}
    others = [key for key in overrides if not key.startswith("runtime.")]
    require(not others, f"load_model takes only runtime.* keys, and not {listing(others)}.")
    stored = open_stored(folder)
    if stored.verdict:
        log.warning("%s: %s", folder, stored.verdict)
    return open_model(stored, reading_settings(DataConfig(), overrides)[1])
