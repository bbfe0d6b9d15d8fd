"""`explain`: a heat map for each image, a table of them, and a page that shows the first."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pdg_jax.errors import bullets
from pdg_jax.files.arguments import in_buckets, read, written_folder
from pdg_jax.files.paths import local_path
from pdg_jax.files.progress import Progress
from pdg_jax.inference.heat_maps import MAPS, choose_map
from pdg_jax.inference.image_files import NewImages, predicted_batches
from pdg_jax.reporting import explanations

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
        for_class: The name of the class to explain in every image, or "positive" for the sum of the positive
            classes. By default each image's predicted class.
        overrides: `data.*` keys that say how to read `data`, and `runtime.*` keys.

    Returns:
        The page's path, or its URL as a string.

    Example:
        >>> import PIL.Image, pdg_jax
        >>> PIL.Image.new("RGB", (64, 48), "teal").save("new.png")
        >>> pdg_jax.explain("runs/demo", "new.png", "explained").name
        'explain.html'
    """
    images, folder = NewImages(workdir, data, overrides or {}), local_path(out, "--out")
    explanations.check_folder(folder, images.config.path, images.inputs)
    files, trained = images.files(), images.load_model()
    chosen = None if for_class is None else trained.classes_named(for_class)
    kind = choose_map(trained, kind)

    written = explanations.Explanations(folder, trained, kind, chosen)
    with written.writing() as file, Progress("Explaining") as progress:
        for batch, table in predicted_batches(trained, files, explanations.PICTURE_SIDE):
            written.add(file, batch, table)
            progress.advance(len(batch))
    if written.unreadable:
        log.warning(
            "%s image(s) cannot be read, and have no heat map. %s lists them all:%s",
            *(f"{written.unreadable:,}", explanations.TABLE, bullets(map(" ".join, written.errors[:8]))),
        )
    page = folder / explanations.PAGE
    log.info("Wrote %s: %s heat map(s), by %s.", page, f"{written.drawn:,}", MAPS[kind])
    return page
