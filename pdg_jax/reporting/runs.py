"""A run's log and predictions, as a report reads them."""

import functools
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from pdg_jax.errors import UserError, require
from pdg_jax.scoring.calibration import Calibration
from pdg_jax.scoring.columns import from_columns, probability_columns
from pdg_jax.scoring.metrics import MOST_RESAMPLED_SCORES, selection_score
from pdg_jax.scoring.table import PredictionTable
from pdg_jax.store import run_folder
from pdg_jax.store.records import Block
from pdg_jax.store.run import Run

SOURCE_VALIDATION = "source validation"


class ReportedRun(Run):
    @functools.cached_property
    def lines(self) -> list[dict[str, Any]]:
        return run_folder.read_metrics(self.folder)

    @property
    def metric(self) -> str:
        return self.settings.train.metric

    def logged(self, key: str) -> pd.Series:
        """By step. What was undefined is NaN."""
        return pd.Series({line["step"]: line[key] for line in self.lines if key in line}, dtype=float)

    @property
    def validation_score(self) -> float:
        """What selection maximises, for the selected model."""
        pooled = (self.results.validation or {}).get(self.metric)
        each = [block[self.metric] for block in self.results.validation_domains.values()]
        score = selection_score(each, pooled, self.settings.train.pool_validation)
        return math.nan if score is None else score

    @property
    def blocks(self) -> Mapping[str, Block]:
        """The scores on each target or, if the run has none, on source validation."""
        return self.results.targets or ({SOURCE_VALIDATION: self.results.validation} if self.results.validation else {})

    @property
    def stride(self) -> int:
        """Of very many rows, `predictions` keeps every n-th."""
        cells = sum(block["n"] for block in self.blocks.values()) * len(self.predictor.space)
        return max(math.ceil(cells / MOST_RESAMPLED_SCORES), 1)

    @functools.cached_property
    def predictions(self) -> dict[str, PredictionTable]:
        """A table for each of `blocks`. They are sorted, because a user may have reordered the file's rows."""
        space, has_targets = self.predictor.space, bool(self.results.targets)
        file = self.folder / (run_folder.PREDICTIONS if has_targets else run_folder.VALIDATION)
        edited = f"{file} was truncated or edited, and disagrees with {run_folder.RESULTS}. {run_folder.FINISH_AGAIN}"
        rows = run_folder.read_table(file, ["path", "domain", "label", *probability_columns(space)], self.stride)
        rows = rows.sort_values(["domain", "path"], ignore_index=True)
        rows["set"] = rows["domain"] if has_targets else SOURCE_VALIDATION
        calibration = Calibration(by_expected_grade=self.results.calibration.grade_rule == "expected")
        try:
            tables = from_columns(rows, space, calibration, groups=self._groups(rows)).by("set")
        except ValueError as error:
            raise UserError(edited) from error
        reported = {name: (block["n"], round(block["n"] * block["accuracy"])) for name, block in self.blocks.items()}
        found = {name: (len(each), (each.predictions == each.labels).sum()) for name, each in tables.items()}
        agrees = found == reported if self.stride == 1 else set(found) <= set(reported)
        require(agrees and (rows["label"] != "").all(), edited)
        return tables

    def _groups(self, rows: pd.DataFrame) -> np.ndarray:
        """What is resampled together: a target image's group, or else the image alone."""
        alone, file = "image " + rows["path"], self.folder / run_folder.IMAGE_GROUPS
        if not self.results.targets or not (self.results.targets_by_group or file.exists()):
            return alone.to_numpy()
        listed = run_folder.read_table(file, ["path", "group"])
        keys = [name for name in ("domain", "path") if name in listed]
        groups = rows[keys].merge(listed.drop_duplicates(keys), "left", keys)["group"]
        require(groups.notna().all(), f"{file} lacks some of the scored images. {run_folder.FINISH_AGAIN}")
        return alone.where(groups == "", "group " + groups).to_numpy()


def positions(wanted: pd.DataFrame, among: pd.DataFrame) -> np.ndarray:
    """Where each image is `among` the others, or -1, by `domain` and `path`: a user may have sorted a run's tables.

    If the data have moved since, the folder that all of a domain's paths share is ignored.
    """

    def lookup(paths: Callable[[pd.DataFrame], pd.Series]) -> np.ndarray:
        row_of = {key: at for at, key in enumerate(zip(among["domain"], paths(among), strict=True))}
        return np.array([row_of.get(key, -1) for key in zip(wanted["domain"], paths(wanted), strict=True)])

    found = lookup(lambda rows: rows["path"])
    if (found >= 0).all():
        return found
    return lookup(lambda rows: rows.groupby("domain")["path"].transform(below_shared_folder))


def below_shared_folder(paths: pd.Series) -> pd.Series:
    shared = os.path.commonprefix(paths.tolist())  # noqa: RUF071 - cut back to a folder below
    return paths.str[shared.rfind("/") + 1 :]
