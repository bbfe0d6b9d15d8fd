"""CSV, TSV and XLSX files, as people save them, to columns of text."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from pdg_jax.data.manifest import MAX_ROWS, check_rows, folded
from pdg_jax.errors import UserError, bullets, listing, require, unknown

SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".xls")
DELIMITERS = ",;\t|"
# Titles and notes may take this many rows above the header.
HEADER_WITHIN = 50

Row = tuple[int, Sequence[str]]


@dataclass(frozen=True)
class Sheet:
    """A table whose header has been found. `rows` yields each later row once, with its number in the file."""

    path: Path
    header: Sequence[str]
    rows: Iterator[Row]

    def has(self, column: str) -> bool:
        return bool(column) and folded(column) in map(folded, self.header)

    def position(self, column: str, key: str) -> int:
        """Where a column is. An exact spelling settles a tie."""
        alike = [index for index, name in enumerate(self.header) if folded(name) == folded(column)]
        if not alike:
            raise UserError(f"{self.path}: {unknown('column', column, filter(None, self.header))} Set {key}.")
        exact = [index for index in alike if self.header[index] == column]
        chosen = alike if len(alike) == 1 else exact
        require(
            len(chosen) == 1,
            f"{self.path}: columns {listing(f'{index + 1} ({self.header[index]!r})' for index in alike)} could each be "
            f"{column!r}. Set {key} to the exact heading of one, or rename one.",
        )
        return chosen[0]

    def filled_rows(self) -> Iterator[Row]:
        """Without blank rows and repeats of the header."""
        return ((number, row) for number, row in self.rows if "".join(row).strip() and row != self.header)

    def read(self, columns: dict[str, int]) -> pd.DataFrame:
        """The cells at the given positions, trimmed, indexed by row number."""
        width = len(self.header)
        numbers, cells, overlong = [], [], []
        for number, row in self.filled_rows():
            if len(row) > width and "".join(row[width:]).strip():
                overlong.append(f"row {number}")
            numbers.append(number)
            cells.append([row[index].strip() if index < len(row) else "" for index in columns.values()])
        require(not overlong, f"{self.path}: these rows have more cells than the header:{bullets(overlong)}")
        return pd.DataFrame(cells, index=numbers, columns=list(columns), dtype=str)


def open_sheet(path: Path, column: str, key: str = "", encoding: str = "utf-8", sheet: str = "") -> Sheet:
    """Finds the header, and with it the delimiter or the worksheet, by a column that the table must have."""
    require(path.is_file(), f"{path} does not exist.")
    workbook = path.suffix.lower() in (".xlsx", ".xlsm", ".xls")
    readings = _worksheets(path, sheet) if workbook else _delimited(path, encoding)
    found, widest = {}, list[str]()
    for name, rows in readings.items():
        for _, row in itertools.islice(rows, HEADER_WITHIN):
            if folded(column) in map(folded, row):
                found[name] = Sheet(path, row, rows)
                break
            widest = max(widest, [cell for cell in row if cell.strip()], key=len)
    require(found or widest, f"{path} is empty.")
    if not found:
        raise UserError(f"{path}: {unknown('column', column, widest)}" + (f" Set {key}." if key else ""))
    require(
        not workbook or len(found) == 1,
        f"{path}: the sheets {listing(map(repr, found))} each have a {column!r} column. Choose one with data.sheet.",
    )
    return max(found.values(), key=lambda each: len(each.header))


def read_columns(path: Path, columns: Sequence[str]) -> pd.DataFrame:
    """Named columns of a table that a benchmark's owner published."""
    sheet = open_sheet(path, columns[0])
    return sheet.read({column: sheet.position(column, "data.path to the published files") for column in columns})


def whole_numbers(cells: pd.Series) -> pd.Series:
    """`1.0` as `1`, which is what a column with a blank in it becomes in pandas. `007` stays."""
    return cells.str.replace(r"^(-?\d+)(?:\.0+|,00?)$", r"\1", regex=True)


def _delimited(path: Path, encoding: str) -> dict[str, Iterator[Row]]:
    with path.open("rb") as file:
        # Counting line ends takes a moment, where parsing too long a table would take minutes.
        ends, closed = {b"\n": 0, b"\r": 0}, False
        while max(ends.values()) <= MAX_ROWS + 1 and (block := file.read(1 << 22)):
            ends = {end: count + block.count(end) for end, count in ends.items()}
            closed = block[-1:] in ends
    check_rows(max(ends.values()) - closed)
    return {delimiter: _records(path, encoding, delimiter) for delimiter in DELIMITERS}


def _records(path: Path, encoding: str, delimiter: str) -> Iterator[Row]:
    try:
        with path.open(encoding="utf-8-sig" if encoding == "utf-8" else encoding, newline="") as file:
            yield from enumerate(csv.reader(file, delimiter=delimiter, skipinitialspace=True), 1)
    except (UnicodeError, LookupError) as error:
        raise UserError(
            f"{path} is not {encoding} text ({error}). Save it as UTF-8, or set data.encoding: "
            "for example cp1252, or utf-16 for Excel's 'Unicode Text'."
        ) from error
    except csv.Error as error:
        raise UserError(f"{path} cannot be read as a table: {error}. Is a quotation mark left open?") from error


def _worksheets(path: Path, wanted: str) -> dict[str, Iterator[Row]]:
    import python_calamine

    try:
        workbook = python_calamine.CalamineWorkbook.from_path(path)
        if wanted and wanted not in workbook.sheet_names:
            raise unknown("data.sheet", wanted, workbook.sheet_names)
        names = [wanted] if wanted else workbook.sheet_names
        return {name: _cells(workbook.get_sheet_by_name(name).to_python(skip_empty_area=False)) for name in names}
    except python_calamine.CalamineError as error:
        raise UserError(f"{path} is not an Excel workbook that can be opened: {error}") from error


def _cells(rows: Iterable[Sequence[object]]) -> Iterator[Row]:
    """Excel keeps every number as a float."""
    for number, row in enumerate(rows, 1):
        yield number, [re.sub(r"\.0$", "", str(cell)) if isinstance(cell, float) else str(cell) for cell in row]
