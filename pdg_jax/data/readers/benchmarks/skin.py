"""Skin lesions: HAM10000; and ISIC 2019 with artifacts as domains, four outside test sets, and the trap sets."""

import re
from pathlib import Path

import pandas as pd

from pdg_jax.config import DataConfig
from pdg_jax.data.manifest import OTHER_COLUMN, Manifest
from pdg_jax.data.readers.benchmarks.published import Files, differences, stem
from pdg_jax.data.readers.sheets import open_sheet, read_columns
from pdg_jax.data.readers.walking import has_image_extension
from pdg_jax.errors import UserError, bullets, require

CLASSES = ("benign", "melanoma")
# An image's domain is the most probable of these artifacts, if its probability is above the threshold.
ARTIFACTS, THRESHOLD = ["dark_corner", "hair", "gel_bubble", "ruler"], 0.65
# The columns that `data.confounders` may name, and those of HAM10000 by which scores may be given.
ALL_ARTIFACTS = [*ARTIFACTS, "gel_border", "ink", "patches"]
HAM_COLUMNS = ["age", "sex", "localization", "dx_type"]
TRAINING = {"clean": 2796, "dark_corner": 2351, "gel_bubble": 1640, "hair": 4884, "ruler": 672}
OTHERS = {"validation": 2057, "isic": 6199, "derm7pt_dermoscopic": 872, "derm7pt_clinical": 839, "ph2": 200, "pad": 531}
ISIC_IMAGES = 20_599
LESIONS = "ISIC_2019_Training_Metadata.csv"
# The papers' clinical list has this photograph. Derm7pt's release does not, and repeats the case's dermoscopic image.
UNRELEASED = "nbl051"
HAM_SOURCES = {"rosendahl": 2259, "vidir_modern": 3363, "vidir_molemax": 3954, "vienna_dias": 439}


def ham10000(root: Path, config: DataConfig) -> Manifest:
    """The seven diagnoses, with the four sources as domains."""
    files = Files(root)
    tables = [table for name in ("ham10000_metadata", "metadata") for table in files.tables if stem(table.name) == name]
    where = "Get it from the publisher's Dataverse record, which docs/benchmarks.md names."
    require(tables, f"There is no HAM10000_metadata under {root}. {where}")
    sheet = open_sheet(tables[0], DataConfig(path_column="image_id"), has_image_extension)
    require(sheet.has("dataset"), f"{tables[0]} is a copy without the column 'dataset', the images' sources. {where}")
    others = {name: OTHER_COLUMN + name for name in HAM_COLUMNS if sheet.has(name)}
    table = read_columns(tables[0], ["image_id", "dx", "dataset", "lesion_id", *others])
    rows = table.rename(columns={"dx": "label", "dataset": "domain", "lesion_id": "group"} | others)
    notes = differences("HAM10000", rows["domain"], HAM_SOURCES)
    return Manifest.create(rows.assign(file=files.locate(rows["image_id"])), notes=notes)


def melanoma(root: Path, config: DataConfig) -> Manifest:
    """The papers' split, and whichever outside test sets are there."""
    files = Files(root)
    outside = {
        "derm7pt_dermoscopic": _derm7pt(files, "derm", "atlas-dermato-all.csv"),
        "derm7pt_clinical": _derm7pt(files, "clinic", "atlas-clinical-all.csv"),
        "ph2": _ph2(files),
        "pad": _pad(files),
    }
    tests = [rows.assign(domain=name, split="test") for name, rows in outside.items() if rows is not None]
    rows = pd.concat([_isic(files, "0_1"), *tests], ignore_index=True).fillna({"group": ""})
    parts = rows["domain"].where(rows["split"] != "validation", "validation")
    notes = differences("melanoma benchmark", parts, TRAINING | OTHERS)
    unreleased = (rows["domain"] == "derm7pt_clinical") & (rows["image"].map(stem) == UNRELEASED)
    if config.errata and unreleased.any() and UNRELEASED not in files.images:
        notes.append(f"{UNRELEASED} is left out of derm7pt_clinical, since Derm7pt's release lacks that photograph.")
        rows = rows[~unreleased]
    return _manifest(files, rows, config, notes)


def trap_sets(root: Path, config: DataConfig) -> Manifest:
    """The split in which artifacts mislead to the degree `data.trap_bias`."""
    files = Files(root)
    rows = _isic(files, f"{config.trap_bias:g}_{config.trap_repeat}")
    return _manifest(files, rows, config, differences("trap set", pd.Series("ISIC", rows.index), {"ISIC": ISIC_IMAGES}))


