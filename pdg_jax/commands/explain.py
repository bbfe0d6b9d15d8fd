"""`explain`: a heat map for each image, a table of them, and a page that shows the first."""

import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pdg_jax.data.readers.unlabelled import Unlabelled
from pdg_jax.devices.hardware import enable_compilation_cache
from pdg_jax.errors import bullets
from pdg_jax.files.arguments import in_buckets, read, written_folder
from pdg_jax.files.paths import local_path
from pdg_jax.files.progress import Progress
from pdg_jax.inference.answers import answer_table, answers, with_nullable_flags
from pdg_jax.inference.heat_maps import MAPS, choose_map, class_number, heat_maps
from pdg_jax.inference.image_files import NewImages, loaded_images
from pdg_jax.inference.loading import load_model
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.reporting import explanations
from pdg_jax.reporting.explanations import Explained

log = logging.getLogger(__name__)


@in_buckets(workdir=read, out=written_folder)
def explain(
    workdir: str | os.PathLike[str],
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    kind: str = "auto",
    for_class: str | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Path:
    """Draws a heat map for each image, and a page that shows the first 200. For arrays, use `TrainedModel.heat_maps`.

    Args:
        workdir: A run's folder, or a bundle.
        data: An image, a folder tree or a table of paths. An image that cannot be read is named, and gets no map.
        out: The folder for `explain.html`, `heat_maps.csv` and `heat_maps/`. Only an earlier `explain`'s files there
            are replaced.
        kind: "gradcam", "rollout" or "occlusion". "auto" is the best that the model allows.
        for_class: The name of the class to explain in every image. By default each image's own answer.
        overrides: `data.*` keys that say how to read `data`, and `runtime.*` keys.

    Returns:
        The page's path, or its URL as a string.

    Example:
        >>> import PIL.Image, pdg_jax
        >>> PIL.Image.new("RGB", (64, 48), "teal").save("new.png")
        >>> pdg_jax.explain("runs/demo", "new.png", "explained").name
        'explain.html'
    """
    overrides = overrides or {}
    images, folder = NewImages.of(workdir, data, overrides), local_path(out, "--out")
    explanations.require_room(folder, images.config.path, images.spared)
    files = images.files()
    enable_compilation_cache()
    runtime = {key: value for key, value in overrides.items() if key.startswith("runtime.")}
    trained = load_model(images.model.folder, overrides=runtime).with_decoding(images.config)
    chosen = None if for_class is None else class_number(for_class, trained.classes)
    kind = choose_map(trained, kind)

    with explanations.writing(folder, kind) as written, Progress("Explaining") as progress:
        for table, explained in _explained(trained, files, kind, chosen):
            written.add(table, explained)
            progress.advance(len(table))
    if written.unreadable:
        log.warning(
            "%s image(s) cannot be read, and have no heat map. %s lists them all:%s",
            *(f"{written.unreadable:,}", explanations.TABLE, bullets(map(" ".join, written.faults[:8]))),
        )
    page = folder / explanations.PAGE
    log.info("Wrote %s: %s heat map(s), by %s.", page, f"{written.drawn:,}", MAPS[kind])
    return page


def _explained(
    trained: TrainedModel, files: Iterator[Unlabelled], kind: str, chosen: int | None
) -> Iterator[tuple[pd.DataFrame, dict[int, Explained]]]:
    """A batch at a time: `predict`'s rows, and by its row each image that can be read."""
    loaded = loaded_images(trained, files, preview_side=explanations.PICTURE_SIDE)
    for images, outputs in trained.in_batches(loaded, lambda image: image.pixels):
        found = answers(outputs, trained.calibration)
        known = pd.DataFrame([(each.path, each.error) for each in images], columns=["path", "error"], dtype=object)
        columns = with_nullable_flags(answer_table(found, trained.predictor, trained.calibration))[known["error"] == ""]

        rows = np.flatnonzero(known["error"] == "")
        classes = found.predictions if chosen is None else np.full(len(images), chosen)
        maps = heat_maps(trained, np.array([images[row].pixels for row in rows]), classes[rows], kind)
        explained = {}
        for row, heat in zip(rows.tolist(), maps, strict=True):
            answer, shown = (
                (trained.classes[each], found.probabilities[row, each])
                for each in (found.predictions[row], classes[row])
            )
            remarks = list(explanations.remarks_on(found, row, trained.classes, trained.calibration))
            explained[row] = Explained(images[row].path, images[row].preview, heat, *answer, *shown, remarks)
        yield pd.concat([known["path"], columns, known["error"]], axis=1), explained
