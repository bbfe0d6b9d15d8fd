"""DICOM files and 16-bit colour PNGs for tests."""

import io

import numpy as np
import png
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset


def item(*elements, **tags):
    """`elements` are (tag, VR, value), for tags whose VR must be chosen."""
    made = Dataset()
    for key, value in tags.items():
        setattr(made, key, value)
    for element in elements:
        made.add_new(*element)
    return made


def table(entries, first=0, bits=16, packed=False):
    """A sequence that holds one look-up table."""
    descriptor = [len(entries) % 2**16, first % 2**16, bits]
    data = np.array(entries, "u1" if packed else "<u2").tobytes()
    return [item(("LUTDescriptor", "US", descriptor), ("LUTData", "OW", data))]


def scan(stored, *elements, syntax=uid.ExplicitVRLittleEndian, preamble=True, **tags):
    """A grey DICOM file of a row, a frame or several frames of stored values."""
    stored = np.atleast_2d(stored)
    signed, order = bool(stored.min() < 0), "<" if syntax.is_little_endian else ">"
    usual = {
        "SOPClassUID": uid.SecondaryCaptureImageStorage,
        "SOPInstanceUID": "1.2.3",
        "Rows": stored.shape[-2],
        "Columns": stored.shape[-1],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": tags.get("BitsStored", 16) - 1,
        "PixelRepresentation": int(signed),
        "PixelData": stored.astype(f"{order}{'i' if signed else 'u'}2").tobytes(),
    }
    made, buffer = item(*elements, **usual | tags), io.BytesIO()
    if preamble:
        made.file_meta = FileMetaDataset()
        made.file_meta.TransferSyntaxUID = syntax
    encoding = {"implicit_vr": syntax.is_implicit_VR, "little_endian": syntax.is_little_endian}
    made.save_as(buffer, enforce_file_format=preamble, **encoding)
    return buffer.getvalue()


def deep_png(samples, **options):
    """`samples` are (height, width, channels): grey and alpha, RGB, or RGBA."""
    (height, width, channels), buffer = samples.shape, io.BytesIO()
    writer = png.Writer(width, height, greyscale=channels < 3, alpha=channels % 2 == 0, bitdepth=16, **options)
    writer.write(buffer, samples.reshape(height, -1).tolist())
    return buffer.getvalue()