def _manifest(files: Files, rows: pd.DataFrame, config: DataConfig, notes: list[str]) -> Manifest:
    if config.split != "auto":
        if not files.named(LESIONS):
            raise UserError(f"A split by lesion needs {LESIONS}, from the ISIC 2019 challenge, under {files.root}.")
        test = rows["split"] == "test"
        leaked = test & (rows["group"] != "") & rows["group"].isin(rows["group"][~test])
        notes = [*notes, f"{leaked.sum():,} ISIC test images that share a lesion with the sources are left out."]
        rows = rows[~leaked]
    # Some ids have a suffix in ISIC's own release.
    file = files.locate(rows["image"], "_downsampled")
    label = rows["melanoma"].map({False: "benign", True: "melanoma"})
    rows = rows.assign(file=file, label=label)
    # The trap sets list the same images, which in one order share their cache.
    in_any_order = config.benchmark == "trap_sets" and config.draw_by_content and config.split != "domainbed"
    return Manifest.create(rows.sort_values("file") if in_any_order else rows, CLASSES, notes)


def _isic(files: Files, variant: str) -> pd.DataFrame:
    parts = []
    for name, split in (("train", "train"), ("val", "validation"), ("test", "test")):
        file = files.table(f"{name}_bias_{variant}.csv")
        sheet = open_sheet(file, DataConfig(path_column="image"), has_image_extension)
        artifacts = [name for name in ALL_ARTIFACTS if name in ARTIFACTS or sheet.has(name)]
        table = read_columns(file, ["image", "label", *artifacts])
        chances = table[ARTIFACTS].apply(pd.to_numeric, errors="coerce")
        wrong = table["image"][chances.isna().any(axis=1)]
        require(wrong.empty, f"{file} lacks a number for an artifact in these rows. Download it again:{bullets(wrong)}")
        domain = chances.idxmax(axis=1).where(chances.max(axis=1) > THRESHOLD, "clean")
        rows = _labelled(table).join(table[artifacts].add_prefix(OTHER_COLUMN))
        parts.append(rows.assign(domain="isic" if split == "test" else domain, split=split))
    rows = pd.concat(parts, ignore_index=True)
    if not files.named(LESIONS):
        return rows.assign(group="")
    lesions = read_columns(files.table(LESIONS), ["image", "lesion_id"])
    by_image = dict(zip(lesions["image"].str.removesuffix("_downsampled"), lesions["lesion_id"], strict=True))
    return rows.assign(group=rows["image"].str.removesuffix("_downsampled").map(by_image).fillna(""))


def _labelled(table: pd.DataFrame) -> pd.DataFrame:
    """From the papers' files, whose `label` is right and whose `label_string` is not."""
    return pd.DataFrame({"image": table["image"], "melanoma": table["label"] == "1"})


def _derm7pt(files: Files, column: str, listed: str) -> pd.DataFrame | None:
    """The papers' list if it is there. Otherwise melanoma against nevi and seborrheic keratosis, from the owner's."""
    if files.named(listed):
        return _labelled(read_columns(files.table(listed), ["image", "label"]))
    if not files.named("meta.csv"):
        return None
    table = read_columns(files.table("meta.csv"), [column, "diagnosis"])
    table = table[table["diagnosis"].str.contains("^melanoma|nevus|seborrheic keratosis")]
    rows = pd.DataFrame({"image": table[column], "melanoma": table["diagnosis"].str.startswith("melanoma")})
    return rows[~rows["image"].map(stem).duplicated()]


def _ph2(files: Files) -> pd.DataFrame | None:
    if files.named("ph2.csv"):
        return _labelled(read_columns(files.table("ph2.csv"), ["image", "label"]))
    if not files.named("PH2_dataset.txt"):
        return None
    file = files.table("PH2_dataset.txt")
    text = file.read_text(encoding="latin-1")
    found = re.findall(r"\|\|\s*(IMD\d+)\s*\|\|[^|]*\|\|\s*(\d)\s*\|\|", text)
    as_published = re.search(r"Name\s*\|\|\s*Histological Diagnosis\s*\|\|\s*Clinical Diagnosis", text, re.IGNORECASE)
    require(
        as_published and len(found) == len(re.findall(r"IMD\d+", text)),
        f"{file} is not laid out as it was published, so its diagnoses cannot be read. Unpack it again.",
    )
    return pd.DataFrame([(name, diagnosis == "2") for name, diagnosis in found], columns=["image", "melanoma"])


def _pad(files: Files) -> pd.DataFrame | None:
    """Melanoma against nevi and seborrheic keratosis."""
    owners = [table for table in files.named("metadata.csv") if b"diagnostic" in table.read_bytes()[:1000].lower()]
    tables = owners + files.named("padufes-test-wocarc.csv")
    if not tables:
        return None
    table = read_columns(tables[0], ["img_id", "diagnostic", "patient_id"])
    table = table[table["diagnostic"].isin(["MEL", "NEV", "SEK"])]
    rows = pd.DataFrame({"image": table["img_id"], "group": table["patient_id"]})
    return rows.assign(melanoma=table["diagnostic"] == "MEL")
