"""The galleries of a run's worst mistakes, with their file names and heat maps."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from PIL import Image

from pdg_jax.data.dataset import Dataset
from pdg_jax.data.images.decoding import resize
from pdg_jax.errors import require
from pdg_jax.inference.assessment import joined
from pdg_jax.inference.heat_maps import MAPS, choose_map, heat_maps
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.reporting.drawing import MOST_SETS
from pdg_jax.reporting.overlays import overlay
from pdg_jax.reporting.page import THUMBNAIL, Gallery, Item
from pdg_jax.reporting.runs import ReportedRun, below_shared_folder, positions
from pdg_jax.scoring.metrics import Scores
from pdg_jax.store import run_folder

SHOWN = 16


def mistakes(run: ReportedRun, dataset: Dataset, trained: TrainedModel | None = None) -> Iterator[Item]:
    """Without `trained`, the images have no heat maps."""
    parts, paths = dataset.parts.targets or dataset.parts.validation, dataset.manifest.rows["path"].to_numpy()
    members, domains = joined(parts), [name for name, rows in parts.items() for _ in rows]
    known = pd.DataFrame({"domain": domains, "path": paths[members]})
    graded = len(run.classes) > 2 and run.predictor.space.ordered
    kind = choose_map(trained) if trained else None
    for name, (answered, _, scores) in list(run.answered.items())[:MOST_SETS]:
        found = positions(answered, known)
        rows = members[found]
        require(
            (found >= 0).all() and (dataset.labels[rows] == scores.labels).all(),
            f"The run's predictions for {name} have paths or labels that its data do not. {run_folder.FINISH_AGAIN}",
        )
        wrong = worst_first(scores, graded)
        if not len(wrong):
            yield f"No mistakes on {name}" + ("." if run.stride == 1 else ", among the images that are shown.")
            continue
        worst, files = wrong[:SHOWN], below_shared_folder(answered["path"]).to_numpy()
        words = [
            f"{run.classes[scores.labels[at]]}, called {run.classes[called]} ({scores.probabilities[at, called]:.0%})"
            f"\n{files[at]}"
            for at, called in zip(worst, scores.predictions[worst], strict=True)
        ]
        order = "those furthest from the true grade" if graded else "the most confident"
        caption = f"Mistakes on {name}, {order} first: {len(worst)} of {len(wrong):,}."
        shown = [[dataset.prepared.records.image(row)] for row in rows[worst]]
        if trained and kind:
            caption += f" The bright parts of each heat map, by {MAPS[kind]}, spoke for the wrong answer."
            maps = _heat_maps(trained, [each[0] for each in shown], scores.predictions[worst], kind)
            shown = [[*each, heat] for each, heat in zip(shown, maps, strict=True)]
        yield Gallery(caption, list(zip(shown, words, strict=True)))


def worst_first(scores: Scores, graded: bool) -> np.ndarray:
    """The rows of the wrong answers: by how many grades they miss, if `graded`, and then by their confidence."""
    wrong = np.flatnonzero(~scores.right)
    confidence = scores.probabilities[wrong, scores.predictions[wrong]]
    missed_by = np.abs(scores.predictions[wrong] - scores.labels[wrong]) if graded else np.ones(len(wrong))
    return wrong[np.lexsort((-confidence, -missed_by))]


def _heat_maps(trained: TrainedModel, images: list[Image.Image], answers: np.ndarray, kind: str) -> list[Image.Image]:
    pixels = np.stack([resize(image, trained.predictor.architecture.image_size) for image in images])
    maps = heat_maps(trained, pixels, answers, kind)
    return [overlay(resize(image, THUMBNAIL), heat) for image, heat in zip(images, maps, strict=True)]
