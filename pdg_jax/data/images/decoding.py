"""An image file to upright RGB pixels: the one route for training, scoring and prediction.

Exported bundles carry a copy of this file, so it needs NumPy and Pillow only (and pydicom for DICOM).
"""

import contextlib
import io
import math
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

MAX_PIXELS = 150_000_000
# Pillow knows more formats, but some of its readers start other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000")
ORIENTATION_TAG = 0x0112

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | np.ndarray

# `check_size` is the guard. Pillow's own warns about scans that we accept.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnreadableImage(ValueError):
    """Says what is wrong with a file."""


class TooManyPixels(UnreadableImage):
    def __init__(self) -> None:
        super().__init__(f"has more than the limit of {MAX_PIXELS:,} pixels")


def load(source: Source, size: int, preprocess: str = "none") -> np.ndarray:
    """Returns the uint8 array of (size, size, 3) that the model is given for an image.

    `source` is a path, a file's bytes, a Pillow image, or a uint8 array of (height, width) or (height, width, channels)
    whose channels are grey, RGB or RGBA. Raises `UnreadableImage` with the cause.
    """
    return resize(decode(compact(_as_file(source), size, preprocess)), size)


def _as_file(source: Source) -> bytes:
    """The bytes of a file that holds the picture, so that every kind of source takes the same route."""
    if isinstance(source, np.ndarray):
        source = _from_array(source)
    if isinstance(source, Image.Image):
        return _from_pillow(source)
    if isinstance(source, bytes | bytearray | memoryview):
        check_size(bytes(source))
        return bytes(source)
    if isinstance(source, str | os.PathLike):
        return read(source)
    raise UnreadableImage(f"is a {type(source).__name__}, and not a path, bytes, a Pillow image or a NumPy array")


def _from_array(pixels: np.ndarray) -> Image.Image:
    if pixels.dtype != np.uint8:
        raise UnreadableImage(f"is an array of {pixels.dtype}; give uint8 values from 0 to 255")
    if not pixels.size or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise UnreadableImage(f"has the shape {pixels.shape}; give (height, width) or (height, width, 1, 3 or 4)")
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _from_pillow(image: Image.Image) -> bytes:
    if image.width * image.height > MAX_PIXELS:
        raise TooManyPixels
    # Until Pillow has decoded an opened file, nothing can have edited it. The file itself is then the better source:
    # it has all the bits of 16-bit colour, and a large JPEG is shrunk as it was in training.
    if getattr(image, "tile", None) and image.format in (*FORMATS, "MPO") and not image.tell():
        file = getattr(image, "fp", None)
        if isinstance(file, io.BytesIO) and not file.closed:
            return file.getvalue()
        if name := getattr(image, "filename", ""):
            return read(name)
    buffer = io.BytesIO()
    with _naming_faults():
        upright = _rgb(ImageOps.exif_transpose(image))
        upright.info.clear()
        upright.save(buffer, "PPM")
    return buffer.getvalue()


def read(path: str | os.PathLike[str]) -> bytes:
    check_size(path)
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise UnreadableImage(f"cannot be opened ({error.strerror})") from error


def check_size(source: str | os.PathLike[str] | bytes) -> None:
    """Refuses too many pixels from the header alone. Any other fault shows when the file is decoded."""
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
            if _is_dicom(file.read(132)):
                import pydicom

                file.seek(0)
                header = pydicom.dcmread(file, stop_before_pixels=True)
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
def _naming_faults() -> Iterator[None]:
    try:
        yield
    except UnreadableImage:
        raise
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage("is not an image") from error
    except Exception as error:  # Decoders raise nearly every kind of error on a damaged file.
        raise UnreadableImage(f"cannot be decoded ({' '.join(str(error).split())[:200]})") from error


