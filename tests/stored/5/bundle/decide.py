"""`Decider(folder).decide(images)` gives each image's or each patient's decision. It is the last class here."""

"""What the decoders of all formats share: the recipe, the traits that they report, and their errors."""

import enum
import importlib
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

MAX_PIXELS = 150_000_000
# Sensors put 10, 12 or 14 bits in 16. A 16-bit colour file that goes beyond this uses the whole range, as photos do.
SENSOR_RANGE = 2**14
# `data.grey_range` is this, or LOW,HIGH. That has the prefix if it was fitted on the training images.
EACH_IMAGE, FITTED = "each_image", "fitted:"
# Below this share of the range an image looks black. 12 bits reach a sixteenth of 16.
NEARLY_BLACK = 1 / 12


class UnreadableImage(ValueError):
    """Says what is wrong with a file."""


class TooManyPixels(UnreadableImage):
    def __init__(self) -> None:
        super().__init__(f"has more than the limit of {MAX_PIXELS:,} pixels; shrink it, or cut a slide into tiles")


class Trait(enum.StrEnum):
    """What decoding found in a file, or did to it. `audit` counts these."""

    DICOM = "dicom"
    TIFF_AVIF_OR_NPY = "tiff_avif_or_npy"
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

    def black_and_white(self, values: np.ndarray, colour_16: bool = False) -> tuple[float, float]:
        """What becomes 0 and 255 in an image of these valid values. Refuses one that `grey_range` would blank."""
        if self.grey_range == EACH_IMAGE:
            return (0, 2**16 - 1) if colour_16 and values.max() >= SENSOR_RANGE else (values.min(), values.max())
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

    def takes_top_bytes(self, top_bytes: np.ndarray) -> bool:
        """Whether these stand for their 16-bit photo."""
        return self.draft_decoder and self.grey_range == EACH_IMAGE and top_bytes[..., :3].max() >= SENSOR_RANGE >> 8


def parse_range(grey_range: str) -> tuple[float, float]:
    """Raises `ValueError` unless it is LOW,HIGH."""
    low, high = map(float, grey_range.removeprefix(FITTED).split(","))
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"{grey_range} is not a range")
    return low, high


def levels_of(values: np.ndarray) -> tuple[float, float]:
    """The darkest and brightest value, but for a few dead or hot pixels."""
    skipped = min(8 + values.size // 5000, values.size // 100)
    ordered = np.partition(values, (skipped, values.size - 1 - skipped), axis=None)
    return float(ordered[skipped]), float(ordered[-1 - skipped])


def check_pixels(*sides: int) -> None:
    if math.prod(sides) > MAX_PIXELS:
        raise TooManyPixels


def library(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        kind = "is DICOM, which needs the `dicom` extra" if package == "pydicom" else "needs another package"
        raise UnreadableImage(f"{kind}: pip install {package}") from error


"""Arrays of any depth, and Pillow's images of any mode, to upright 8-bit images."""

import numpy as np
from PIL import Image, ImageOps


ORIENTATION_TAG = 274


def from_samples(
    samples: np.ndarray, traits: set[Trait], recipe: Recipe, orientation: int = 1, missing: np.ndarray | bool = False
) -> Image.Image:
    """Grey or RGB, with or without alpha, as an upright 8-bit image. One range serves all channels, to keep hues."""
    if samples.dtype.kind not in "iuf":
        raise UnreadableImage(f"holds values of the type {samples.dtype}; save them as integers or floats")
    check_pixels(*samples.shape[:2])
    samples = np.atleast_3d(samples)
    count = 3 if samples.shape[2] > 2 else 1
    if samples.dtype != np.uint8:
        colour, alpha = samples[..., :count], samples[..., count:]
        colour = in_range(colour, np.broadcast_to(missing, samples.shape)[..., :count], traits, recipe)
        if samples.dtype.kind == "f":
            opaque = np.nanmax(alpha, initial=1)
        else:  # Beside 12-bit colours, 4095 is opaque.
            opaque = 2 ** max(int(samples.max()).bit_length(), 8) - 1
        samples = np.dstack([colour, stretch(alpha, 0, opaque)])
    image = Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples)
    image.getexif()[ORIENTATION_TAG] = orientation
    return ImageOps.exif_transpose(image)


def in_range(values: np.ndarray, missing: np.ndarray, traits: set[Trait], recipe: Recipe) -> np.ndarray:
    """Stretches the valid values to 8 bits. The others become black."""
    # Besides NaN and infinity, the largest floats stand for missing data.
    valid = ~missing & (np.abs(values) < np.float32(1e30)) if values.dtype.kind == "f" else ~missing
    if not valid.any():
        return np.zeros(values.shape, np.uint8)
    colour_16 = values.shape[2:] == (3,) and values.dtype.name == "uint16"
    low, high = recipe.black_and_white(values[valid], colour_16)
    if not colour_16 or recipe.grey_range != EACH_IMAGE or values[valid].max() < SENSOR_RANGE:
        traits.add(Trait.STRETCHED)
    return stretch(np.where(valid, values, 0), low, high) * valid


def stretch(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Maps `low` and `high` to 0 and 255. If they are equal, all is mid-grey."""
    single = values.astype(np.float32)
    values = single if (single == values).all() else values.astype(np.float64)
    low, high = np.array([low, high], values.dtype)
    scaled = (values.clip(low, high) - low) * (255 / (high - low)) if high > low else np.full_like(values, 128)
    return np.nan_to_num(scaled).round().astype(np.uint8)


def to_rgb(image: Image.Image, traits: set[Trait], recipe: Recipe) -> Image.Image:
    """Upright, and laid on white."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = from_samples(np.asarray(image), traits, recipe)
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image.convert("RGB")


"""TIFF: which page is the picture, and what its samples mean. tifffile reads them."""

import io
import math
import re
from typing import Any

import numpy as np
from PIL import Image


PHOTOMETRIC_TAG, NO_DATA_TAG = 262, 42113
CAMERA_RAW = "is a camera's raw file; export it as JPEG or TIFF"


def read_tiff(raw: bytes, traits: set[Trait], recipe: Recipe) -> Image.Image:
    """One frame, as a viewer shows it."""
    # tifffile would open the other files that these kinds of metadata name.
    tiff = library("tifffile").TiffFile(io.BytesIO(raw), is_ome=False, is_mmstack=False, is_ndtiff=False)
    page, plane = _tiff_frame(tiff, _tiff_pages(tiff, raw, recipe), traits, recipe)
    colours, bits = library("tifffile").PHOTOMETRIC(page.photometric).name, page.bitspersample
    if colours in ("CFA", "LINEAR_RAW") or page.is_dng or (page.is_reduced and page.subifds):
        raise UnreadableImage(CAMERA_RAW)
    check_pixels(*page.shaped[1:4])
    # A JPEG decoder would fill a missing end with grey.
    if page.compression != 1 and max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))) > len(raw):
        raise UnreadableImage("is truncated")
    # tifffile converts no colour space, and lacks the first JPEG scheme. Pillow garbles deep planes.
    if colours not in ("MINISWHITE", "MINISBLACK", "RGB", "PALETTE") or bits in (1, 2, 4) or page.compression == 6:
        if bits > 8 and (colours != "SEPARATED" or page.planarconfig == 2):
            raise UnreadableImage(f"is a TIFF of {bits}-bit {colours} colours; save it as RGB")
        image = Image.open(io.BytesIO(raw), formats=["TIFF"])
        image.seek(page.index)
        return image
    if colours.startswith("MINIS") and (bands := page.samplesperpixel) - any(page.extrasamples[-1:]) not in (1, 3):
        raise UnreadableImage(f"has {bands} bands, and does not say which are red, green and blue; save one or three")
    planes, _, height, width, interleaved = page.shaped
    stack = (tiff.series[0] if plane else page).asarray(maxworkers=1).reshape(planes, -1, height, width, interleaved)
    samples = np.moveaxis(stack[:, plane], 0, -1).reshape(height, width, -1)
    return _tiff_picture(samples, colours, page, traits, recipe)


