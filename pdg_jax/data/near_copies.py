"""Images that are one picture saved twice: resized, re-compressed, changed in brightness, mirrored or rotated.

All retinas are a bright disc, so similar outlines prove nothing. The search has three steps:

1. Every pair is compared by its outline, a block at a time. Most pairs end here.
2. Each image keeps the few earlier images whose texture is most like its own. So memory is linear, even where all
   are alike, and a set of any size stays connected: each of its members is linked to an earlier one.
3. Those candidates are confirmed on their hues, and on fine detail, place by place.

It runs on the images as they are, and then in their seven other orientations: mirrored, or rotated by right angles.

A model keeps no pixels of its training images, only a `picture_hash` of each. That allows the first two steps alone,
with stricter thresholds.
"""

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import fft, ndimage
from scipy.cluster.hierarchy import DisjointSet

from pdg_jax.files.progress import with_progress
from pdg_jax.files.threads import threaded

# Outlines and textures are the lowest frequencies of a thumbnail. Copies' cosines lie above the MIN values.
THUMBNAIL, OUTLINE_FREQUENCIES, TEXTURE_FREQUENCIES = 48, 16, 24
MIN_OUTLINE, MIN_TEXTURE = 0.96, 0.7
BLOCK, CANDIDATES = 2048, 4
# Copies' hues have a cosine above this, unless one is nearly grey: its chroma is below GREY levels (RMS).
MIN_HUE, GREY = 0.9, 3
# Detail is compared at this side, or the smaller image's, in windows of this many pixels.
DETAIL_SIDE, WINDOW = 128, 7
# A window has detail if that exceeds the pair's noise, which is taken to lie between these grey levels (RMS).
MIN_NOISE, MAX_NOISE = 0.4, 1.5
# The shares of the windows with any detail, and of those with strong detail, in which copies may disagree.
MAX_FAINT, MAX_STRONG = 0.09, 0.025
# Where under half the windows have strong detail, as behind a cataract, copies' shading also correlates above this.
MIN_SHADING = 0.99
# If both have a grain that is stronger than noise, copies' grains correlate above this.
MIN_GRAIN = 0.3
# A hash has this many bits for the outline and for the texture. Of those, copies differ in at most the MAX values.
HASH_BITS, MAX_OUTLINE_BITS, MAX_TEXTURE_BITS = 256, 24, 25
MARGIN_BITS = 15
# Whether to transpose, then to flip top and bottom, and then to flip left and right. The first changes nothing.
ORIENTATIONS = tuple(itertools.product((False, True), repeat=3))
UPRIGHT, TURNED = [0], range(1, len(ORIENTATIONS))
# A `picture_hash` has a part for each orientation. A model stores only the first.
STORED_BYTES = 2 * HASH_BITS // 8
HASH_BYTES = len(ORIENTATIONS) * STORED_BYTES
# Seven more orientations give chance likenesses seven more tries, so their textures must agree more closely.
MIN_TURNED_TEXTURE, MAX_TURNED_TEXTURE_BITS = 0.9, 12
# A texture whose cosine with its own mirror image or rotation is above this is symmetric.
MIN_SYMMETRY = 0.88


class Copies(NamedTuple):
    # A number for each row, which copies share.
    sets: np.ndarray
    # The same for copies in one orientation. A mirrored copy may rightly have another label, such as left for right.
    upright_sets: np.ndarray
    # Each row's `picture_hash`.
    hashes: np.ndarray


