"""What every kind of data offers, and the kinds that are plain files: a tree of folders, a table, one image."""

import abc
import dataclasses
import functools
import itertools
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Self

import pandas as pd

from pdg_jax.config import DataConfig
from pdg_jax.data.findings import Outcome
from pdg_jax.data.manifest import MAX_ROWS, Manifest, ReaderLog, normalise_name, waive_questions
from pdg_jax.data.readers.beside import read_beside
from pdg_jax.data.readers.columns import ANY_SITE_HEADING, ROLES, UnusedColumns, ask_about_sites, without_split_as_group
from pdg_jax.data.readers.finder import TABLES, Finder
from pdg_jax.data.readers.folders import Contents, report_other_files, require_utf8_names, tree_rows
from pdg_jax.data.readers.labels import parse_map, relabelled
from pdg_jax.data.readers.masks import LEFT_OUT, find_masks, without_masks
from pdg_jax.data.readers.patients import ask_about_recurring_ids, find_groups, parent_folders
from pdg_jax.data.readers.sheets import NoHeader, Sheet, Table, either, keys_for, whole_numbers
from pdg_jax.data.readers.tables import one_hot_columns, open_table, table_rows
from pdg_jax.data.readers.walking import (
    all_files,
    depths_of,
    image_files,
    is_image,
    printable,
    side_arrays,
    unread_files,
)
from pdg_jax.errors import UserError, bullets, listing, require

logger = logging.getLogger(__name__)

# Fewer folders of unlabelled images than this are unlikely to be one for each patient.
MIN_FOLDERS = 10
UNLISTED = "image file(s) under {} are in none of its Parquet files, and are left out."


class ImageFile(NamedTuple):
    name: str
    # Blank if the name leads to no file or to several.
    file: str
    # Why the row gets no prediction.
    error: str = ""


@dataclass(frozen=True)
class Source(abc.ABC):
    """Images, wherever they are kept. `sources.open_source` chooses the kind. A kind needs only `read`."""

    config: DataConfig

    @abc.abstractmethod
    def read(self) -> Manifest:
        """The labelled images, after `data.label_map`."""

    def manifest(self, labels: Literal["required", "optional"] = "required", known: Iterable[str] = ()) -> Manifest:
        """With optional labels, the `known` ones tell class folders and label columns from other ones."""
        may_lack_labels = labels == "optional" and not self.config.benchmark
        if may_lack_labels and (manifest := self._read_partly_labelled(set(map(normalise_name, known)))):
            return manifest
        manifest = self.read()
        require(
            manifest.kind == "multilabel" or not self.config.multilabel,
            "Several labels for an image need a table, with a column for each or with their names in one cell.",
        )
        manifest = dataclasses.replace(manifest, findings=waive_questions(manifest.findings, self.config))
        return manifest.with_grades(self.config.classes) if self.config.classes else manifest

    def files(self) -> Iterator[ImageFile]:
        """Every image in the data's order, even if it has no label or no file. What is left out is logged."""
        manifest = self.manifest()
        # The questions are about groups and splits, which no image's prediction depends on.
        for finding in (each for each in manifest.findings if each.outcome != Outcome.QUESTION):
            logger.warning("%s %s", finding.message, finding.advice)
        yield from map(ImageFile, manifest.rows["path"], manifest.rows["file"])

    def groups(self, log: ReaderLog) -> pd.DataFrame:
        """`group`, and `domain` if there is one, for each of `files`. Finding them takes all the rows at once."""
        rows = self._find_groups(log)
        if (rows["group"] == "").all() and not any(each.outcome == Outcome.QUESTION for each in log.findings):
            message = f"--groups needs a table, DICOM headers or paths with patients' ids. {self.config.path} has none."
            log.ask("no_groups", message, "Set data.group_column or data.group_pattern.")
        rows = rows.filter(["group"] if self.config.group_scope == "all" else ["group", "domain"])
        return rows.apply(lambda names: names.groupby(names.map(normalise_name)).transform("first"))

    @property
    def table(self) -> Table | None:
        """For its headings, if the data are one table."""
        return None

    def with_keys(self, **keys: object) -> Self:
        """The same data, read by other `data.*` keys."""
        return dataclasses.replace(self, config=dataclasses.replace(self.config, **keys))  # type: ignore[arg-type]

    def with_headings(self, headings: Mapping[str, str]) -> Self:
        """Takes those of these `*_column` keys whose columns the data have."""
        return self

    def fits_group_pattern(self, pattern: str) -> bool:
        """Whether a `data.group_pattern` that was written for other data applies to these."""
        return bool(self.config.sources)

    def raw_labels(self, label_map: dict[str, str]) -> Collection[str]:
        """The labels before any map. `label_map` only serves to find one-hot columns."""
        try:
            return self.with_keys(label_map=()).read().classes
        except UserError:  # They may have no labels. Any other error is raised again when they are read.
            return ()

    def _read_partly_labelled(self, known: set[str]) -> Manifest | None:
        """None if every image must have a label."""
        return None

    def _find_groups(self, log: ReaderLog) -> pd.DataFrame:
        manifest = self.manifest()
        log.extend(manifest)
        return manifest.rows

    def _file_rows(self) -> pd.DataFrame:
        return pd.DataFrame([each[:2] for each in self.files()], columns=["path", "file"], dtype=object)

    def _groups_in_files(self, root: Path, log: ReaderLog) -> pd.DataFrame:
        rows = self._file_rows()
        rows["group"] = find_groups(rows, root, self.config, log)
        ask_about_recurring_ids(rows, root, self.config, log)
        return rows


