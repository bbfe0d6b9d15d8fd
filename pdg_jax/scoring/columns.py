"""A `PredictionTable` as the columns of the CSV files that `train`, `predict` and `explain` write, and back."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from pdg_jax.labels import LabelSpace
from pdg_jax.scoring.calibration import Calibration, expected_grade
from pdg_jax.scoring.table import PredictionTable, group_numbers


def probability_columns(space: LabelSpace) -> list[str]:
    return [f"p_{name}" for name in space.names]


def to_columns(table: PredictionTable, leading: Sequence[str] = (), domains: Sequence[str] = ()) -> pd.DataFrame:
    """The `leading` columns of `table.rows`, and then the predictions. `domains` name the domain weights, if any.

    Flags and counts have nullable types, so that joining them to a blank row does not turn True into 1.0.
    """
    space, calibration = table.space, table.calibration
    columns: dict[str, Any] = {name: table.rows[name] for name in leading}
    columns["prediction"] = space.decode(table.predictions)
    columns |= zip(probability_columns(space), table.probabilities.T, strict=True)
    if space.kind == "grades":
        columns["expected_grade"] = expected_grade(table.probabilities)
    if len(calibration.positive) > 1:
        columns["positive_probability"] = table.positive_probability
    if calibration.positive and calibration.threshold is not None:
        columns["above_threshold"] = pd.array(table.positive_probability >= calibration.threshold, "boolean")
    if (sets := table.prediction_sets) is not None:
        columns["prediction_set"] = ["|".join(itertools.compress(space.names, row)) for row in sets]
        columns["set_size"] = pd.array(sets.sum(1), "Int64")
    if table.domain_weights is not None:
        columns |= {f"weight_{name}": each for name, each in zip(domains, table.domain_weights.T, strict=True)}
    if (unfamiliar := table.unfamiliar) is not None:
        columns |= {"distance": table.distances, "unfamiliar": pd.array(unfamiliar, "boolean")}
    return pd.DataFrame(columns)


def image_columns(table: PredictionTable, domains: Sequence[str]) -> pd.DataFrame:
    """`predict`'s rows. An image that has an `error` gets blanks."""
    predictions = to_columns(table, domains=domains)[table.rows["error"] == ""]
    return pd.concat([table.rows["path"], predictions, table.rows["error"]], axis=1)


def from_columns(frame: pd.DataFrame, space: LabelSpace, calibration: Calibration, **arrays: Any) -> PredictionTable:
    """Reads the probabilities, which may be text, and keeps the other columns as `rows`.

    Raises:
        ValueError: If a cell is not a probability, or a label is neither blank nor a class.
    """
    names = probability_columns(space)
    probabilities = frame[names].apply(pd.to_numeric, errors="coerce").to_numpy(float)
    if not ((probabilities >= 0) & (probabilities <= 1)).all():
        raise ValueError("a probability is not a number from 0 to 1")
    if "label" in frame and not frame["label"].isin([*space.names, ""]).all():
        raise ValueError("a label is not one of the model's classes")
    return PredictionTable.of_probabilities(probabilities, space, calibration, frame.drop(columns=names), **arrays)


def group_columns(
    members: pd.DataFrame, images: pd.DataFrame, space: LabelSpace, calibration: Calibration, rule: str
) -> pd.DataFrame:
    """A row for each group, from `predict`'s rows for the `images` and each one's `group` and perhaps `domain`.

    Unreadable images are counted and left out. An image with no group is a group of its own, named by its path.
    """
    keys = [group_numbers(members), *(members[name].to_numpy() for name in members if name != "group")]
    groups, read = members.groupby(keys, sort=False).ngroup().to_numpy(), (images["error"] == "").to_numpy()
    frame = members.assign(group=members["group"].where(members["group"] != "", images["path"])).groupby(groups).first()
    frame["images"], frame["unreadable_images"] = np.bincount(groups), np.bincount(groups, ~read).astype(int)
    if "unfamiliar" in images:
        frame["unfamiliar_images"] = images["unfamiliar"].groupby(groups).sum()
    pooled = from_columns(images[read], space, calibration, groups=groups[read]).pooled(rule)
    frame = frame.join(to_columns(pooled).set_axis(pooled.groups))
    return frame.assign(error=np.where(frame.index.isin(pooled.groups), "", "none of its images can be read"))
