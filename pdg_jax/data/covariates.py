"""Other columns of the data's table, such as age or scanner, as categories or as numbers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pdg_jax.config import DataConfig
from pdg_jax.data.manifest import OTHER_COLUMN, Manifest, normalise_name
from pdg_jax.errors import UserError, listing, require, unknown

# A column with no more distinct numbers than this holds codes, and not a measurement.
MOST_CODES = 10
MISSING = re.compile(r"|n/?a|#n/a|<na>|nan|null|unknown|missing|\?|-")
NOT_GIVEN = "not given"


@dataclass(frozen=True)
class Covariate:
    name: str
    # Each row's text, in one spelling. Blank where it is not given.
    cells: pd.Series
    # If the cells are measurements. NaN for a blank.
    numbers: np.ndarray | None = None

    @classmethod
    def of(cls, name: str, cells: pd.Series) -> "Covariate":
        plain = cells.map({cell: normalise_name(cell) for cell in cells.unique()}).astype(object)
        missing = plain.isin([cell for cell in plain.unique() if MISSING.fullmatch(cell)])
        cells = cells.groupby(plain).transform("first").mask(missing, "")
        distinct = pd.Series(plain[~missing].unique(), dtype=object)
        values = pd.to_numeric(distinct.str.replace(",", "."), errors="coerce").replace([np.inf, -np.inf], np.nan)
        if values.nunique() <= MOST_CODES or values.notna().mean() < 0.5:
            return cls(name, cells)
        # The comma of 1,234 may also separate thousands.
        thousands = distinct[distinct.str.fullmatch(r"-?[1-9]\d{0,2},\d{3}")]
        decimal_commas = distinct.str.contains(",").sum() > len(thousands)
        doubtful = [*distinct[values.isna()], *([] if decimal_commas else thousands)]
        fix = "Write each as a plain number, or leave it blank."
        require(not doubtful, f"The column {name!r} has numbers, and also {listing(map(repr, doubtful), 4)}. {fix}")
        return cls(name, cells, plain.map(dict(zip(distinct, values, strict=True))).to_numpy(float))

    @classmethod
    def in_rows(cls, rows: pd.DataFrame, name: str, key: str) -> "Covariate":
        """Of a manifest's rows. `key` is what names the column. `domain` is the domain, wherever that came from."""
        known = {"domain": "domain"} | {normalise_name(each): OTHER_COLUMN + each for each in headings_of(rows)}
        if normalise_name(name) not in known:
            error = unknown(f"column in {key}", name, ["domain", *headings_of(rows)])
            raise UserError(f"{error} For any other column, give a table that has it as data.path.")
        return cls.of(name, rows[known[normalise_name(name)]])

    def take(self, rows: np.ndarray) -> "Covariate":
        numbers = None if self.numbers is None else self.numbers[rows]
        return Covariate(self.name, self.cells.iloc[rows].reset_index(drop=True), numbers)

    def categories(self, edges: Sequence[float] = ()) -> pd.Categorical:
        """Numbers are cut at the `edges`, or else at their quartiles. An edge belongs to the range above it."""
        numbers = self.numbers
        if edges and numbers is None:
            numbers = pd.to_numeric(self.cells, errors="coerce").to_numpy(float)
            words = self.cells[np.isnan(numbers) & (self.cells != "")].unique()
            require(not len(words), f"The column {self.name!r} cannot be cut at numbers: it has {listing(words, 4)}.")
        if numbers is None or np.isnan(numbers).all():
            names = [*sorted(set(self.cells.unique()) - {"", NOT_GIVEN}), NOT_GIVEN]
            return pd.Categorical(self.cells.replace("", NOT_GIVEN), names).remove_unused_categories()
        quartiles = np.nanquantile(numbers, (0.25, 0.5, 0.75), method="nearest")
        cuts = sorted(set(edges) or {float(f"{each:.4g}") for each in quartiles})
        ranges = [f"{low:g} to under {high:g}" for low, high in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
        names = [f"under {cuts[0]:g}", *ranges, f"{cuts[-1]:g} or more", NOT_GIVEN]
        codes = np.where(np.isnan(numbers), len(names) - 1, np.searchsorted(cuts, numbers, "right"))
        return pd.Categorical.from_codes(codes, pd.Index(names)).remove_unused_categories()


def headings_of(rows: pd.DataFrame) -> list[str]:
    """Of the other columns in a manifest's rows."""
    return [name.removeprefix(OTHER_COLUMN) for name in rows.columns if name.startswith(OTHER_COLUMN)]


def split_edges(entry: str) -> tuple[str, list[float]]:
    """`age:40:60` is the column `age`, cut at 40 and 60."""
    found = re.fullmatch(r"(.+?)((?::\s*-?\d+(?:\.\d+)?\s*)*)", entry, re.DOTALL)
    assert found
    return found[1].strip(), [float(edge) for edge in found[2].split(":")[1:]]


def listed(names: str) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, names.split(",")))))


def confounders(manifest: Manifest, config: DataConfig, training: np.ndarray) -> list[Covariate]:
    """Those of `data.confounders`. It refuses any from which the `training` rows can give no offset."""
    found = [Covariate.in_rows(manifest.rows, name, "data.confounders") for name in listed(config.confounders)]
    for each in found:
        if fault := _fault(each.take(training), manifest.labels.values[training]):
            raise UserError(f"Take {each.name!r} out of data.confounders: among the training images, {fault}.")
    return found


def _fault(column: Covariate, labels: np.ndarray) -> str:
    given = column.cells[column.cells != ""]
    if column.cells.nunique() == 1:
        return "it is the same for all, so it cannot be a shortcut"
    if column.numbers is None:
        is_id = given.nunique() > max(len(column.cells) / 2, MOST_CODES)
    else:
        is_id = given.is_unique and not np.nansum(column.numbers % 1)
    if is_id:
        return "it is unique to nearly every image, as an id is, so nothing can be learnt about its values"
    if column.numbers is None and is_copy_of_label(column.cells.to_numpy(), labels):
        return "it is a copy of the label, so no image could show the label apart from it"
    return ""


def is_copy_of_label(values: np.ndarray, labels: np.ndarray) -> bool:
    """Whether each value has a single class or, with several labels, always has or always lacks one of them."""
    columns = pd.DataFrame(labels).where(lambda cells: cells >= 0)
    return bool(((columns.groupby(values).nunique() <= 1).all() & (columns.nunique() > 1)).any())
