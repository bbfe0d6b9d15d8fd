"""An image file to upright RGB pixels: the one route for training, scoring and prediction.

Exported bundles carry a copy of this file, so it imports nothing of its package. It needs NumPy and Pillow, pydicom for
DICOM, and imagecodecs for the compressions that Pillow lacks. Its parts: the recipe, sources, ordinary images, more
than 8 bits, DICOM, and the optional preprocessing.
"""

import contextlib
import enum
import importlib
import importlib.util
import io
import math
import os
import re
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image, ImageOps

MAX_PIXELS = 150_000_000
# Pillow knows more formats, but some of its readers start other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000")
# Sensors put 10, 12 or 14 bits in 16. A 16-bit colour file that goes beyond this uses the whole range, as photos do.
SENSOR_RANGE = 2**14
ORIENTATION_TAG, BITS_TAG, PLANAR_TAG, SUBFILE_TAG, MPO_ENTRIES_TAG = 0x0112, 0x0102, 0x011C, 0x00FE, 0xB002
# `data.grey_range` is this, or LOW,HIGH. That has the prefix if it was fitted on the training images.
EACH_IMAGE, FITTED = "each_image", "fitted:"
# Below this share of the range an image looks black. 12 bits reach a sixteenth of 16.
NEARLY_BLACK = 1 / 12

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | np.ndarray

# `check_size` is the guard. Pillow's own warns about scans that we accept.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnreadableImage(ValueError):
    """Says what is wrong with a file."""


class TooManyPixels(UnreadableImage):
    def __init__(self) -> None:
        super().__init__(f"has more than the limit of {MAX_PIXELS:,} pixels")


class Trait(enum.StrEnum):
    """What decoding found in a file, or did to it. `audit` counts these."""

    DICOM = "dicom"
    DEEP_COLOUR = "deep_colour"
    STRETCHED = "stretched"
    WINDOWED = "windowed"
    INVERTED = "inverted"
    SEVERAL_FRAMES = "several_frames"
    FAULTY_TAGS = "faulty_tags"
    BLANK = "blank"


@dataclass(frozen=True)
class Recipe:
    """How a model's images are decoded. As text, it is `preprocess` in bundle.json: `none`, or `fundus;frame=0`."""

    preprocess: str = "none"
    # The values of an image with more than 8 bits that become black and white.
    grey_range: str = EACH_IMAGE
    # Which of a file's several frames is the picture. With None, such a file is unreadable.
    frame: int | None = None
    # Whether a large JPEG is decoded at 1/2 to 1/8 of its size by Pillow's `draft`, and 16-bit photos by their top
    # bytes. An array then gives slightly different pixels than its file.
    draft_decoder: bool = False

    def __str__(self) -> str:
        parts = [self.preprocess]
        parts += [f"grey_range={self.grey_range}"] if self.grey_range != EACH_IMAGE else []
        parts += [f"frame={self.frame}"] if self.frame is not None else []
        return ";".join([*parts, "draft_decoder"] if self.draft_decoder else parts)

    @classmethod
    def parse(cls, text: str) -> Self:
        preprocess, *parts = text.split(";")
        options = dict(part.partition("=")[::2] for part in parts)
        frame = int(options["frame"]) if "frame" in options else None
        return cls(preprocess, options.get("grey_range", EACH_IMAGE), frame, "draft_decoder" in options)

    def frame_among(self, count: int, traits: set[Trait]) -> int:
        if count <= 1:
            return 0
        if self.frame is None or self.frame >= count:
            raise UnreadableImage(
                f"has {count} frames; choose one with --config.data.frame=N, where N is from 0 to {count - 1}"
            )
        traits.add(Trait.SEVERAL_FRAMES)
        return self.frame

    def black_and_white(self, values: np.ndarray) -> tuple[float, float]:
        """What becomes 0 and 255 in an image of these values. Refuses one that `grey_range` would blank."""
        if self.grey_range == EACH_IMAGE:
            content = np.nan_to_num(values.astype(np.float32))
            return (0, 2**16 - 1) if fills_16_bits(values) else (content.min(), content.max())
        low, high = parse_range(self.grey_range)
        darkest, brightest = levels_of(values)
        # A user's range may clip much on purpose. A fitted one covers every training image, so it is checked harder.
        fitted, black = self.grey_range.startswith(FITTED), low + NEARLY_BLACK * (high - low)
        white = np.count_nonzero(values > high) > (0.5 if fitted else 0.9) * np.count_nonzero(values > black)
        if white or brightest < (black if fitted and darkest < brightest else low):
            raise UnreadableImage(
                f"has values from {darkest:g} to {brightest:g}, and would be nearly {'white' if white else 'black'} "
                f"in the range {low:g} to {high:g}. To train, keep one scale for all images with "
                f"--config.data.grey_range={min(low, darkest):.8g},{max(high, brightest):.8g} or, for mixed bit "
                f"depths, stretch each alone with --config.data.grey_range={EACH_IMAGE}. For a trained model, give "
                "that key the range that means the same in this file's units"
            )
        return low, high


