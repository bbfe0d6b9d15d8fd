"""Diabetic retinopathy, graded 0 to 4, from four sources."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd

from pdg_jax.config import DataConfig
from pdg_jax.data.findings import Outcome
from pdg_jax.data.manifest import Manifest, ReaderLog
from pdg_jax.data.readers.benchmarks.published import Files, differences, plain, stem, subfolder
from pdg_jax.data.readers.folders import Contents, tree_rows
from pdg_jax.data.readers.sheets import open_sheet, read_columns, whole_numbers
from pdg_jax.data.readers.walking import has_image_extension, image_files
from pdg_jax.errors import UserError, listing, require

GRADES = ("0", "1", "2", "3", "4")
PUBLISHED = {"EyePACS": 35_126, "Messidor-1": 1200, "Messidor-2": 1744, "APTOS": 3662}
FOLDERS = {
    "EyePACS": "diabetic-retinopathy-detection",
    "Messidor-1": "Messidor",
    "APTOS": "aptos2019-blindness-detection",
}
# The errata that ADCIS publishes for Messidor-1, and has not applied to its archives. An image is known by the date
# and the number that begin its name, as in 20051020_63045_0100_PP.tif.
CORRECTED_GRADES = {"20051020_63045": "0", "20051020_64007": "3", "20051020_63936": "1", "20060523_48477": "3"}
# Base33 has these images twice: the name that is left out, and the name that is kept.
DUPLICATES = {
    "20051202_54744": "20051202_55582",
    "20051202_40508": "20051202_41076",
    "20051202_41238": "20051202_48287",
    "20051202_41260": "20051202_48586",
    "20051202_54530": "20051202_55457",
    "20051205_33025": "20051202_55626",
    "20051202_55607": "20051202_54783",
    "20051202_41034": "20051202_48575",
    "20051205_35099": "20051205_32966",
    "20051202_54555": "20051202_55484",
    "20051205_35110": "20051205_32981",
    "20051202_54611": "20051202_55562",
    "20051202_55498": "20051202_54547",
}
ID_LENGTH = len("20051020_63045")


def retinopathy(root: Path, config: DataConfig) -> Manifest:
    """A folder for each source, holding its owner's files or the authors' `grade/image` tree."""
    root = subfolder(root, "DG_DR_Classification") or root
    folders = {name: subfolder(root, name, FOLDERS.get(name, name)) for name in PUBLISHED}
    log = ReaderLog()
    parts = [_source(name, folder, log).assign(domain=name) for name, folder in folders.items() if folder]
    require(parts, f"{root} has none of the folders {listing(PUBLISHED)}.")
    others = [each for each in sorted(root.iterdir()) if each.is_dir() and each not in folders.values()]
    message = f"folder(s) of images in {root} are none of {listing(PUBLISHED)}, and are left out."
    advice = "To train on other sets too, list them all in data.sources."
    affected = [each.name for each in others if not each.name.startswith((".", "__")) and any(image_files(each))]
    log.count("folders_ignored", affected, message, advice, Outcome.FIXED)
    rows = pd.concat(parts, ignore_index=True)
    if wrong := set(rows["label"]) - set(GRADES):
        raise UserError(f"Grades run from 0 to 4, not {listing(wrong)}.")
    notes = differences("retinopathy benchmark", rows["domain"], PUBLISHED)
    rows["stem"] = rows["file"].map(stem)
    if config.errata:
        rows, applied = _with_errata(rows)
        notes += applied
    stems = rows["stem"]
    # EyePACS names its files PATIENT_left and PATIENT_right.
    rows = rows.assign(group=("EyePACS " + stems.str.split("_").str[0]).where(rows["domain"] == "EyePACS", ""))

    # Messidor-2 contains most of Messidor-1. A shared image stays with the target, else with Messidor-2.
    targets = [plain(name) for name in config.target.split(",")]
    keeper, other = ("Messidor-1", "Messidor-2") if "messidor1" in targets else ("Messidor-2", "Messidor-1")
    shared = (rows["domain"] == other) & stems.isin(stems[rows["domain"] == keeper]) & (plain(other) not in targets)
    if shared.any():
        notes.append(f"{shared.sum():,} images that {keeper} has too are left out of {other}.")
    return Manifest.create(rows[~shared], GRADES, notes, log)


def _source(name: str, folder: Path, log: ReaderLog) -> pd.DataFrame:
    if any((folder / grade).is_dir() for grade in GRADES):
        own = ReaderLog()
        rows = tree_rows(Contents.of(folder), DataConfig(benchmark="retinopathy", levels="class"), own)
        log.extend(own, f"{name}: ")
        return rows
    files = Files(folder)
    table = READERS[name](files).set_axis(["image", "grade"], axis=1)
    return pd.DataFrame({"file": files.locate(table["image"]), "label": whole_numbers(table["grade"])})


def _messidor_1(files: Files) -> pd.DataFrame:
    """One Excel sheet for each of twelve bases. Its four grades are used as 0 to 3, as in the paper."""
    sheets = [table for table in files.tables if table.suffix.lower() != ".txt" and "base" in table.name.lower()]
    require(sheets, f"There are no Annotation_Base*.xls sheets under {files.root}.")
    return pd.concat([read_columns(sheet, ["Image name", "Retinopathy grade"]) for sheet in sheets], ignore_index=True)


def _messidor_2(files: Files) -> pd.DataFrame:
    """A common mirror renames the first two columns. Ungradable images have no grade."""
    path = files.table("messidor_data.csv")
    renamed = open_sheet(path, DataConfig(path_column="adjudicated_gradable"), has_image_extension).has("id_code")
    columns = ["id_code", "diagnosis"] if renamed else ["image_id", "adjudicated_dr_grade"]
    table = read_columns(path, [*columns, "adjudicated_gradable"])
    return table[whole_numbers(table["adjudicated_gradable"]) == "1"][columns]


READERS: dict[str, Callable[[Files], pd.DataFrame]] = {
    "EyePACS": lambda files: read_columns(files.table("trainLabels.csv"), ["image", "level"]),
    "Messidor-1": _messidor_1,
    "Messidor-2": _messidor_2,
    "APTOS": lambda files: read_columns(files.table("train.csv"), ["id_code", "diagnosis"]),
}


def _with_errata(rows: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """The rows with the errata applied, and a note if that changed any. `stem` is each file's name without its type.

    Both names of a duplicate get one `stem`, so that the image is recognised in Messidor-2 under either.
    """
    ids, own = rows["stem"].str[:ID_LENGTH], rows["domain"] == "Messidor-1"
    grades = ids.map(CORRECTED_GRADES).where(own).fillna(rows["label"])
    kept_ids = ids.map(DUPLICATES)
    repeated = own & kept_ids.isin(ids[own])
    regraded = grades != rows["label"]
    changes = f"{regraded.sum()} grade(s) are corrected, and {repeated.sum()} duplicate(s) left out"
    note = f"Messidor-1's errata are applied: {changes}. data.errata=False keeps the files as they are."
    rows = rows.assign(label=grades, stem=kept_ids.fillna(ids) + rows["stem"].str[ID_LENGTH:])
    return rows[~repeated], [note] if regraded.any() or repeated.any() else []
