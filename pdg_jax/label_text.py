"""An image's several labels as one cell of text, such as `Effusion|Mass`. A bundle's `decide.py` holds this module."""

from collections.abc import Iterable, Sequence

SEPARATOR, NO_LABELS, UNKNOWN_MARK = "|", "none", "unknown:"


def join_labels(names: Sequence[str], values: Iterable[int]) -> str:
    """A value is 1 for a label that is present, 0 for one that is absent, and negative where that is not known."""
    named = [name if value > 0 else UNKNOWN_MARK + name for name, value in zip(names, values, strict=True) if value]
    return SEPARATOR.join(named) or NO_LABELS