def _tiff_pages(tiff: Any, raw: bytes, recipe: Recipe) -> list[Any]:
    """tifffile follows a circular list for ever, and ends a truncated one in silence, which hides a stack's frames."""
    pages: dict[int, Any] = {}
    for page in tiff.pages:
        if page.offset in pages:
            return list(pages.values())
        pages[page.offset] = page.aspage()
    link = tiff.pages.next_page_offset
    if not pages or (recipe.frame is None and any(raw[link : link + tiff.tiff.offsetsize])):
        raise UnreadableImage("is a TIFF whose list of pages is truncated or damaged")
    return list(pages.values())


def _tiff_frame(tiff: Any, pages: list[Any], traits: set[Trait], recipe: Recipe) -> tuple[Any, int]:
    """The page of the recipe's frame, and the plane in it. Previews, masks and a pyramid's levels are not frames."""
    if len(pages) == 1:  # One page may hold a volume, or stand for all of an ImageJ stack.
        count = tiff.series[0].size // pages[0].size if tiff.series[0].is_truncated else pages[0].imagedepth
        return pages[0], recipe.frame_among(count, traits)
    whole = [page for page in pages if not (page.is_reduced or page.is_mask)]
    width, height = max(((page.imagewidth, page.imagelength) for page in whole), key=math.prod, default=(0, 0))

    def is_reduced(across: int, down: int) -> bool:
        """Many writers mark nothing. A copy has at most half the size, and the same shape to within a pixel."""
        return across < width and across <= (width + 1) // 2 and abs(across * height - down * width) <= width + height

    frames = [page for page in whole if not is_reduced(page.imagewidth, page.imagelength)] or pages[:1]
    chosen = frames[recipe.frame_among(len(frames), traits)]
    # This recipe takes the first page, even if that is only a preview.
    return pages[0] if recipe.draft_decoder and chosen is frames[0] else chosen, 0


def _tiff_picture(samples: np.ndarray, colours: str, page: Any, traits: set[Trait], recipe: Recipe) -> Image.Image:
    # An extra sample of kind 1 is premultiplied alpha, one of kind 2 is plain alpha, and one of kind 0 is not shown.
    extra = page.extrasamples
    if colours in ("RGB", "PALETTE"):
        samples = samples[..., : (3 if colours == "RGB" else 1) + (extra[:1] != (0,))]
    no_data = re.fullmatch(r"[-+\d.eE]+", page.tags.valueof(NO_DATA_TAG, "").strip().replace(",", "."))
    missing = samples == float(no_data[0]) if no_data else False
    if colours == "PALETTE":
        palette = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
        samples = np.dstack([palette[samples[..., 0]], samples[..., 1:]]).astype(np.uint8)
    elif colours == "MINISWHITE" and (PHOTOMETRIC_TAG in page.tags or samples.dtype == np.uint8):
        white = 2**page.bitspersample - 1 if samples.dtype.kind == "u" else np.float64(1)
        shown = samples.shape[2] - any(extra[-1:])
        samples = np.dstack([white - samples[..., :shown], samples[..., shown:]])
    elif colours == "RGB" and samples.dtype == np.uint16:
        if page.planarconfig == 1 and recipe.takes_top_bytes(samples >> 8):
            samples = (samples >> 8).astype(np.uint8)
        else:
            traits.add(Trait.DEEP_COLOUR)
    image = from_samples(samples, traits, recipe, page.tags.valueof(ORIENTATION_TAG, 1), missing)
    if 1 in extra and image.has_transparency_data:
        return Image.frombytes("RGBa", image.size, image.convert("RGBA").tobytes()).convert("RGBA")
    return image


"""DICOM: a frame as a viewer shows it. pydicom and imagecodecs read the stored values."""

import io
import math
import re
from typing import Any

import numpy as np
from PIL import Image


# In these classes of DICOM, the modality transform leads back to the beam's intensity, and is not for display.
ANGIOGRAPHY_AND_FLUOROSCOPY = tuple(f"1.2.840.10008.5.1.4.1.1.12.{number}" for number in (1, 2, 3))


