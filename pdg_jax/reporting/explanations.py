"""What `explain` writes: a picture for each image, a table of all of them, and a page of the first.

Each file is marked, so that a later `explain` knows which files it may replace.
"""

import base64
import contextlib
import io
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
from pdg_jax.scoring.score_tables import in_percent
from pdg_jax.scoring.table import PredictionTable
from pdg_jax.store.run_folder import holding

PAGE, TABLE, PICTURES, SCRATCH = "explain.html", "heat_maps.csv", "heat_maps", ".heat_maps.incomplete"
MARK = "pdg_jax explain"
# The page shows this many images, and names this many that cannot be read.
MOST_SHOWN = 200
# The longer side of a picture in its own file, and on the page.
PICTURE_SIDE, SHOWN_SIDE = 384, 224


def check_folder(folder: Path, data: str, inputs: Iterable[Path]) -> None:
    """Refuses a folder in which anything but an earlier `explain`'s files would be replaced."""
    pictures = folder / PICTURES
    for each in (folder, pictures):
        require(each.is_dir() or not each.exists(), f"{each} is a file, and not a folder. Choose another --out.")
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

    def __init__(self, folder: Path, trained: TrainedModel, kind: str, chosen: tuple[int, ...] | None) -> None:
        """`chosen` are the classes whose sum to explain in every image, if not its predicted one."""
        self.folder, self.trained, self.kind, self.chosen = folder, trained, kind, chosen
        self.drawn = self.unreadable = 0
        self.shown: list[dict[str, Any]] = []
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
        rows, done = image_columns(table, self.trained.predictor.domains), self.drawn + self.unreadable
        readable = np.flatnonzero(rows["error"] == "")
        classes = np.tile(self.chosen, (len(readable), 1)) if self.chosen else table.leading_classes[readable, None]
        maps = heat_maps(self.trained, np.array([images[at].pixels for at in readable]), classes, self.kind)
        # A name begins with the image's position in the data, so no two are the same.
        names = [f"{PICTURES}/{done + at + 1:06d}-{_stem(images[at].path)}.png" for at in readable]
        explained = [" or ".join(table.space.names[each] for each in row) for row in classes]
        added = {"explained_class": explained, "map": self.kind, "heat_map": names}
        rows = rows.join(pd.DataFrame(added, index=readable))
        for at, heat, row in zip(readable, maps, classes, strict=True):
            self._draw(
                images[at].preview, heat, rows.iloc[at].to_dict() | {"chance": table.probabilities[at, row].sum()}
            )
        append_csv(file, rows, header=not done)
        errors = [(image.path, image.error) for image in images if image.error]
        self.errors += errors[: MOST_SHOWN - len(self.errors)]
        self.drawn, self.unreadable = self.drawn + len(readable), self.unreadable + len(errors)

    def _draw(self, image: Any, heat: np.ndarray, row: dict[Any, Any]) -> None:
        earlier = self.folder / row["heat_map"]
        require(
            not earlier.exists() or _has_mark(earlier),
            f"--out would overwrite {earlier}, which explain did not write. Choose another folder, or move that file.",
        )
        picture, text = overlay(image, heat), PngImagePlugin.PngInfo()
        text.add_text("Software", MARK)
        picture.save(self.folder / SCRATCH / row["heat_map"], pnginfo=text, compress_level=3)
        if len(self.shown) < MOST_SHOWN:
            self.shown.append(row | {"image": _embedded(image), "heat": _embedded(picture), "blank": heat.max() <= 0})

    def page(self) -> str:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("pdg_jax.reporting", "."), autoescape=True, undefined=jinja2.StrictUndefined
        )
        environment.filters["percent"] = in_percent
        positive = self.trained.calibration.describe(self.trained.predictor.space)["positive_classes"]
        return environment.get_template("explain.html.jinja").render(
            written=self, map=MAPS[self.kind], positive=positive, mark=MARK, table=TABLE, scale=colour_scale()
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


def _stem(path: str) -> str:
    return re.sub(r"\W+", "_", Path(path.replace("\\", "/")).stem)[:50]


def _embedded(image: Image.Image) -> str:
    small, buffer = image.copy(), io.BytesIO()
    small.thumbnail((SHOWN_SIDE, SHOWN_SIDE))
    small.save(buffer, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
