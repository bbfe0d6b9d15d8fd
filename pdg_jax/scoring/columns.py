"""A `PredictionTable` as the columns of the CSV files that `train`, `predict` and `explain` write, and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from pdg_jax.labels import LabelSpace
from pdg_jax.scoring.calibration import Calibration
from pdg_jax.scoring.decision import NO_READABLE_IMAGE, UNREADABLE
from pdg_jax.scoring.table import PredictionTable, group_numbers


def probability_columns(space: LabelSpace) -> list[str]:
    return [f"p_{name}" for name in space.names]


def to_columns(table: PredictionTable, leading: Sequence[str] = (), domains: Sequence[str] = ()) -> pd.DataFrame:
    """The `leading` columns of `table.rows`, and then the predictions. `domains` name the domain weights, if any.

    Flags and counts have nullable types, so that joining them to a blank row does not turn True into 1.0.
    """
    columns: dict[str, Any] = {name: table.rows[name] for name in leading}
    for name, cells in table.calibration.columns(
        table.answers, table.space.names, table.space.kind == "grades"
    ).items():
        nullable = "boolean" if name.startswith("above_threshold") else "Int64" if name == "set_size" else None
        columns[name] = pd.array(cells, nullable) if nullable else cells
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
    probabilities = _fractions(frame[names])
    if "label" in frame and not (space.encode(frame["label"]).known | (frame["label"] == "")).all():
        raise ValueError("a label is not one of the model's classes")
    if "quality" in frame:
        arrays["faults"] = frame["quality"].to_numpy(object)
    own = [f"threshold_{name}" for name in space.names] if space.multilabel else "threshold"
    if np.isin(own, frame.columns).all():
        arrays["thresholds"] = _fractions(frame[own])
    return PredictionTable.of_probabilities(probabilities, space, calibration, frame.drop(columns=names), **arrays)


def _fractions(cells: Any) -> np.ndarray:
    numbers = pd.to_numeric(cells.to_numpy().ravel(), errors="coerce").astype(float).reshape(cells.shape)
    if not ((numbers >= 0) & (numbers <= 1)).all():
        raise ValueError("a probability is not a number from 0 to 1")
    return numbers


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
    if "quality" in images:
        # An unreadable image is one more that cannot be judged, in a group that has any other.
        images = images.fillna(dict.fromkeys(probability_columns(space), 0.0) | {"quality": UNREADABLE})
        read = np.isin(groups, groups[read])
    pooled = from_columns(images[read], space, calibration, groups=groups[read]).pooled(rule)
    frame = frame.join(to_columns(pooled).set_axis(pooled.groups))
    return frame.assign(error=np.where(frame.index.isin(pooled.groups), "", NO_READABLE_IMAGE))
