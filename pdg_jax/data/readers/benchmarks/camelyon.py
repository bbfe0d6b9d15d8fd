"""Camelyon17-WILDS: tumour in lymph-node patches from five hospitals."""

from pathlib import Path

import pandas as pd

from pdg_jax.config import DataConfig
from pdg_jax.data.manifest import Manifest
from pdg_jax.data.readers.benchmarks.published import differences, subfolder
from pdg_jax.data.readers.sheets import read_columns

PUBLISHED = {"train": 302_436, "in-distribution validation": 33_560, "center_1": 34_904, "center_2": 85_054}


def camelyon17(root: Path, config: DataConfig) -> Manifest:
    """The official splits: centres 0, 3 and 4 train, centre 1 selects, centre 2 tests.

    The in-distribution validation patches play no part in selection, and are scored as `center_N:test`.
    """
    root = subfolder(root, "camelyon17_v1.0") or root
    table = read_columns(
        root / "metadata.csv", ["patient", "node", "x_coord", "y_coord", "tumor", "slide", "center", "split"]
    )
    # A spreadsheet that re-saved the file has dropped the patient's zeros.
    node = "patient_" + table["patient"].str.zfill(3) + "_node_" + table["node"]
    path = "patches/" + node + "/patch_" + node + "_x_" + table["x_coord"] + "_y_" + table["y_coord"] + ".png"
    domain = "center_" + table["center"]
    in_distribution = table["split"].map({"0": "train", "1": "in-distribution validation"})
    part = domain.where(table["center"].isin(["1", "2"]), in_distribution)
    rows = pd.DataFrame(
        {
            "file": f"{root}/" + path,
            "path": path,
            "label": table["tumor"].map({"0": "normal", "1": "tumour"}),
            "domain": domain,
            "group": "slide " + table["slide"],
            "split": part.map({"train": "train", "center_1": "validation"}).fillna("test"),
        }
    )
    return Manifest.create(rows, ("normal", "tumour"), differences("Camelyon17-WILDS", part, PUBLISHED))
