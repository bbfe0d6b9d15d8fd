"""Augmentation on the device. Each function is determined by numbers that the loader drew for each row."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, UInt8

from pdg_jax.config import DataConfig
from pdg_jax.data.images.augment import PRESETS

Pixels = Float[Array, "batch height width 3"]
Planes = list[Array]

# Rows: haematoxylin, eosin and DAB, as optical densities of red, green and blue.
STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
STAIN_PROBABILITY = 0.57


class Draws(NamedTuple):
    """Each row's `loader.DRAWS` uniform numbers in 0..1, by what they decide."""

    # Brightness, contrast and saturation.
    jitter: Float[Array, "batch 3"]
    hue: Float[Array, " batch"]
    jitter_order: Float[Array, "batch 4"]
    grey: Float[Array, " batch"]
    stain_scale: Float[Array, "batch 3"]
    stain_shift: Float[Array, "batch 3"]
    stained: Float[Array, " batch"]
    partner: Float[Array, " batch"]
    partner_share: Float[Array, " batch"]

    @classmethod
    def of(cls, numbers: Float[Array, "batch draws"]) -> "Draws":
        widths = (3, 1, 4, 1, 3, 3, 1, 1, 1)
        parts = jnp.split(numbers, np.cumsum(widths)[:-1], axis=1)
        return cls(*(part[:, 0] if part.shape[1] == 1 else part for part in parts))


def _signed(uniform: Array) -> Array:
    return 2 * uniform - 1


def augment_colour(images: UInt8[Array, "batch height width 3"], numbers: Array, config: DataConfig) -> Pixels:
    """Bytes to augmented pixels in 0..1, by the `numbers` that the loader drew."""
    pixels, draws = images.astype(jnp.float32) / 255, Draws.of(numbers)
    if config.stain_jitter:
        scale = 1 + config.stain_jitter * _signed(draws.stain_scale)
        shift = config.stain_jitter * _signed(draws.stain_shift)
        pixels = jnp.where(_rows(draws.stained < STAIN_PROBABILITY)[..., None], stain(pixels, scale, shift), pixels)
    preset = PRESETS[config.augmentation]
    if preset:
        # As three planes, every operation is element-wise along whole image rows.
        planes, hue = [pixels[..., channel] for channel in range(3)], preset.hue * _signed(draws.hue)
        if preset.jitter:
            planes = jitter(planes, 1 + preset.jitter * _signed(draws.jitter), hue, draws.jitter_order)
        elif preset.hue:
            planes = shift_hue(planes, hue)
        if preset.grey:
            planes = [jnp.where(_rows(draws.grey < preset.grey), _grey(planes), plane) for plane in planes]
        pixels = jnp.stack(planes, -1)
    if config.amplitude_mix:
        partners = (draws.partner * len(pixels)).astype(int)
        pixels = mix_amplitude(pixels, partners, config.amplitude_mix * draws.partner_share)
    return pixels


def _rows(values: Array) -> Array:
    return values[:, None, None]


def _grey(planes: Planes) -> Array:
    return 0.299 * planes[0] + 0.587 * planes[1] + 0.114 * planes[2]


def jitter(planes: Planes, factors: Float[Array, "batch 3"], hue: Array, turns: Float[Array, "batch 4"]) -> Planes:
    """Brightness, contrast, saturation and hue, which each row applies in the order of its `turns`, lowest first.

    The first three are one blend with different weights. So three blends, the hue and three more cover all 24
    orders; a blend that a row does not need gets the factor 1.
    """
    kinds = jnp.argsort(turns[:, :3])
    ordered = jnp.take_along_axis(factors, kinds, 1)
    early = jnp.take_along_axis(turns[:, :3], kinds, 1) < turns[:, 3:]

    def blends(planes: Planes, active: Array) -> Planes:
        for slot in range(3):
            factor, kind = _rows(jnp.where(active[:, slot], ordered[:, slot], 1)), _rows(kinds[:, slot])
            grey = _grey(planes)
            other = jnp.where(kind == 2, grey, jnp.where(kind == 1, grey.mean((1, 2), keepdims=True), 0))
            planes = [jnp.clip(factor * plane + (1 - factor) * other, 0, 1) for plane in planes]
        return planes

    return blends(shift_hue(blends(planes, early), hue), ~early)


def shift_hue(planes: Planes, shift: Float[Array, " batch"]) -> Planes:
    """Turns the HSV hue by a fraction of the circle."""
    red, green, blue = planes
    value = jnp.maximum(jnp.maximum(red, green), blue)
    chroma = value - jnp.minimum(jnp.minimum(red, green), blue)
    sector = jnp.where(
        value == red, green - blue, jnp.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    )
    sector = sector / jnp.maximum(chroma, 1e-12) + 6 * _rows(shift)

    def channel(offset: int) -> Array:
        angle = sector + offset - 6 * jnp.floor((sector + offset) / 6)
        return value - chroma * jnp.clip(jnp.minimum(angle, 4 - angle), 0, 1)

    return [channel(5), channel(3), channel(1)]


def stain(pixels: Pixels, scale: Float[Array, "batch 3"], shift: Float[Array, "batch 3"]) -> Pixels:
    """Scales and shifts each stain's amount. Without the factor 255 the same strength would do far less."""
    amounts = jnp.matmul(-jnp.log(255 * pixels + 1e-6), np.linalg.inv(STAINS), precision="highest")
    densities = jnp.matmul(scale[:, None, None] * amounts + shift[:, None, None], STAINS, precision="highest")
    return jnp.clip((jnp.exp(-densities) - 1e-6) / 255, 0, 1)


def mix_amplitude(pixels: Pixels, partners: Array, share: Float[Array, " batch"]) -> Pixels:
    """Keeps each image's Fourier phase, and takes `share` of its partner's amplitude."""
    spectrum = jnp.fft.rfft2(pixels, axes=(1, 2))
    amplitude, share = jnp.abs(spectrum), _rows(share)[..., None]
    mixed = ((1 - share) * amplitude + share * amplitude[partners]) * jnp.exp(1j * jnp.angle(spectrum))
    return jnp.clip(jnp.fft.irfft2(mixed, pixels.shape[1:3], axes=(1, 2)), 0, 1)