def find_near_copies(image_of: Callable[[int], Image.Image], rows: np.ndarray) -> Copies:
    """A hash that is near another picture's here would match new ones by mistake, so it is blanked."""
    outlines = np.zeros((len(rows), OUTLINE_FREQUENCIES**2), np.float32)
    textures = np.zeros((len(rows), TEXTURE_FREQUENCIES**2), np.float16)
    hashes = np.zeros((len(rows), HASH_BYTES), np.uint8)
    signatures = threaded(lambda row: _signatures(image_of(row)), with_progress(rows, "Looking for copies"))
    for place, both in enumerate(signatures):
        outlines[place], textures[place], hashes[place] = *both, _hash(*both)

    @functools.lru_cache(maxsize=64)
    def image_at(place: int) -> Image.Image:
        return image_of(rows[place])

    @functools.lru_cache(maxsize=64)
    def detail_of(place: int, side: int) -> np.ndarray:
        return _band_pass(_pixels(image_at(place).convert("L"), side))

    def are_copies(later: int, earlier: int, orientation: int) -> bool:
        one, other = Image.fromarray(_turned(np.asarray(image_at(later)), orientation)), image_at(earlier)
        side = min(DETAIL_SIDE, *one.size, *other.size)
        if not _hues_agree(one, other):
            return False
        detail = _turned(detail_of(later, side), orientation)
        return (
            _details_agree(detail, detail_of(earlier, side))
            # If its detail is symmetric, only its shading is mirrored, as it is between two eyes with cataracts.
            and not (orientation and _details_agree(detail, detail_of(later, side)))
            and (np.median(_local_mean(detail**2)) > MAX_NOISE**2 or _shadings_agree(one, other))
            and _grains_agree(one, other, side)
        )

    sets = DisjointSet(range(len(rows)))

    def merged(orientations: Sequence[int], task: str) -> np.ndarray:
        for start in with_progress(range(0, len(rows), BLOCK), task, unit="block"):
            for later, earlier, orientation in _candidates(outlines, textures, start, orientations):
                if not sets.connected(later, earlier) and are_copies(later, earlier, orientation):
                    sets.merge(later, earlier)
        return np.array([sets[place] for place in range(len(rows))], int)

    upright, numbers = merged(UPRIGHT, "Confirming copies"), merged(TURNED, "Confirming mirrored and rotated copies")
    doubtful, stored = np.zeros(len(rows), bool), hashes[:, :STORED_BYTES]
    for own, others, alike in _alike_hashes(stored, stored, MAX_TEXTURE_BITS + MARGIN_BITS):
        doubtful[own] |= (alike & (numbers[own, None] != numbers[others])).any(1)
    hashes[doubtful] = 0
    return Copies(numbers, upright, hashes)


def picture_hash(image: Image.Image) -> np.ndarray:
    """Bytes from which a near copy is recognised, and no picture can be made. Any size of the image works, such as a
    preview. A flat image has only zeros, which match nothing."""
    return _hash(*_signatures(image))


