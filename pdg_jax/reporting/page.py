"""The parts of a page, and how the page and a report's other files are written."""

import base64
import io
import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
from PIL import Image

from pdg_jax.errors import UserError, listing, require
from pdg_jax.files.spreadsheets import append_csv
from pdg_jax.files.storage import read_json, replacing, write_json
from pdg_jax.scoring.score_tables import Table, in_markdown
from pdg_jax.urls import as_urls

log = logging.getLogger(__name__)

# A picture is shown at the first size, and holds the second for when it is enlarged.
THUMBNAIL, ENLARGED = 128, 256
# A chart is drawn finer than it is shown, for dense screens.
DOTS_PER_INCH, SHOWN_PER_INCH = 144, 88
# In `report/`, the names of the files that a report wrote there, and of those that it may overwrite.
WRITTEN = ".written.json"
# How every report begins.
PAGE_MARKS = (b"img-src data:; style-src 'unsafe-inline'", b"<title>Report on ")


@dataclass(frozen=True)
class Chart:
    name: str
    caption: str
    # Each a PNG. A page lays them out to suit its width.
    plots: Sequence[bytes]
    # The same plots, by the extension of a vector format.
    vectors: Mapping[str, Sequence[bytes]] = field(default_factory=dict)

    def tiled(self, columns: int = 3) -> bytes:
        """All the plots as one PNG."""
        images, buffer = [Image.open(io.BytesIO(plot)) for plot in self.plots], io.BytesIO()
        width, height = max(image.width for image in images), max(image.height for image in images)
        size = (width * min(len(images), columns), height * math.ceil(len(images) / columns))
        sheet = Image.new("RGB", size, "white")
        for at, image in enumerate(images):
            sheet.paste(image, (width * (at % columns + 1) - image.width, height * (at // columns)))
        sheet.save(buffer, "PNG")
        return buffer.getvalue()


@dataclass(frozen=True)
class Gallery:
    caption: str
    # Each an image, or a few that belong side by side, with the text under it.
    images: Sequence[tuple[Image.Image | Sequence[Image.Image], str]]
    # If given, each one's tooltip.
    paths: Sequence[str] = ()


# A string is a paragraph, and a list has bullets.
Item = Table | Chart | Gallery | str | list[str]


@dataclass(frozen=True)
class Section:
    title: str
    items: list[Item]
    # Begins the names of its files.
    prefix: str = ""


def unless_damaged(items: Iterator[Item], what: str) -> Iterator[Item]:
    """A damaged file costs a report only the figures that need it."""
    try:
        yield from items
    except UserError as error:
        yield left_out(what, error)


def left_out(what: str, error: UserError) -> str:
    """Logs the full message, and returns the sentence that replaces the figures."""
    log.warning("%s are left out. %s", what, error)
    cause = re.split(r"\.\s", str(error))[0]
    return f"{what} are missing. {cause}."


def _data_url(content: bytes | Image.Image) -> str:
    kind = "png"
    if not isinstance(content, bytes):
        side, buffer = min(max(content.size), ENLARGED), io.BytesIO()
        # The page enlarges a small image, which would show a JPEG's blocks.
        kind = "png" if side <= THUMBNAIL // 2 else "jpeg"
        content.resize((side, side), Image.Resampling.BILINEAR).save(buffer, kind, quality=85, subsampling=0)
        content = buffer.getvalue()
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def write_page(path: Path, title: str, sections: Sequence[Section], summary: Sequence[str], **options: str) -> None:
    """The page opens with the paragraphs of `summary`. In each, what follows a new line and two spaces is a command.

    `options` may give the `generator` that marks the page, and the summary's `tone`: "ready", "warning" or "error".
    """
    loader = jinja2.PackageLoader("pdg_jax.reporting", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters.update(
        data_url=_data_url,
        kind=lambda item: type(item).__name__,
        shown_width=lambda png: Image.open(io.BytesIO(png)).width * SHOWN_PER_INCH // DOTS_PER_INCH,
        # So that a narrow page breaks a line before a flag or an interval, and not inside one.
        cut_before=lambda text, pattern: re.split(f" (?={pattern})", text),
    )
    template = environment.get_template("page.html.jinja")
    html = template.render(options, title=title, summary=summary, sections=sections, thumbnail=THUMBNAIL)
    _write(path, as_urls(html).encode(errors="backslashreplace"))


def start_of(page: Path) -> bytes:
    with page.open("rb") as file:
        return file.read(1000)


def write_report(folder: Path, title: str, sections: Sequence[Section], summary: Sequence[str] = ()) -> Path:
    """`report.html`, and under `report/` each table as Markdown, CSV and LaTeX, and each chart as PNG, PDF and SVG."""
    page, markdown, contents = folder / "report.html", [f"# {in_markdown(title)}\n"], dict[str, bytes]()
    start = start_of(page) if page.exists() else b""
    require(not start or all(mark in start for mark in PAGE_MARKS), f"{page} is not from an earlier report. Move it.")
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
                contents[f"{section.prefix}{item.name}.png"] = item.tiled()
                for extension, plots in item.vectors.items():
                    for number, plot in enumerate(plots, 1):
                        contents[f"{section.prefix}{item.name}{f'-{number}' * (len(plots) > 1)}.{extension}"] = plot
    _replace_own_files(folder / "report", contents | {"tables.md": "\n".join(markdown).encode()})
    write_page(page, title, sections, summary)
    return page


def _replace_own_files(folder: Path, contents: dict[str, bytes]) -> None:
    """Writes these files and deletes those of the last report that are not among them. Any other file stays."""
    require(not folder.is_file(), f"{folder} is a file, where the report needs a folder. Move it.")
    present = {each.name for each in folder.glob("*")}
    earlier, adopted = _earlier_files(folder, present)
    foreign = sorted(present & set(contents) - earlier - adopted)
    require(not foreign, f"{folder} has {listing(foreign)}, which no earlier report wrote. Move or rename them.")
    # Listed before they are written, so that an interrupted report's files are still recognised.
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