def stored_side(size: int) -> int:
    """A longer short side is shrunk to this, which leaves the random crops their detail."""
    return max(256, size * 3 // 2)


def compact(raw: bytes, size: int, preprocess: str = "none") -> bytes:
    """A file's bytes as a plain RGB image that is quick to decode, after decoding all of it to find any fault."""
    side = stored_side(size)
    if not raw:
        raise UnreadableImage("is empty")
    with _naming_faults():
        image, plain = (_dicom(raw), False) if _is_dicom(raw) else _upright(raw, side)
    if preprocess == "fundus":
        image = crop_fundus(image)
    large = min(image.size) > side
    if large:
        scale = side / min(image.size)
        image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BILINEAR)
    if preprocess == "shades_of_grey":
        image = shades_of_grey(image)
    if plain and not large and preprocess == "none":
        return raw
    buffer = io.BytesIO()
    image.info.clear()
    if large and max(image.size) < 2**15:
        image.save(buffer, "JPEG", quality=95, subsampling=0)
    else:
        image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def decode(compacted: bytes) -> Image.Image:
    return Image.open(io.BytesIO(compacted), formats=("JPEG", "PNG"))


def resize(image: Image.Image, size: int) -> np.ndarray:
    """Bilinear and antialiased, straight to a square: nothing is cropped."""
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))


def _upright(raw: bytes, side: int) -> tuple[Image.Image, bool]:
    """The RGB image, and whether `decode(raw)` gives the same one."""
    image = Image.open(io.BytesIO(raw), formats=FORMATS)
    stored = image.size
    # A JPEG decodes several times faster at 1/2, 1/4 or 1/8 of its size.
    image.draft(None, (side, side))
    if image.format == "PNG" and image.mode in ("L", "RGB") and "transparency" in image.info:
        image.info["transparency"] = _in_eight_bits(image.info["transparency"], bits=raw[24])
    image.load()
    plain = (
        image.format in ("JPEG", "PNG")
        and (image.mode, image.size) == ("RGB", stored)
        and not image.has_transparency_data
        and image.getexif().get(ORIENTATION_TAG, 1) not in range(2, 9)
    )
    return (image, True) if plain else (_rgb(ImageOps.exif_transpose(image)), False)


def _in_eight_bits(colour: int | tuple[int, ...], bits: int) -> int | tuple[int, ...]:
    """Pillow scales a PNG's pixels to 8 bits, but leaves its transparent colour at the file's depth."""
    return tuple(each >> (bits - 8) for each in colour) if isinstance(colour, tuple) else colour * 255 // (2**bits - 1)


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        grey = _stretch(values)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        return Image.fromarray(grey).convert("RGB")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image.convert("RGB")


def _stretch(values: np.ndarray, bounds: tuple[float, float] | None = None) -> np.ndarray:
    """Maps `bounds`, by default the darkest and brightest value, to 0 and 255. A flat image becomes mid-grey."""
    values = np.nan_to_num(values.astype(np.float32))
    low, high = bounds or (values.min(), values.max())
    scaled = (values - low) * (255 / (high - low)) if high > low else np.full_like(values, 128)
    return scaled.clip(0, 255).round().astype(np.uint8)


def _is_dicom(start: bytes) -> bool:
    return start[128:132] == b"DICM"


def _dicom(raw: bytes) -> Image.Image:
    """The first frame, through the file's own rescaling and window. With no window it is stretched."""
    try:
        import pydicom
        from pydicom import pixels
    except ImportError as error:
        raise UnreadableImage("is DICOM, which needs the `dicom` extra: pip install pydicom") from error

    dataset = pydicom.dcmread(io.BytesIO(raw))
    values = pixels.pixel_array(dataset, index=0)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, dataset)[..., :3]
    if values.ndim == 3:
        return Image.fromarray(values if values.dtype == np.uint8 else _stretch(values))
    values, bounds = pixels.apply_modality_lut(values, dataset), None
    if dataset.get("VOILUTSequence") or dataset.get("WindowWidth"):
        low, high = pixels.apply_voi_lut(np.array([-(2**24), 2**24], np.int64), dataset) if _linear(dataset) else (0, 0)
        values, bounds = pixels.apply_voi_lut(values, dataset), (low, high) if high > low else None
    grey = _stretch(values, bounds)
    return Image.fromarray(255 - grey if dataset.PhotometricInterpretation == "MONOCHROME1" else grey).convert("RGB")


def _linear(dataset: object) -> bool:
    """Whether the window is a ramp, whose ends two extreme values reveal, rather than a table or a sigmoid."""
    return not getattr(dataset, "VOILUTSequence", None) and getattr(dataset, "VOILUTFunction", "") != "SIGMOID"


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