def matching_hashes(own: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of a row of `own` and a row of `others` that are near copies.

    Of a row's pairs in a block, only the first is given. Whole hashes in `own` match in any orientation, and
    their first `STORED_BYTES` only upright.
    """
    pairs, stored = [np.zeros((2, 0), int)], others[:, :STORED_BYTES]
    for orientation, part in enumerate(np.hsplit(own, own.shape[1] // STORED_BYTES)):
        bits = MAX_TURNED_TEXTURE_BITS if orientation else MAX_TEXTURE_BITS
        for rows, columns, alike in _alike_hashes(part, stored, bits):
            pairs.append(np.stack([rows, columns[alike.argmax(1)]])[:, alike.any(1)])
    starts, ends = np.hstack(pairs)
    return starts, ends


def _alike_hashes(own: np.ndarray, others: np.ndarray, texture_bits: int) -> Iterator[tuple[np.ndarray, ...]]:
    """A block at a time: some rows of `own`, some of `others`, and which of their pairs are alike."""
    own_rows, other_rows = np.flatnonzero(own.any(1)), np.flatnonzero(others.any(1))
    for start in with_progress(range(0, len(own_rows), BLOCK), "Comparing pictures", unit="block"):
        rows = own_rows[start : start + BLOCK]
        outlines, textures = _signs(own[rows])
        for first in range(0, len(other_rows), BLOCK):
            columns = other_rows[first : first + BLOCK]
            other_outlines, other_textures = _signs(others[columns])
            alike = outlines @ other_outlines.T >= HASH_BITS - 2 * MAX_OUTLINE_BITS
            near = np.flatnonzero(alike.any(1))
            yield rows[near], columns, alike[near] & (textures[near] @ other_textures.T >= HASH_BITS - 2 * texture_bits)


def _hash(outline: np.ndarray, texture: np.ndarray) -> np.ndarray:
    """The signs of random projections. Two vectors differ in a share of them that is their angle over pi."""
    if min(np.linalg.norm(outline), np.linalg.norm(texture)) < MIN_OUTLINE:
        return np.zeros(HASH_BYTES, np.uint8)
    outlines = np.stack([_turned_frequencies(outline, at) for at in (*UPRIGHT, *TURNED)])
    textures = np.stack([_turned_frequencies(texture, at) for at in (*UPRIGHT, *TURNED)])
    signs = np.hstack([each @ _projections(each.shape[1]).T > 0 for each in (outlines, textures)])
    signs[1:][textures[1:] @ texture > MIN_SYMMETRY] = False
    return np.packbits(signs)


@functools.cache
def _projections(width: int) -> np.ndarray:
    """Stored hashes depend on these, so they come from SHAKE, which no library's next version will change."""
    drawn = np.frombuffer(hashlib.shake_128(f"{width}".encode()).digest(HASH_BITS * width // 8), np.uint8)
    return np.unpackbits(drawn).reshape(HASH_BITS, width).astype(np.float32) * 2 - 1


def _signs(hashes: np.ndarray) -> list[np.ndarray]:
    return np.hsplit(np.unpackbits(hashes, axis=1).astype(np.float32) * 2 - 1, 2)


def _signatures(image: Image.Image) -> tuple[np.ndarray, np.ndarray]:
    """The outline and the texture, as unit vectors. They are shorter for a flat image, which so matches nothing."""
    grey = _pixels(image.convert("L"), THUMBNAIL)
    # Unless each frequency is weighted by its height, all pictures of a dark spot on a light ground match.
    weights = np.hypot(*np.indices((OUTLINE_FREQUENCIES, OUTLINE_FREQUENCIES), np.float32)) ** 1.5
    outline = (fft.dctn(grey, norm="ortho")[:OUTLINE_FREQUENCIES, :OUTLINE_FREQUENCIES] * weights).ravel()
    # With local contrast evened out, faint vessels count as much as the disc's rim.
    detail = _band_pass(grey)
    evened = detail / np.sqrt(_local_mean(detail**2) + MIN_NOISE**2)
    texture = fft.dctn(evened, norm="ortho")[:TEXTURE_FREQUENCIES, :TEXTURE_FREQUENCIES].ravel()
    return outline / max(np.linalg.norm(outline), 100), texture / max(np.linalg.norm(texture), 1)


def _candidates(
    outlines: np.ndarray, textures: np.ndarray, start: int, orientations: Sequence[int]
) -> list[tuple[int, int, int]]:
    """Pairs each image of the block at `start` with the earlier images that are most like it, the best first.

    The third number is the orientation that the later image must take.
    """
    own = _unoriented(outlines[start : start + BLOCK])
    scores = np.zeros((len(own), CANDIDATES), np.float32)
    partners = np.zeros(scores.shape, int)
    for first in range(0, start + 1, BLOCK):
        possible = own @ _unoriented(outlines[first : first + BLOCK]).T > MIN_OUTLINE
        possible = np.tril(possible, -1) if first == start else possible
        rows, columns = np.flatnonzero(possible.any(1)), first + np.flatnonzero(possible.any(0))
        for orientation in orientations:
            alike = _turned_frequencies(outlines[start + rows], orientation) @ outlines[columns].T > MIN_OUTLINE
            if first == start:
                alike &= start + rows[:, None] > columns
            down, across = rows[alike.any(1)], columns[alike.any(0)]
            turned = _turned_frequencies(textures[start + down].astype(np.float32), orientation)
            found = turned @ textures[across].astype(np.float32).T * alike[np.ix_(alike.any(1), alike.any(0))]
            pooled = np.hstack([scores[down], found])
            named = np.hstack([partners[down], np.broadcast_to(across * len(ORIENTATIONS) + orientation, found.shape)])
            best = np.argpartition(-pooled, range(CANDIDATES), axis=1)[:, :CANDIDATES]
            scores[down], partners[down] = np.take_along_axis(pooled, best, 1), np.take_along_axis(named, best, 1)
    chosen = np.argwhere(scores > (MIN_TURNED_TEXTURE if any(orientations) else MIN_TEXTURE)).tolist()
    return [(start + place, *divmod(int(partners[place, rank]), len(ORIENTATIONS))) for place, rank in chosen]


def _unoriented(outlines: np.ndarray) -> np.ndarray:
    """Without what an orientation changes. Two of these have a cosine at least as high as in any orientation."""
    sizes = np.abs(outlines).reshape(-1, OUTLINE_FREQUENCIES, OUTLINE_FREQUENCIES)
    below = np.tri(OUTLINE_FREQUENCIES, dtype=bool)
    return np.where(below, np.maximum(sizes, sizes.mT), np.minimum(sizes, sizes.mT)).reshape(outlines.shape)


def _turned_frequencies(vectors: np.ndarray, orientation: int) -> np.ndarray:
    """The outlines or textures of the turned images. A flip negates the odd frequencies along its axis."""
    (transposed, down, across), side = ORIENTATIONS[orientation], math.isqrt(vectors.shape[-1])
    squares, odd = vectors.reshape(-1, side, side), np.arange(side) % 2 == 1
    signs = np.where((down & odd)[:, None] ^ (across & odd), np.float32(-1), np.float32(1))
    return ((squares.mT if transposed else squares) * signs).reshape(vectors.shape)


def _turned(pixels: np.ndarray, orientation: int) -> np.ndarray:
    transposed, down, across = ORIENTATIONS[orientation]
    return (pixels.swapaxes(0, 1) if transposed else pixels)[:: -1 if down else 1, :: -1 if across else 1]


def _hues_agree(first: Image.Image, second: Image.Image) -> bool:
    small = (np.asarray(image.resize((8, 8), Image.Resampling.BOX), np.float32) for image in (first, second))
    one, other = (pixels - pixels.mean(2, keepdims=True) for pixels in small)
    chromas = np.sqrt([np.mean(one**2), np.mean(other**2)])
    return bool(chromas.min() < GREY or np.mean(one * other) > MIN_HUE * chromas.prod())


def _shadings_agree(first: Image.Image, second: Image.Image) -> bool:
    small = [np.asarray(image.convert("L").resize((16, 16), Image.Resampling.BOX)) for image in (first, second)]
    one, other = (pixels.ravel() - pixels.mean() for pixels in small)
    return bool(one @ other >= MIN_SHADING * np.linalg.norm(one) * np.linalg.norm(other))


def _grains_agree(first: Image.Image, second: Image.Image, side: int) -> bool:
    """In a small picture an edge outweighs all else in its windows. What a median filter removes has only corners."""
    pixels = (_pixels(image.convert("L"), side) for image in (first, second))
    one, other = ((each - ndimage.median_filter(each, 3)).clip(-2 * MAX_NOISE, 2 * MAX_NOISE) for each in pixels)
    energies, grainy = (np.sum(one**2), np.sum(other**2)), np.count_nonzero((one != 0) | (other != 0))
    return bool(min(energies) <= MAX_NOISE**2 * grainy or np.sum(one * other) > MIN_GRAIN * np.sqrt(np.prod(energies)))


def _details_agree(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether two images' fine detail correlates in nearly every window where either has some."""
    energies = _local_mean(one**2).clip(0), _local_mean(other**2).clip(0)
    shared = _local_mean(one * other)
    # Noise differs everywhere alike, so the median window tells its size. Twice that is rare.
    noise = np.clip(2 * np.median(energies[0] + energies[1] - 2 * shared), MIN_NOISE**2, MAX_NOISE**2)
    apart = shared < 0.5 * np.sqrt(energies[0] * energies[1])
    # Faint vessels differ in many windows, and two small lesions in a few, but strongly.
    detailed, strong = (np.maximum(*energies) > floor for floor in (noise, MAX_NOISE**2))
    faint_agree = (apart & detailed).sum() <= MAX_FAINT * detailed.sum()
    return bool(faint_agree and (apart & strong).sum() <= MAX_STRONG * strong.sum())


def _pixels(grey: Image.Image, side: int) -> np.ndarray:
    return np.asarray(grey.resize((side, side), Image.Resampling.BILINEAR), np.float32)


def _band_pass(grey: np.ndarray) -> np.ndarray:
    """Drops shading, and also the finest grain, which resizing and compression alter."""
    return ndimage.gaussian_filter(grey, 0.8) - ndimage.gaussian_filter(grey, 2)


def _local_mean(values: np.ndarray) -> np.ndarray:
    return ndimage.uniform_filter(values, WINDOW)
