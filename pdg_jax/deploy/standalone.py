"""A bundle's `preprocess.py` and `decide.py`: some of our modules as one file, which needs no pdg_jax."""

import inspect
import re
from collections.abc import Sequence
from types import ModuleType

from pdg_jax import label_text
from pdg_jax.data.images import decoding
from pdg_jax.data.images.formats import base, dicom, preprocessing, samples, tiff
from pdg_jax.deploy import serving
from pdg_jax.scoring import decision, quality

# Each comes after those that it imports.
PARTS = (base, samples, tiff, dicom, preprocessing, decoding)
OWN_IMPORT = re.compile(r"^from pdg_jax\S* import (\([^)]*\)|.*)\n", re.MULTILINE)


def decoder_source() -> str:
    return _joined("`load(path, size, preprocess)` gives the pixels that the model takes.", PARTS)


def decider_source() -> str:
    about = "`Decider(folder).decide(images)` gives each image's or each patient's decision. It is the last class here."
    return _joined(about, (*PARTS, label_text, quality, decision, serving))


def _joined(docstring: str, modules: Sequence[ModuleType]) -> str:
    return f'"""{docstring}"""\n\n' + "\n\n".join(OWN_IMPORT.sub("", inspect.getsource(each)) for each in modules)
