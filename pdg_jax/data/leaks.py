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


def first_sides(sides: np.ndarray, ties: np.ndarray) -> np.ndarray:
    """For each row, the earliest side of any row that is tied to it."""
    return pd.Series(sides).groupby(ties).transform("min").to_numpy()


def leaked_rows(sides: np.ndarray, ties: np.ndarray, earlier: np.ndarray | Side = Side.UNUSED) -> np.ndarray:
    """Marks the rows that are tied to an earlier side, here or in the `earlier` model that the weights come from."""
    return (sides != Side.UNUSED) & (first_sides(np.minimum(sides, earlier), ties) < sides)


def leak_findings(
    rows: pd.DataFrame, ties: np.ndarray, removed: np.ndarray, kept: np.ndarray, why_kept: str
) -> Iterator[Finding]:
    """`rows` have a `path`, a `side`, and a `part`, which names the set in which each is scored."""
    for (side, part), members in rows[rows["side"].isin([Side.VALIDATION, Side.TARGET])].groupby(["side", "part"]):
        name, others = ("source validation", "trained") if side == Side.VALIDATION else (part, "trained or validated")
        for chosen in (removed, kept):
            leaked = members.index[chosen[members.index]]
            if leaked.empty:
                continue
            kind = f"leak_in_{Side(side).name.lower()}"
            message = (
                f"{len(leaked):,} of the {len(members):,} images of {name} are copies of, or share a patient or other "
                f"group with, images that {others} the model."
            )
            examples = _tied_paths(rows["path"], ties, leaked)
            if chosen is kept:
                note = f"{message} {why_kept} Those scores are optimistic."
                yield Finding(kind, len(leaked), note, "", examples, Outcome.FACT, note)
            elif len(leaked) < len(members):
                note = f"{message} They are left out of its scores."
                yield Finding(kind, len(leaked), note, "", examples, Outcome.FIXED, note)
            else:
                message += " None is left to score."
                yield Finding(kind, len(leaked), message, _advice_for_empty(side), examples, Outcome.QUESTION)


def scope_question(domains: Sequence[str], others: str) -> Finding:
    return Finding(
        "ids_recur",
        len(domains),
        f"Most of the group ids in {listing(domains)} also occur in {others}.",
        "If each site numbers its own patients, add --config.data.group_scope=domain. If they are the same patients, "
        "add --config.data.group_scope=all, which scores only the others.",
        outcome=Outcome.QUESTION,
    )


def _advice_for_empty(side: int) -> str:
    fix = (
        "Draw a new validation split with --config.data.split=stratified (and no data.validation_domains)."
        if side == Side.VALIDATION
        else "Hold out other images with data.target."
    )
    return (
        f"{fix} If the groups are not patients, set data.group_column=''; if the pictures only look alike, set "
        "data.near_copies=False."
    )


def _tied_paths(paths: pd.Series, ties: np.ndarray, leaked: pd.Index) -> list[list[str]]:
    involved = np.isin(ties, ties[leaked])
    return paths[involved].groupby(ties[involved], sort=False).agg(list).tolist()