@dataclass(frozen=True)
class SingleImage(Source):
    path: Path

    def read(self) -> Manifest:
        raise UserError(f"{self.path} is neither a folder nor a table ({listing(TABLES, 12)}). Unpack any archive.")

    def files(self) -> Iterator[ImageFile]:
        yield ImageFile(printable(str(self.path)), str(self.path))

    def _find_groups(self, log: ReaderLog) -> pd.DataFrame:
        return self._groups_in_files(self.path.parent, log)


@dataclass(frozen=True)
class TreeSource(Source):
    root: Path

    def read(self) -> Manifest:
        log = ReaderLog()
        return relabelled(Manifest.create(tree_rows(Contents.of(self.root), self.config, log), log=log), self.config)

    def files(self) -> Iterator[ImageFile]:
        ignored, masks, walk = list[str](), list[str](), all_files(self.root)
        # A tree may be of any size here, so only so many names are held at once.
        while files := list(itertools.islice(walk, MAX_ROWS)):
            named = list(filter(is_image, files))
            arrays = side_arrays(named, self.root)
            images = dict.fromkeys(file for file in named if file not in arrays)
            found = find_masks(list(images), self.root, self.config)
            masks += map(printable, sorted(found))
            ignored += map(printable, unread_files((file for file in files if file not in images), depths_of(images)))
            yield from (ImageFile(printable(file), file) for file in images if file not in found)
        if masks:
            logger.warning("%d %s%s", len(masks), LEFT_OUT, bullets(masks, 3))
        if ignored:
            logger.warning("%d file(s) have no image extension, and are left out:%s", len(ignored), bullets(ignored))

    def fits_group_pattern(self, pattern: str) -> bool:
        return any(re.search(pattern, Path(file).relative_to(self.root).as_posix()) for file in image_files(self.root))

    def _find_groups(self, log: ReaderLog) -> pd.DataFrame:
        if self.config.levels:
            # A label map could drop rows that `files` keeps.
            return Source._find_groups(self.with_keys(label_map=(), classes=""), log)
        return self._groups_in_files(self.root, log)

    def _read_partly_labelled(self, known: set[str]) -> Manifest | None:
        config, root, contents, log = self.config, self.root, Contents.of(self.root), ReaderLog()
        images = without_masks(contents.images, root, config, log)
        require(images, f"{root} has no images.")
        require_utf8_names(images)
        folders = {name for folder in {Path(file).parent for file in images} for name in folder.relative_to(root).parts}
        if config.levels or {*known, *parse_map(config.label_map)} & set(map(normalise_name, folders)):
            return None
        report_other_files(contents, config, log)
        rows = pd.DataFrame({"path": list(map(printable, images)), "file": images, "label": ""}, dtype=object)
        no_labels = config.label_column and "data.label_column=''"
        rows, ids = read_beside(rows, contents.others + contents.parquet, root, config, log, no_labels)
        groups, parents = find_groups(rows, root, config, log, ids), parent_folders(rows["path"])
        # If these folders are not patients, the only cost is that more images are kept together.
        lacks_groups = config.group_column and not config.group_pattern and (groups == "").all()
        if lacks_groups and parents.nunique() >= MIN_FOLDERS:
            log.say("Each folder is taken as a group, unless data.group_pattern=none.")
            log.findings, groups = [each for each in log.findings if each.kind != "ids_in_names"], parents
        message = f"folder name(s) under {root} are none of the model's classes, so no image has a label."
        advice = "If they are classes, rename them with data.label_map."
        log.count("folders_unread", sorted(folders), message, advice, Outcome.FACT)
        return Manifest.create(rows.assign(group=groups), log=log, blank_labels=True)


