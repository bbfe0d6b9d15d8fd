"""Rows from a user's table: a spreadsheet, a list, or Parquet."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from pdg_jax.config import DataConfig
from pdg_jax.data.manifest import Account, check_classes, folded
from pdg_jax.data.readers.finder import Finder, Namesakes
from pdg_jax.data.readers.labels import mapped, parse_map
from pdg_jax.data.readers.levels import SITE
from pdg_jax.data.readers.lists import open_list
from pdg_jax.data.readers.outlines import outline
from pdg_jax.data.readers.parquet import Shards
from pdg_jax.data.readers.sheets import NoHeader, Sheet, Table, open_sheet, whole_numbers
from pdg_jax.data.readers.split_names import has_pair, split_names
from pdg_jax.errors import bucket_url, bullets, listing, require
from pdg_jax.files.copies import url_of

TICKED = ("1", "true", "yes", "x")
UNTICKED = ("0", "false", "no", "")
# Headings that suggest an optional column, with or without an "id" after them, and what is lost if it goes unread.
LIKELY_HEADINGS = {
    "group": ("patient|lesion|subject|slide|case", "one patient's images may both train and validate"),
    "domain": (SITE, "all images count as one domain"),
    "split": (
        "set|subset|partition|(data|official)[ _-]?split|split[ _-]?name|train[ _/-]?test",
        "test images may train",
    ),
}


def _image_folder(path: Path, config: DataConfig) -> Path:
    """Where the paths of the table at `path` start."""
    folder = (path if path.is_dir() else path.parent) / Path(config.image_folder).expanduser()
    url = bucket_url(config.image_folder) or bucket_url(url_of(folder) or "")
    return outline(url, names_only=True) if url and url != url_of(path) else folder


def open_table(path: Path, config: DataConfig, shards: Sequence[str] = ()) -> tuple[Sheet | Shards, Finder]:
    """`shards` are the Parquet files that `path` is or holds."""
    finder = Finder(_image_folder(path, config))
    if shards:
        return Shards.open(path, [Path(shard) for shard in shards], config.path_column), finder
    try:
        sheet = open_sheet(
            path, config.path_column, "data.path_column", config.encoding, config.sheet, finder.names_image
        )
    except NoHeader:
        if listed := open_list(path, config, finder):
            return listed, finder
        raise
    return sheet, finder


def table_rows(
    table: Sheet | Shards, finder: Finder, config: DataConfig, account: Account, blank_labels: bool = False
) -> pd.DataFrame:
    """With `blank_labels`, an image may have no label, and a blank `data.label_column` says that none has."""
    path, label_map = table.path, parse_map(config.label_map)
    may_be_blank, unlabelled = blank_labels or "" in label_map, blank_labels and not config.label_column
    one_hot = [] if unlabelled else one_hot_columns(table, config, label_map)
    columns = _columns(table, config, one_hot, needs_label=not (one_hot or unlabelled))
    rows = table.read(columns)
    require(len(rows), f"{path} has a header and no rows.")
    rows = rows.assign(**{name: whole_numbers(rows[name]) for name in columns if name != "path"})
    if isinstance(table, Shards):
        account.say(f"{path} is read as {len(table.files):,} Parquet file(s).")
        open_roles = [role for role in ("split", "domain") if role not in rows and getattr(config, f"{role}_column")]
        rows = rows.assign(**table.named_by_shards(rows["shard"], open_roles, account))
    else:
        account.say(table.layout)
    _describe_columns(table, config, columns, rows, account)

    if one_hot:
        rows["label"] = _from_one_hot(path, rows, one_hot, "" in label_map, blank_labels)
    elif unlabelled:
        rows["label"] = ""
    check_classes(rows["label"].nunique())
    for role in ("path", "label", "domain"):
        if role in rows and not (role == "label" and may_be_blank):
            cure = " (in data.label_map, '=CLASS' gives blanks a class, and '=' leaves them out)"
            _refuse(path, f"have a blank {role}{cure if role == 'label' else ''}", rows["path"][rows[role] == ""])
    if label_map:
        stay_blank = (rows["label"] == "") & ("" not in label_map)
        relabelled = mapped(rows[~stay_blank], config.label_map, path, _row_names(rows["path"][~stay_blank]), account)
        rows = rows.assign(label=rows["label"].where(stay_blank, relabelled["label"])).dropna(subset="label")
        require(len(rows), f"{path}: the label map leaves out every row.")
    if "split" in columns:
        rows["split"] = _splits(path, rows["split"], account)
    outside = rows["file"] == "" if "file" in rows else pd.Series(True, rows.index)
    if outside.any():
        rows.loc[outside, "file"] = _files(path, rows["path"][outside], finder, account)
    if "split" not in rows and config.split_column:
        _remark_on_split_folders(rows["file"][outside], account)
    return _without_repeats(path, rows, account)


def _columns(table: Table, config: DataConfig, one_hot: list[str], needs_label: bool) -> dict[str, int]:
    columns = {f"is {name}": table.position(name, "data.label_column") for name in one_hot}
    for role in ("path", "label", "domain", "group", "split"):
        name = getattr(config, f"{role}_column")
        if role == "label":
            needed = needs_label
        elif role == "path":
            needed = table.has(name) or not _image_column(table)
        else:
            # An optional column may be absent under its default name. One that the user named must be there.
            needed = table.has(name) or name not in (role, "")
        if needed:
            columns[role] = table.position(name, f"data.{role}_column")
    return columns


def _image_column(table: Table) -> str:
    return table.image_column if isinstance(table, Shards) else ""


def _describe_columns(
    table: Table, config: DataConfig, columns: dict[str, int], rows: pd.DataFrame, account: Account
) -> None:
    headings = {role: repr(table.header[at].strip()) for role, at in columns.items()}
    if _image_column(table):
        account.say(f"The images are stored in the column {_image_column(table)!r}.")
    else:
        account.say(f"The image is named by the column {headings['path']}.")
    if "label" in headings:
        account.say(f"The class is the column {headings['label']}.")
    elif one_hot := [heading for role, heading in headings.items() if role.startswith("is ")]:
        account.say(f"The class is whichever of the columns {listing(one_hot, 12)} has a 1.")
    unread = [name.strip() for at, name in enumerate(table.header) if at not in columns.values()]
    for role, (words, loss) in LIKELY_HEADINGS.items():
        if role in headings:
            account.say(f"The {role} is the column {headings[role]}.")
        elif role not in rows:
            account.say(f"No column gives a {role}.")
            likely = [name for name in unread if re.fullmatch(rf"({words})[ _-]?(id)?", name, re.IGNORECASE)]
            account.remark(
                f"unread_{role}_column",
                likely if getattr(config, f"{role}_column") else [],
                f"column(s) of {table.path} may give the {role}, but none is read as that, so {loss}.",
                f"If {listing(map(repr, likely), separator=' or ')} does, set data.{role}_column to it; if not, to ''.",
            )


def _row_names(cells: pd.Series) -> pd.Series:
    names = [f"row {number}: {cell}" for number, cell in zip(cells.index.tolist(), cells.tolist(), strict=True)]
    return pd.Series(names, cells.index, dtype=object)


def _refuse(path: Path, fault: str, cells: pd.Series) -> None:
    require(cells.empty, f"{path}: {len(cells)} row(s) {fault}:{bullets(_row_names(cells))}")


def one_hot_columns(table: Table, config: DataConfig, label_map: dict[str, str]) -> list[str]:
    """With no label column: the columns that `data.label_column` lists, or else those that the map names."""
    if table.has(config.label_column):
        return []
    if "," in config.label_column:
        return [name.strip() for name in config.label_column.split(",")]
    return [name.strip() for name in table.header if name.strip() and folded(name) in label_map]


def _from_one_hot(
    path: Path, rows: pd.DataFrame, names: list[str], zeros_allowed: bool, empty_allowed: bool
) -> pd.Series:
    """A row with no 1 gets a blank label, if it is allowed. Zeros say "none of these", and empty cells say nothing."""
    cells = pd.DataFrame({name: rows[f"is {name}"].str.lower() for name in names})
    ticked = cells.isin(TICKED)
    ticks = ticked.sum(axis=1)
    may_be_blank = ((cells == "").all(axis=1) & empty_allowed) | zeros_allowed
    wrong = (ticks > 1) | ((ticks == 0) & ~may_be_blank) | ~(ticked | cells.isin(UNTICKED)).all(axis=1)
    _refuse(
        path,
        f"do not have a 1 in exactly one of {listing(names)} (is a column missing from data.label_map?)",
        rows["path"][wrong],
    )
    return ticked.idxmax(axis=1).astype(str).where(ticks == 1, "")


def _splits(path: Path, cells: pd.Series, account: Account) -> pd.Series:
    named = {name: found.split for name, found in split_names(cells.unique()).items() if not found.rest}
    _refuse(
        path,
        "have a split other than train, validation or test (to ignore the column, set data.split_column='')",
        cells[~cells.isin(list(named))],
    )
    if renamed := [f"{name} as {split}" for name, split in sorted(named.items()) if name != split]:
        account.say(f"Splits are read by their names: {listing(renamed)}.")
    return cells.map(named)


def _files(path: Path, cells: pd.Series, finder: Finder, account: Account) -> pd.Series:
    results, namesakes = [finder.find(cell) for cell in cells.tolist()], Namesakes()
    found = pd.DataFrame(results, cells.index)
    counts = found["files"].map(len)
    faults = {
        f"name no file under {finder.root} (data.image_folder sets that folder)": counts == 0,
        f"could mean several files under {finder.root} (data.image_folder narrows the search)": counts > 1,
    }
    for fault, wrong in faults.items():
        # Only the rows that a message shows need their cause.
        causes = [f"{cell} {finder.cause(cell)}" if at < 8 else cell for at, cell in enumerate(cells[wrong])]
        _refuse(path, fault, pd.Series(causes, cells.index[wrong], dtype=object))
    files = found["files"].map(lambda each: each[0])

    if found["moved"].any():
        folders = cells.str.replace("\\", "/").str.rpartition("/")[0].map(folded)
        shared = found["moved"] & (folders.groupby(files).transform("nunique") > 1)
        _refuse(path, "name no file, and the only one of that name is also another row's", cells[shared])
    account.remark(
        "paths_replaced",
        _row_names((cells + " is read as " + files)[found["moved"]]),
        f"row(s) of {path} name folders that are not here. Each is matched by the end of its path.",
        "Check the examples. Paths relative to the table, or to data.image_folder, need no matching.",
    )
    if searched := (found["searched"] & ~found["moved"]).sum():
        account.say(f"{searched:,} image(s) are found by their names in folders below {finder.root}.")
        for row, cell, result in zip(_row_names(cells).tolist(), cells.tolist(), results, strict=True):
            namesakes.add(row, cell, result)
    account.remark(
        "namesakes_used",
        namesakes.described(),
        f"row(s) of {path} name a file that is not there, while other rows' files are. Each is read from a file of "
        "that name in another folder, which may be a mask or a thumbnail.",
        "Check the examples. Restore the missing files, or correct the paths.",
    )
    return files


def _remark_on_split_folders(files: pd.Series, account: Account) -> None:
    paths = [Path(folder).parts for folder in {file.rpartition("/")[0] for file in files}]
    for level in itertools.zip_longest(*paths, fillvalue=""):
        if has_pair(named := split_names(set(level))):
            account.remark(
                "split_folders_unread",
                sorted(named),
                f"folders that the table points into are named for splits ({listing(sorted(named))}), but it has no "
                "split column, so all their images may train.",
                "Add a split column, or set data.split_column='' to pool them.",
            )
            return


def _without_repeats(path: Path, rows: pd.DataFrame, account: Account) -> pd.DataFrame:
    repeated = rows[rows["file"].duplicated(keep=False)]
    for role in ("label", "domain", "group", "split"):
        if role in rows:
            differs = repeated[role].map(folded).groupby(repeated["file"]).transform("nunique") > 1
            cells = repeated["path"] + " has " + repeated[role].map(repr).astype(str)
            _refuse(path, f"repeat an image with another {role}", cells[differs])
    account.remark(
        "rows_repeated",
        _row_names(rows["path"][rows["file"].duplicated()]),
        f"row(s) of {path} repeat an earlier one, and are left out.",
        "Remove them, or correct their paths if they were meant for other images.",
    )
    return rows.drop_duplicates("file")
