"""A run folder, as a report reads it."""

import functools
import math
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pdg_jax.errors import require
from pdg_jax.scoring.calibration import Calibration
from pdg_jax.scoring.metrics import MOST_RESAMPLED_SCORES, Scores, selection_score
from pdg_jax.store import run_folder
from pdg_jax.store.run import Run

SOURCE_VALIDATION = "source validation"


class Answered(NamedTuple):
    """The rows of `predictions.csv` or `validation.csv` for one set of images."""

    # Each image's `domain` and `path`.
    images: pd.DataFrame
    # What is resampled together: a group's name, or else the image's own.
    units: np.ndarray
    scores: Scores


class ReportedRun(Run):
    """With the run's log and its predictions."""

    @functools.cached_property
    def lines(self) -> list[dict[str, Any]]:
        return run_folder.read_metrics(self.folder)

    @property
    def metric(self) -> str:
        return self.settings.train.metric

    @property
    def keeps_last(self) -> bool:
        return not self.validation_chose(self.results)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.predictor.classes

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
    def stride(self) -> int:
        """Of very many answers, `answered` keeps every n-th."""
        blocks = self.results.targets.values() or [self.results.validation or {"n": 0}]
        return max(math.ceil(sum(block["n"] for block in blocks) * len(self.classes) / MOST_RESAMPLED_SCORES), 1)

    @functools.cached_property
    def answered(self) -> dict[str, Answered]:
        """By target or, if the run has none, for source validation. The rows may have been sorted since."""
        targeted = bool(self.results.targets)
        file = self.folder / (run_folder.PREDICTIONS if targeted else run_folder.VALIDATION)
        columns = [f"p_{name}" for name in self.classes]
        table = run_folder.read_table(file, ["path", "domain", "label", *columns], self.stride)
        table = table.sort_values(["domain", "path"], ignore_index=True)
        labels = pd.Index(self.classes).get_indexer(table["label"])
        probabilities = table[columns].apply(pd.to_numeric, errors="coerce").to_numpy(float)
        edited = f"{file} was cut or edited, and no longer gives the scores in {run_folder.RESULTS}. "
        edited += run_folder.FINISH_AGAIN
        require((labels >= 0).all() and ((probabilities >= 0) & (probabilities <= 1)).all(), edited)
        by_expected = self.results.calibration.grade_rule == "expected"
        predictions = Calibration(by_expected_grade=by_expected).predictions(probabilities)
        units = self._units(table) if targeted else ("image " + table["path"]).to_numpy()
        sets = table.groupby(table["domain"] if targeted else np.full(len(table), SOURCE_VALIDATION)).indices
        answered = {
            str(name): Answered(
                table[["domain", "path"]].iloc[rows],
                units[rows],
                Scores(labels[rows], probabilities[rows], predictions=predictions[rows]),
            )
            for name, rows in sets.items()
        }
        blocks: Mapping[str, Any] = self.results.targets or {SOURCE_VALIDATION: self.results.validation}
        reported = {
            name: (block["n"], round(block["n"] * block["accuracy"])) for name, block in blocks.items() if block
        }
        found = {name: (len(each.units), each.scores.right.sum()) for name, each in answered.items()}
        require(found == reported if self.stride == 1 else set(found) <= set(reported), edited)
        return answered

    def _units(self, table: pd.DataFrame) -> np.ndarray:
        units, file = "image " + table["path"], self.folder / run_folder.IMAGE_GROUPS
        if not (self.results.targets_by_group or file.exists()):
            return units.to_numpy()
        listed = run_folder.read_table(file, ["path", "group"])
        keys = [name for name in ("domain", "path") if name in listed]
        groups = table[keys].merge(listed.drop_duplicates(keys), "left", keys)["group"]
        require(groups.notna().all(), f"{file} lacks some of the scored images. {run_folder.FINISH_AGAIN}")
        return units.where(groups == "", "group " + groups).to_numpy()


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
