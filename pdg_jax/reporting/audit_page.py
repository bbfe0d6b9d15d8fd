"""The page that `audit` draws: its account and findings, suspected copies side by side, and sample images."""

import base64
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd
from PIL import Image

from pdg_jax.data.checks.decoded import descriptions
from pdg_jax.data.checks.findings import roles
from pdg_jax.data.dataset import Dataset
from pdg_jax.data.images.decoding import resize
from pdg_jax.files.storage import replacing
from pdg_jax.scoring.sampling import sample

# Tells a page that may be replaced from a file of the user's.
SIGNATURE = '<meta name="generator" content="pdg-jax audit">'
THUMBNAIL = 128
# Each domain and class gets up to SAMPLES images, and fewer where that would come to more than MOST_SAMPLES.
SAMPLES, MOST_SAMPLES = 8, 800
# Beyond these numbers the page says how many it leaves out.
MOST_SHEETS, MOST_COPY_SETS, MOST_IN_SET, MOST_EXAMPLES = 2500, 60, 4, 5


@dataclass(frozen=True)
class Picture:
    source: str
    path: str
    # Its domain, class and role, where the caption of its strip does not give them.
    details: str


@dataclass(frozen=True)
class Strip:
    caption: str
    pictures: list[Picture]


def is_audit_page(path: Path) -> bool:
    with path.open("rb") as file:
        return SIGNATURE.encode() in file.read(1000)


def write_audit_page(
    path: Path, outcome: dict[str, Any], verdict: str, dataset: Dataset, copies: pd.Series, image_size: int
) -> None:
    """`copies` numbers the rows that have an exact or a near copy by their set."""
    rows = dataset.manifest.rows.assign(role=roles(dataset)["role"]).fillna({"role": "unused"})[dataset.readable]

    def strip(caption: str, chosen: np.ndarray, columns: tuple[str, ...] = ("domain", "label", "role")) -> Strip:
        pictures = []
        for row in chosen:
            details = " · ".join(rows.at[row, name] for name in columns)
            pictures.append(Picture(_embedded(dataset, row, image_size), rows.at[row, "path"], details))
        return Strip(caption, pictures)

    cells = rows.groupby(["domain", "label"]).groups
    shown = [(domain, label) for domain in dataset.manifest.domains for label in dataset.manifest.classes]
    shown = [cell for cell in shown if cell in cells][:MOST_SHEETS]
    count = int(np.clip(MOST_SAMPLES // max(len(shown), 1), 1, SAMPLES))
    sheets: dict[str, list[Strip]] = {}
    for domain, label in shown:
        members = cells[domain, label].to_numpy()
        caption = f"{label}: {len(members):,} image(s)"
        sheets.setdefault(domain, []).append(strip(caption, sample(members, count), ("role",)))

    traits = dataset.prepared.traits
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pdg_jax.reporting", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    text = environment.get_template("audit.html.jinja").render(
        outcome,
        verdict=verdict,
        image_size=image_size,
        most_examples=MOST_EXAMPLES,
        copies=[strip(*each) for each in _copy_sets(rows, copies, dataset.prepared.digests)],
        copy_sets=copies.nunique(),
        decoded=[
            strip(sentence, sample(np.array(traits[trait]), SAMPLES))
            for trait, sentence in descriptions(dataset.prepared).items()
        ],
        sheets=sheets,
        sheets_left_out=len(cells) - len(shown),
    )
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def _copy_sets(rows: pd.DataFrame, copies: pd.Series, digests: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """A caption and a few rows for each set. Those that cross a split, a domain or a label come first."""
    names = {"role": "splits", "domain": "domains", "label": "classes"}
    crossed = rows.loc[copies.index, list(names)].groupby(copies).nunique() > 1
    for number in crossed.sum(axis=1).sort_values(ascending=False, kind="stable").index[:MOST_COPY_SETS]:
        members = rows.loc[copies.index[copies == number]]
        kind = "identical files" if len(set(digests[members.index])) == 1 else "near copies"
        across = " and ".join(words for column, words in names.items() if crossed.at[number, column])
        # One from each side of a crossing is shown before a second from any.
        order = np.argsort(members.duplicated(list(names)).to_numpy(), kind="stable")
        caption = f"{len(members):,} {kind}" + (f", in different {across}" if across else "")
        yield caption, members.index.to_numpy()[order[:MOST_IN_SET]]


def _embedded(dataset: Dataset, row: int, image_size: int) -> str:
    """The square that the model is given, as a data URL."""
    image, buffer = Image.fromarray(resize(dataset.prepared.records.image(row), image_size)), io.BytesIO()
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    # The page enlarges a small image, which would show a JPEG's blocks.
    kind = "png" if image_size <= THUMBNAIL // 2 else "jpeg"
    image.save(buffer, kind, quality=88, subsampling=0)
    return f"data:image/{kind};base64," + base64.b64encode(buffer.getvalue()).decode()
