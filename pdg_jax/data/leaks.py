"""The leak gate: no picture, near copy or patient is in more than one of training, validation and target.

Such images are tied, and are removed from the later side. So the held-out images never decide what is trained on, and
a score is always on new images.
"""

import enum
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from pdg_jax.data.findings import Finding, Outcome
from pdg_jax.errors import listing


class Side(enum.IntEnum):
    """The parts of a split, in the order in which a model sees them."""

    TRAINING = 0
    VALIDATION = 1
    TARGET = 2
    UNUSED = 3


IF_EMPTY = {
    Side.VALIDATION: "Draw a new split with --config.data.split=stratified (and no data.validation_domains).",
    Side.TARGET: "Hold out other images with data.target.",
}
IF_NOT_PATIENTS = "If the groups are not patients, set data.group_column to the patients' column, or to '' if none is."
IF_WRONGLY_TIED = f"{IF_NOT_PATIENTS} If the copies only look alike, set data.near_copies=False."


def first_sides(sides: np.ndarray, ties: np.ndarray) -> np.ndarray:
    """For each row, the earliest side of any row that is tied to it."""
    return pd.Series(sides).groupby(ties).transform("min").to_numpy()


def leaked_rows(sides: np.ndarray, ties: np.ndarray, earlier: np.ndarray | Side = Side.UNUSED) -> np.ndarray:
    """Marks the rows that are tied to an earlier side, here or in the `earlier` model that the weights come from."""
    return (sides != Side.UNUSED) & (first_sides(np.minimum(sides, earlier), ties) < sides)


def leak_findings(
    rows: pd.DataFrame, ties: np.ndarray, removed: np.ndarray, kept: np.ndarray, is_benchmark: bool
) -> Iterator[Finding]:
    """`rows` have a `path`, a `side`, and a `part`, which names the set in which each is scored."""
    why_kept = "The benchmark's published split is kept." if is_benchmark else "The run keeps the split it began with."
    for (side, part), members in rows[rows["side"].isin([Side.VALIDATION, Side.TARGET])].groupby(["side", "part"]):
        name, others = (
            ("source validation", "training") if side == Side.VALIDATION else (part, "training or validation")
        )
        for chosen in (removed, kept):
            leaked = members.index[chosen[members.index]]
            if leaked.empty:
                continue
            kind = f"leak_in_{Side(side).name.lower()}"
            tied = f"are copies of, or share a patient or other group with, {others} images"
            message = f"{len(leaked):,} of the {len(members):,} images of {name} {tied}."
            involved = np.isin(ties, ties[leaked])
            examples = rows["path"][involved].groupby(ties[involved], sort=False).agg(list).tolist()
            if chosen is kept:
                note = f"{message} {why_kept} Those scores are optimistic."
                yield Finding(kind, len(leaked), note, "", examples, Outcome.FACT, note)
            elif len(leaked) < len(members):
                note = f"{message} They are left out of its scores."
                yield Finding(kind, len(leaked), note, "", examples, Outcome.FIXED, note)
            else:
                message += " None is left to score."
                advice = f"{IF_EMPTY[Side(side)]} {IF_WRONGLY_TIED}"
                yield Finding(kind, len(leaked), message, advice, examples, Outcome.QUESTION)


def scope_question(domains: Sequence[str], others: str) -> Finding:
    message = f"Most of the group ids in {listing(domains)} also occur in {others}."
    advice = (
        "If each site numbers its own patients, add --config.data.group_scope=domain. If they are the same patients, "
        "add --config.data.group_scope=all, which scores only the others."
    )
    return Finding("ids_recur", len(domains), message, advice, outcome=Outcome.QUESTION)
