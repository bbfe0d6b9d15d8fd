"""The host's share of augmentation: geometry, and TrivialAugment. `colour` does the rest on the device."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from pdg_jax.config import DataConfig
from pdg_jax.data.images.decoding import resize


@dataclass(frozen=True)
class Preset:
    """Every preset crops at random, keeping `area` to all of the image, and flips horizontally."""

    area: float
    vertical_flip: bool = False
    rotation: float = 0.0
    trivial: bool = False
    jitter: float = 0.0
    hue: float = 0.0
    grey: float = 0.0


PRESETS = {
    "domainbed": Preset(0.7, jitter=0.3, hue=0.3, grey=0.1),
    "medical": Preset(0.75, vertical_flip=True, rotation=45, hue=0.1),
    "trivial": Preset(0.7, trivial=True, grey=0.1),
    "gentle": Preset(0.7, vertical_flip=True, jitter=0.2, hue=0.02),
    "none": None,
}


def flips_of(config: DataConfig) -> Literal["none", "horizontal", "both"]:
    """The flips that training takes to keep the label."""
    preset = PRESETS[config.augmentation]
    if preset is None:
        return "none"
    return "both" if preset.vertical_flip else "horizontal"


def augment(image: Image.Image, size: int, preset: Preset | None, rng: np.random.Generator) -> np.ndarray:
    if preset is None:
        return resize(image, size)
    image = image.resize((size, size), Image.Resampling.BILINEAR, crop_box(*image.size, preset.area, rng))
    if rng.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if preset.vertical_flip and rng.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    if preset.rotation:
        image = image.rotate(rng.uniform(-preset.rotation, preset.rotation))
    if preset.trivial:
        operation = list(TRIVIAL.values())[rng.integers(len(TRIVIAL))]
        image = operation(image, int(rng.integers(31)) / 30 * (1 if rng.random() < 0.5 else -1))
    return np.asarray(image)


def crop_box(width: int, height: int, area: float, rng: np.random.Generator) -> tuple[int, int, int, int]:
    """Left, top, right and bottom of a box whose aspect ratio is log-uniform in 3/4 to 4/3."""
    for _ in range(10):
        pixels = width * height * rng.uniform(area, 1)
        ratio = (4 / 3) ** rng.uniform(-1, 1)
        across, down = round(math.sqrt(pixels * ratio)), round(math.sqrt(pixels / ratio))
        if 0 < across <= width and 0 < down <= height:
            left, top = int(rng.integers(width - across + 1)), int(rng.integers(height - down + 1))
            return left, top, left + across, top + down
    across, down = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


def _affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix)


# Each takes a signed strength in -1..1. The ranges are those of the "wide" form; a shift of 32 in 224 pixels scales.
TRIVIAL: dict[str, Callable[[Image.Image, float], Image.Image]] = {
    "identity": lambda image, s: image,
    "shear_x": lambda image, s: _affine(image, 1, 0.99 * s, 0, 0, 1, 0),
    "shear_y": lambda image, s: _affine(image, 1, 0, 0, 0.99 * s, 1, 0),
    "shift_x": lambda image, s: _affine(image, 1, 0, -int(s * image.width / 7), 0, 1, 0),
    "shift_y": lambda image, s: _affine(image, 1, 0, 0, 0, 1, -int(s * image.height / 7)),
    "rotate": lambda image, s: image.rotate(135 * s),
    "brightness": lambda image, s: ImageEnhance.Brightness(image).enhance(1 + 0.99 * s),
    "colour": lambda image, s: ImageEnhance.Color(image).enhance(1 + 0.99 * s),
    "contrast": lambda image, s: ImageEnhance.Contrast(image).enhance(1 + 0.99 * s),
    "sharpness": lambda image, s: ImageEnhance.Sharpness(image).enhance(1 + 0.99 * s),
    "posterise": lambda image, s: ImageOps.posterize(image, 8 - round(6 * abs(s))),
    "solarise": lambda image, s: ImageOps.solarize(image, math.ceil(255 * (1 - abs(s)))),
    "autocontrast": lambda image, s: ImageOps.autocontrast(image),
    "equalise": lambda image, s: ImageOps.equalize(image),
}
