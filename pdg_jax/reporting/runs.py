"""A run folder, as a report reads it."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pdg_jax.evaluation.metrics import MOST_RESAMPLED_SCORES, Scores, selection_score
from pdg_jax.files.spreadsheets import read_csv
from pdg_jax.files.storage import read_json
from pdg_jax.runs import run_folder


class Answered(NamedTuple):
    """The rows of `predictions.csv` or `validation.csv` for one set of images."""

    positions: np.ndarray
    # What is resampled together: a group's name, or else the image's own.
    units: np.ndarray
    scores: Scores


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def finished(self) -> bool:
        return (self.folder / run_folder.RESULTS).exists()

    @functools.cached_property
    def record(self) -> dict[str, Any]:
        return run_folder.read_record(self.folder)

    @functools.cached_property
    def results(self) -> dict[str, Any]:
        return read_json(self.folder / run_folder.RESULTS)

    @functools.cached_property
    def lines(self) -> list[dict[str, Any]]:
        return run_folder.read_metrics(self.folder)

    @property
    def cost(self) -> dict[str, Any]:
        return read_json(self.folder / run_folder.COST)

    @property
    def metric(self) -> str:
        return self.record["train"]["metric"]

    @property
    def keeps_last(self) -> bool:
        return not run_folder.validation_chose(self.record, self.results)

    @property
    def classes(self) -> list[str]:
        return self.record["predictor"]["classes"]

    def logged(self, key: str) -> pd.Series:
        """By step. What was undefined is NaN."""
        return pd.Series({line["step"]: line[key] for line in self.lines if key in line}, dtype=float)

    @property
    def validation_score(self) -> float:
        """What selection maximises, for the selected model."""
        pooled = (self.results["validation"] or {}).get(self.metric)
        each = [block[self.metric] for block in self.results["validation_domains"].values()]
        score = selection_score(each, pooled, self.record["train"]["pool_validation"])
        return math.nan if score is None else score

    @property
    def stride(self) -> int:
        """Of very many answers, `answered` keeps every n-th."""
        blocks = self.results["targets"].values() or [self.results["validation"] or {"n": 0}]
        return max(math.ceil(sum(block["n"] for block in blocks) * len(self.classes) / MOST_RESAMPLED_SCORES), 1)

    @functools.cached_property
    def answered(self) -> dict[str, Answered]:
        """By target or, if the run has none, for source validation."""
        targeted, stride = bool(self.results["targets"]), self.stride
        table = read_csv(self.folder / (run_folder.PREDICTIONS if targeted else run_folder.VALIDATION), stride)
        labels = pd.Index(self.classes).get_indexer(table["label"])
        probabilities = table[[f"p_{name}" for name in self.classes]].to_numpy(float)
        units = "image " + table["path"]
        if (self.folder / run_folder.IMAGE_GROUPS).exists():
            groups = read_csv(self.folder / run_folder.IMAGE_GROUPS, stride)["group"]
            units = units.where(groups == "", "group " + groups)
        sets = table.groupby(table["domain"] if targeted else np.full(len(table), "source validation")).indices
        return {
            str(name): Answered(rows * stride, units.to_numpy()[rows], Scores(labels[rows], probabilities[rows]))
            for name, rows in sets.items()
        }
