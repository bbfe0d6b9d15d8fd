"""What people call patients, splits and missing values, in headings, cells and paths."""

import enum
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pandas as pd

from pdg_jax.data.manifest import TYPOGRAPHY, normalise_name

WORDS = {
    **dict.fromkeys(("train", "training", "trainval", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "validating", "dev", "crossval"), "validation"),
    **dict.fromkeys(("eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "tests", "testing", "holdout", "heldout", "tst"), "test"),
}
# What may stand beside such a word without saying more, as in `training_set` and `val_images`.
FILLERS = ("set", "data", "dataset", "split", "images", "image", "imgs", "img", "dir", "folder", "files")
_WORD = re.compile(
    rf"(?:^|[\W_]+|(?<=\d)|(?<=[a-z])(?=[A-Z]))(?i:({'|'.join(sorted(WORDS, key=len, reverse=True))})"
    rf"(?:[\W_]*(?:{'|'.join(sorted(FILLERS, key=len, reverse=True))}))*)(?:[\W_]*\d+)?"
    r"(?:$|[\W_]+|(?<=[a-z])(?=[A-Z]))"
)
# `None` may be a class.
NO_LABEL = re.compile(r"n[/.]?a\.?|nan|null|<na>|-?inf|\?+|-{2,}|#(n/a|div/0|name|null|num|ref|value|spill)[!?]?")
# `NA` may be a site.
NO_DOMAIN = re.compile(rf"(?!na$)({NO_LABEL.pattern})")
NO_ID = re.compile(
    rf"{NO_LABEL.pattern}|[-.]|-1|none|nil|unk(nown)?|missing|tbd|not[ _](available|known|recorded|applicable)"
    r"|anon(ymous|ymi[sz]ed)?( ?patient)?|de-?identified|redacted|removed|no[ _]?id"
)


class IdKind(enum.Enum):
    PATIENT = "patient"
    # A lesion or a slide, of which a patient may have several.
    PART = "part"
    # A case or a study may be a patient, or something else.
    LIKELY = "likely"
    # The heading says too little, so it is likely only if its values repeat in many small sets.
    POSSIBLE = "possible"


_ID = "(id|no|nr|num|number|code|u?uid|key|identifier|name|barcode|index|idx|hash|ref(erence)?|pseudonym|sid)"
_AFTER = "(anon(ymi[sz]ed)?|hashed|deid)?"
_PATIENT = "patient|subject|participant|person|individual|donor"
_PART = "lesion|slide|wsi|nodule"
# What many images share without being of one patient, as in `patient_age`, `class_id` and `thyroid`.
_NO_ID = (
    "(.*patients?|.*subject)?age|.*(sex|gender|weight|height|bmi|birth|year|(?<!candi)date|class|label|categor|diagnos)"
    "|.*(valid|[^de]oid|fluid|lipid|acid|grid|solid)$"
)
# Each is matched with a heading's letters alone.
HEADINGS = {
    IdKind.PATIENT: re.compile(
        rf"(.*({_PATIENT}){_ID}|(pat|pt|sub|subj|usubj|nhs|medicalrecord){_ID}|(patient)?mrn|pid){_AFTER}"
        rf"|(id|code|num|number)(of)?({_PATIENT})"
    ),
    IdKind.PART: re.compile(rf".*({_PART}){_ID}{_AFTER}"),
    IdKind.LIKELY: re.compile(
        rf".*(case|study|exam|examination|visit|encounter|accession|series|specimen|sample|scan|video|eye|animal|group)"
        rf"(instance|submitter)?{_ID}|case|study|exam|accession|specimen|id"
    ),
}
POSSIBLE_HEADING = re.compile(rf"(?!{_NO_ID})(.*({_PATIENT}|anon|pseudo|mrn).*|.*id|id.*|pat|pt|subj?|mouse|animal)")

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
# The first words of a file's name that ends in a counter, from the first with a digit. The fewest come first, since
# `OAS1_0100` is the patient of `OAS1_0100_MR1_2.png`. The last pattern is the whole name without its counter.
BEFORE_COUNTER = (
    *(
        re.compile(rf"(?i)(?<![a-z\d])([a-z]*\d[a-z\d]*{words})[_ .-][^/]*\d\)?\.\w+$")
        for words in ("", *(rf"(?:[_ .-][a-z\d]+){{{count}}}" for count in (1, 2, 3)))
    ),
    re.compile(r"(?i)(?:^|/)([^/]+?)[_ .(-]+[a-z]*\d+\)?\.\w+$"),
)
# WordNet's synsets, as in ImageNet and PACS, and the dates in cameras' file names.
NO_PATIENT = re.compile(r"(n\d{8}|\D*(19|20)\d\d([01]\d[0-3]\d|[-_.][01]\d))(\D.*)?")
# nnU-Net's and the Medical Segmentation Decathlon's names for split folders.
SHORT_SPLITS = {"imagesTr": "train", "imagesTs": "test"}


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
    if values and all(map(PATIENT_IN_PATH.fullmatch, values)):
        return IdKind.PATIENT
    return IdKind.POSSIBLE if POSSIBLE_HEADING.fullmatch(letters) else None


class SplitName(NamedTuple):
    split: str
    # What else the name says: `north` for `north_train`.
    rest: str


def split_name(name: str) -> SplitName | None:
    """Reads `Train`, `val2017`, `a. Training Set`, `testImages` and `north_test`."""
    name = unicodedata.normalize("NFKC", name).translate(TYPOGRAPHY).strip()
    name = re.sub(r"^(?:[a-zA-Z][.)] |\d+[.)_ -]+)", "", name)
    name = re.sub(r"(?i)(?<=train)[_ -](?=val)|(?<=hold)[_ -](?=out)|(?<=held)[_ -](?=out)", "", name)
    found = _WORD.search(name)
    if not found:
        return None
    rest = " ".join(filter(None, (name[: found.start()], name[found.end() :])))
    return SplitName(WORDS[found[1].lower()], "" if normalise_name(rest) in FILLERS else rest)


def split_names(names: Iterable[str]) -> dict[str, SplitName]:
    """Those of `names` that name a split. `eval` is validation, or the test if another name is validation."""
    named = {name: found for name in names if (found := split_name(name))}
    validating = [name for name, found in named.items() if found.split == "validation"]
    evaluating = [name for name in validating if "eval" in name.lower()]
    if len(evaluating) < len(validating):
        named |= {name: named[name]._replace(split="test") for name in evaluating}
    return named


def has_pair(named: dict[str, SplitName]) -> bool:
    """Whether two names differ only in their split. `bullet train` beside `test tube` is no such pair."""
    distinct = {(found.split, normalise_name(found.rest)) for found in named.values()}
    return len({rest for _, rest in distinct}) < len(distinct)


def are_placeholders(cells: pd.Series, pattern: re.Pattern[str]) -> pd.Series:
    return cells.isin([cell for cell in cells.unique() if pattern.fullmatch(normalise_name(cell))])
