"""What the first release made of DICOM files and of 16-bit colour, faults included.

Nothing is trained or scored through this. It only tells whether a run of that release saw the pixels that its files
give now. Every other kind of file decodes as it did.
"""

import enum
import io

import numpy as np
from PIL import Image, ImageOps

from pdg_jax.data.images import decoding

# The two decoders round differently, by at most this many levels of 255.
ROUNDING = 1


class Change(enum.StrEnum):
    NONE = "none"
    PIXELS = "had other pixels"
    READABLE = "could not be read, and now can"
    UNREADABLE = "could be read, and now cannot"


def may_differ(raw: bytes) -> bool:
    """Tells from the header, which is far quicker than `change_in`."""
    try:
        return decoding.is_dicom(raw) or decoding.colour_depth(_opened(raw), raw) > 8
    except Exception:  # Neither decoder reads it.
        return False


def _opened(raw: bytes) -> Image.Image:
    return Image.open(io.BytesIO(raw), formats=decoding.FORMATS)


def change_in(raw: bytes) -> Change:
    """Compares the pixels that the first release gave for a file with those of today's decoder."""
    try:
        now = np.asarray(decoding.open_rgb(raw, decoding.MAX_PIXELS, set())[0], np.int16)
    except decoding.UnreadableImage:
        now = None
    try:
        before = np.asarray(_dicom(raw) if raw[128:132] == b"DICM" else _top_bytes(raw))
    except Exception:  # Any error made the file unreadable.
        return Change.NONE if now is None else Change.READABLE
    if now is None:
        return Change.UNREADABLE
    return Change.NONE if now.shape == before.shape and np.abs(now - before).max() <= ROUNDING else Change.PIXELS


def _top_bytes(raw: bytes) -> Image.Image:
    decoding.check_size(raw)
    image = ImageOps.exif_transpose(_opened(raw))
    if isinstance(image.info.get("transparency"), tuple):
        image.info["transparency"] = tuple(each >> 8 for each in image.info["transparency"])
    return decoding.to_rgb(image)


def _dicom(raw: bytes) -> Image.Image:
    import pydicom
    from pydicom import pixels

    decoding.check_size(raw)
    dataset = pydicom.dcmread(io.BytesIO(raw))
    values = pixels.pixel_array(dataset, index=0)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, dataset)[..., :3]
    if values.ndim == 3:
        return Image.fromarray(values if values.dtype == np.uint8 else decoding.stretch(values))
    values, bounds = pixels.apply_modality_lut(values, dataset), None
    if dataset.get("VOILUTSequence") or dataset.get("WindowWidth"):
        if not dataset.get("VOILUTSequence") and dataset.get("VOILUTFunction") != "SIGMOID":
            low, high = pixels.apply_voi_lut(np.array([-(2**24), 2**24], np.int64), dataset)
            bounds = (low, high) if high > low else None
        values = pixels.apply_voi_lut(values, dataset)
    grey = decoding.stretch(values, bounds)
    return Image.fromarray(255 - grey if dataset.PhotometricInterpretation == "MONOCHROME1" else grey).convert("RGB")
