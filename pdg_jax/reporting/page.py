"""What a report is made of, and how it is written."""

import base64
import io
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
from PIL import Image

from pdg_jax.errors import require
from pdg_jax.evaluation.score_tables import Table, in_markdown
from pdg_jax.files.spreadsheets import write_csv
from pdg_jax.files.storage import replacing

THUMBNAIL = 112


@dataclass(frozen=True)
class Chart:
    name: str
    caption: str
    png: bytes


@dataclass(frozen=True)
class Gallery:
    caption: str
    # Each with the words under it.
    images: list[tuple[Image.Image, str]]


# Text is a paragraph.
Item = Table | Chart | Gallery | str


@dataclass(frozen=True)
class Section:
    title: str
    items: list[Item]
    # Begins the names of its files.
    prefix: str = ""


def _embedded(content: bytes | Image.Image) -> str:
    if isinstance(content, bytes):
        return "data:image/png;base64," + base64.b64encode(content).decode()
    buffer = io.BytesIO()
    content.resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BILINEAR).save(buffer, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def write_report(folder: Path, title: str, sections: Sequence[Section]) -> Path:
    """`report.html`, and under `report/` each table as Markdown, CSV and LaTeX, and each chart."""
    files, markdown = folder / "report", [f"# {in_markdown(title)}\n"]
    require(not files.exists() or (files / "tables.md").exists(), f"{files} is not from an earlier report. Move it.")
    shutil.rmtree(files, ignore_errors=True)
    for section in sections:
        tables = [item.markdown() for item in section.items if isinstance(item, Table)]
        markdown += [f"## {in_markdown(section.title)}\n", *tables] if tables else []
    _write_text(files / "tables.md", "\n".join(markdown))
    for section in sections:
        for item in section.items:
            if isinstance(item, Table):
                write_csv(files / f"{section.prefix}{item.name}.csv", item.frame())
                _write_text(files / f"{section.prefix}{item.name}.tex", item.latex())
            elif isinstance(item, Chart):
                (files / f"{section.prefix}{item.name}.png").write_bytes(item.png)

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pdg_jax.reporting", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(embedded=_embedded, kind=lambda item: type(item).__name__)
    _write_text(
        folder / "report.html", environment.get_template("page.html.jinja").render(title=title, sections=sections)
    )
    return folder / "report.html"


def _write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