# Takes a file's first page, whatever the others hold.
DRAFT_RECIPE = Recipe(frame=0, draft_decoder=True)


def parse_range(grey_range: str) -> tuple[float, float]:
    """Raises `ValueError` unless it is LOW,HIGH."""
    low, high = map(float, grey_range.removeprefix(FITTED).split(","))
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"{grey_range} is not a range")
    return low, high


def levels_of(values: np.ndarray) -> tuple[float, float]:
    """The darkest and brightest value, but for a few dead or hot pixels and for marks of missing data."""
    valid = values[np.abs(values) < 1e30] if values.dtype.kind == "f" else values.ravel()
    if not valid.size:
        return 0, 0
    skipped = min(8 + valid.size // 5000, valid.size // 100)
    ordered = np.partition(valid, (skipped, valid.size - 1 - skipped))
    return float(ordered[skipped]), float(ordered[-1 - skipped])


def fills_16_bits(values: np.ndarray) -> bool:
    """Whether these are the colours of a photo, which need no stretching."""
    return values.ndim == 3 and values.max() >= SENSOR_RANGE


def load(path: Source, size: int, preprocess: str | Recipe = "none") -> np.ndarray:
    """Returns the uint8 array of (size, size, 3) that the model is given for an image.

    `path` may also be a file's bytes, a Pillow image, or a uint8 or uint16 array of (height, width) or (height, width,
    channels) whose channels are grey, RGB or RGBA. `size` and `preprocess` are `image_size` and `preprocess` of
    bundle.json. Raises `UnreadableImage` with the cause.
    """
    recipe = Recipe.parse(preprocess) if isinstance(preprocess, str) else preprocess
    return resize(decode(compact(_as_file(path, recipe), size, recipe)), size)


def _as_file(source: Source, recipe: Recipe) -> bytes:
    """The bytes of a file that holds the picture, so that every kind of source takes the same route."""
    if isinstance(source, np.ndarray):
        source = _from_array(source, recipe)
    if isinstance(source, Image.Image):
        return _from_pillow(source, recipe)
    if isinstance(source, bytes | bytearray | memoryview):
        check_size(bytes(source))
        return bytes(source)
    if isinstance(source, str | os.PathLike):
        return read(source)
    raise UnreadableImage(f"is a {type(source).__name__}, and not a path, bytes, a Pillow image or a NumPy array")


def _from_array(pixels: np.ndarray, recipe: Recipe) -> Image.Image:
    if not pixels.size or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise UnreadableImage(f"has the shape {pixels.shape}; give (height, width) or (height, width, 1, 3 or 4)")
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    if pixels.dtype == np.uint8:
        return Image.fromarray(pixels)
    # Only a range tells what other numbers mean: they might be an 8-bit picture's, divided by 255.
    measured = pixels.ndim == 2 and pixels.dtype.kind in "iuf" and recipe.grey_range != EACH_IMAGE
    if pixels.dtype.name != "uint16" and not measured:
        raise UnreadableImage(f"is an array of {pixels.dtype}; give uint8 values from 0 to 255, or uint16 values")
    if pixels.ndim == 3:
        return _stretch_colour(pixels, None, set(), recipe)
    return Image.fromarray(stretch(pixels, recipe.black_and_white(pixels)))


def _from_pillow(image: Image.Image, recipe: Recipe) -> bytes:
    if image.width * image.height > MAX_PIXELS:
        raise TooManyPixels
    # Until Pillow has decoded an opened file, nothing can have edited it. The file itself is then the better source:
    # it has all the bits of 16-bit colour, and tells whether there are further frames.
    if getattr(image, "tile", None) and image.format in (*FORMATS, "MPO") and not image.tell():
        file = getattr(image, "fp", None)
        if isinstance(file, io.BytesIO) and not file.closed:
            return file.getvalue()
        if name := getattr(image, "filename", ""):
            return read(name)
    buffer = io.BytesIO()
    with _as_unreadable():
        upright = to_rgb(ImageOps.exif_transpose(image), recipe)
        upright.info.clear()
        upright.save(buffer, "PPM")
    return buffer.getvalue()


def read(path: str | os.PathLike[str]) -> bytes:
    check_size(path)
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise UnreadableImage(f"cannot be opened ({error.strerror})") from error


def check_size(path: str | os.PathLike[str] | bytes) -> None:
    """Refuses too many pixels from the header alone. Any other error shows when the file is decoded."""
    try:
        with io.BytesIO(path) if isinstance(path, bytes) else Path(path).open("rb") as file:
            if is_dicom(file.read(132)):
                file.seek(0)
                header = _extra("pydicom", "is DICOM").dcmread(file, stop_before_pixels=True, force=True)
                pixels = header.Rows * header.Columns
            else:
                pixels = math.prod(Image.open(file, formats=FORMATS).size)
    except Image.DecompressionBombError as error:
        raise TooManyPixels from error
    except Exception:
        return
    if pixels > MAX_PIXELS:
        raise TooManyPixels


@contextlib.contextmanager
def _as_unreadable() -> Iterator[None]:
    try:
        yield
    except UnreadableImage:
        raise
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage("is not an image") from error
    except Image.DecompressionBombError as error:
        raise TooManyPixels from error
    except Exception as error:  # Decoders raise nearly every kind of error on a damaged file.
        raise UnreadableImage(f"cannot be decoded ({' '.join(str(error).split())[:200]})") from error


def _extra(package: str, reason: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise UnreadableImage(f"{reason}, which needs the `dicom` extra: pip install {package}") from error


def stored_side(size: int) -> int:
    """A longer short side is shrunk to this, which leaves the random crops their detail."""
    return max(256, size * 3 // 2)


def compact(raw: bytes, size: int, preprocess: str | Recipe = "none") -> bytes:
    """A file's bytes as a plain RGB image that is quick to decode, after decoding all of it to find any damage."""
    return compact_with_traits(raw, size, Recipe.parse(preprocess) if isinstance(preprocess, str) else preprocess)[0]


def compact_with_traits(raw: bytes, size: int, recipe: Recipe) -> tuple[bytes, set[Trait]]:
    side, preprocess = stored_side(size), recipe.preprocess
    traits: set[Trait] = set()
    image, plain = open_rgb(raw, side, traits, recipe)
    # Averaging whole blocks first is several times quicker than filtering all of a large photo.
    gap = None if recipe.draft_decoder else 1.5
    if preprocess == "fundus":
        image = crop_fundus(image.reduce(max(min(image.size) // (2 * side), 1)) if gap else image)
    large = min(image.size) > side
    if large:
        scale = side / min(image.size)
        shape = (round(image.width * scale), round(image.height * scale))
        image = image.resize(shape, Image.Resampling.BILINEAR, reducing_gap=gap)
    if all(low == high for low, high in image.getextrema()):  # type: ignore[misc]
        traits.add(Trait.BLANK)
    if preprocess == "shades_of_grey":
        image = shades_of_grey(image)
    if plain and not large and preprocess == "none":
        return raw, traits
    buffer = io.BytesIO()
    image.info.clear()
    if large and max(image.size) < 2**15:
        image.save(buffer, "JPEG", quality=95, subsampling=0)
    else:
        image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue(), traits


def decode(compacted: bytes) -> Image.Image:
    return Image.open(io.BytesIO(compacted), formats=("JPEG", "PNG"))


def resize(image: Image.Image, size: int) -> np.ndarray:
    """Bilinear and antialiased, straight to a square: nothing is cropped."""
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))


def open_rgb(raw: bytes, side: int, traits: set[Trait], recipe: Recipe = DRAFT_RECIPE) -> tuple[Image.Image, bool]:
    """Returns the upright RGB image, and whether `decode(raw)` gives the same one. Adds to `traits`.

    With `draft_decoder`, a large JPEG may come back smaller, though never with a side below `side`.
    """
    if not raw:
        raise UnreadableImage("is empty")
    with _as_unreadable():
        return (_dicom(raw, traits, recipe), False) if is_dicom(raw) else _ordinary(raw, side, traits, recipe)


def _ordinary(raw: bytes, side: int, traits: set[Trait], recipe: Recipe) -> tuple[Image.Image, bool]:
    image = _at_frame(raw, traits, recipe)
    if image.width * image.height > MAX_PIXELS:
        raise TooManyPixels
    if (samples := _deep_colour(image, raw, recipe)) is not None:
        traits.add(Trait.DEEP_COLOUR)
        return to_rgb(_stretch_colour(samples, image.info.get("transparency"), traits, recipe)), False
    if image.mode.startswith(("I", "F")):
        traits.add(Trait.STRETCHED)
    stored = image.size
    if recipe.draft_decoder:
        image.draft(None, (side, side))
    if image.format == "PNG" and image.mode in ("L", "RGB") and "transparency" in image.info:
        image.info["transparency"] = _in_eight_bits(image.info["transparency"], bits=raw[24])
    image.load()
    plain = (
        image.format in ("JPEG", "PNG")
        and (image.mode, image.size) == ("RGB", stored)
        and not image.tell()
        and not image.has_transparency_data
        and image.getexif().get(ORIENTATION_TAG, 1) not in range(2, 9)
    )
    return (image, True) if plain else (to_rgb(ImageOps.exif_transpose(image), recipe), False)


def _at_frame(raw: bytes, traits: set[Trait], recipe: Recipe) -> Image.Image:
    image = _opened(raw)
    if not getattr(image, "is_animated", False):
        return image
    # This recipe takes the first page, even if that is only a preview.
    if recipe.draft_decoder and recipe.frame == 0:
        traits.update([] if image.format == "MPO" else [Trait.SEVERAL_FRAMES])
        return image
    frames = _frames(image)
    page = frames[recipe.frame_among(len(frames), traits)]
    return _opened(raw, 0 if recipe.draft_decoder and len(frames) == 1 else page)


def _opened(raw: bytes, page: int = 0) -> Any:
    image = Image.open(io.BytesIO(raw), formats=FORMATS)
    if page:
        image.seek(page)
    return image


def _frames(image: Any) -> list[int]:
    """The pages that are pictures of their own, and not previews, masks or the levels of a pyramid."""
    if image.format == "MPO":
        kinds = [entry["Attribute"]["MPType"] for entry in image.mpinfo[MPO_ENTRIES_TAG]]
        return [page for page, kind in enumerate(kinds) if not page or kind.startswith("Multi-Frame")]
    if image.format != "TIFF":
        return list(range(image.n_frames))
    sizes = {}
    for page in range(image.n_frames):
        image.seek(page)
        # Bit 0 marks a reduced copy, and bit 2 a mask.
        if not image.tag_v2.get(SUBFILE_TAG, 0) & 0b101:
            sizes[page] = image.size
    width, height = max(sizes.values(), key=math.prod, default=(0, 0))

    def is_reduced(across: int, down: int) -> bool:
        """Many writers mark nothing. A copy has at most half the size, and the same shape to within a pixel."""
        return across < width and across <= (width + 1) // 2 and abs(across * height - down * width) <= width + height

    return [page for page, size in sizes.items() if not is_reduced(*size)] or [0]


def _in_eight_bits(colour: int | tuple[int, ...], bits: int) -> int | tuple[int, ...]:
    """Pillow scales a PNG's pixels to 8 bits, but leaves its transparent colour at the file's depth."""
    return tuple(each >> (bits - 8) for each in colour) if isinstance(colour, tuple) else colour * 255 // (2**bits - 1)


def to_rgb(image: Image.Image, recipe: Recipe = DRAFT_RECIPE) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        grey = stretch(values, recipe.black_and_white(values))
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        return Image.fromarray(grey).convert("RGB")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image.convert("RGB")


def stretch(values: np.ndarray, bounds: tuple[float, float] | None = None) -> np.ndarray:
    """Maps `bounds`, by default the darkest and brightest value, to 0 and 255. A flat image becomes mid-grey."""
    values = np.nan_to_num(values.astype(np.float32))
    low, high = bounds or (values.min(), values.max())
    scaled = (values.clip(low, high) - low) * (255 / (high - low)) if high > low else np.full_like(values, 128)
    return scaled.clip(0, 255).round().astype(np.uint8)


def _deep_colour(image: Any, raw: bytes, recipe: Recipe) -> np.ndarray | None:
    """The upright 16-bit RGB or RGBA samples of a file that Pillow would decode wrongly; None for any other file.

    Pillow keeps only the top 8 bits of colour, which leaves 12-bit values nearly black. It also garbles 16-bit planes.
    """
    if colour_depth(image, raw) <= 8:
        return None
    page = image.tell()
    if page and image.format != "TIFF":
        raise UnreadableImage("is an animation in 16-bit colour; save the frame that you want as a file of its own")
    if image.format == "TIFF" and image.tag_v2.get(PLANAR_TAG) == 2:
        planes = _extra("imagecodecs", "has 16-bit colour planes").tiff_decode(raw, index=page)
        return _upright(np.moveaxis(planes[: len(image.mode)], 0, -1), image.tag_v2.get(ORIENTATION_TAG))
    top_bytes_suffice = recipe.draft_decoder and recipe.grey_range == EACH_IMAGE
    if top_bytes_suffice and np.asarray(_opened(raw, page))[..., :3].max() >= SENSOR_RANGE >> 8:
        return None
    if image.format == "JPEG2000":
        return _extra("imagecodecs", "is JPEG 2000 of more than 8 bits a colour").jpeg2k_decode(raw)
    if image.format == "PPM":
        count, start = 3 * image.width * image.height, image.tile[0].offset
        return np.frombuffer(raw, ">u2", count, start).reshape(image.height, image.width, 3)
    if image.format == "TIFF":
        channels, order = image.tile[0].args[0].split(";16")
        return _both_bytes(raw, channels, order.replace("N", sys.byteorder[0].upper()), page)
    if image.tile[0].args == "LA;16B":
        # Read as RGBA, a pixel's four bytes arrive untouched.
        return _unpacked_as(raw, "RGBA").view(">u2")[..., [0, 0, 0, 1]]
    return _both_bytes(raw, image.mode, "B")


def colour_depth(image: Any, raw: bytes) -> int:
    """The bits of each channel in the file, which Pillow does not tell. 0 for an image that is not RGB or RGBA."""
    if image.mode not in ("RGB", "RGBA"):
        return 0
    if image.format == "PNG":
        return raw[24]
    if image.format == "TIFF":
        return max(image.tag_v2[BITS_TAG])
    if image.format == "PPM" and image.tile[0].codec_name == "ppm":
        return image.tile[0].args[-1].bit_length()
    if image.format == "JPEG2000":
        # Byte 42 of the codestream holds the first channel's sign, and its depth less one.
        return raw[raw.index(b"\xff\x4f\xff\x51") + 42] % 128 + 1
    return 8


def _both_bytes(raw: bytes, channels: str, order: str, page: int = 0) -> np.ndarray:
    """Told the wrong byte order, Pillow keeps the low bytes instead. `order` is the true one: B or L."""
    wrong = "L" if order == "B" else "B"
    high, low = (_unpacked_as(raw, f"{channels.upper()};16{each}", page) for each in (order, wrong))
    return high.astype(np.uint16) << 8 | low


def _unpacked_as(raw: bytes, rawmode: str, page: int = 0) -> np.ndarray:
    image = _opened(raw, page)
    image.tile = [
        tile._replace(args=rawmode if image.format == "PNG" else (rawmode, *tile.args[1:])) for tile in image.tile
    ]
    return np.asarray(ImageOps.exif_transpose(image))


def _upright(samples: np.ndarray, orientation: int | None) -> np.ndarray:
    """Undoes an EXIF orientation."""
    if orientation in (5, 6, 7, 8):
        samples = samples.swapaxes(0, 1)
    return samples[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _stretch_colour(
    samples: np.ndarray, clear_colour: tuple[int, ...] | None, traits: set[Trait], recipe: Recipe
) -> Image.Image:
    """One stretch serves all three channels, so that hues are kept."""
    if recipe.grey_range != EACH_IMAGE or not fills_16_bits(samples[..., :3]):
        traits.add(Trait.STRETCHED)
    colour = stretch(samples[..., :3], recipe.black_and_white(samples[..., :3]))
    if clear_colour is not None:
        colour[(samples == clear_colour).all(-1)] = 255
    if samples.shape[2] == 3:
        return Image.fromarray(colour)
    # Beside 12-bit colours, 4095 is opaque.
    opaque = 2 ** max(int(samples.max()).bit_length(), 8) - 1
    return Image.fromarray(np.dstack([colour, stretch(samples[..., 3], (0, opaque))]))


def is_dicom(start: bytes) -> bool:
    """Tells from a file's first 132 bytes.

    Older archives store the data set with no preamble. It then opens with a low tag of group 2 or 8, followed by two
    capitals (the value's type) or by a short length.
    """
    bare = rb"[\x02\x08]\x00.\x00([A-Z]{2}|.\x00\x00\x00)|\x00\x08\x00.[A-Z]{2}"
    return start[128:132] == b"DICM" or bool(re.match(bare, start[:8], re.DOTALL))


def _dicom(raw: bytes, traits: set[Trait], recipe: Recipe) -> Image.Image:
    """One frame, as a viewer shows it."""
    pydicom = _extra("pydicom", "is DICOM")
    dataset = pydicom.dcmread(io.BytesIO(raw), force=True)
    if not any(name in dataset for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        if "Rows" in dataset:
            raise UnreadableImage("is DICOM whose pixels are missing or truncated")
        kind = getattr(dataset.get("SOPClassUID"), "name", "of no stated kind")
        raise UnreadableImage(f"is DICOM with no image in it ({kind})")
    needed = ("Rows", "Columns", "SamplesPerPixel", "BitsAllocated", "PhotometricInterpretation")
    if lacking := [name for name in needed if not dataset.get(name)]:
        raise UnreadableImage(f"is DICOM that does not state its {', '.join(lacking)}")
    if dataset.Rows * dataset.Columns > MAX_PIXELS:
        raise TooManyPixels
    traits.add(Trait.DICOM)
    frames = str(dataset.get("NumberOfFrames") or 1).strip()
    if not frames.isdigit():
        raise UnreadableImage(f"is DICOM whose NumberOfFrames is {frames!r}, which is not a count")
    video = dataset.file_meta.get("TransferSyntaxUID") in pydicom.uid.MPEGTransferSyntaxes
    frame = 0 if video else recipe.frame_among(int(frames), traits)
    if frame and dataset.get("PerFrameFunctionalGroupsSequence"):
        # `_frame_tags` reads the first.
        del dataset.PerFrameFunctionalGroupsSequence[:frame]
    if not dataset.file_meta.get("TransferSyntaxUID"):
        implicit, little = dataset.original_encoding
        explicit = pydicom.uid.ExplicitVRLittleEndian if little else pydicom.uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian if implicit else explicit
    stored = _stored_frame(dataset, frame)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return Image.fromarray(_through_palette(stored, dataset))
    if stored.ndim == 2:
        return Image.fromarray(_grey_pipeline(stored, dataset, traits, recipe)).convert("RGB")
    if stored.dtype == np.uint8:
        return Image.fromarray(stored)
    traits.add(Trait.STRETCHED)
    return Image.fromarray(stretch(stored, recipe.black_and_white(stored.ravel())))


def _stored_frame(dataset: Any, index: int) -> np.ndarray:
    """The stored values, or RGB. pydicom leaves decompression to Pillow, which lacks what `_missing_codec` names.

    imagecodecs fills that gap. Of pydicom's own plug-ins for it, pylibjpeg-libjpeg is under the GPL, and GDCM aborts
    the process on a damaged file. They are used only where imagecodecs is absent.
    """
    from pydicom import pixels, uid

    syntax, codec = dataset.file_meta.TransferSyntaxUID, _missing_codec(dataset)
    if syntax in uid.MPEGTransferSyntaxes:
        raise UnreadableImage(f"is a DICOM video ({syntax.name}); save the frames that you want as images")
    if codec and not importlib.util.find_spec("imagecodecs"):
        with contextlib.suppress(RuntimeError):
            return pixels.pixel_array(dataset, index=index)
    if codec:
        _decompress(dataset, codec, index)
    return pixels.pixel_array(dataset, index=0 if codec else index)


def _missing_codec(dataset: Any) -> str:
    """Returns imagecodecs' name for the file's compression, or "" if pydicom and Pillow can undo it."""
    from pydicom import uid

    syntax, deep = dataset.file_meta.TransferSyntaxUID, dataset.get("BitsStored", 8) > 8
    if syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1) or (syntax == uid.JPEGExtended12Bit and deep):
        return "jpeg"
    if syntax in uid.JPEGLSTransferSyntaxes:
        return "jpegls"
    if syntax in (uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K):
        return "jpeg2k"
    # Pillow fails on colour of more than 8 bits, and on some of 8.
    return "jpeg2k" if syntax in uid.JPEG2000TransferSyntaxes and dataset.SamplesPerPixel > 1 else ""


def _decompress(dataset: Any, codec: str, index: int) -> None:
    """Replaces the pixel data by one plain frame. Signs and colour spaces are left for pydicom to interpret."""
    from pydicom import encaps, uid

    imagecodecs = _extra("imagecodecs", f"is DICOM compressed as {dataset.file_meta.TransferSyntaxUID.name}")
    frame = encaps.get_frame(dataset.PixelData, index, number_of_frames=int(dataset.get("NumberOfFrames") or 1))
    # libjpeg would fill a missing end with grey. Entropy-coded data never hold the end marker.
    if b"\xff\xd9" not in frame:
        raise UnreadableImage("is DICOM whose compressed pixels are truncated")
    shape = (dataset.Rows, dataset.Columns, dataset.SamplesPerPixel)
    # A buffer of the stated size keeps a damaged stream from claiming gigabytes.
    options: dict[str, Any] = {"out": bytearray(math.prod(shape) * max(2, dataset.BitsAllocated // 8))}
    if codec == "jpeg" and dataset.SamplesPerPixel == 3:
        options |= {"colorspace": "RGB", "outcolorspace": "RGB"}  # That is, convert nothing.
    values = getattr(imagecodecs, f"{codec}_decode")(frame, **options)
    if values.shape == (shape[2], *shape[:2]) != shape:
        values = np.moveaxis(values, 0, -1)
    if np.atleast_3d(values).shape != shape:
        raise UnreadableImage(f"is DICOM whose header says {shape[:2]} pixels, but whose frame has {values.shape[:2]}")
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.PixelData = values.astype(values.dtype.newbyteorder("<")).tobytes()
    dataset.NumberOfFrames, dataset.PlanarConfiguration, dataset.BitsAllocated = 1, 0, 8 * values.itemsize
    dataset.BitsStored = min(dataset.BitsStored, dataset.BitsAllocated)
    decoded_as = {"YBR_FULL_422": "YBR_FULL", "YBR_ICT": "RGB", "YBR_RCT": "RGB"}
    dataset.PhotometricInterpretation = decoded_as.get(name := dataset.PhotometricInterpretation, name)


def _grey_pipeline(stored: np.ndarray, dataset: Any, traits: set[Trait], recipe: Recipe) -> np.ndarray:
    """Stored values to 8 bits through the modality, VOI and presentation transforms of DICOM PS3.3 C.11.

    pydicom's functions for these miss functional groups and padding, wrap round in 8-bit tables, and give a range that
    depends on the rescaling. docs/data.md says why highdicom does not fit either.
    """
    padding = _padding(stored, dataset)
    values, signed = _modality(stored, dataset, traits)
    brightness = _voi(values, signed, dataset, traits)
    if brightness is None:
        traits.add(Trait.STRETCHED)
        grey = stretch(values, recipe.black_and_white(values[~padding]))
    else:
        traits.add(Trait.WINDOWED)
        grey = stretch(brightness, (0, 1))
    if dataset.get("PresentationLUTSequence"):
        table, _, top = _table_of(dataset.PresentationLUTSequence[0], dataset, signed=False)
        shown = grey / 255 if brightness is None else brightness
        grey = stretch(_look_up(shown * (len(table) - 1), table, 0), (0, top))
    elif _is_inverse(dataset, traits):
        traits.add(Trait.INVERTED)
        grey = 255 - grey
    grey[padding] = 0
    return grey


def _padding(stored: np.ndarray, dataset: Any) -> np.ndarray:
    """Marks the pixels that only fill the rectangle (C.7.5.1.1.2).

    Padding lies outside the range of the picture's values. Some scanners name a value inside it, which is ignored.
    """
    prefix = next(each for each in ("", "Float", "DoubleFloat") if f"{each}PixelData" in dataset)
    ends = [dataset.get(f"{prefix}PixelPadding{name}") for name in ("Value", "RangeLimit")]
    # Files state a negative value as unsigned, and the reverse. The cast reads it as the pixels are read.
    ends = [np.array(end).astype(stored.dtype) for end in ends if isinstance(end, int | float)]
    padding = (stored >= min(ends)) & (stored <= max(ends)) if ends else np.zeros(stored.shape, bool)
    if padding.all() or not padding.any():
        return np.zeros(stored.shape, bool)
    content = stored[~padding]
    return padding & ((stored < content.min()) | (stored > content.max()))


def _frame_tags(dataset: Any, macro: str) -> Any:
    """Enhanced DICOM keeps a frame's tags in a functional group: the frame's own, or one that all frames share."""
    for groups in (dataset.get("PerFrameFunctionalGroupsSequence"), dataset.get("SharedFunctionalGroupsSequence")):
        if groups and groups[0].get(macro):
            return groups[0].get(macro)[0]
    return dataset


def _number(tags: Any, name: str) -> float | None:
    """The first of a tag's values, or None if it is absent or blank."""
    value = tags.get(name)
    if name in tags and tags[name].VM > 1:
        value = value[0]
    return None if value is None or value == "" else float(value)


def _modality(stored: np.ndarray, dataset: Any, traits: set[Trait]) -> tuple[np.ndarray, bool]:
    """Stored values to the modality's units (C.11.1). Also returns whether those can be negative."""
    tags, signed = _frame_tags(dataset, "PixelValueTransformationSequence"), stored.dtype.kind != "u"
    if tags.get("ModalityLUTSequence"):
        table, first, _ = _table_of(tags.ModalityLUTSequence[0], dataset, signed)
        return _look_up(stored, table, first), False
    slope, intercept = _number(tags, "RescaleSlope"), _number(tags, "RescaleIntercept") or 0.0
    if slope == 0:
        traits.add(Trait.FAULTY_TAGS)
        slope, intercept = 1.0, 0.0
    slope = slope or 1.0
    lowest = min(0, slope * (2 ** dataset.get("BitsStored", 16) - 1)) + intercept
    return stored.astype(np.float64) * slope + intercept, signed or lowest < 0


def _voi(values: np.ndarray, signed: bool, dataset: Any, traits: set[Trait]) -> np.ndarray | None:
    """The values of interest in 0..1, by the file's first table or else its first window (C.11.2); None if neither."""
    tags = _frame_tags(dataset, "FrameVOILUTSequence")
    if tags.get("VOILUTSequence") and tags.VOILUTSequence[0].get("LUTData") is not None:
        table, first, top = _table_of(tags.VOILUTSequence[0], dataset, signed)
        return _look_up(values, table, first) / top
    centre, width = _number(tags, "WindowCenter"), _number(tags, "WindowWidth")
    function = (tags.get("VOILUTFunction") or "LINEAR").upper()
    if centre is None and width is None:
        return None
    if centre is None or width is None or width <= 0 or (function == "LINEAR" and width < 1):
        traits.add(Trait.FAULTY_TAGS)
        return None
    if function == "SIGMOID":
        return (1 + np.tanh(2 * (values - centre) / width)) / 2  # 1 / (1 + exp(-4 (x - c) / w)), with no overflow
    if function == "LINEAR":
        centre, width = centre - 0.5, width - 1
    elif function != "LINEAR_EXACT":
        raise UnreadableImage(f"is DICOM with a VOI LUT Function that the standard lacks ({function})")
    return ((values - centre) / width + 0.5).clip(0, 1) if width else (values > centre).astype(float)


def _is_inverse(dataset: Any, traits: set[Trait]) -> bool:
    """MONOCHROME1 and the shape INVERSE state one inversion, not two. Where they disagree, the shape decides."""
    shape = (dataset.get("PresentationLUTShape") or "").upper()
    monochrome1 = dataset.PhotometricInterpretation == "MONOCHROME1"
    if monochrome1 and shape == "IDENTITY":
        traits.add(Trait.FAULTY_TAGS)
    return shape == "INVERSE" if shape in ("IDENTITY", "INVERSE") else monochrome1


def _table_of(item: Any, dataset: Any, signed: bool) -> tuple[np.ndarray, int, int]:
    return _table(item.LUTDescriptor, item.LUTData, dataset, signed)


def _table(descriptor: Any, data: Any, dataset: Any, signed: bool) -> tuple[np.ndarray, int, int]:
    """A look-up table's entries, the input of its first, and the output that stands for white (C.11.1.1).

    A file need not say whether the descriptor is signed. It is if the table's input can be negative: `signed`.
    """
    count, first, bits = descriptor[0] % 2**16 or 2**16, descriptor[1] % 2**16, descriptor[2]
    if isinstance(data, bytes):
        data = np.frombuffer(data, "<u2" if dataset.original_encoding[1] else ">u2")
    entries = np.atleast_1d(data).astype("<u2")
    if bits == 8 and len(entries) < count:  # Two entries to a word.
        entries = entries.view(np.uint8)
    if len(entries) < count:
        raise UnreadableImage(f"is DICOM with a look-up table of {len(entries)} entries, where it states {count}")
    entries = entries[:count]
    top = 2 ** max(bits, int(entries.max()).bit_length()) - 1
    return entries, first - 2**16 if signed and first >= 2**15 else first, top


def _look_up(values: np.ndarray, table: np.ndarray, first: int) -> np.ndarray:
    """Inputs beyond either end of the table take that end's entry."""
    indices = np.nan_to_num(values.astype(np.float64) - first).round().clip(0, len(table) - 1)
    return table[indices.astype(np.int32)]


def _through_palette(stored: np.ndarray, dataset: Any) -> np.ndarray:
    from pydicom import pixels

    descriptor = dataset.RedPaletteColorLookupTableDescriptor
    if "RedPaletteColorLookupTableData" in dataset:
        channels = []
        for name in ("Red", "Green", "Blue"):
            data = dataset.get(f"{name}PaletteColorLookupTableData")
            table, first, _ = _table(descriptor, data, dataset, stored.dtype.kind == "i")
            channels.append(_look_up(stored, table, first))
        colours = np.dstack(channels)
    else:
        colours = pixels.apply_color_lut(stored, dataset)[..., :3]  # It expands segmented tables.
    # Some devices put 8-bit colours in the low bytes of 16-bit entries.
    return stretch(colours, (0, 255 if colours.max() < 256 else 2**16 - 1))


def shades_of_grey(image: Image.Image) -> Image.Image:
    """Colour constancy: each channel is divided by its share of the light, estimated by the 6-norm."""
    pixels = np.asarray(image) / 255
    light = np.mean(pixels**6, axis=(0, 1)) ** (1 / 6)
    gain = np.divide(np.linalg.norm(light), math.sqrt(3) * light, out=np.ones(3), where=light > 0)
    return Image.fromarray(np.round(255 * (pixels * gain).clip(0, 1)).astype(np.uint8))


def crop_fundus(image: Image.Image) -> Image.Image:
    """The retina's disc on a black square. An image with no disc to find is returned as it is."""
    probe = np.asarray(image.resize((256, 256), Image.Resampling.BOX)).max(2)
    ground, bright = np.percentile(probe, (5, 80))
    inside = probe > ground + max(4, 0.15 * (bright - ground))
    # The disc is the longest run of well-filled columns and rows. Captions and stickers make short runs.
    (left, right), (top, bottom) = (_longest_run(inside.mean(axis) > 0.1) for axis in (0, 1))
    if inside[top:bottom, left:right].sum() < 0.1 * inside.size:
        return image
    x, y = image.width / 256, image.height / 256
    side = round(max((right - left) * x, (bottom - top) * y))
    column, row = round(((left + right) * x - side) / 2), round(((top + bottom) * y - side) / 2)
    offsets = np.square(np.arange(side, dtype=np.float32) - (side - 1) / 2)
    outside = offsets[:, None] + offsets > (side / 2) ** 2
    square = np.array(image.crop((column, row, column + side, row + side)))
    square[outside] = 0
    return Image.fromarray(square)


def _longest_run(flags: np.ndarray) -> tuple[int, int]:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    return max(map(tuple, edges), key=lambda run: run[1] - run[0], default=(0, 0))
