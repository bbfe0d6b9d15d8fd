"""The values of images with more than 8 bits that become black and white."""

import dataclasses

import numpy as np

from pdg_jax.config import DataConfig
from pdg_jax.data.images.decoding import EACH_IMAGE, FITTED
from pdg_jax.data.prepare import Prepared, Preparing

# New images may be a little darker or brighter than any training image. This keeps the darkest from looking black, too.
MARGIN = 1 / 8
# Fewer high-bit-depth images than this among 8-bit ones are exceptions, from which no range can be fitted.
MIN_TO_FIT = 10
TOP = 2**16 - 1


def prepare_in_one_range(
    files: list[str], held_out: np.ndarray, config: DataConfig, image_size: int, preparing: Preparing
) -> Prepared:
    """Fits `data.grey_range=auto` on the files that are not `held_out`.

    Preparing measures each image's levels. So 8-bit data are read once, and deeper data twice; both are cached.
    """
    prepared = preparing(files, config, image_size)
    if config.grey_range != "auto":
        return prepared
    fitted = fitted_range(prepared.levels[~held_out])
    if fitted == EACH_IMAGE:
        return prepared
    return preparing(files, dataclasses.replace(config, grey_range=fitted), image_size)


def fitted_range(levels: np.ndarray) -> str:
    """From the darkest and brightest value of each image, which are NaN if it has no need of a range."""
    deep = levels[~np.isnan(levels[:, 0])]
    # Photos that fill their 16 bits share a range already.
    if len(deep) < min(MIN_TO_FIT, len(levels) / 2) or (deep == (0, TOP)).all() or np.ptp(deep) == 0:
        return EACH_IMAGE
    darkest, brightest = deep.min(), deep.max()
    low, high = darkest - MARGIN * np.ptp(deep), brightest + MARGIN * np.ptp(deep)
    return f"{FITTED}{low if darkest < 0 else max(low, 0):.8g},{high if brightest > TOP else min(high, TOP):.8g}"
