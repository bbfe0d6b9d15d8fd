"""Camelyon17-WILDS: tumour in lymph-node patches from five hospitals."""

from pathlib import Path

import pandas as pd

from pdg_jax.config import DataConfig
from pdg_jax.data.manifest import Manifest, ReaderLog
from pdg_jax.data.readers.benchmarks.published import differences, subfolder
from pdg_jax.data.readers.sheets import read_columns
from pdg_jax.data.readers.source import TableSource
from pdg_jax.data.readers.tables import table_rows
from pdg_jax.errors import listing, require

PUBLISHED = {"train": 302_436, "in-distribution validation": 33_560, "center_1": 34_904, "center_2": 85_054}
# A copy on the Hugging Face hub names the centres and the labels.
HUB_CENTRES = ("train-center1", "validation-center", "test-center", "train-center2", "train-center3")
CENTRES = {name: str(number) for number, name in enumerate(HUB_CENTRES)}
LABELS = {"0": "normal", "1": "tumour", "non-tumor": "normal", "tumor": "tumour"}


def camelyon17(root: Path, config: DataConfig) -> Manifest:
    """The official splits: centres 0, 3 and 4 for training, 1 for validation, and 2 for the test.

    The in-distribution validation patches play no part in selection, and are scored as `center_N:test`.
    """
    root = subfolder(root, "camelyon17_v1.0") or root
    columns = ["patient", "node", "x_coord", "y_coord", "tumor", "slide", "center", "split"]
    table = read_columns(root / "metadata.csv", columns)
    # A spreadsheet that re-saved the file has dropped the patient's zeros.
    node = "patient_" + table["patient"].str.zfill(3) + "_node_" + table["node"]
    path = "patches/" + node + "/patch_" + node + "_x_" + table["x_coord"] + "_y_" + table["y_coord"] + ".png"
    rows = table.rename(columns={"tumor": "label", "center": "domain", "slide": "group"})
    split = table["split"].map({"0": "train", "1": "validation"})
    return _official(rows.assign(file=f"{root}/" + path, path=path, split=split), ReaderLog())


def camelyon17_parquet(source: TableSource) -> Manifest:
    """The same splits, from a copy with the columns `image`, `label`, `center` and `slide`."""
    log, source = ReaderLog(), source.with_keys(domain_column="center", group_column="slide")
    rows = table_rows(*source.open(), source.config, log)
    rows = rows.assign(domain=rows["domain"].replace(CENTRES), split=rows.get("split", "train"))
    foreign = sorted({*rows["domain"].unique()} - {*CENTRES.values()} | {*rows["label"].unique()} - {*LABELS})
    fix = "To read it as any other table, set data.benchmark=''."
    require(not foreign, f"{source.path} has centres or labels that Camelyon17 does not: {listing(foreign)}. {fix}")
    return _official(rows, log)


def _official(rows: pd.DataFrame, log: ReaderLog) -> Manifest:
    """From rows whose domain is the centre's number, and whose group is the slide's."""
    domain = "center_" + rows["domain"]
    in_distribution = rows["split"].map({"train": "train", "validation": "in-distribution validation"})
    part = domain.where(rows["domain"].isin(["1", "2"]), in_distribution).fillna("test")
    split = part.map({"train": "train", "center_1": "validation"}).fillna("test")
    rows = rows.assign(label=rows["label"].map(LABELS), domain=domain, group="slide " + rows["group"], split=split)
    log.say("The domain is the centre, and the group the slide. Centre 1 is validation, and centre 2 the test.")
    return Manifest.create(rows, ("normal", "tumour"), differences("Camelyon17-WILDS", part, PUBLISHED), log)
