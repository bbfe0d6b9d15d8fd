"""What `explain` writes: a picture for each image, a table of all of them, and a page of the first.

Each file is marked, so that a later `explain` knows which files it may replace.
"""

import base64
import contextlib
import io
import itertools
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import jinja2
import numpy as np
import pandas as pd
from PIL import Image, PngImagePlugin

from pdg_jax.errors import require
from pdg_jax.files.paths import csv_between, lies_in, output_file
from pdg_jax.files.spreadsheets import append_csv, open_csv
from pdg_jax.inference.heat_maps import MAPS, heat_maps
from pdg_jax.inference.image_files import Loaded
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.reporting.overlays import colour_scale, overlay
from pdg_jax.scoring.columns import image_columns
from pdg_jax.scoring.table import PredictionTable
from pdg_jax.store.run_folder import holding

PAGE, TABLE, PICTURES, SCRATCH = "explain.html", "heat_maps.csv", "heat_maps", ".heat_maps.incomplete"
MARK = "pdg_jax explain"
# The page shows this many images, and names this many that cannot be read.
MOST_SHOWN = 200
# The longer side of a picture in its own file, and on the page.
PICTURE_SIDE, SHOWN_SIDE = 384, 224


def notes_on(table: PredictionTable, row: int) -> Iterator[str]:
    """The other columns of an image's row, in sentences."""
    classes, calibration = table.space.names, table.calibration
    if calibration.positive and calibration.threshold is not None:
        positive = " or ".join(classes[each] for each in calibration.positive)
        if table.positive_probability[row] >= calibration.threshold:
            yield f"It is above the threshold for {positive}."
        elif table.predictions[row] in calibration.positive:
            yield f"It is below the threshold for {positive}."
    if (sets := table.prediction_sets) is not None:
        yield f"Its prediction set is {', '.join(itertools.compress(classes, sets[row])) or 'empty'}."
    if table.unfamiliar is not None and table.unfamiliar[row]:
        yield "It is unfamiliar: unlike the training images."


def check_folder(folder: Path, data: str, inputs: Iterable[Path]) -> None:
    """Refuses a folder in which anything but an earlier `explain`'s files would be replaced."""
    pictures = folder / PICTURES
    for each in (folder, pictures):
        require(
            each.is_dir() or not each.exists(), f"{each} is a file, where a folder is needed. Choose another --out."
        )
    require(
        not lies_in(pictures, data) and not lies_in(data, pictures),
        f"The pictures in {pictures} would later be read as images of {data}. Choose an --out outside the data.",
    )
    output_file(folder / TABLE, ".csv", csv_between("path", "heat_map"), inputs)
    output_file(folder / PAGE, ".html", _has_mark, inputs)


def _has_mark(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as opened:
        return MARK.encode() in opened.read(200)


class Explanations:
    """Writes pictures and rows into a scratch folder as they come, and keeps only what the page shows."""

    def __init__(self, folder: Path, trained: TrainedModel, kind: str, chosen: int | None) -> None:
        """`chosen` is the class to explain in every image, if not its predicted one."""
        self.folder, self.trained, self.kind, self.chosen = folder, trained, kind, chosen
        self.drawn = self.unreadable = 0
        self.cards: list[dict[str, Any]] = []
        self.errors: list[tuple[str, str]] = []

    @contextlib.contextmanager
    def writing(self) -> Iterator[IO[str]]:
        """Yields the table's file. The folder's earlier heat maps are replaced only if the block succeeds."""
        scratch = self.folder / SCRATCH
        with holding(self.folder, "--out"):
            shutil.rmtree(scratch, ignore_errors=True)
            (scratch / PICTURES).mkdir(parents=True)
            try:
                with open_csv(scratch / TABLE) as file:
                    yield file
                (scratch / PAGE).write_text(self.page(), encoding="utf-8")
                _move_in(scratch, self.folder)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)

    def add(self, file: IO[str], images: list[Loaded], table: PredictionTable) -> None:
        readable = [row for row, image in enumerate(images) if not image.error]
        explained = table.predictions if self.chosen is None else np.full(len(table), self.chosen)
        pixels = np.array([images[row].pixels for row in readable])
        maps = iter(heat_maps(self.trained, pixels, explained[readable], self.kind))
        first, added = not (self.drawn or self.unreadable), []
        for row, image in enumerate(images):
            if image.error:
                added.append(("", "", ""))
                self.unreadable += 1
                if len(self.errors) < MOST_SHOWN:
                    self.errors.append((image.path, image.error))
            else:
                card = {"predicted": table.predictions[row], "explained": explained[row]}
                card |= {"probabilities": table.probabilities[row], "notes": list(notes_on(table, row))}
                added.append((table.space.names[explained[row]], self.kind, self._draw(image, next(maps), card)))
                self.drawn += 1
        columns = pd.DataFrame(added, columns=["explained_class", "map", "heat_map"], dtype=object)
        append_csv(
            file, pd.concat([image_columns(table, self.trained.predictor.domains), columns], axis=1), header=first
        )

    def _draw(self, image: Loaded, heat: np.ndarray, card: dict[str, Any]) -> str:
        """Returns the picture's name. It begins with the image's position in the data, so no two are the same."""
        stem = re.sub(r"\W+", "_", Path(image.path.replace("\\", "/")).stem)[:50]
        name = f"{PICTURES}/{self.drawn + self.unreadable + 1:06d}-{stem}.png"
        earlier = self.folder / name
        require(
            not earlier.exists() or _has_mark(earlier),
            f"--out would overwrite {earlier}, which explain did not write. Choose another folder, or move that file.",
        )
        assert image.preview
        picture, text = overlay(image.preview, heat), PngImagePlugin.PngInfo()
        text.add_text("Software", MARK)
        picture.save(self.folder / SCRATCH / name, pnginfo=text, compress_level=3)
        if len(self.cards) < MOST_SHOWN:
            shown = {"path": image.path, "image": _embedded(image.preview), "heat": _embedded(picture)}
            self.cards.append(card | shown | {"file": name, "blank": not (heat > 0).any()})
        return name

    def page(self) -> str:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("pdg_jax.reporting", "."), autoescape=True, undefined=jinja2.StrictUndefined
        )
        environment.filters["percent"] = _percent
        return environment.get_template("explain.html.jinja").render(
            written=self, mark=MARK, map=MAPS[self.kind], scale=colour_scale(), table=TABLE, pictures=PICTURES
        )


def _move_in(scratch: Path, folder: Path) -> None:
    for name in (PAGE, TABLE):
        (folder / name).unlink(missing_ok=True)
    (folder / PICTURES).mkdir(exist_ok=True)
    for earlier in filter(_has_mark, (folder / PICTURES).glob("[0-9]*-*.png")):
        earlier.unlink()
    for picture in (scratch / PICTURES).iterdir():
        picture.replace(folder / PICTURES / picture.name)
    for name in (TABLE, PAGE):
        (scratch / name).replace(folder / name)


def _embedded(image: Image.Image) -> str:
    small, buffer = image.copy(), io.BytesIO()
    small.thumbnail((SHOWN_SIDE, SHOWN_SIDE))
    small.save(buffer, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def _percent(probability: float) -> str:
    """Rounding must not make a probability look certain."""
    if probability >= 0.995:
        return "over 99%"
    return "under 1%" if probability <= 0.005 else f"{probability:.0%}"