@dataclass(frozen=True)
class TableSource(Source):
    """A spreadsheet, a list, a Parquet file or a folder of Parquet files."""

    path: Path
    # The Parquet files that `path` is or holds.
    shards: Sequence[str] = ()
    # The image files in a folder of shards.
    images: Sequence[str] = ()

    def open(self) -> tuple[Table, Finder]:
        """The rows of an opened table can be read only once."""
        return open_table(self.path, self.config, self.shards)

    @functools.cached_property
    def table(self) -> Table:
        return self.open()[0]

    def read(self) -> Manifest:
        source, log = self, ReaderLog()
        try:
            opened = source.open()
        except NoHeader as error:
            if not error.headings:
                raise
            log.refuse(str(error), f"The images are named by {keys_for('path', error.headings)}.")
            source = self.with_keys(path_column=error.headings[0])
            opened = source.open()
        rows = table_rows(*opened, source.config, log)
        unlisted = map(printable, sorted(set(self.images).difference(rows["file"])))
        advice = "To read a tree of images instead, give its own folder as data.path."
        note = "image file(s) beside the Parquet files are in none of them, and are left out."
        log.count("files_ignored", unlisted, UNLISTED.format(self.path), advice, Outcome.FACT, note)
        return Manifest.create(rows, log=log)

    def files(self) -> Iterator[ImageFile]:
        table, finder = self.open()
        if not isinstance(table, Sheet):
            rows = table.read(self._positions(table, ["path"]))
            listed = list(zip(rows["path"], rows.get("file", [""] * len(rows)), strict=True))
        else:
            at = table.position(self.config.path_column, "data.path_column")
            listed = [(row[at].strip() if at < len(row) else "", "") for _, row in table.filled_rows()]
        results, files, told = iter(finder.find_all([cell for cell, file in listed if not file])), [], False
        for cell, file in listed:
            if not file and len((found := next(results)).files) == 1 and not found.namesake:
                file = found.files[0]
                if found.moved and not told:
                    logger.info("Paths whose folders are not here are matched by their ends: %s is %s.", cell, file)
                    told = True
            files.append(file)
        distinct = [] if table.image_column else list(dict.fromkeys(filter(None, files)))
        masks = find_masks(distinct, finder.root, self.config, listed=True)
        for (cell, _), file in zip(listed, files, strict=True):
            error = "" if file else printable(finder.cause(cell)) if cell else "has a blank path"
            yield ImageFile(cell, file, "is a segmentation mask" if file in masks else error)
        if unlisted := [printable(file) for file in sorted(set(self.images).difference(files))]:
            fix = f"To classify them, give a folder that holds only them:{bullets(unlisted)}"
            logger.warning("%d %s %s", len(unlisted), UNLISTED.format(self.path), fix)

    def with_headings(self, headings: Mapping[str, str]) -> Self:
        try:
            # The header row is found by the heading of the paths.
            table = self.with_keys(path_column=headings.get("path_column", self.config.path_column)).table
        except UserError:
            table = self.table
        # A heading may also list one-hot columns.
        found = {key: name for key, name in headings.items() if table.has(name) or all(map(table.has, name.split(",")))}
        return self.with_keys(**found)

    def fits_group_pattern(self, pattern: str) -> bool:
        if self.table.has(self.config.group_column):
            return False
        return any(re.search(pattern, cell) for cell in self._cells(self.config.path_column))

    def raw_labels(self, label_map: dict[str, str]) -> Collection[str]:
        return one_hot_columns(self.table, self.config, label_map) or self._cells(self.config.label_column)

    def _cells(self, heading: str) -> set[str]:
        """The distinct cells under a heading, if the table has it."""
        table, _ = self.open()
        key = "data.path_column" if heading == self.config.path_column else "data.label_column"
        return set(table.read({"cell": table.position(heading, key)})["cell"]) if table.has(heading) else set()

    def _positions(self, table: Table, roles: Iterable[str]) -> dict[str, int]:
        headings = {role: getattr(self.config, f"{role}_column") for role in roles}
        return {role: table.position(name, f"data.{role}_column") for role, name in headings.items() if table.has(name)}

    def _find_groups(self, log: ReaderLog) -> pd.DataFrame:
        config, rows, (table, finder) = self.config, self._file_rows(), self.open()
        columns = without_split_as_group(table, self._positions(table, ["path", "group", "domain"]), config)
        if config.group_column not in (DataConfig.group_column, ""):
            columns["group"] = table.position(config.group_column, "data.group_column")
        unused = UnusedColumns(table, columns, every=False, sites=ANY_SITE_HEADING)
        cells = table.read(columns | unused.positions).reset_index(drop=True)
        rows = rows.assign(**{role: whole_numbers(cells[role]) for role in columns if role != "path"})
        rows["group"] = find_groups(rows, finder.root, config, log, unused.ids(cells))
        if "domain" not in columns and "group" not in columns:
            ask_about_recurring_ids(rows, finder.root, config, log)
        if "domain" not in columns and config.domain_column and config.group_scope != "all":
            ask_about_sites(self.path, unused.cells(cells, unused.sites), rows["group"], log)
        return rows

    def _read_partly_labelled(self, known: set[str]) -> Manifest | None:
        config, log, (table, finder) = self.config, ReaderLog(), self.open()
        has_labels = table.has(config.label_column) or one_hot_columns(table, config, parse_map(config.label_map))
        if not has_labels and config.label_column == DataConfig.label_column:
            used = {"", *(normalise_name(getattr(config, f"{role}_column")) for role in ROLES)}
            unread = {name.strip(): at for at, name in enumerate(table.header) if normalise_name(name) not in used}
            # Other columns of a Parquet file may hold the images.
            columns = {} if self.shards or not unread else self.open()[0].read(unread)
            values = {name: set(map(normalise_name, columns[name].unique())) - {""} for name in columns}
            likely = [name for name, cells in values.items() if len(cells) > 1 and cells <= known]
            message = f"column(s) of {self.path} are not read, and none is called 'label', so no image has a label."
            advice = f"If {either(likely or unread)} has the labels, set data.label_column to it; if not, to ''."
            outcome = Outcome.QUESTION if likely else Outcome.FACT
            log.count("unread_label_column", likely or unread, message, advice, outcome)
            config = dataclasses.replace(config, label_column="")
        return Manifest.create(table_rows(table, finder, config, log, blank_labels=True), log=log, blank_labels=True)
