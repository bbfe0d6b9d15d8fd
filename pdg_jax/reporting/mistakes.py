"""The galleries of a run's worst mistakes, with their file names and heat maps."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from pdg_jax.data.dataset import Dataset
from pdg_jax.data.images.decoding import resize
from pdg_jax.inference.heat_maps import MAPS, choose_map, heat_maps
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.labels import UNKNOWN
from pdg_jax.reporting.drawing import MOST_SETS
from pdg_jax.reporting.overlays import overlay
from pdg_jax.reporting.page import ENLARGED, Gallery, Item
from pdg_jax.reporting.runs import SOURCE_VALIDATION, ReportedRun, below_shared_folder
from pdg_jax.scoring.score_tables import in_percent
from pdg_jax.scoring.table import PredictionTable

SHOWN = 16


class Mistakes(NamedTuple):
    """A table's wrong rows, the worst first."""

    rows: np.ndarray
    # The class or label that each was wrongly given, or that was missed.
    classes: np.ndarray
    # The words for the n-th of them.
    caption: Callable[[int], str]


def worst_mistakes(table: PredictionTable) -> Mistakes:
    """By how many grades they miss, and then by their confidence. An image that cannot be judged is no mistake."""
    names, chances, predictions = table.space.names, table.probabilities, table.predictions
    wrong = ((predictions != table.labels) & (table.labels != UNKNOWN)).T & table.answers.judged
    if table.space.multilabel:
        errors = np.where(wrong.T, np.abs(chances - table.labels), -1)
        rows = np.argsort(-errors.max(1), kind="stable")[: wrong.any(0).sum()]
        classes = errors.argmax(1)[rows]
    else:
        rows, severity = np.flatnonzero(wrong), table.space.severities(())
        missed_by = np.abs(severity[predictions] - severity[table.labels]) if _is_graded(table) else np.ones(len(table))
        rows = rows[np.lexsort((-chances[rows, predictions[rows]], -missed_by[rows]))]
        classes = predictions[rows]

    def caption(index: int) -> str:
        row, name, chance = rows[index], names[classes[index]], in_percent(chances[rows[index], classes[index]])
        if table.space.multilabel:
            has = table.labels[row, classes[index]] == 1
            given, said = ("with", "missed") if has else ("without", "called")
            return f"Labelled {given} {name}. The model {said} it, at a probability of {chance}."
        opening = f"Labelled {names[table.labels[row]]}. The model said {name}"
        if table.calibration.by_threshold:
            finding, side = (
                next(iter(table.findings())),
                "above" if classes[index] in table.calibration.positive else "below",
            )
            risk = in_percent(table.positive_probability[row])
            return f"{opening}: its probability of {finding}, {risk}, is {side} the threshold."
        return f"{opening}, with a probability of {chance}."

    return Mistakes(rows, classes, caption)


def _is_graded(table: PredictionTable) -> bool:
    return len(table.space) > 2 and table.space.ordered


def order_of_mistakes(table: PredictionTable) -> str:
    return "those furthest from the true grade" if _is_graded(table) else "the most confident"


def mistakes(run: ReportedRun, dataset: Dataset, trained: TrainedModel | None = None) -> Iterator[Item]:
    """Without `trained`, the images have no heat maps."""
    if not run.blocks:
        return
    scored, kind = run.scored(dataset), choose_map(trained) if trained else None
    sets = scored.by("domain") if run.results.targets else {SOURCE_VALIDATION: scored}
    for name, table in list(sets.items())[:MOST_SETS]:
        wrong = worst_mistakes(table)
        if not len(wrong.rows):
            yield f"No mistakes on {name}."
            continue
        count = len(wrong.rows)
        caption = f"Mistakes on {name}, {order_of_mistakes(table)} first: {min(count, SHOWN)} of {count:,}."
        caption += f" The bright parts of each heat map, by {MAPS[kind]}, support the wrong prediction." if kind else ""
        yield gallery_of_mistakes(caption, table, wrong, dataset, trained, kind)


def gallery_of_mistakes(
    caption: str,
    table: PredictionTable,
    wrong: Mistakes,
    dataset: Dataset,
    trained: TrainedModel | None = None,
    kind: str | None = None,
    most: int = SHOWN,
) -> Gallery:
    """`table` is from `ReportedRun.scored`."""
    worst, files = wrong.rows[:most], below_shared_folder(table.rows["path"]).to_numpy()
    originals = [dataset.prepared.records.image(row) for row in table.rows["row"].to_numpy()[worst]]
    shown = [[Image.fromarray(resize(image, ENLARGED))] for image in originals]
    if trained:
        pixels = np.stack([resize(image, trained.predictor.architecture.image_size) for image in originals])
        for images, heat in zip(shown, heat_maps(trained, pixels, wrong.classes[:most], kind), strict=True):
            images.append(overlay(np.asarray(images[0]), heat))
    return Gallery(caption, [(shown[at], f"{wrong.caption(at)}\n{files[row]}") for at, row in enumerate(worst)])
