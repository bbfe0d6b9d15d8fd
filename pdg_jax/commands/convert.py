"""`convert`: pretrained weights to a folder that serves as `model.pretrained`."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from pdg_jax.pretrained.weights import Weights

log = logging.getLogger(__name__)


def convert(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    heads: int | None = None,
    activation: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> Path:
    """Converts a hub name, a folder, or a .safetensors or .pth file, and returns the folder `out`.

    The other arguments say what a bare file of tensors cannot.
    """
    weights = Weights.load(os.fspath(source), heads=heads, activation=activation, mean=mean, std=std)
    folder, model = Path(out).expanduser(), weights.architecture
    weights.save(folder)
    log.info(
        "Wrote a ViT of width %d, depth %d and patch size %d. Train with --config.model.pretrained=%s",
        *(model.width, model.depth, model.patch_size, folder),
    )
    return folder
