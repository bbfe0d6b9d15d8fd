"""A run's log and predictions, as a report reads them."""

import functools
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pdg_jax.config import DataConfig
from pdg_jax.data.dataset import Dataset
from pdg_jax.data.splits import joined
from pdg_jax.errors import UserError, require
from pdg_jax.scoring.columns import from_columns, probability_columns
from pdg_jax.scoring.metrics import MOST_RESAMPLED_SCORES, selection_score
from pdg_jax.scoring.table import PredictionTable, group_numbers
from pdg_jax.store import run_folder
from pdg_jax.store.records import Block
from pdg_jax.store.run import Run

SOURCE_VALIDATION = "source validation"


class ReportedRun(Run):
    @functools.cached_property
    def lines(self) -> list[dict[str, Any]]:
        return run_folder.read_metrics(self.folder)

    def logged(self, key: str) -> pd.Series:
        """By step. What was undefined is NaN."""
        return pd.Series({line["step"]: line[key] for line in self.lines if key in line}, dtype=float)

    @property
    def validation_score(self) -> float:
        """What selection maximises, for the selected model."""
        if self.results.validation_with_offsets is not None:
            return self.results.validation_with_offsets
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
        if not self.results.targets:
            return (
                {SOURCE_VALIDATION: self._read(run_folder.VALIDATION, self.stride)} if self.results.validation else {}
            )
        return self._read(run_folder.PREDICTIONS, self.stride).by("domain")

    def with_subgroups(self, columns: str) -> DataConfig:
        """The run's own data, of which these columns are read too."""
        return replace(self.settings.data, subgroups=columns)

    def scored(self, dataset: Dataset, validation: bool = False) -> PredictionTable:
        """All the stored predictions for the targets, or else for validation, with the data's own rows and groups.

        The column `row` has each one's row number in the data.
        """
        validation = validation or not self.results.targets
        parts = dataset.parts.validation if validation else dataset.parts.targets
        table = self._read(run_folder.VALIDATION if validation else run_folder.PREDICTIONS)
        members, domains = joined(parts), [name for name, rows in parts.items() for _ in rows]
        rows = dataset.manifest.rows.iloc[members].assign(domain=domains, row=members)
        found = positions(table.rows, rows)
        require(
            (found >= 0).all() and (dataset.labels[members[found]] == table.labels).all(),
            f"The run's predictions have paths or labels that its data do not. {run_folder.FINISH_AGAIN}",
        )
        rows = rows.iloc[found].reset_index(drop=True)
        return replace(table, rows=rows, groups=group_numbers(rows))

    def _read(self, name: str, stride: int = 1) -> PredictionTable:
        space, file, of_targets = self.predictor.space, self.folder / name, name == run_folder.PREDICTIONS
        edited = f"{file} was truncated or edited, and disagrees with {run_folder.RESULTS}. {run_folder.FINISH_AGAIN}"
        rows = run_folder.read_table(file, ["path", "domain", "label", *probability_columns(space)], stride)
        rows = rows.sort_values(["domain", "path"], ignore_index=True)
        groups = self._groups(rows) if of_targets else ("image " + rows["path"]).to_numpy()
        try:
            table = from_columns(rows, space, self.results.calibration.restored(space), groups=groups)
        except ValueError as error:
            raise UserError(edited) from error
        blocks = self.results.targets if of_targets else self.results.validation_domains
        require(table.known.all() and set(table.rows["domain"]) <= set(blocks), edited)
        if stride == 1:
            found = {name: (len(each), _accuracy(each)) for name, each in table.by("domain").items()}
            reported = [(found.get(name, (0, 0)), (block["n"], block["accuracy"])) for name, block in blocks.items()]
            require(all(np.allclose(*pair, rtol=0, atol=1e-9) for pair in reported), edited)
        return table

    def _groups(self, rows: pd.DataFrame) -> np.ndarray:
        """What is resampled together: a target image's group, or else the image alone."""
        alone, file = "image " + rows["path"], self.folder / run_folder.IMAGE_GROUPS
        if not (self.results.targets_by_group or file.exists()):
            return alone.to_numpy()
        listed = run_folder.read_table(file, ["path", "group"])
        keys = [name for name in ("domain", "path") if name in listed]
        groups = rows[keys].merge(listed.drop_duplicates(keys), "left", keys)["group"]
        require(groups.notna().all(), f"{file} lacks some of the scored images. {run_folder.FINISH_AGAIN}")
        return alone.where(groups == "", "group " + groups).to_numpy()


def _accuracy(table: PredictionTable) -> float:
    return table.block()["accuracy"] if table.space.multilabel else float(np.mean(table.predictions == table.labels))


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
