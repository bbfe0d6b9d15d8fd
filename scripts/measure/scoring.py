"""The time and memory of scoring a table like a chest radiograph data set's: 14 labels, and three other columns."""

import argparse

import numpy as np
import pandas as pd

from measure.sides import Side, peak_gigabytes, running, show
from pdg_jax.data.manifest import OTHER_COLUMN
from pdg_jax.labels import UNKNOWN, LabelSpace
from pdg_jax.reporting.subgroups import scores_by_columns
from pdg_jax.scoring.calibration import Calibration
from pdg_jax.scoring.results import target_scores
from pdg_jax.scoring.table import PredictionTable

LABELS, IMAGES_OF_A_PATIENT = 14, 3


class Scoring:
    def __init__(self, count: int) -> None:
        rng, space = np.random.default_rng(0), LabelSpace.numbered(LABELS, multilabel=True)
        labels = (rng.random((count, LABELS)) < np.geomspace(0.2, 0.002, LABELS)).astype(np.int8)
        logits, patients = rng.normal(size=labels.shape) + 1.5 * labels - 2, np.arange(count) // IMAGES_OF_A_PATIENT
        labels[rng.random(labels.shape) < 0.05] = UNKNOWN
        columns = {"sex": patients % 2, "age": 18 + patients % 73, "scanner": rng.integers(8, size=count)}
        rows = pd.DataFrame({OTHER_COLUMN + name: cells for name, cells in columns.items()} | {"group": patients})
        calibration = Calibration(threshold=np.full(LABELS, 0.2), by_threshold=True)
        self.table = PredictionTable.of_logits(
            logits, space, calibration, rows.astype(str).assign(domain="all"), labels=labels
        )

    def overall(self) -> None:
        target_scores(self.table, "auc", "mean")

    def by_columns(self) -> None:
        scores_by_columns(self.table, "sex,age,scanner")

    def peak(self) -> float:
        return peak_gigabytes()


def scoring(flags: argparse.Namespace) -> None:
    rows = []
    for count in flags.rows:
        with running() as sides:
            side = sides["ours"] = Side("scoring:Scoring", count)
            seconds = {"By image and patient, s": side.ask("overall")[1], "By columns, s": side.ask("by_columns")[1]}
            rows.append({"Rows": count, **seconds, "Peak GB": side.ask("peak")[0]})
    show(rows)
