"""Training for a table of scores: each run is a whole command, timed, and is not repeated."""

import argparse
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pdg_jax.files.arguments import model_folder
from pdg_jax.store.run import Run

Row = dict[str, Any]
# `custom`, on DomainBed's split of PACS.
PACS = {"data.benchmark": "pacs", "data.split": "domainbed", "data.target_part": "in"}
SMALL_RUN = {"model.pretrained": "facebook/dinov2-small", "model.image_size": 112, "model.test_flips": "none"}
SMALL_RUN |= {"train.batch_size": 6, "runtime.precision": "bfloat16"}


def timed(command: list[str], folder: Path, cache: Path) -> float:
    """The command's minutes, which are kept in `folder`. They are NaN for one that was stopped and resumed."""
    file = folder.with_name(f"{folder.name}.minutes")
    if not file.exists():
        unbroken, began = not (folder / "config.json").exists(), time.monotonic()
        subprocess.run(command, env=os.environ | {"PDG_JAX_CACHE": str(cache)}, stdout=sys.stderr, check=True)
        file.write_text(str((time.monotonic() - began) / 60 if unbroken else np.nan))
    return float(file.read_text())


@dataclass(frozen=True)
class Trained:
    run: Run
    minutes: float

    @property
    def predictions(self) -> pd.DataFrame:
        return pd.read_csv(self.run.folder / "predictions.csv", keep_default_na=False)

    @property
    def model(self) -> str:
        settings, method = self.run.settings, self.run.results.method
        length = "" if method == "probe" else f", {settings.train.steps} steps of {settings.train.batch_size}"
        return f"{method}, {settings.model.pretrained}, {settings.model.image_size} pixels{length}"

    def scores(self) -> Row:
        row = {}
        for name, block in self.run.results.targets.items():
            row[f"{name}, balanced accuracy"] = 50 * (block["sensitivity"] + block["specificity"])
            row[f"{name}, ROC-AUC"] = 100 * block["positive_auc" if "positive_auc" in block else "auc"]
        return row


def train(flags: argparse.Namespace, name: str, config: str, keys: dict[str, Any], *more: str) -> Trained:
    """From the files, with an empty cache unless one is shared. `more` names another command than `train`."""
    folder, keys = flags.out / name, {"data.path": flags.data, "train.minutes": flags.minutes} | keys
    command = [sys.executable, "-m", "pdg_jax.main", *more, "--config", config, "--workdir", str(folder)]
    command += [f"--config.{key}={value}" for key, value in keys.items()]
    minutes = timed(command, folder, flags.out / ("cache" if flags.share_cache else f"{name}.cache"))
    return Trained(Run(Path(model_folder(folder))), minutes)


def with_mean(rows: list[Row]) -> list[Row]:
    first, means = next(iter(rows[0])), pd.DataFrame(rows).select_dtypes(float).mean()
    return [*rows, {key: means.get(key, "") for key in rows[0]} | {first: "Mean"}]
