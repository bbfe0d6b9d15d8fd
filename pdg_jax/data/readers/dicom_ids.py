"""The patient and the study that DICOM files name in their headers."""

import importlib.util
import io
import warnings

import pandas as pd

from pdg_jax.data.images.decoding import is_dicom
from pdg_jax.data.readers import embedded
from pdg_jax.data.readers.placeholders import NO_ID, are_placeholders
from pdg_jax.data.readers.walking import DICOM_EXTENSIONS, has_image_extension
from pdg_jax.errors import BucketError
from pdg_jax.files import buckets
from pdg_jax.files.copies import url_of
from pdg_jax.files.progress import with_progress
from pdg_jax.files.threads import threaded

TAGS = ["PatientID", "StudyInstanceUID"]
# Both tags come early, so only this much of a bucket's object is fetched.
HEADER_BYTES = 1 << 16
# One id on this many files, which are all that a domain has, comes from an anonymiser.
TOO_MANY_FOR_ONE = 10


def dicom_ids(files: pd.Series, names: pd.Series, domains: pd.Series) -> pd.DataFrame:
    """`TAGS`, for those of the files that are DICOM. An id that does not identify a patient becomes blank."""
    names = names.str.lower()
    named = names.str.endswith(DICOM_EXTENSIONS)
    unnamed = files[~names.map(has_image_extension).astype(bool) & (files != "")]
    # Parquet may store images with no names. If the first is not DICOM, none is taken to be.
    inside = unnamed[unnamed.map(embedded.file_on_disk) != unnamed]
    if not importlib.util.find_spec("pydicom"):
        return pd.DataFrame(columns=TAGS, dtype=str)
    with warnings.catch_warnings(action="ignore"):
        if len(inside) and not _tags(inside.iloc[0]):
            unnamed = unnamed.drop(inside.index)
        chosen = files[(named & (files != "")) | files.index.isin(unnamed.index)]
        threads = embedded.reading_threads(chosen.iloc[0]) if len(chosen) else 0
        found = list(with_progress(threaded(_tags, chosen, threads=threads), "Reading DICOM headers", len(chosen)))
    tags = pd.DataFrame(list(filter(None, found)), chosen.index[[bool(each) for each in found]], TAGS, dtype=str)
    for tag in TAGS:
        ids = tags[tag].mask(are_placeholders(tags[tag], NO_ID), "")
        in_domain = ids[ids != ""].groupby(domains[ids.index[ids != ""]])
        alone = (in_domain.transform("nunique") == 1) & (in_domain.transform("size") >= TOO_MANY_FOR_ONE)
        tags[tag] = ids.mask(alone.reindex(ids.index, fill_value=False).astype(bool), "")
    return tags


def _tags(file: str) -> list[str] | None:
    import pydicom

    try:
        if embedded.file_on_disk(file) != file:
            opened: io.BufferedIOBase = io.BytesIO(embedded.read_bytes(file))
        else:
            url = url_of(file)
            opened = io.BytesIO(buckets.read(url, HEADER_BYTES)) if url else open(file, "rb")  # noqa: PTH123, SIM115
        with opened:
            if not is_dicom(opened.read(132)):
                return None
            opened.seek(0)
            header = pydicom.dcmread(opened, stop_before_pixels=True, force=True, specific_tags=TAGS)
            return [str(header.get(tag) or "").strip() for tag in TAGS]
    except BucketError:
        raise
    except Exception:
        # A damaged file can raise anything. The error is reported when it is decoded.
        return None
