"""What a report is made of, and how it is written."""

import base64
import io
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
from PIL import Image

from pdg_jax.errors import UserError, as_urls, listing, require
from pdg_jax.files.spreadsheets import append_csv
from pdg_jax.files.storage import read_json, replacing, write_json
from pdg_jax.scoring.score_tables import Table, in_markdown

log = logging.getLogger(__name__)

THUMBNAIL = 112
# A chart is drawn finer than it is shown, for dense screens.
DOTS_PER_INCH, SHOWN_PER_INCH = 144, 88
# In `report/`, the names of the files that a report wrote there, and of those that it adopted.
WRITTEN = ".written.json"
# How every page of ours begins.
PAGE_MARKS = (b"img-src data:; style-src 'unsafe-inline'", b"<title>Report on ")


@dataclass(frozen=True)
class Chart:
    name: str
    caption: str
    png: bytes
    # The plots that `png` has side by side, each as a PNG. A page lays them out to suit its width.
    plots: Sequence[bytes] = ()


@dataclass(frozen=True)
class Gallery:
    caption: str
    # Each an image, or a few that belong side by side, with the lines of words under it.
    images: Sequence[tuple[Image.Image | Sequence[Image.Image], str]]


# Text is a paragraph.
Item = Table | Chart | Gallery | str


@dataclass(frozen=True)
class Section:
    title: str
    items: list[Item]
    # Begins the names of its files.
    prefix: str = ""


def unless_damaged(items: Iterator[Item], what: str) -> Iterator[Item]:
    """One file that cannot be used costs a report only the figures that need it."""
    try:
        yield from items
    except UserError as error:
        yield left_out(what, error)


def left_out(what: str, error: UserError) -> str:
    """Warns with the whole message, and returns the sentence that takes the figures' place."""
    log.warning("%s are left out. %s", what, error)
    cause = re.split(r"\.\s", str(error))[0]
    return f"{what} are missing. {cause}."


def _embedded(content: bytes | Image.Image) -> str:
    if isinstance(content, bytes):
        return "data:image/png;base64," + base64.b64encode(content).decode()
    buffer = io.BytesIO()
    content.resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BILINEAR).save(buffer, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def _shown_width(png: bytes) -> int:
    return Image.open(io.BytesIO(png)).width * SHOWN_PER_INCH // DOTS_PER_INCH


def write_report(folder: Path, title: str, sections: Sequence[Section], answers: Sequence[str] = ()) -> Path:
    """`report.html`, and under `report/` each table as Markdown, CSV and LaTeX, and each chart.

    The page opens with `answers`, each a short paragraph of plain text. What follows a new line and two spaces in
    one is set as a command.
    """
    files, markdown = folder / "report", [f"# {in_markdown(title)}\n"]
    contents: dict[str, bytes] = {}
    for section in sections:
        tables = [item.markdown() for item in section.items if isinstance(item, Table)]
        markdown += [f"## {in_markdown(section.title)}\n", *tables] if tables else []
        for item in section.items:
            if isinstance(item, Table):
                text = io.StringIO()
                append_csv(text, item.frame(), header=True)
                contents[f"{section.prefix}{item.name}.csv"] = text.getvalue().encode()
                contents[f"{section.prefix}{item.name}.tex"] = item.latex().encode()
            elif isinstance(item, Chart):
                contents[f"{section.prefix}{item.name}.png"] = item.png
    contents["tables.md"] = "\n".join(markdown).encode()

    page = folder / "report.html"
    require(not page.exists() or _is_report(page), f"{page} is not from an earlier report. Move it.")
    _replace_own_files(files, contents)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pdg_jax.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters.update(
        embedded=_embedded,
        kind=lambda item: type(item).__name__,
        shown_width=_shown_width,
        # So that a narrow page breaks a line before a flag or an interval, and not inside one.
        cut_before=lambda text, pattern: re.split(f" (?={pattern})", text),
    )
    template = environment.get_template("page.html.jinja")
    html = template.render(title=title, answers=answers, sections=sections, thumbnail=THUMBNAIL)
    _write(page, as_urls(html).encode())
    return page


def _is_report(page: Path) -> bool:
    with page.open("rb") as file:
        start = file.read(1000)
    return not start or all(mark in start for mark in PAGE_MARKS)


def _replace_own_files(folder: Path, contents: dict[str, bytes]) -> None:
    """Writes these files and deletes those of the last report that are not among them. Any other file stays."""
    require(not folder.is_file(), f"{folder} is a file, where the report needs a folder. Move it.")
    present = {each.name for each in folder.glob("*")}
    earlier, adopted = _earlier_files(folder, present)
    foreign = sorted(present & set(contents) - earlier - adopted)
    require(not foreign, f"{folder} has {listing(foreign)}, which no earlier report wrote. Move or rename them.")
    # Listed before they are written, so that what a stopped report leaves is known to be ours.
    kept = sorted(adopted - set(contents))
    write_json(folder / WRITTEN, {"written": sorted(earlier | set(contents)), "adopted": kept})
    for name, content in contents.items():
        _write(folder / name, content)
    for name in earlier - set(contents):
        (folder / name).unlink(missing_ok=True)
    write_json(folder / WRITTEN, {"written": sorted(contents), "adopted": kept})


def _earlier_files(folder: Path, present: set[str]) -> tuple[set[str], set[str]]:
    """The names that a report wrote, and those that it may replace but never delete."""
    if WRITTEN in present:
        listed = read_json(folder / WRITTEN)
        require(
            isinstance(listed, dict) and all(isinstance(listed.get(key), list) for key in ("written", "adopted")),
            f"{folder / WRITTEN} is damaged. Delete it.",
        )
        return present & set(map(str, listed["written"])), present & set(map(str, listed["adopted"]))
    # With no list, a file beside a report's tables is ours only once a report writes that name.
    tables = folder / "tables.md"
    return set(), present if tables.is_file() and tables.read_bytes().startswith(b"# Report on ") else set()


def _write(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)
