import colorsys
import itertools

import numpy as np
import pytest
from PIL import Image

from pdg_jax.config import DataConfig
from pdg_jax.data.images import colour
from pdg_jax.data.images.augment import PRESETS, TRIVIAL, augment, flips_of, own_shape_box, preset_of, square_box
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
    boxes = np.array([square_box(300, 300, 0.7, RNG) for _ in range(500)])
    across, down = (boxes[:, 2:] - boxes[:, :2]).T
    assert boxes.min() == 0 and boxes.max() == 300
    assert 0.69 < (across * down).min() / 300**2 < 0.71
    assert np.abs(np.log(across / down)).max() == pytest.approx(np.log(4 / 3), abs=0.02)
    assert square_box(1000, 30, 0.7, RNG) == (480, 0, 520, 30)


@pytest.mark.parametrize("shape", [(1536, 496), (40, 900), (256, 256), (3, 1)])
def test_crops_show_the_edges_in_the_proportions_of_scoring(shape):
    boxes = np.array([own_shape_box(*shape, 0.7, RNG) for _ in range(4000)]) / (shape * 2)
    across, down = (boxes[:, 2:] - boxes[:, :2]).T
    assert boxes.min() == 0 and boxes.max() == 1 and 0.7 <= (across * down).min() < 0.71
    assert np.log(across / down).mean() == pytest.approx(0, abs=0.01)
    assert np.abs(np.log(across / down)).max() <= np.log(4 / 3)
    reached = np.isclose(boxes, [0, 0, 1, 1])
    assert reached.mean(0).min() > 0.45
    assert min((reached[:, side] & reached[:, end]).mean() for side in (0, 2) for end in (1, 3)) > 0.19


@pytest.mark.parametrize(
    ("keys", "flips", "crop"),
    [
        ({"augmentation": "trivial"}, "none", "own_shape"),
        ({"augmentation": "trivial", "benchmark": "pacs"}, "horizontal", "own_shape"),
        ({"augmentation": "domainbed", "benchmark": "pacs"}, "horizontal", "square"),
        ({"augmentation": "medical"}, "both", "own_shape"),
        ({"augmentation": "gentle", "flips": "none", "crop": "square"}, "none", "square"),
    ],
)
def test_what_auto_chooses(keys, flips, crop):
    assert (flips_of(DataConfig(**keys)), preset_of(DataConfig(**keys)).crop) == (flips, crop)


@pytest.mark.parametrize(("flips", "corners"), [("horizontal", 2), ("both", 4), ("auto", 1)])
def test_flips(flips, corners):
    image, preset = Image.new("RGB", (8, 8)), preset_of(DataConfig(augmentation="none", flips=flips))
    image.putpixel((0, 0), (255, 255, 255))
    assert len({augment(image, 8, preset, RNG).argmax() for _ in range(60)}) == corners


@pytest.mark.parametrize("name", ["trivial", "medical"])
@pytest.mark.parametrize("turns", range(4))
def test_without_flips_a_mark_stays_on_its_side(name, turns):
    pixels = np.zeros((32, 32, 3), np.uint8)
    pixels[13:19, 5:10] = 100
    image, preset = Image.fromarray(np.rot90(pixels, turns)), preset_of(DataConfig(augmentation=name, flips="none"))
    for _ in range(400):
        seen = np.rot90(augment(image, 32, preset, RNG), -turns)
        assert np.ptp(seen[:, 17:]) == 0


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
