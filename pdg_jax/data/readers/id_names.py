"""The headings and the parts of paths in which people keep a patient's id, or a lesion's."""

import enum
import re
from collections.abc import Sequence

from pdg_jax.data.manifest import normalise_name


class IdKind(enum.Enum):
    PATIENT = "patient"
    # A lesion or a slide, of which a patient may have several.
    PART = "part"
    # A case or a study may be a patient, or something else.
    LIKELY = "likely"


_ID = "(id|no|nr|num|number|code|u?uid|key|identifier|name|barcode|index|idx|hash)"
_AFTER = "(anon(ymi[sz]ed)?|hashed|deid)?"
_PATIENT = "patient|subject|participant|person|individual|donor"
_PART = "lesion|slide|wsi|nodule"
# Each is matched with a heading's letters alone.
HEADINGS = {
    IdKind.PATIENT: re.compile(
        rf"(.*({_PATIENT}){_ID}|(pat|pt|sub|subj|usubj|nhs|medicalrecord){_ID}|(patient)?mrn|pid){_AFTER}"
    ),
    IdKind.PART: re.compile(rf".*({_PART}){_ID}{_AFTER}"),
    IdKind.LIKELY: re.compile(
        rf".*(case|study|exam|examination|visit|encounter|accession|series|specimen|sample|scan|video|eye|animal|group)"
        rf"(instance|submitter)?{_ID}|case|study|exam|accession|specimen|id"
    ),
}

# In each pattern for a path, the first group is the id.
_START = r"(?i)(?:^|[/_ .-])"
PATIENT_IN_PATH = re.compile(
    rf"{_START}((?:patient|subject|subj|participant|mrn)[ _-]?(?:id)?[ _-]?[a-z]{{0,3}}\d+"
    r"|sub-[a-z]*\d+|TCGA-\w\w-\w{4})"
)
PART_IN_PATH = re.compile(rf"{_START}((?:lesion|slide)[ _-]?\d+)")
LIKELY_IN_PATH = re.compile(r"(?i)(?:^|[/_.-])((?:case|person|study|exam|pat|pt|pid|p)[_-]?\d+)(?![a-z\d])")
SIDE_IN_NAME = re.compile(r"(?i)(?:^|/)([^/]+?)[_-](?:left|right|l|r|od|os)(?:[_-][^/]*|\d*\.\w+)$")
NUMBER_IN_NAME = re.compile(r"(?:^|/)([A-Za-z]*[_-]?\d+)[_-][^/]+$")
OWN_FOLDER = re.compile(r"(?:^|/)([^/\d]*\d[^/]*)/[^/]+$")
# WordNet's synsets, as in ImageNet and PACS, and the dates in cameras' file names.
NO_PATIENT = re.compile(r"n\d{8}|\D*(19|20)\d\d[01]\d[0-3]\d")


def id_kind(heading: str, cells: Sequence[str]) -> IdKind | None:
    """What a column's ids stand for, going by its heading and its first cells."""
    letters, values = re.sub("[^a-z]", "", normalise_name(heading.replace("#", "no"))), set(cells) - {""}
    for kind, pattern in HEADINGS.items():
        if pattern.fullmatch(letters):
            return kind
    if re.fullmatch(f"({_PATIENT}|{_PART})s?", letters):
        # `lesion` may hold a kind of lesion, and `patient` a yes or a no.
        are_categories = values == {"0", "1"} or (0 < len(values) < 10 and not re.search(r"\d", "".join(values)))
        return IdKind.LIKELY if are_categories else IdKind.PART if re.match(_PART, letters) else IdKind.PATIENT
    return IdKind.PATIENT if values and all(map(PATIENT_IN_PATH.fullmatch, values)) else None
