"""Several labels for an image: a column for each, or their names in one cell."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from pdg_jax.config import DataConfig
from pdg_jax.data.findings import Outcome
from pdg_jax.data.manifest import ReaderLog, check_classes, normalise_name
from pdg_jax.data.readers.columns import NO, YES
from pdg_jax.data.readers.labels import parse_map
from pdg_jax.data.readers.naming import NO_LABEL
from pdg_jax.errors import bullets, listing, require
from pdg_jax.label_text import NO_LABELS, SEPARATOR, UNKNOWN_MARK
from pdg_jax.labels import UNKNOWN, MultiLabelSpace

MEANINGS = {"present": 1, "absent": 0, "unknown": UNKNOWN, "1": 1, "0": 0, "": UNKNOWN}
MAY_MEAN_NONE = re.compile(r"no[ _-]?(findings?|labels?)|none|nothing|negative")


def with_several_labels(
    path: Path, rows: pd.DataFrame, headings: Sequence[str], config: DataConfig, optional: bool, log: ReaderLog
) -> pd.DataFrame:
    """Sets `label`, from the column `is HEADING` for each of `headings`, or else from its own cells.

    A row in which no label is known gets a blank if labels are `optional`, and is otherwise left out.
    """
    if headings:
        cells = pd.DataFrame({name: rows[f"is {name}"] for name in headings})
        names, values = list(headings), _from_columns(path, cells, config, log)
        log.say(f"Each of the columns {listing(map(repr, names), 16)} is a label, and an image may have several.")
    else:
        names, values = _from_names(path, rows["label"], config, optional, log)
        log.say(f"An image may have several labels: {listing(names, 16)}.")
    check_classes(len(names))
    log.stop_if_refused()
    reserved = [name for name in names if SEPARATOR in name or name.startswith(UNKNOWN_MARK) or name == NO_LABELS]
    require(
        not reserved, f"{path}: rename the label {listing(map(repr, reserved))}, which tables could not tell apart."
    )
    log.labels, log.lists_every_label = tuple(names), not headings
    rows = rows.assign(label=MultiLabelSpace(tuple(names)).decode(values))
    if optional:
        return rows
    message, note = (
        f"row(s) of {path} have no known label, and are left out.",
        "image(s) have no known label, and are left out.",
    )
    log.count("labels_dropped", rows["path"][rows["label"] == ""], message, "", Outcome.FIXED, note)
    return rows[rows["label"] != ""]


def _key(config: DataConfig, more: Sequence[str]) -> str:
    return f"data.label_map={shlex.quote(','.join([*config.label_map, *more]))}"


def _from_columns(path: Path, cells: pd.DataFrame, config: DataConfig, log: ReaderLog) -> np.ndarray:
    """A blank is unknown, unless the table suggests otherwise: it has other codes, or a column with no 0."""
    given = {cell: normalise_name(meaning) for cell, meaning in parse_map(config.label_map).items()}
    wrong = listing(repr(meaning) for meaning in given.values() if meaning not in MEANINGS)
    require(
        not wrong, f"With a column for each label, data.label_map leads to present, absent or unknown; not {wrong}."
    )
    known = dict.fromkeys(YES, 1) | dict.fromkeys(filter(None, NO), 0)
    known |= {cell: MEANINGS[meaning] for cell, meaning in given.items()}
    plain = {cell: normalise_name(cell) for cell in pd.unique(cells.to_numpy().ravel())}
    plain = {cell: "" if name not in known and NO_LABEL.fullmatch(name) else name for cell, name in plain.items()}
    values = cells.apply(lambda column: column.map({cell: known.get(name) for cell, name in plain.items()})).astype(
        float
    )
    odd = sorted(set(plain.values()) - {*known, ""})
    blanks = cells.isin([cell for cell, name in plain.items() if not name and name not in known])
    has_codes = bool(set(plain.values()) - {*YES, *NO})
    blanks_in_doubt = blanks.any(axis=None) and (has_codes or (blanks.any() & ~(values == 0).any()).any())
    if doubtful := ([""] if blanks_in_doubt else []) + odd:
        shown = listing(repr(cell) if cell else "blanks" for cell in doubtful)
        example = _key(config, [f"{cell}={'unknown' if cell else 'absent'}" for cell in doubtful[:8]])
        fix = f"Say whether each means present, absent or unknown, as in {example}"
        log.refuse(f"{path}: the labels' columns have {shown}, besides yes and no.", fix)
    elif blanks.any(axis=None):
        log.say(f"{blanks.sum(axis=None):,} blank cell(s) are unknown, and are neither trained on nor scored.")
    return values.fillna(UNKNOWN).to_numpy(np.int8)


def _from_names(
    path: Path, cells: pd.Series, config: DataConfig, optional: bool, log: ReaderLog
) -> tuple[list[str], np.ndarray]:
    """The label map renames a label, or drops it. It need not list the others."""
    label_map, (numbers, distinct) = parse_map(config.label_map), pd.factorize(cells)
    # A comma may be part of a name, so it separates only where nothing else does.
    separators = "[|;]" if distinct.str.contains("[|;]").any() else ","
    parts = [[each.strip(" '\"") for each in re.split(separators, cell.strip("[]{}"))] for cell in distinct]
    spelling: dict[str, str] = {}

    def label_of(part: str) -> str:
        name = label_map.get(normalise_name(part), part) if part else ""
        return spelling.setdefault(normalise_name(name), name)

    named = [set(map(label_of, each)) - {""} for each in parts]
    names = sorted(set().union(*named))
    if nones := [
        name for name in names if MAY_MEAN_NONE.fullmatch(key := normalise_name(name)) and key not in label_map
    ]:
        if_none, if_label = (_key(config, [f"{nones[0]}={meaning}"]) for meaning in ("", nones[0]))
        fix = f"If so, set {if_none}; if it is a label, {if_label}."
        log.refuse(f"{path}: {nones[0]!r} may mean that an image has no label.", fix)
    values = np.array([[name in each for name in names] for each in named], np.int8)
    blank = np.array(
        [
            not cell or (bool(NO_LABEL.fullmatch(key := normalise_name(cell))) and key not in label_map)
            for cell in distinct
        ]
    )
    meaning = MEANINGS.get(normalise_name(label_map[""])) if "" in label_map else UNKNOWN if optional else None
    if blank.any() and meaning not in (0, UNKNOWN):
        rows = bullets(f"row {number}" for number in cells.index[blank[numbers]])
        fix = f"If they have no label, set {_key(config, ['=absent'])}; if unknown, {_key(config, ['=unknown'])}:{rows}"
        log.refuse(f"{path}: {blank[numbers].sum():,} row(s) have a blank or a placeholder for their labels.", fix)
    values[blank] = meaning or 0
    used = [at for at in range(len(names)) if (values[:, at] == 1).any()]
    return [names[at] for at in used], values[numbers][:, used]
