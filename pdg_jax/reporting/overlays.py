"""A heat map laid over its image."""

import matplotlib
import numpy as np
from PIL import Image

from pdg_jax.inference.heat_maps import enlarged

# Its lightness rises steadily, so it reads in grey and with colour blindness.
COLOURS = "inferno"
# The share of the map's colour where it is coldest, and where it is hottest.
OPACITY = (0.3, 0.75)


def overlay(image: Image.Image | np.ndarray, heat: np.ndarray) -> Image.Image:
    """`image` in grey, at its own size, under a map of any size that covers the whole of it.

    The map is scaled to its own hottest cell, and what is not positive is cold. The image is made grey so that red
    skin or a red retina is not taken for heat.
    """
    grey = (image if isinstance(image, Image.Image) else Image.fromarray(image)).convert("L")
    peak = heat.max()
    warmth = np.clip(enlarged(heat / peak if peak > 0 else np.zeros_like(heat), *grey.size), 0, 1)
    colour = 255 * matplotlib.colormaps[COLOURS](warmth)[..., :3]
    share = np.interp(warmth, (0, 1), OPACITY)[..., None]
    return Image.fromarray(np.round(share * colour + (1 - share) * np.asarray(grey)[..., None]).astype(np.uint8))


def colour_scale() -> list[str]:
    """The map's colours for CSS, from cold to hot."""
    return [matplotlib.colors.to_hex(each) for each in matplotlib.colormaps[COLOURS](np.linspace(0, 1, 9))]
