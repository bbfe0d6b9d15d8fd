import colorsys
import itertools

import numpy as np
import pytest
from PIL import Image

from pdg_jax.config import DataConfig
from pdg_jax.data.images import colour
from pdg_jax.data.images.augment import PRESETS, TRIVIAL, Preset, augment, crop_box
from pdg_jax.data.loader import DRAWS

RNG = np.random.default_rng(0)
PIXELS = RNG.uniform(0.05, 1, (24, 4, 6, 3)).astype(np.float32)


def turned(image, shift):
    hsv = np.apply_along_axis(lambda rgb: colorsys.rgb_to_hsv(*rgb), 2, image)
    return np.apply_along_axis(lambda each: colorsys.hsv_to_rgb((each[0] + shift) % 1, *each[1:]), 2, hsv)


def test_jitter_in_all_24_orders():
    turns = np.array(list(itertools.permutations(range(4)))) / 4
    factors, hues = RNG.uniform(0.7, 1.3, (24, 3)), RNG.uniform(-0.3, 0.3, 24)
    found = np.stack(colour.jitter(list(np.moveaxis(PIXELS, -1, 0)), factors, hues, turns), -1)
    for row, image in enumerate(PIXELS.astype(float)):
        for kind in np.argsort(turns[row]):
            grey = image @ np.array([[0.299], [0.587], [0.114]])
            if kind == 3:
                image = turned(image, hues[row])
            else:
                image = (factors[row, kind] * image + (1 - factors[row, kind]) * [0, grey.mean(), grey][kind]).clip(
                    0, 1
                )
        np.testing.assert_allclose(found[row], image, atol=1e-5)


def test_a_tenth_of_the_images_turn_grey():
    images = np.tile(np.array([200, 50, 20], np.uint8), (2000, 1, 1, 1))
    found = np.asarray(colour.augment_colour(images, RNG.random((2000, DRAWS)), DataConfig()))
    assert (np.ptp(found, axis=-1) < 1e-6).mean() == pytest.approx(0.1, abs=0.02)


def test_stain_jitter():
    scale, shift = RNG.uniform(0.9, 1.1, (24, 3)), RNG.uniform(-0.1, 0.1, (24, 3))
    amounts = np.linalg.solve(colour.STAINS.T, -np.log(255 * PIXELS[3, 1, 2] + 1e-6))
    expected = (np.exp(-colour.STAINS.T @ (scale[3] * amounts + shift[3])) / 255).clip(0, 1)
    np.testing.assert_allclose(colour.stain(PIXELS, scale, shift)[3, 1, 2], expected, atol=1e-5)
    np.testing.assert_allclose(colour.stain(PIXELS, np.ones((24, 3)), np.zeros((24, 3))), PIXELS, atol=1e-5)


def test_amplitude_mixing_keeps_the_phase():
    own, other = (np.fft.fft2(PIXELS[row], axes=(0, 1)) for row in (0, 5))
    expected = np.fft.ifft2((0.7 * abs(own) + 0.3 * abs(other)) * own / abs(own), axes=(0, 1)).real.clip(0, 1)
    np.testing.assert_allclose(colour.mix_amplitude(PIXELS, np.full(24, 5), np.full(24, 0.3))[0], expected, atol=1e-5)


def test_crops_keep_their_area_and_ratio():
    boxes = np.array([crop_box(300, 300, 0.7, RNG) for _ in range(500)])
    across, down = (boxes[:, 2:] - boxes[:, :2]).T
    assert boxes.min() == 0 and boxes.max() == 300
    assert 0.69 < (across * down).min() / 300**2 < 0.71
    assert np.abs(np.log(across / down)).max() == pytest.approx(np.log(4 / 3), abs=0.02)
    assert crop_box(1000, 30, 0.7, RNG) == (480, 0, 520, 30)


@pytest.mark.parametrize(("preset", "corners"), [(Preset(1), 2), (Preset(1, vertical_flip=True), 4), (None, 1)])
def test_flips(preset, corners):
    image = Image.new("RGB", (8, 8))
    image.putpixel((0, 0), (255, 255, 255))
    assert len({augment(image, 8, preset, RNG).argmax() for _ in range(60)}) == corners


def test_the_medical_preset_rotates_on_black():
    shares = [
        (augment(Image.new("RGB", (64, 64), "white"), 64, PRESETS["medical"], RNG) == 0).mean() for _ in range(60)
    ]
    # A square turned by 45 degrees leaves 3 - 2 sqrt(2) of its canvas bare.
    assert max(shares) == pytest.approx(3 - 2 * np.sqrt(2), abs=0.01)


def test_trivial_augments_operations():
    pixels = RNG.integers(256, size=(14, 14, 3), dtype=np.uint8)

    def apply(name, strength):
        return np.asarray(TRIVIAL[name](Image.fromarray(pixels), strength))

    assert len(TRIVIAL) == 14
    assert all(
        np.array_equal(apply(name, 0), pixels) for name in set(TRIVIAL) - {"autocontrast", "equalise", "solarise"}
    )
    np.testing.assert_array_equal(apply("posterise", -1), pixels & 0b11000000)
    np.testing.assert_array_equal(apply("solarise", 0.5), np.where(pixels >= 128, 255 - pixels, pixels))
    np.testing.assert_array_equal(apply("shift_x", 1)[:, 2:], pixels[:, :-2])
    np.testing.assert_array_equal(apply("rotate", 2 / 3), np.rot90(pixels))
    np.testing.assert_allclose(apply("brightness", -0.5), 0.505 * pixels, atol=1)
