import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance

from pdg_jax.data import near_copies
from pdg_jax.data.near_copies import find_near_copies, matching_hashes, picture_hash
from pdg_jax.data.readers.synthetic import write_shapes


def retina(seed, side=256, vessels=6, contrast=40):
    """One disc and optic nerve for all seeds, with the seed's own vessels, a pixel wide."""
    rng, image = np.random.default_rng(seed), Image.new("RGB", (side, side))
    draw = ImageDraw.Draw(image)
    draw.circle((side / 2, side / 2), 0.46 * side, (200, 100, 50))
    draw.circle((0.6 * side, side / 2), 0.06 * side, (250, 220, 150))
    for _ in range(vessels):
        angles = rng.uniform(0, 2 * np.pi) + np.cumsum(rng.normal(0, 0.3, 11))
        points = [0.6, 0.5] + 0.03 * np.cumsum(np.column_stack([np.cos(angles), np.sin(angles)]), 0)
        draw.line((side * points).ravel().tolist(), (200 - contrast, 100 - contrast // 2, 50))
    return image


def as_jpeg(image, quality=70):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return Image.open(buffer).convert("RGB")


def sets_of(images, kind="sets"):
    numbers = getattr(find_near_copies(images.__getitem__, np.arange(len(images))), kind)
    sets = (np.flatnonzero(numbers == each).tolist() for each in set(numbers))
    return sorted(each for each in sets if len(each) > 1)


@pytest.mark.parametrize(("side", "contrast"), [(256, 25), (96, 60)])
def test_among_discs_with_different_vessels_only_the_planted_copies_are_found(monkeypatch, side, contrast):
    monkeypatch.setattr(near_copies, "BLOCK", 16)
    images = [retina(seed, side, contrast=contrast) for seed in range(40)]
    images += [
        as_jpeg(images[3].resize((side * 5 // 8,) * 2)),
        as_jpeg(images[17], 60),
        ImageEnhance.Brightness(images[38]).enhance(0.7),
        images[3].resize((side * 2, side * 3 // 2)),
    ]
    assert sets_of(images) == [[3, 40, 43], [17, 41], [38, 42]]


@pytest.mark.parametrize("turn", Image.Transpose)
def test_a_mirrored_or_rotated_copy_is_found_by_its_pixels_and_by_its_hash(monkeypatch, turn):
    monkeypatch.setattr(near_copies, "BLOCK", 4)
    coarse = np.random.default_rng(0).integers(256, size=(9, 12, 12, 3), dtype=np.uint8)
    images = [Image.fromarray(each).resize((120, 90)) for each in coarse]
    copy = as_jpeg(images[6].transpose(turn), 90)
    assert sets_of([*images, copy]) == [[6, 9]]
    assert sets_of([*images, copy], "upright_sets") == []
    stored = find_near_copies(images.__getitem__, np.arange(9)).hashes[:, : near_copies.STORED_BYTES]
    assert [each.tolist() for each in matching_hashes(picture_hash(copy)[None], stored)] == [[0], [6]]


def test_a_left_eye_is_no_copy_of_a_right_eye_unless_it_is_its_mirror_image():
    right = [retina(seed) for seed in range(20)]
    left = [retina(seed).transpose(Image.Transpose.FLIP_LEFT_RIGHT) for seed in range(19, 39)]
    assert sets_of(right + left) == [[19, 20]]


def test_drawn_shapes_are_no_mirrored_or_rotated_copies(tmp_path):
    write_shapes(tmp_path, 150)
    files = sorted(tmp_path.glob("*/*/*.png"))
    found = find_near_copies(lambda row: Image.open(files[row]), np.arange(len(files)))
    np.testing.assert_array_equal(found.sets, found.upright_sets)
    own, other = matching_hashes(found.hashes, found.hashes)
    np.testing.assert_array_equal(found.sets[own], found.sets[other])


def test_one_shape_in_other_hues_is_no_copy_but_one_in_grey_is():
    orange = retina(0, 96)
    blue = Image.merge("RGB", orange.split()[::-1])
    assert sets_of([orange, blue]) == []
    assert sets_of([orange, orange.convert("L").convert("RGB")]) == [[0, 1]]


def test_flat_images_match_nothing():
    assert sets_of([Image.new("RGB", (32, 32), (level,) * 3) for level in (0, 1, 200, 201)]) == []


def test_frames_of_one_scene_are_one_set_though_each_has_few_candidates(monkeypatch):
    monkeypatch.setattr(near_copies, "BLOCK", 64)
    scene, rng = np.asarray(retina(0, 32)), np.random.default_rng(0)
    frames = [Image.fromarray(scene + rng.integers(4, size=scene.shape, dtype=np.uint8)) for _ in range(150)]
    assert sets_of(frames) == [list(range(150))]
    outlines, textures = map(np.stack, zip(*map(near_copies._signatures, frames), strict=True))
    assert len(near_copies._candidates(outlines, textures, 64, near_copies.UPRIGHT)) == 64 * near_copies.CANDIDATES


def test_hashes_recognise_a_copy_of_another_size_but_are_not_trusted_among_pictures_that_look_alike():
    photos = [
        Image.fromarray(np.random.default_rng(seed).integers(256, size=(12, 12, 3), dtype=np.uint8))
        for seed in range(9)
    ]
    images = [*(each.resize((96, 96)) for each in photos), Image.new("RGB", (32, 32)), *map(retina, range(30))]
    later = [as_jpeg(images[3].resize((70, 70))), images[9], images[7], *map(retina, range(30, 40))]
    stored = find_near_copies(images.__getitem__, np.arange(len(images))).hashes
    pairs = matching_hashes(np.array([picture_hash(each) for each in later]), stored)
    assert [each.tolist() for each in pairs] == [[0, 2], [3, 7]]


def test_featureless_discs_with_other_shading_are_no_copies():
    y, x = np.mgrid[-1:1:256j, -1:1:256j]
    discs = [
        Image.fromarray(((np.hypot(x, y) < 0.95) * (150 + slope * x)).astype(np.uint8)).convert("RGB")
        for slope in (20, -20)
    ]
    assert sets_of([*discs, as_jpeg(discs[0], 90)]) == [[0, 2]]


def test_one_small_shape_with_another_grain_is_another_picture():
    rng = np.random.default_rng(0)
    squares = [np.pad(level * rng.uniform(0.9, 1, (20, 20)), 6).astype(np.uint8) for level in [75, 225] * 10]
    images = [Image.fromarray(each).convert("RGB") for each in squares]
    assert sets_of([*images, as_jpeg(images[1], 95)]) == [[1, 20]]
