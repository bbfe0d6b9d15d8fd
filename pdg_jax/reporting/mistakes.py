"""The galleries of a run's worst mistakes, with their file names and heat maps."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from PIL import Image

from pdg_jax.data.dataset import Dataset
from pdg_jax.data.images.decoding import resize
from pdg_jax.data.splits import joined
from pdg_jax.errors import require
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
    space, kind = run.predictor.space, choose_map(trained) if trained else None
    graded = len(space) > 2 and space.ordered
    for name, table in list(run.predictions.items())[:MOST_SETS]:
        found = positions(table.rows, known)
        require(
            (found >= 0).all() and (dataset.labels[members[found]] == table.labels).all(),
            f"The run's predictions for {name} have paths or labels that its data do not. {run_folder.FINISH_AGAIN}",
        )
        wrong = worst_first(table.scores(), graded)
        if not len(wrong):
            yield f"No mistakes on {name}" + ("." if run.stride == 1 else ", among the images that are shown.")
            continue
        worst, files = wrong[:SHOWN], below_shared_folder(table.rows["path"]).to_numpy()
        predicted = table.predictions[worst]
        words = [
            f"{space.names[table.labels[at]]}, predicted {space.names[each]} ({table.probabilities[at, each]:.0%})"
            f"\n{files[at]}"
            for at, each in zip(worst, predicted, strict=True)
        ]
        order = "those furthest from the true grade" if graded else "the most confident"
        caption = f"Mistakes on {name}, {order} first: {len(worst)} of {len(wrong):,}."
        originals = [dataset.prepared.records.image(row) for row in members[found[worst]]]
        shown = [[Image.fromarray(resize(image, THUMBNAIL))] for image in originals]
        if trained and kind:
            caption += f" The bright parts of each heat map, by {MAPS[kind]}, support the wrong prediction."
            pixels = np.stack([resize(image, trained.predictor.architecture.image_size) for image in originals])
            for images, heat in zip(shown, heat_maps(trained, pixels, predicted, kind), strict=True):
                images.append(overlay(np.asarray(images[0]), heat))
        yield Gallery(caption, list(zip(shown, words, strict=True)))


def worst_first(scores: Scores, graded: bool) -> np.ndarray:
    """The misclassified rows: by how many grades they miss, if `graded`, and then by their confidence."""
    wrong = np.flatnonzero(~scores.right)
    confidence = scores.probabilities[wrong, scores.predictions[wrong]]
    missed_by = np.abs(scores.predictions[wrong] - scores.labels[wrong]) if graded else np.ones(len(wrong))
    return wrong[np.lexsort((-confidence, -missed_by))]
