"""The CSV files that we write, in which a user's text stays text."""

import re
from pathlib import Path
from typing import IO, Any

import pandas as pd

from pdg_jax.files.storage import replacing

# What a spreadsheet would run as a formula, with any apostrophes before it. A plain number is not one.
_FORMULA = re.compile(r"(?![+-]?\d+(\.\d+)?$)'*[=+\-@\t\r]")


def as_text(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def from_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell


def append_csv(file: IO[str], table: pd.DataFrame, header: bool) -> None:
    text = {name: table[name].map(as_text) for name in table if not pd.api.types.is_numeric_dtype(table[name])}
    table.assign(**text).rename(columns=as_text).to_csv(file, index=False, header=header, lineterminator="\n")


def open_csv(path: Path) -> IO[str]:
    return path.open("w", encoding="utf-8", newline="")


def write_csv(path: Path, table: pd.DataFrame) -> None:
    with replacing(path) as scratch, open_csv(scratch) as file:
        append_csv(file, table, header=True)


def read_csv(path: Path, stride: int = 1) -> pd.DataFrame:
    """Every `stride`-th row of a file that `write_csv` wrote, as text."""
    options: dict[str, Any] = {"dtype": object, "keep_default_na": False}
    table = pd.read_csv(path, skiprows=lambda line: line > 0 and (line - 1) % stride != 0, **options)
    # A row that was cut short lacks its last cells.
    return table.fillna("").map(from_text)
