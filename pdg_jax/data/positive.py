"""The positive classes, which sensitivity and the threshold are about. They are never guessed."""

import re
from collections.abc import Sequence

from pdg_jax.data.manifest import normalise_name
from pdg_jax.errors import require, unknown

# Two classes whose names alone say which is positive: the second.
OPPOSITES = (
    *(("0", "1"), ("-1", "1"), ("no", "yes"), ("n", "y"), ("false", "true"), ("negative", "positive"), ("neg", "pos")),
    *(("absent", "present"), ("normal", "abnormal"), ("benign", "malignant")),
)


def positive_indices(listed: str, classes: Sequence[str]) -> tuple[int, ...]:
    """Those that `data.positive` lists, or else the one that the names imply. A name with a comma can stand alone."""
    known = {normalise_name(each): index for index, each in enumerate(classes)}
    names = [listed] if normalise_name(listed) in known else list(filter(None, map(str.strip, listed.split(","))))
    if not names:
        return positive_by_name(classes)
    for name in names:
        if normalise_name(name) not in known:
            raise unknown("class in data.positive", name, classes)
    indices = tuple(sorted({known[normalise_name(name)] for name in names}))
    require(len(indices) < len(classes), "data.positive names every class. Leave out those that are negative.")
    return indices


def positive_by_name(classes: Sequence[str]) -> tuple[int, ...]:
    """Of two classes: `1` beside `0`, `yes` beside `no`, or `tumour` beside `no tumour`. Otherwise none."""
    names = [normalise_name(each) for each in classes]
    if len(names) != 2:
        return ()
    for index, (name, other) in enumerate((names, names[::-1])):
        if (other, name) in OPPOSITES or re.fullmatch(rf"(no|not|non)[ _-]+{re.escape(name)}", other):
            return (index,)
    return ()
