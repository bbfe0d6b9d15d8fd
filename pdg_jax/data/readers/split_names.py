"""The names that people give to the parts of a split, in folders, shards and cells."""

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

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


class SplitName(NamedTuple):
    split: str
    # What else the name says: `north` for `north_train`.
    rest: str


def split_name(name: str) -> SplitName | None:
    """Reads `Train`, `val2017`, `a. Training Set`, `testImages` and `north_test`."""
    name = re.sub(
        r"^(?:[a-zA-Z][.)] |\d+[.)_ -]+)", "", unicodedata.normalize("NFKC", name).translate(TYPOGRAPHY).strip()
    )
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
