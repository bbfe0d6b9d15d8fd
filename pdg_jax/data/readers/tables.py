"""Manifests from a user's table."""

import logging
import re
from pathlib import Path

import pandas as pd

from pdg_jax.config import DataConfig
from pdg_jax.data.manifest import Manifest, check_classes, folded
from pdg_jax.data.readers.finder import Finder
from pdg_jax.data.readers.sheets import Sheet, open_sheet, whole_numbers
from pdg_jax.errors import bullets, listing, require

log = logging.getLogger(__name__)

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
TICKED = ("1", "true", "yes", "x")
UNTICKED = ("0", "false", "no", "")
# Headings that suggest an optional column, with or without an "id" after them, and what is lost if it goes unread.
LIKELY_HEADINGS = {
    "group": ("patient|lesion|subject|slide|case", "one patient's images may both train and validate"),
    "domain": ("site|hospital|centre|center|clinic|institution", "all images count as one domain"),
}


def open_table(path: Path, config: DataConfig) -> tuple[Sheet, Finder]:
    sheet = open_sheet(path, config.path_column, "data.path_column", config.encoding, config.sheet)
    return sheet, Finder(path.parent / Path(config.image_folder).expanduser())


def read_table(path: Path, config: DataConfig) -> Manifest:
    sheet, finder = open_table(path, config)
    label_map = _parse_map(config.label_map)
    one_hot = _one_hot_columns(sheet, config, label_map)
    columns = {f"is {name}": sheet.position(name, "data.label_column") for name in one_hot}
    for role in ("path", "label", "domain", "group", "split"):
        name = getattr(config, f"{role}_column")
        # An optional column may be absent under its default name. One that the user named must be there.
        needed = not one_hot if role == "label" else role == "path" or sheet.has(name) or name not in (role, "")
        if needed:
            columns[role] = sheet.position(name, f"data.{role}_column")
    _warn_of_unread_columns(sheet, config, columns)
    rows = sheet.read(columns)
    require(len(rows), f"{path} has a header and no rows.")
    rows = rows.assign(**{name: whole_numbers(rows[name]) for name in rows if name != "path"})

    if one_hot:
        rows["label"] = _from_one_hot(path, rows, one_hot)
    check_classes(rows["label"].nunique())
    for role in ("path", "label", "domain"):
        if role in rows:
            _refuse(path, f"have a blank {role}", rows["path"][rows[role] == ""])
    if label_map:
        rows = _mapped(path, rows, label_map)
    if "split" in rows:
        named = rows["split"].str.lower().map(SPLITS)
        _refuse(
            path,
            "have a split other than train, validation or test (to ignore the column, set data.split_column='')",
            rows["split"][named.isna()],
        )
        rows["split"] = named
    rows["file"] = _files(path, rows["path"], finder)
    return Manifest.create(_without_repeats(path, rows))


def _warn_of_unread_columns(sheet: Sheet, config: DataConfig, columns: dict[str, int]) -> None:
    unread = [name.strip() for index, name in enumerate(sheet.header) if index not in columns.values()]
    for role, (words, loss) in LIKELY_HEADINGS.items():
        likely = [name for name in unread if re.fullmatch(rf"({words})[ _-]?(id)?", name, re.IGNORECASE)]
        if likely and role not in columns and getattr(config, f"{role}_column"):
            log.warning(
                f"%s has no {role} column, so {loss}. If %s is one, set data.{role}_column to it; if not, to ''.",
                sheet.path,
                listing(map(repr, likely), separator=" or "),
            )


def _refuse(path: Path, fault: str, cells: pd.Series) -> None:
    require(
        cells.empty,
        f"{path}: {len(cells)} row(s) {fault}:" + bullets(f"row {number}: {cell}" for number, cell in cells.items()),
    )


def _parse_map(pairs: tuple[str, ...]) -> dict[str, str]:
    require(all("=" in pair for pair in pairs), "data.label_map takes FROM=TO pairs, as in MEL=melanoma,NV=benign.")
    return {folded(pair.rpartition("=")[0]): pair.rpartition("=")[2].strip() for pair in pairs}


def _one_hot_columns(sheet: Sheet, config: DataConfig, label_map: dict[str, str]) -> list[str]:
    """With no label column: the columns that `data.label_column` lists, or else those that the map names."""
    if sheet.has(config.label_column):
        return []
    if "," in config.label_column:
        return [name.strip() for name in config.label_column.split(",")]
    return [name.strip() for name in sheet.header if folded(name) in label_map]


def _from_one_hot(path: Path, rows: pd.DataFrame, names: list[str]) -> pd.Series:
    cells = pd.DataFrame({name: rows[f"is {name}"].str.lower() for name in names})
    ticked = cells.isin(TICKED)
    wrong = (ticked.sum(axis=1) != 1) | ~(ticked | cells.isin(UNTICKED)).all(axis=1)
    _refuse(
        path,
        f"do not have a 1 in exactly one of {listing(names)} (is a column missing from data.label_map?)",
        rows["path"][wrong],
    )
    return ticked.idxmax(axis=1).astype(str)


def _mapped(path: Path, rows: pd.DataFrame, label_map: dict[str, str]) -> pd.DataFrame:
    """A label that the map leads to needs no entry of its own. One mapped to nothing is left out."""
    known = {folded(name): name for name in label_map.values()} | label_map
    labels = rows["label"].map({name: known.get(folded(name)) for name in rows["label"].unique()})
    unmapped = rows["label"][labels.isna()]
    _refuse(path, f"have a label that data.label_map lacks ({listing(unmapped.unique())})", unmapped)
    return rows.assign(label=labels)[labels != ""]


def _files(path: Path, cells: pd.Series, finder: Finder) -> pd.Series:
    matches = cells.map(finder.matches)
    counts = matches.map(len)
    _refuse(path, f"name no file under {finder.root} (data.image_folder sets that folder)", cells[counts == 0])
    _refuse(path, "could mean several files; add the extension", matches[counts > 1].map(listing))
    return matches.map(lambda found: found[0])


def _without_repeats(path: Path, rows: pd.DataFrame) -> pd.DataFrame:
    repeated = rows[rows["file"].duplicated(keep=False)]
    for role in ("label", "domain", "group", "split"):
        if role in rows:
            differs = repeated[role].map(folded).groupby(repeated["file"]).transform("nunique") > 1
            cells = repeated["path"] + " has " + repeated[role].map(repr).astype(str)
            _refuse(path, f"repeat an image with another {role}", cells[differs])
    if len(repeated):
        log.warning("%s lists %d image(s) more than once. Each counts once.", path, repeated["file"].nunique())
    return rows.drop_duplicates("file")