def is_dicom(start: bytes) -> bool:
    """Tells from a file's first 132 bytes.

    Older archives store the data set with no preamble. It then opens with a low tag of group 2 or 8, followed by two
    capitals (the value's type) or by a short length.
    """
    bare = rb"[\x02\x08]\x00.\x00([A-Z]{2}|.\x00\x00\x00)|\x00\x08\x00.[A-Z]{2}"
    return start[128:132] == b"DICM" or bool(re.match(bare, start[:8], re.DOTALL))


def read_dicom(raw: bytes, traits: set[Trait], recipe: Recipe) -> Image.Image:
    """One frame, as a viewer shows it."""
    pydicom = library("pydicom")
    dataset = pydicom.dcmread(io.BytesIO(raw), force=True)
    if not any(name in dataset for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        if "Rows" in dataset:
            raise UnreadableImage("is DICOM whose pixels are missing or truncated")
        kind = getattr(dataset.get("SOPClassUID"), "name", "of no stated kind")
        raise UnreadableImage(f"is DICOM with no image in it ({kind})")
    needed = ("Rows", "Columns", "SamplesPerPixel", "BitsAllocated", "PhotometricInterpretation")
    if lacking := [name for name in needed if not dataset.get(name)]:
        raise UnreadableImage(f"is DICOM that does not state its {', '.join(lacking)}")
    check_pixels(dataset.Rows, dataset.Columns)
    if not (frames := str(dataset.get("NumberOfFrames") or 1).strip()).isdigit():
        raise UnreadableImage(f"is DICOM whose NumberOfFrames is {frames!r}, which is not a count")
    if not dataset.file_meta.get("TransferSyntaxUID"):
        implicit, little = dataset.original_encoding
        explicit = pydicom.uid.ExplicitVRLittleEndian if little else pydicom.uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian if implicit else explicit
    if dataset.file_meta.TransferSyntaxUID in pydicom.uid.MPEGTransferSyntaxes:
        raise UnreadableImage("is a DICOM video; save the frames that you want as images")
    traits.add(Trait.DICOM)
    frame = recipe.frame_among(int(frames), traits)
    stored = _stored_frame(dataset, frame)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return Image.fromarray(_through_palette(stored, dataset))
    if stored.ndim == 2:
        return Image.fromarray(_grey_pipeline(stored, dataset, frame, traits, recipe))
    # As floats, deep colours do not count as a photo's.
    return from_samples(stored if stored.dtype == np.uint8 else stored.astype(np.float32), traits, recipe)


def _stored_frame(dataset: Any, index: int) -> np.ndarray:
    """The stored values, or RGB. imagecodecs undoes the compressions that pydicom cannot undo with Pillow.

    Of pydicom's other plug-ins, pylibjpeg-libjpeg is under the GPL, and GDCM aborts the process on a damaged file.
    """
    from pydicom import encaps, pixels, uid

    syntax, deep = dataset.file_meta.TransferSyntaxUID, dataset.get("BitsStored", 8) > 8
    shape = (dataset.Rows, dataset.Columns, dataset.SamplesPerPixel)
    if syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1) or (syntax == uid.JPEGExtended12Bit and deep):
        codec = "jpeg"
    elif syntax in uid.JPEGLSTransferSyntaxes:
        codec = "jpegls"
    elif syntax in uid.JPEG2000TransferSyntaxes and (
        shape[2] > 1 or syntax not in (uid.JPEG2000, uid.JPEG2000Lossless)
    ):
        codec = "jpeg2k"
    else:
        return pixels.pixel_array(dataset, index=index)
    frame = encaps.get_frame(dataset.PixelData, index, number_of_frames=int(dataset.get("NumberOfFrames") or 1))
    # libjpeg would fill a missing end with grey. Entropy-coded data never hold the end marker.
    if b"\xff\xd9" not in frame:
        raise UnreadableImage("is DICOM whose compressed pixels are truncated")
    # A buffer of the stated size keeps a damaged stream from claiming gigabytes.
    options: dict[str, Any] = {"out": bytearray(math.prod(shape) * max(2, dataset.BitsAllocated // 8))}
    if codec == "jpeg" and dataset.SamplesPerPixel == 3:
        options |= {"colorspace": "RGB", "outcolorspace": "RGB"}  # That is, convert nothing.
    values = getattr(library("imagecodecs"), f"{codec}_decode")(frame, **options)
    if values.shape == (shape[2], *shape[:2]) != shape:
        values = np.moveaxis(values, 0, -1)
    if np.atleast_3d(values).shape != shape:
        raise UnreadableImage(f"is DICOM whose header says {shape[:2]} pixels, but whose frame has {values.shape[:2]}")
    # pydicom interprets signs and colour spaces, given the frame as if it had never been compressed.
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.PixelData = values.astype(values.dtype.newbyteorder("<")).tobytes()
    dataset.NumberOfFrames, dataset.PlanarConfiguration, dataset.BitsAllocated = 1, 0, 8 * values.itemsize
    dataset.BitsStored = min(dataset.BitsStored, dataset.BitsAllocated)
    decoded_as = {"YBR_FULL_422": "YBR_FULL", "YBR_ICT": "RGB", "YBR_RCT": "RGB"}
    dataset.PhotometricInterpretation = decoded_as.get(name := dataset.PhotometricInterpretation, name)
    return pixels.pixel_array(dataset, index=0)


def _grey_pipeline(stored: np.ndarray, dataset: Any, frame: int, traits: set[Trait], recipe: Recipe) -> np.ndarray:
    """Stored values to 8 bits through the modality, VOI and presentation transforms of DICOM PS3.3 C.11.

    pydicom's functions for these miss functional groups and padding, wrap round in 8-bit tables, and give a range that
    depends on the rescaling.
    """
    missing = _padding(stored, dataset) | ~np.isfinite(stored)
    values = _modality(stored, _frame_tags(dataset, frame, "PixelValueTransformationSequence"), dataset, traits)
    brightness = _voi(values, _frame_tags(dataset, frame, "FrameVOILUTSequence"), traits)
    if brightness is None:
        grey = in_range(values.astype(np.float32), missing, traits, recipe)
    else:
        traits.add(Trait.WINDOWED)
        grey = stretch(brightness.astype(np.float32), 0, 1)
    shape = (dataset.get("PresentationLUTShape") or "").upper()
    monochrome1 = dataset.PhotometricInterpretation == "MONOCHROME1"
    if tables := dataset.get("PresentationLUTSequence"):
        shown = (grey / 255 if brightness is None else brightness) * ((tables[0].LUTDescriptor[0] - 1) % 2**16)
        entries, white = _look_up(shown, tables[0], "LUT")
        grey = stretch(entries, 0, white)
    # MONOCHROME1 and the shape INVERSE state one inversion, not two. Where they disagree, the shape decides.
    elif monochrome1 and shape == "IDENTITY":
        traits.add(Trait.FAULTY_TAGS)
    elif monochrome1 or shape == "INVERSE":
        traits.add(Trait.INVERTED)
        grey = 255 - grey
    return grey * ~missing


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


def _frame_tags(dataset: Any, frame: int, macro: str) -> Any:
    """Enhanced DICOM keeps a frame's tags in a functional group: the frame's own, or one that all frames share."""
    own, shared = (list(dataset.get(f"{name}FunctionalGroupsSequence") or []) for name in ("PerFrame", "Shared"))
    return next((group.get(macro)[0] for group in own[frame : frame + 1] + shared if group.get(macro)), dataset)


def _number(tags: Any, name: str) -> float | None:
    """The first of a tag's values, or None if it is absent or blank."""
    value = tags.get(name)[0] if name in tags and tags[name].VM > 1 else tags.get(name)
    return None if value is None or value == "" else float(value)


def _modality(stored: np.ndarray, tags: Any, dataset: Any, traits: set[Trait]) -> np.ndarray:
    """Stored values to the modality's units (C.11.1)."""
    if dataset.get("SOPClassUID") in ANGIOGRAPHY_AND_FLUOROSCOPY:
        return stored.astype(np.float64)
    if tags.get("ModalityLUTSequence"):
        return _look_up(stored, tags.ModalityLUTSequence[0], "LUT")[0]
    slope, intercept = _number(tags, "RescaleSlope"), _number(tags, "RescaleIntercept") or 0
    if slope == 0:
        traits.add(Trait.FAULTY_TAGS)
        intercept = 0
    return stored.astype(np.float64) * (slope or 1) + intercept


def _voi(values: np.ndarray, tags: Any, traits: set[Trait]) -> np.ndarray | None:
    """The values of interest in 0..1, by the file's first table or else its first window (C.11.2); None if neither."""
    if tags.get("VOILUTSequence") and tags.VOILUTSequence[0].get("LUTData") is not None:
        return np.divide(*_look_up(values, tags.VOILUTSequence[0], "LUT"))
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


def _look_up(values: np.ndarray, tags: Any, name: str) -> tuple[np.ndarray, int]:
    """The values through a look-up table (C.11.1.1), and the output that stands for white."""
    (count, first, bits), data = tags.get(f"{name}Descriptor"), tags.get(f"{name}Data")
    count, first = count % 2**16 or 2**16, first % 2**16
    if isinstance(data, bytes):
        data = np.frombuffer(data, "<u2" if tags.original_encoding[1] else ">u2")
    entries = np.atleast_1d(data).astype("<u2")
    if bits == 8 and len(entries) < count:  # Two entries to a word.
        entries = entries.view(np.uint8)
    if len(entries) < count:
        raise UnreadableImage(f"is DICOM with a look-up table of {len(entries)} entries, where it states {count}")
    # A file need not say whether `first` is signed. It is if the table would otherwise lie beyond every value.
    if first >= 2**15 and first > np.nanmax(values):
        first -= 2**16
    indices = np.nan_to_num(values.astype(np.float64) - first).round().clip(0, count - 1).astype(np.int32)
    return entries[indices], 2 ** max(bits, int(entries[:count].max()).bit_length()) - 1


def _through_palette(stored: np.ndarray, dataset: Any) -> np.ndarray:
    if "RedPaletteColorLookupTableData" in dataset:
        names = (f"{colour}PaletteColorLookupTable" for colour in ("Red", "Green", "Blue"))
        colours = np.dstack([_look_up(stored, dataset, name)[0] for name in names])
    else:  # pydicom expands segmented tables, but wraps round in plain ones of 8 bits.
        colours = library("pydicom.pixels").apply_color_lut(stored, dataset)[..., :3]
    # Some devices put 8-bit colours in the low bytes of 16-bit entries.
    return stretch(colours, 0, 255 if colours.max() < 256 else 2**16 - 1)


"""The choices of `data.preprocess`."""

import math

import numpy as np
from PIL import Image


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


def crop_centre(image: Image.Image) -> Image.Image:
    """The middle half of each side, for patches that were cut around their object."""
    left, top = image.width // 4, image.height // 4
    return image.crop((left, top, image.width - left, image.height - top))


"""An image file to upright RGB pixels: the one route for training, scoring and prediction.

Exported bundles carry this code as one file, `preprocess.py`. It needs NumPy and Pillow, and imports tifffile,
imagecodecs and pydicom only for a file that needs them.
"""

import contextlib
import io
import logging
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image


# Pillow knows more formats, but some of its readers start other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF")
TIFF_STARTS, NPY_START = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), b"\x93NUMPY"
MPO_ENTRIES_TAG = 0xB002
CONVERT, SLICE = "convert it to PNG", "save the slices that you want as TIFF or .npy files"
# How the files that cannot be read begin. The first match counts.
REFUSALS = {
    rb"....ftyp(?!.{0,32}avi[fs])(hei|hev|m[is]f1)": f"is HEIC (HEIF), which is not supported; {CONVERT}",
    rb"\xff\x0a|\0\0\0\x0cJXL ": f"is JPEG XL, which is not supported; {CONVERT}",
    rb"v/1\x01|#\?RADIANCE|8BPS": f"is OpenEXR, Radiance or Photoshop, which are not supported; {CONVERT}",
    rb"%PDF|%!PS|(<\?xml.*)?<svg": f"is a PDF, PostScript or SVG document; {CONVERT}",
    rb"II\*\0....CR\x02\0|IIR[OS]|IIU\0|FUJIFILM|....ftypcrx": CAMERA_RAW,
    rb"....ftyp(?!.{0,32}avi[fs])|RIFF....AVI |\x1aE\xdf\xa3": "is a video; save the frames that you want as PNG",
    rb".{344}n[+i]1\0|....n[+i]2\0": f"is a NIfTI volume; {SLICE}",
    rb"NRRD000|ObjectType *=|NDims *=": f"is an NRRD or MetaImage (MHA) volume; {SLICE}",
    rb"\x89HDF|MATLAB |ZISRAW|\xda\xce\xbe\x0a": f"is an HDF5, MATLAB, CZI or ND2 container; {SLICE}",
    rb"\x1f\x8b": f"is compressed with gzip; unpack it or, if it is a NIfTI volume, {SLICE}",
    rb"PK\x03\x04.{26}[^\0]+\.npy": "is a NumPy .npz archive; save each image as a .npy file of its own",
    rb"PK\x03\x04|7z\xbc\xaf|Rar!|.{257}ustar": "is an archive; unpack it",
    rb"version https://git-lfs": "is a Git LFS pointer in place of the image; run `git lfs pull`",
    rb"(?i)\s*<(!doctype )?html": "is not an image but a web page (HTML); download it again",
}
Source = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | np.ndarray

# `check_size` is the guard. Pillow's own warns about scans that we accept.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# These log every oddity of every file. What matters is raised.
logging.getLogger("imagecodecs").setLevel(logging.CRITICAL)
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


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
    if isinstance(source, str | os.PathLike):
        return read(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, np.ndarray):
        if not source.size or source.ndim < 2 or source.shape[2:] not in ((), (1,), (3,), (4,)):
            raise UnreadableImage(f"has the shape {source.shape}; give (height, width) or (height, width, 1, 3 or 4)")
        # Only a range tells what other numbers mean: they might be an 8-bit picture's, divided by 255.
        if source.dtype.name not in ("uint8", "uint16") and recipe.grey_range == EACH_IMAGE:
            raise UnreadableImage(f"is an array of {source.dtype}; give uint8 values from 0 to 255, or uint16 values")
        source = from_samples(source, set(), recipe)
    if not isinstance(source, Image.Image):
        raise UnreadableImage(f"is a {type(source).__name__}, and not a path, bytes, a Pillow image or a NumPy array")
    check_pixels(*source.size)
    # Until Pillow has decoded an opened file, nothing can have edited it. The file itself is then the better source:
    # it has all the bits of 16-bit colour, and tells whether there are further frames.
    if getattr(source, "tile", None) and source.format in (*FORMATS, "MPO") and not source.tell():
        if isinstance(file := getattr(source, "fp", None), io.BytesIO) and not file.closed:
            return file.getvalue()
        if name := getattr(source, "filename", ""):
            return read(name)
    with _as_unreadable():
        return _encoded(to_rgb(source, set(), recipe), "PPM")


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
            start = file.read(132)
            file.seek(0)
            if is_dicom(start):
                header = library("pydicom").dcmread(file, stop_before_pixels=True, force=True)
                sides = (header.Rows, header.Columns)
            elif start.startswith(TIFF_STARTS):
                sides = library("tifffile").TiffFile(file).pages.first.shaped[1:4]
            else:
                sides = Image.open(file, formats=FORMATS).size
    except Image.DecompressionBombError as error:
        raise TooManyPixels from error
    except Exception:
        return
    check_pixels(*sides)


@contextlib.contextmanager
def _as_unreadable() -> Iterator[None]:
    try:
        yield
    except UnreadableImage:
        raise
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage("is not an image in a supported format, or its header is damaged") from error
    except Image.DecompressionBombError as error:
        raise TooManyPixels from error
    except Exception as error:  # Decoders raise nearly every kind of error on a damaged file.
        raise UnreadableImage(f"cannot be decoded ({' '.join(str(error).split())[:200]})") from error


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
    elif preprocess == "centre":
        image = crop_centre(image)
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
    if large and max(image.size) < 2**15:
        return _encoded(image, "JPEG", quality=95, subsampling=0), traits
    return _encoded(image, "PNG", compress_level=1), traits


def _encoded(image: Image.Image, kind: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.info.clear()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def decode(compacted: bytes) -> Image.Image:
    return Image.open(io.BytesIO(compacted), formats=("JPEG", "PNG"))


def resize(image: Image.Image, size: int) -> np.ndarray:
    """Bilinear and antialiased, straight to a square: nothing is cropped."""
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))


def open_rgb(raw: bytes, side: int, traits: set[Trait], recipe: Recipe) -> tuple[Image.Image, bool]:
    """Returns the upright RGB image, and whether `decode(raw)` gives the same one. Adds to `traits`.

    With `draft_decoder`, a large JPEG may come back smaller, though never with a side below `side`.
    """
    if not raw:
        raise UnreadableImage("is empty")
    with _as_unreadable():
        if is_dicom(raw):
            return read_dicom(raw, traits, recipe).convert("RGB"), False
        for start, refusal in REFUSALS.items():
            if re.match(start, raw[:400], re.DOTALL):
                raise UnreadableImage(refusal)
        if raw.startswith((*TIFF_STARTS, NPY_START)):
            traits.add(Trait.TIFF_AVIF_OR_NPY)
            image = (_npy if raw.startswith(NPY_START) else read_tiff)(raw, traits, recipe)
            return to_rgb(image, traits, recipe), False
        return _ordinary(raw, side, traits, recipe)


def _ordinary(raw: bytes, side: int, traits: set[Trait], recipe: Recipe) -> tuple[Image.Image, bool]:
    image: Any = Image.open(io.BytesIO(raw), formats=FORMATS)
    frames = list(range(getattr(image, "n_frames", 1)))
    if image.format == "MPO":  # A camera's further frames are mostly previews.
        kinds = [entry["Attribute"]["MPType"] for entry in image.mpinfo[MPO_ENTRIES_TAG]]
        frames = [page for page in frames if not page or kinds[page].startswith("Multi-Frame")]
    if image.format == "AVIF":
        traits.add(Trait.TIFF_AVIF_OR_NPY)
    check_pixels(*image.size)
    image.seek(frames[recipe.frame_among(len(frames), traits)])
    if (samples := _beyond_pillow(image, raw, traits, recipe)) is not None:
        orientation = image.getexif().get(ORIENTATION_TAG, 1)
        return to_rgb(from_samples(samples, traits, recipe, orientation), traits, recipe), False
    stored = image.size
    if recipe.draft_decoder:
        image.draft(None, (side, side))
    image.load()
    plain = (
        image.format in ("JPEG", "PNG")
        and (image.mode, image.size) == ("RGB", stored)
        and not image.tell()
        and not image.has_transparency_data
        and image.getexif().get(ORIENTATION_TAG, 1) not in range(2, 9)
    )
    return (image, True) if plain else (to_rgb(image, traits, recipe), False)


def _beyond_pillow(image: Any, raw: bytes, traits: set[Trait], recipe: Recipe) -> np.ndarray | None:
    """The samples of a file that Pillow would decode wrongly; None for any other file.

    Pillow keeps only the top 8 bits of colour, which leaves 12-bit values nearly black. It also scales a PNG's pixels
    to 8 bits, but not its transparent colour.
    """
    bits, keyed = bit_depth(image, raw), image.format == "PNG" and image.mode != "P" and "transparency" in image.info
    deep_colour = bits > 8 and image.mode in ("RGB", "RGBA")
    if not (deep_colour or (keyed and bits not in (1, 8))):
        return None
    if image.tell():
        raise UnreadableImage(f"is an animation of {bits} bits; save the frame that you want as a file of its own")
    start = image.tile[0].offset
    if deep_colour and not keyed and recipe.draft_decoder and recipe.takes_top_bytes(np.asarray(image)):
        return None
    traits.update([Trait.DEEP_COLOUR] if deep_colour else [])
    if image.format == "PPM":
        return np.frombuffer(raw, ">u2", 3 * image.width * image.height, start).reshape(image.height, image.width, 3)
    codecs = library("imagecodecs")
    samples = codecs.png_decode(raw) if image.format == "PNG" else codecs.jpeg2k_decode(raw)
    return samples[..., [0, 0, 0, 1]] if deep_colour and samples.shape[2] == 2 else samples


def bit_depth(image: Any, raw: bytes) -> int:
    """The bits of each channel in the file, which Pillow does not tell."""
    if image.format == "PNG":
        return raw[24]
    if image.format == "PPM" and image.tile[0].codec_name == "ppm":
        return image.tile[0].args[-1].bit_length()
    if image.format == "JPEG2000":
        # Byte 42 of the codestream holds the first channel's sign, and its depth less one.
        return raw[raw.index(b"\xff\x4f\xff\x51") + 42] % 128 + 1
    return 8


def _npy(raw: bytes, traits: set[Trait], recipe: Recipe) -> Image.Image:
    samples = np.squeeze(np.load(io.BytesIO(raw), allow_pickle=False))
    if samples.ndim == 3 and samples.shape[0] == 3 and samples.shape[2] > 4:  # PyTorch's order.
        samples = np.moveaxis(samples, 0, -1)
    # Beside deeper values, a fourth channel is a band or a sequence, and not alpha.
    channels = ((), (3,), (4,)) if samples.dtype == np.uint8 else ((), (3,))
    if not samples.size or samples.ndim < 2 or samples.shape[2:] not in channels:
        raise UnreadableImage(f"is a NumPy array of the shape {samples.shape}; save each grey or RGB image alone")
    return from_samples(samples * np.uint8(255) if samples.dtype == bool else samples, traits, recipe)


"""An image's several labels as one cell of text, such as `Effusion|Mass`. A bundle's `decide.py` holds this module."""

from collections.abc import Iterable, Sequence

SEPARATOR, NO_LABELS, UNKNOWN_MARK = "|", "none", "unknown:"


def join_labels(names: Sequence[str], values: Iterable[int]) -> str:
    """A value is 1 for a label that is present, 0 for one that is absent, and negative where that is not known."""
    named = [name if value > 0 else UNKNOWN_MARK + name for name, value in zip(names, values, strict=True) if value]
    return SEPARATOR.join(named) or NO_LABELS


"""Whether an image is fit to be judged: its brightness, contrast and sharpness, beside the training images'.

A bundle's `decide.py` holds this module, so it needs only NumPy.
"""

from collections.abc import Iterable

import numpy as np

# One for each measure.
FAULTS = ("too dark", "too little contrast", "blurred")
# A measure is too low if it is rarer than `RARE` in training, and also below its share of the median.
RARE, SHARES_OF_MEDIAN = 0.01, (0.5, 0.25, 0.5)


def measure_quality(images: Iterable[np.ndarray]) -> np.ndarray:
    """(images, 3), for RGB bytes at the model's size."""
    return np.array([_measures(image) for image in images], np.float32).reshape(-1, len(FAULTS))


def _measures(image: np.ndarray) -> tuple[float, float, float]:
    """Brightness is the 99th percentile, so a black surround does not lower it.

    Sharpness is the Laplacian's size over the gradient's, so it depends on neither of the other two.
    """
    grey = image @ np.full(3, 1 / 3, np.float32)
    padded = np.pad(grey, 1, "edge")
    up, down, left, right = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
    laplacian, gradient = 4 * grey - up - down - left - right, np.abs(up - down) + np.abs(left - right)
    sharpness = np.sqrt(np.square(laplacian).mean() / (np.square(gradient).mean() + 0.1))
    rank = grey.size * 99 // 100
    return np.partition(grey.ravel(), rank)[rank], grey.std(), sharpness


def fit_floors(measures: np.ndarray) -> np.ndarray:
    """From the training images' measures."""
    rare, median = np.quantile(measures, (RARE, 0.5), axis=0)
    return np.minimum(rare, median * SHARES_OF_MEDIAN)


def quality_faults(measures: np.ndarray, floors: np.ndarray) -> np.ndarray:
    """Each image's first fault, or a blank."""
    low = measures < floors
    return np.array([*FAULTS, ""], object)[np.where(low.any(1), low.argmax(1), -1)]


"""From probabilities to the decision for an image or a patient, and to `predict`'s columns.

Every output decides through this module. A bundle's `decide.py` holds it, so it needs only NumPy.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


NOT_JUDGED = "cannot be judged"
UNREADABLE = "unreadable"
NO_READABLE_IMAGE = "none of its images can be read"


class Answers(NamedTuple):
    """Each array has a row for each image, or for each group."""

    probabilities: np.ndarray
    # What the threshold applies to. With several labels for an image, it has a column for each.
    positive_probability: np.ndarray
    # Why a row cannot be judged, or a blank. None if the model does not check that.
    faults: np.ndarray | None = None
    # Each row's own threshold, where the rows come from several models.
    thresholds: np.ndarray | None = None

    @property
    def multilabel(self) -> bool:
        return self.positive_probability.ndim == 2

    @property
    def judged(self) -> np.ndarray:
        return np.ones(len(self.probabilities), bool) if self.faults is None else self.faults == ""


@dataclass(frozen=True)
class Rule:
    """With several labels for an image, `temperature` and `threshold` are arrays, and `positive` is empty."""

    temperature: Any = 1.0
    # The classes whose probabilities are summed, and the sum at which a row is called positive.
    positive: tuple[int, ...] = ()
    threshold: Any = None
    # Whether the prediction is on the threshold's side, even where a class on the other side is more probable.
    by_threshold: bool = False
    # Whether the prediction is the rounded expected grade, and not the most probable class.
    by_expected_grade: bool = False
    # A class is in an image's prediction set if its probability reaches its entry here.
    set_thresholds: np.ndarray | None = None
    # An image at a greater distance from the training classes is unfamiliar.
    farthest: float | None = None
    # As `quality.fit_floors` gives them.
    quality_floors: np.ndarray | None = None

    def positive_probability(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities[:, list(self.positive)].sum(1)

    def called(self, answers: Answers) -> np.ndarray | None:
        """Whether each row is called positive. One that cannot be judged is referred, and so counts as positive."""
        threshold = self.threshold if answers.thresholds is None else answers.thresholds
        if answers.multilabel:
            return (answers.positive_probability >= (0.5 if threshold is None else threshold)) | ~answers.judged[
                :, None
            ]
        if threshold is None or not self.positive:
            return None
        return (answers.positive_probability >= threshold) | ~answers.judged

    def predictions(self, answers: Answers) -> np.ndarray:
        """Each row's class or, with several labels, a 0 or 1 for each."""
        probabilities, called = answers.probabilities, self.called(answers)
        if answers.multilabel:
            return np.asarray(called, int)
        usual = rounded_grade(probabilities) if self.by_expected_grade else probabilities.argmax(1)
        if called is None or not self.by_threshold:
            return usual
        allowed = np.isin(np.arange(probabilities.shape[1]), self.positive) == called[:, None]
        return np.where(allowed[np.arange(len(usual)), usual], usual, np.where(allowed, probabilities, -1).argmax(1))

    def pooled(self, answers: Answers, groups: np.ndarray, rule: str, severity: np.ndarray) -> Answers:
        """A row for each of the `groups`, which are numbered from 0. Only the images that can be judged count.

        By "mean", a group has its images' mean probabilities. By "worst", it has those of the image with the most
        severe prediction, and the highest positive probability of any. It is then negative only if all were judged.
        """
        counted = answers.judged | (np.bincount(groups, answers.judged) == 0)[groups]
        probabilities, positive = answers.probabilities, answers.positive_probability
        if rule == "mean":
            probabilities, positive = (_mean_by_group(each, groups, counted) for each in (probabilities, positive))
        else:
            positive = np.zeros((groups.max(initial=-1) + 1, *positive.shape[1:]))
            np.maximum.at(positive, groups[counted], answers.positive_probability[counted])
            if answers.multilabel:
                probabilities = positive
            else:
                keys = (counted, severity[self.predictions(answers)], probabilities @ severity)
                probabilities = probabilities[argmax_by_group(groups, *keys)]
        best, worst = argmax_by_group(groups, answers.judged), argmax_by_group(groups, ~answers.judged)
        thresholds = None if answers.thresholds is None else answers.thresholds[best]
        if answers.faults is None:
            return Answers(probabilities, positive, None, thresholds)
        pooled = Answers(probabilities, positive, answers.faults[best], thresholds)
        if rule == "mean":
            return pooled
        called = self.called(pooled)
        found = severity[self.predictions(pooled)] > 0 if called is None else called.reshape(len(best), -1).any(1)
        return pooled._replace(faults=answers.faults[np.where(found, best, worst)])

    def columns(self, answers: Answers, classes: Sequence[str], grades: bool) -> dict[str, np.ndarray]:
        """`predict`'s columns, up to `quality`. A flag is None in a row that cannot be judged."""
        probabilities, predictions, called = answers.probabilities, self.predictions(answers), self.called(answers)
        names = [join_labels(classes, row) if answers.multilabel else classes[row] for row in predictions]
        columns = {"prediction": np.where(answers.judged, np.array(names, object), NOT_JUDGED)}
        columns |= {f"p_{name}": each for name, each in zip(classes, probabilities.T, strict=True)}
        if grades:
            columns["expected_grade"] = expected_grade(probabilities)
        if len(self.positive) > 1:
            columns["positive_probability"] = answers.positive_probability

        def by_label(heading: str, values: np.ndarray) -> dict[str, np.ndarray]:
            if not answers.multilabel:
                return {heading: values}
            return {f"{heading}_{name}": each for name, each in zip(classes, values.T, strict=True)}

        if answers.thresholds is not None:
            columns |= by_label("threshold", answers.thresholds)
        if called is not None:
            columns |= by_label("above_threshold", np.where(answers.judged, called.T.astype(object), np.array(None)).T)
        if self.set_thresholds is not None:
            sets = (probabilities >= self.set_thresholds) | ~answers.judged[:, None]
            columns["prediction_set"] = np.array(["|".join(itertools.compress(classes, row)) for row in sets], object)
            columns["set_size"] = sets.sum(1)
        return columns if answers.faults is None else columns | {"quality": answers.faults}


def expected_grade(probabilities: np.ndarray) -> np.ndarray:
    """The sum of k p_k, where k counts the grades from 0."""
    return probabilities @ np.arange(probabilities.shape[1])


def rounded_grade(probabilities: np.ndarray) -> np.ndarray:
    """The grade nearest the expected one. A half goes up."""
    return np.floor(expected_grade(probabilities) + 0.5).astype(int)


def argmax_by_group(groups: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """Each group's row with the highest first key. Later keys break ties. Groups are numbered from 0."""
    order = np.lexsort((*reversed(keys), groups))
    return order[np.cumsum(np.bincount(groups)) - 1]


def _mean_by_group(values: np.ndarray, groups: np.ndarray, counted: np.ndarray) -> np.ndarray:
    sums = np.zeros((groups.max(initial=-1) + 1, *values.shape[1:]))
    np.add.at(sums, groups[counted], values[counted])
    return (sums.T / np.bincount(groups[counted])).T


"""A bundle's whole decision without JAX, as its `decide.py` ends. It needs NumPy, Pillow and onnxruntime."""

import itertools
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np


IMAGES_AT_ONCE = 16


class Decider:
    """By default, of the bundle that this file is in."""

    def __init__(self, folder: str | os.PathLike[str] = Path(__file__).parent) -> None:
        import onnxruntime

        about = self.about = json.loads(Path(folder, "bundle.json").read_text(encoding="utf-8"))
        self.session = onnxruntime.InferenceSession(Path(folder, "model.onnx"))
        numbers = {key: about[key] for key in ("threshold", "set_thresholds", "quality_floors")}
        numbers |= {key: np.array(value) for key, value in numbers.items() if isinstance(value, list)}
        self.rule = Rule(
            positive=tuple(map(about["classes"].index, about["positive_classes"])),
            by_threshold=about["decision"] is not None,
            by_expected_grade=about["grade_rule"] == "expected",
            **numbers,
        )

    def decide(self, images: Iterable[Any], groups: Sequence[str] | None = None) -> list[dict[str, Any]]:
        """A dictionary for each image, with the columns of `pdg-jax predict`; or with `groups`, for each of those.

        An image is a path, a file's bytes, a Pillow image or an array. One that cannot be read has only an `error`.
        """
        if isinstance(images, str | bytes | os.PathLike):
            raise TypeError("decide takes a list of images. Put a single image in one.")
        rows, remaining = list[dict[str, Any]](), enumerate(images)
        while batch := list(itertools.islice(remaining, IMAGES_AT_ONCE)):
            rows += self._decide_batch(batch)
        return rows if groups is None else self._by_group(rows, groups)

    def _decide_batch(self, batch: list[tuple[int, Any]]) -> list[dict[str, Any]]:
        about, size, errors = self.about, self.about["image_size"], [""] * len(batch)
        pixels = np.zeros((len(batch), size, size, 3), np.uint8)
        for at, (_, image) in enumerate(batch):
            try:
                pixels[at] = load(image, size, about["preprocess"])
            except UnreadableImage as error:
                errors[at] = str(error)
        names = [each.name for each in self.session.get_outputs()]
        outputs = dict(zip(names, self.session.run(names, {"images": pixels}), strict=True))
        floors = self.rule.quality_floors
        faults = None if floors is None else quality_faults(measure_quality(pixels), floors)
        columns = self._columns(self.rule, self._answers(outputs["probabilities"].astype(float), faults))
        if "domain_weights" in outputs:
            columns |= zip((f"weight_{name}" for name in about["domains"]), outputs["domain_weights"].T, strict=True)
        if "distance" in outputs:
            columns |= {
                "distance": outputs["distance"],
                "unfamiliar": outputs["distance"] > about["distance_threshold"],
            }
        paths = [str(image if isinstance(image, str | os.PathLike) else index) for index, image in batch]
        return [
            {"path": path, **({} if error else row), "error": error}
            for path, row, error in zip(paths, _records(columns), errors, strict=True)
        ]

    def _answers(self, probabilities: np.ndarray, faults: np.ndarray | None) -> Answers:
        several = self.about["multilabel"]
        return Answers(
            probabilities, probabilities if several else self.rule.positive_probability(probabilities), faults
        )

    def _columns(self, rule: Rule, answers: Answers) -> dict[str, np.ndarray]:
        return rule.columns(answers, self.about["classes"], self.about["grade_rule"] is not None)

    def _by_group(self, images: list[dict[str, Any]], groups: Sequence[str]) -> list[dict[str, Any]]:
        """An image whose group is blank or None is a group of its own."""
        if self.about["group_rule"] == "none":
            raise ValueError("This model has no rule for pooling a group's images.")
        members: dict[Any, list[dict[str, Any]]] = {}
        for index, (group, image) in enumerate(zip(groups, images, strict=True)):
            members.setdefault((image["path"], index) if group in ("", None) else (str(group),), []).append(image)
        return [{"group": key[0], **self._pooled(own)} for key, own in members.items()]

    def _pooled(self, images: list[dict[str, Any]]) -> dict[str, Any]:
        about, rule, readable = self.about, self.rule, [each for each in images if not each["error"]]
        row: dict[str, Any] = {"images": len(images), "unreadable_images": len(images) - len(readable)}
        if about["distance_threshold"] is not None:
            row["unfamiliar_images"] = sum(each["unfamiliar"] for each in readable)
        if not readable:
            return row | {"error": NO_READABLE_IMAGE}
        counted, faults = readable, None
        if rule.quality_floors is not None:
            counted, faults = images, np.array([each.get("quality", UNREADABLE) for each in images], object)
        probabilities = np.array([[each.get(f"p_{name}", 0.0) for name in about["classes"]] for each in counted])
        one_group, severities = np.zeros(len(counted), int), np.array(about["severities"])
        pooled = rule.pooled(self._answers(probabilities, faults), one_group, about["group_rule"], severities)
        # The guarantee of a prediction set holds for single images only.
        return row | _records(self._columns(replace(rule, set_thresholds=None), pooled))[0] | {"error": ""}


def _records(columns: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    return [
        dict(zip(columns, row, strict=True)) for row in zip(*(each.tolist() for each in columns.values()), strict=True)
    ]
