"""The split that a table supplies: in a column under any heading, or by the folders that it points into."""

import re
from collections.abc import Iterable

import pandas as pd

from pdg_jax.data.manifest import ReaderLog, normalise_name
from pdg_jax.data.readers.patients import parent_folders
from pdg_jax.data.readers.sheets import either, keys_for
from pdg_jax.data.readers.split_names import has_pair, split_name, split_names
from pdg_jax.errors import listing

SPLIT_HEADING = re.compile(
    r"(sub)?set|partition|usage|(.*[ _-]|data|official)?split([ _-]?(name|id))?|train(ing)?[ _/-]?(or[ _-])?test"
)
YES, NO = ("1", "true", "yes", "y", "x"), ("0", "false", "no", "n", "")


def named_splits(heading: str, cells: Iterable[str]) -> dict[str, str]:
    """The split that each cell stands for, if any. Under a heading such as `is_test`, cells say yes or no."""
    cells = set(cells)
    flagged = split_name(heading)
    if flagged and flagged.rest.lower() in ("", "is", "in") and all(cell.lower() in YES + NO for cell in cells):
        others = "test" if flagged.split == "train" else "train"
        return {cell: flagged.split if cell.lower() in YES else others for cell in cells}
    return {name: found.split for name, found in split_names(cells).items() if not found.rest}


def may_be_split(heading: str, first_cells: Iterable[str]) -> bool:
    return bool(SPLIT_HEADING.fullmatch(normalise_name(heading)) or named_splits(heading, first_cells))


def split_column(columns: dict[str, pd.Series], log: ReaderLog) -> str:
    """The heading of the one among these unread columns that is the split. Blank if none is, or if that is in doubt."""
    sure, doubtful, coded = {}, [], []
    for heading, cells in columns.items():
        values = set(cells.unique())
        named, is_usual = named_splits(heading, values), bool(SPLIT_HEADING.fullmatch(normalise_name(heading)))
        splits = set(named.values())
        if any(map(split_name, named)):
            # One such word alone may mean something else, as `valid` does beside `invalid`.
            marks_tests = splits == {"test"} and values - {*named} == {""}
            is_split = len(splits) > 1 or marks_tests or (is_usual and (len(values) > 1 or splits != {"train"}))
        else:
            # `is_valid` may mark usable images, and `test` a positive test.
            is_split = len(splits) > 1 and bool(re.match(r"i[sn][ _-]?(train|test)", normalise_name(heading)))
        if is_split:
            sure[heading] = cells.map(named)
        elif len(splits) > 1:
            doubtful.append(heading)
        elif is_usual and len(values) in (2, 3):
            coded.append(f"{heading!r} has {listing(map(repr, sorted(values)))}")
    if sure and all(each.equals(next(iter(sure.values()))) for each in sure.values()):
        return next(iter(sure))
    if headings := list(sure) or doubtful:
        log.ask(
            "unread_split_column",
            f"The column {either(headings)} may give the split.",
            f"To follow it, set {keys_for('split', headings)}; to draw a new split, data.split_column=''.",
        )
    elif coded:
        log.ask(
            "unread_split_column",
            f"A column may give the split in words of its own: {listing(coded, separator='; ')}.",
            "If it does, write train, validation and test in their place; if not, set data.split_column=''.",
        )
    return ""


def splits_by_folder(rows: pd.DataFrame, paths: pd.Series, log: ReaderLog) -> dict[str, pd.Series]:
    """`split` and `split_folder`, if `paths` lead into folders such as train and test that are no class or domain."""
    folders = parent_folders(paths)
    levels = {folder: folder.split("/") for folder in folders.unique()}
    taken = {normalise_name(name) for role in ("label", "domain") if role in rows for name in rows[role].unique()}
    everywhere = set.intersection(*map(set, levels.values()))
    named = split_names(name for each in levels.values() for name in set(each) - everywhere)
    named = {name: found for name, found in named.items() if normalise_name(name) not in taken}
    if not has_pair(named):
        return {}
    # `test_tube` names no split, unless there is a `train_tube`.
    paired = {
        name: found.split
        for name, found in named.items()
        if not found.rest or has_pair({key: each for key, each in named.items() if each.rest == found.rest})
    }
    # A training folder may be split again.
    own = {
        folder: min((name for name in each if name in paired), key=lambda name: paired[name] == "train", default="")
        for folder, each in levels.items()
    }
    log.say(f"The split is given by the folders {listing(sorted(paired))}; data.split_column='' would pool them.")
    return {"split": folders.map(own).map(paired | {"": ""}), "split_folder": folders.map(own)}
