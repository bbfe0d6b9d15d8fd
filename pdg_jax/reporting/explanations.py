"""What `explain` writes: a picture for each image, a table of all of them, and a page of the first.

Each file carries a mark of its kind, so that a later `explain` knows which files it may replace.
"""

import base64
import contextlib
import io
import itertools
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import jinja2
import numpy as np
import pandas as pd
from PIL import Image, PngImagePlugin

from pdg_jax.errors import require
from pdg_jax.files.paths import csv_between, lies_in, output_file
from pdg_jax.files.spreadsheets import append_csv, open_csv
from pdg_jax.inference.answers import Answers
from pdg_jax.inference.heat_maps import MAPS
from pdg_jax.reporting.overlays import colour_scale, overlay
from pdg_jax.scoring.calibration import Calibration
from pdg_jax.store.run_folder import holding

PAGE, TABLE, PICTURES, SCRATCH = "explain.html", "heat_maps.csv", "heat_maps", ".heat_maps.incomplete"
MARK = "pdg_jax explain"
# The page shows this many images, and names this many that cannot be read.
MOST_SHOWN = 200
# The longer side of a picture in its own file, and on the page.
PICTURE_SIDE, SHOWN_SIDE = 384, 224


class Explained(NamedTuple):
    path: str
    image: Any
    heat: np.ndarray
    answer: str
    answer_probability: float
    # The class that the map is for.
    subject: str
    subject_probability: float
    findings: Sequence[str]


def remarks_on(found: Answers, row: int, classes: Sequence[str], calibration: Calibration) -> Iterator[str]:
    """What `predict` says of an image besides its answer, in sentences."""
    if found.positive is not None and calibration.threshold is not None:
        positive = " or ".join(classes[each] for each in calibration.positive)
        if found.positive[row] >= calibration.threshold:
            yield f"It is above the threshold for {positive}."
        elif found.predictions[row] in calibration.positive:
            yield f"It is below the threshold for {positive}."
    if found.sets is not None:
        yield f"Its prediction set is {', '.join(itertools.compress(classes, found.sets[row])) or 'empty'}."
    if found.distances is not None and found.distances[row] > calibration.farthest:
        yield "It is unfamiliar: unlike the training images."


def require_room(folder: Path, data: str, spared: Iterable[Path]) -> None:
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
    output_file(folder / TABLE, ".csv", csv_between("path", "heat_map"), spared)
    output_file(folder / PAGE, ".html", _has_mark, spared)


def _has_mark(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as opened:
        return MARK.encode() in opened.read(200)


class Explanations:
    """Writes pictures and rows into a scratch folder as they come, and keeps only what the page shows."""

    def __init__(self, folder: Path, table: IO[str], kind: str) -> None:
        self.folder, self.table, self.kind = folder, table, kind
        self.drawn = self.unreadable = 0
        self.cards: list[dict[str, Any]] = []
        self.faults: list[tuple[str, str]] = []

    def add(self, rows: pd.DataFrame, explained: dict[int, Explained]) -> None:
        """`rows` are `predict`'s. Those that are not in `explained` have an `error`."""
        first, added = not (self.drawn or self.unreadable), []
        for row, (path, error) in enumerate(zip(rows["path"], rows["error"], strict=True)):
            if row in explained:
                added.append((explained[row].subject, self.kind, self._draw(explained[row])))
                self.drawn += 1
            else:
                added.append(("", "", ""))
                self.unreadable += 1
                if len(self.faults) < MOST_SHOWN:
                    self.faults.append((path, error))
        columns = pd.DataFrame(added, columns=["explained_class", "map", "heat_map"], dtype=object)
        append_csv(self.table, pd.concat([rows, columns], axis=1), header=first)

    def _draw(self, one: Explained) -> str:
        """The picture's name begins with the image's place in the data, so no two are the same."""
        stem = re.sub(r"\W+", "_", Path(one.path.replace("\\", "/")).stem)[:50]
        name = f"{PICTURES}/{self.drawn + self.unreadable + 1:06d}-{stem}.png"
        earlier = self.folder / name
        require(
            not earlier.exists() or _has_mark(earlier),
            f"--out would overwrite {earlier}, which explain did not write. Choose another folder, or move that file.",
        )
        picture, text = overlay(one.image, one.heat), PngImagePlugin.PngInfo()
        text.add_text("Software", MARK)
        picture.save(self.folder / SCRATCH / name, pnginfo=text, compress_level=3)
        if len(self.cards) < MOST_SHOWN:
            shown = {"image": _embedded(one.image), "heat": _embedded(picture)}
            self.cards.append(one._asdict() | shown | {"file": name, "blank": not (one.heat > 0).any()})
        return name

    def page(self) -> str:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("pdg_jax.reporting", "."), autoescape=True, undefined=jinja2.StrictUndefined
        )
        environment.filters["percent"] = _percent
        return environment.get_template("explain.html.jinja").render(
            written=self, mark=MARK, map=MAPS[self.kind], scale=colour_scale(), table=TABLE, pictures=PICTURES
        )


@contextlib.contextmanager
def writing(folder: Path, kind: str) -> Iterator[Explanations]:
    """What is added replaces the folder's earlier heat maps once the block has ended well. The page comes last."""
    scratch = folder / SCRATCH
    with holding(folder, "--out"):
        shutil.rmtree(scratch, ignore_errors=True)
        (scratch / PICTURES).mkdir(parents=True)
        try:
            with open_csv(scratch / TABLE) as table:
                written = Explanations(folder, table, kind)
                yield written
            (scratch / PAGE).write_text(written.page(), encoding="utf-8")
            _move_in(scratch, folder)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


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
