"""Rows from a user's table: a spreadsheet, a list, or Parquet."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from pdg_jax.config import DataConfig
from pdg_jax.data.findings import Outcome
from pdg_jax.data.manifest import OTHER_COLUMN, ReaderLog, check_classes, held_out_names, infers_roles, normalise_name
from pdg_jax.data.readers.columns import (
    NO,
    YES,
    UnusedColumns,
    ask_for_domain,
    named_columns,
    named_splits,
    other_columns,
    split_column,
    splits_by_folder,
    splits_by_name,
    without_split_as_group,
)
from pdg_jax.data.readers.finder import Finder, mirror
from pdg_jax.data.readers.labels import mapped, parse_map
from pdg_jax.data.readers.levels import folder_below
from pdg_jax.data.readers.lists import open_list
from pdg_jax.data.readers.masks import count_masks, find_masks
from pdg_jax.data.readers.metadata import Metadata, is_metadata
from pdg_jax.data.readers.multilabel import with_several_labels
from pdg_jax.data.readers.naming import NO_DOMAIN, NO_LABEL, are_placeholders
from pdg_jax.data.readers.parquet import Shards
from pdg_jax.data.readers.patients import find_groups, parent_folders, relative_paths
from pdg_jax.data.readers.sheets import NoHeader, Table, open_sheet, whole_numbers
from pdg_jax.errors import bullets, listing, require
from pdg_jax.urls import bucket_url, url_of


def finder_for(path: Path, config: DataConfig) -> Finder:
    folder = (path if path.is_dir() else path.parent) / Path(config.image_folder).expanduser()
    url = bucket_url(config.image_folder) or bucket_url(url_of(folder) or "")
    return Finder(mirror(url, names_only=True) if url and url != url_of(path) else folder)


def open_table(
    path: Path, config: DataConfig, shards: Sequence[str] = (), finder: Finder | None = None
) -> tuple[Table, Finder]:
    """`shards` are the Parquet files that `path` is or holds."""
    finder = finder or finder_for(path, config)
    if infers_roles(config) and config.path_column == DataConfig.path_column and is_metadata(str(path), config):
        return Metadata.open(path, [path], config), finder
    if shards:
        return Shards.open(path, [Path(shard) for shard in shards], config.path_column, config.infer_roles), finder
    try:
        return open_sheet(path, config, finder.names_image, " Set data.path_column."), finder
    except NoHeader:
        if listed := open_list(path, config, finder):
            return listed, finder
        raise


def table_rows(
    table: Table, finder: Finder, config: DataConfig, log: ReaderLog, blank_labels: bool = False
) -> pd.DataFrame:
    """With `blank_labels`, an image may have no label, and a blank `data.label_column` says that none has.

    It continues after an error, so that one refusal lists them all.
    """
    path, label_map, infers = table.path, parse_map(config.label_map), infers_roles(config)
    unlabelled = blank_labels and not config.label_column
    one_hot = [] if unlabelled else one_hot_columns(table, config, label_map)
    needed = ["path"] * (not table.image_column) + ["label"] * (not (one_hot or unlabelled))
    columns = {f"is {name}": table.position(name, "data.label_column") for name in one_hot}
    columns |= without_split_as_group(table, named_columns(table, config, needed, log), config)
    if "path" in needed and "path" not in columns:
        log.stop_if_refused()
    unused = UnusedColumns(table, columns, every="domain" not in columns and bool(held_out_names(config)))
    others = other_columns(table, config, log)
    rows = table.read(columns | others | (unused.positions if infers else {}))
    require(len(rows), f"{path} has a header and no rows.")
    rows = rows.assign(**{name: whole_numbers(rows[name]) for name in columns | others if name != "path"})
    usual = unused.cells(rows, unused.usual if infers else ())
    rows = rows.assign(**{OTHER_COLUMN + name: cells for name, cells in usual.items()})
    headings = {role: table.header[at].strip() for role, at in columns.items()}
    infers_split = infers and "split" not in columns and bool(config.split_column)
    if infers_split and (heading := split_column(unused.cells(rows, unused.splits), log)):
        headings["split"], rows["split"] = heading, unused.cells(rows, [heading])[heading]
    log.say(table.layout)
    if isinstance(table, Shards):
        if infers:
            table.refuse_bare_numbers(rows, headings, label_map, log)
        open_roles = [role for role in ("split", "domain") if role not in rows and getattr(config, f"{role}_column")]
        rows = rows.assign(**table.named_by_shards(rows["shard"], open_roles, log))
    if isinstance(table, Metadata) and path.is_dir() and "domain" not in rows and config.domain_column:
        rows = rows.assign(**table.domains_by_folder(rows, config, log))
    _describe_columns(table, headings, config.multilabel, log)
    if "domain" not in rows:
        log.say("No column gives a domain.")
        if infers and config.domain_column == DataConfig.domain_column:
            ask_for_domain(unused, rows, headings.get("split", ""), config, log)

    if one_hot and not config.multilabel:
        rows["label"] = _from_one_hot(path, rows, one_hot, "" in label_map, blank_labels, log)
    rows["given label"] = rows.get("label", "")
    if not one_hot and "label" not in rows:
        rows["label"] = ""
    elif config.multilabel:
        rows = with_several_labels(path, rows, one_hot, config, blank_labels, log)
    else:
        rows = _with_classes(path, rows, config, blank_labels, log)
    _refuse(path, "have a blank path", rows["path"][rows["path"] == ""], log)
    if "domain" in rows:
        blank = (rows["domain"] == "") | (infers & are_placeholders(rows["domain"], NO_DOMAIN))
        problem = "have a blank domain, or a placeholder (fill it in, or pool all sites with data.domain_column='')"
        _refuse(path, problem, rows["path"][blank], log)
    if "split" in headings:
        rows["split"] = _splits(path, headings["split"], rows["split"], infers, log)
    rows = _with_files(path, rows[rows["path"] != ""], finder, config, log)
    if not len(rows):
        log.stop_if_refused()
    masks = (
        set() if table.image_column else find_masks(rows["file"].unique().tolist(), finder.root, config, listed=True)
    )
    count_masks(masks, log)
    rows = rows[~rows["file"].isin(masks)]
    paths = relative_paths(rows, finder.root) if infers else rows["path"]
    if infers_split and "split" not in rows:
        # A folder `train` that has its own table is no class's, even if a class is called so.
        roles = rows.drop(columns="label") if isinstance(table, Metadata) and all(table.depths) else rows
        rows = rows.assign(**(splits_by_folder(roles, paths, log) or splits_by_name(rows, paths, log)))
    if "split" not in rows:
        log.say("No column gives a split.")
    if infers:
        folders = _folders_below_classes(rows, paths)
        rows["group"] = find_groups(rows.assign(**folders), finder.root, config, log, unused.ids(rows))
    rows = _without_repeats(path, rows, log)
    log.stop_if_refused()
    return rows


def _describe_columns(table: Table, headings: dict[str, str], multilabel: bool, log: ReaderLog) -> None:
    if table.image_column:
        log.say(f"The images are stored in the column {table.image_column!r}.")
    else:
        log.say(f"The image is named by the column {headings['path']!r}.")
    if one_hot := [repr(heading) for role, heading in headings.items() if role.startswith("is ") and not multilabel]:
        log.say(f"The class is whichever of the columns {listing(one_hot, 12)} has a 1.")
    for role in ("label", "group", "domain", "split"):
        if role in headings:
            log.say(f"The {role.replace('label', 'class')} is the column {headings[role]!r}.")


def _row_names(cells: pd.Series) -> pd.Series:
    names = [f"row {number}: {cell}" for number, cell in zip(cells.index.tolist(), cells.tolist(), strict=True)]
    return pd.Series(names, cells.index, dtype=object)


def _refuse(path: Path, problem: str, cells: pd.Series, log: ReaderLog) -> None:
    if len(cells):
        log.refuse(f"{path}: {len(cells)} row(s) {problem}:{bullets(_row_names(cells))}")


def _with_classes(
    path: Path, rows: pd.DataFrame, config: DataConfig, blank_labels: bool, log: ReaderLog
) -> pd.DataFrame:
    """Applies the label map. A placeholder such as #N/A is a blank, unless the config names it."""
    label_map, labels = parse_map(config.label_map), rows["label"]
    check_classes(labels.nunique())
    named = {*label_map, *map(normalise_name, [*label_map.values(), *config.classes.split(",")])}
    missing = are_placeholders(labels, NO_LABEL) & infers_roles(config)
    missing &= labels.isin([name for name in labels[missing].unique() if normalise_name(name) not in named])
    placeholders = listing(map(repr, labels[missing].unique()), 4)
    if placeholders:
        log.say(f"The label {placeholders} is read as a blank.")
    rows = rows.assign(label=labels.mask(missing, ""))
    stay_blank = (rows["label"] == "") & ("" not in label_map)
    if not blank_labels:
        key = shlex.quote(",".join([*config.label_map, "="]))
        problem = f"have a blank label{placeholders and f', or the placeholder {placeholders}'}"
        fix = f"data.label_map={key} leaves them out, and '=CLASS' in its place gives them a class"
        _refuse(path, f"{problem} ({fix})", rows["path"][stay_blank], log)
    if label_map:
        kept = mapped(rows[~stay_blank], config.label_map, path, _row_names(rows["path"][~stay_blank]), log)
        rows = rows.assign(label=rows["label"].where(stay_blank, kept["label"])).dropna(subset="label")
        require(len(rows), f"{path}: the label map leaves out every row.")
    return rows


def one_hot_columns(table: Table, config: DataConfig, label_map: dict[str, str]) -> list[str]:
    """With no label column: the columns that `data.label_column` lists, or else those that the map names."""
    if table.has(config.label_column):
        return []
    if "," in config.label_column:
        return [name.strip() for name in config.label_column.split(",")]
    mapped_headings = [name.strip() for name in table.header if name.strip() and normalise_name(name) in label_map]
    return [] if config.multilabel else mapped_headings


def _from_one_hot(
    path: Path, rows: pd.DataFrame, names: list[str], zeros_allowed: bool, empty_allowed: bool, log: ReaderLog
) -> pd.Series:
    """A row with no 1 gets a blank label, if it is allowed. Zeros say "none of these", and empty cells say nothing."""
    cells = pd.DataFrame({name: rows[f"is {name}"].str.lower() for name in names})
    ticked = cells.isin(YES)
    ticks = ticked.sum(axis=1)
    may_be_blank = ((cells == "").all(axis=1) & empty_allowed) | zeros_allowed
    wrong = (ticks > 1) | ((ticks == 0) & ~may_be_blank) | ~(ticked | cells.isin(NO)).all(axis=1)
    hint = "is a column missing from data.label_map? If labels can occur together, set data.multilabel=True"
    problem = f"do not have a 1 in exactly one of {listing(names)} ({hint})"
    _refuse(path, problem, rows["path"][wrong], log)
    return ticked.idxmax(axis=1).astype(str).where((ticks == 1) | wrong, "")


def _splits(path: Path, heading: str, cells: pd.Series, infers: bool, log: ReaderLog) -> pd.Series:
    named = named_splits(heading, cells.unique(), infers)
    problem = f"have a split other than train, validation or test (to ignore {heading!r}, set data.split_column='')"
    _refuse(path, problem, cells[~cells.isin(list(named))], log)
    if renamed := [f"{name} as {split}" for name, split in sorted(named.items()) if name != split]:
        log.say(f"Splits are read by their names: {listing(renamed)}.")
    return cells.map(lambda cell: named.get(cell, ""))


def _with_files(path: Path, rows: pd.DataFrame, finder: Finder, config: DataConfig, log: ReaderLog) -> pd.DataFrame:
    """Fills in each blank `file`. Rows that have none are refused, or skipped under `data.skip_unreadable`."""
    rows = rows.assign(file=rows.get("file", ""))
    cells = rows["path"][rows["file"] == ""]
    if cells.empty:
        return rows
    found = pd.DataFrame(finder.find_all(cells.tolist()), cells.index)
    counts, files = found["files"].map(len), found["files"].map(lambda each: each[0] if each else "")
    missing = (counts == 0) | (found["namesake"] & infers_roles(config))

    def with_causes(wrong: pd.Series) -> pd.Series:
        # Only the rows that a message shows need their cause.
        causes = [f"{cell} {finder.cause(cell)}" if at < 8 else cell for at, cell in enumerate(cells[wrong])]
        return pd.Series(causes, cells.index[wrong], dtype=object)

    absent = f"name no file under {finder.root}"
    if missing.sum() == len(rows):
        _refuse(path, f"{absent} (data.image_folder sets that folder)", with_causes(missing), log)
    elif config.skip_unreadable:
        message = f"row(s) of {path} {absent}, and are skipped."
        note = "row(s) of the table have no image, and are skipped."
        log.count("files_missing", _row_names(with_causes(missing)), message, "", Outcome.FIXED, note)
    else:
        fix = "data.skip_unreadable=True skips and counts them; data.image_folder sets that folder"
        _refuse(path, f"{absent} ({fix})", with_causes(missing), log)
    problem = f"could mean several files under {finder.root} (data.image_folder narrows the search)"
    _refuse(path, problem, with_causes(counts > 1), log)
    message = f"row(s) of {path} name folders that are not here. Each is matched by the end of its path."
    advice = "Paths relative to the table, or to data.image_folder, need no matching."
    affected = _row_names((cells + " is read as " + files)[found["moved"] & ~missing])
    log.count("paths_replaced", affected, message, advice, Outcome.FIXED)
    if escaped := [cell for cell in cells[~missing] if finder.path_in(cell) != cell]:
        log.say(f"{len(escaped):,} URL(s) or escaped path(s) are decoded, such as {escaped[0]}.")
    if searched := (found["searched"] & ~found["moved"] & ~missing).sum():
        log.say(f"{searched:,} image(s) are found by their names in folders below {finder.root}.")
    rows.loc[cells.index, "file"] = files
    return rows.drop(cells.index[missing | (counts > 1)])


def _folders_below_classes(rows: pd.DataFrame, paths: pd.Series) -> dict[str, pd.Series]:
    """`folder`, if the table points into a tree of classes that have folders of their own."""
    domains = rows.get("domain", rows["given label"])
    places = list(zip(parent_folders(paths), rows["given label"], domains, strict=True))
    below = {}
    for folder, label, domain in set(places):
        names = tuple(folder.split("/"))
        plain = list(map(normalise_name, names))
        if label and normalise_name(label) in plain:
            at = plain.index(normalise_name(label))
            name = folder_below(names, {"class": (at, names[at])})
            below[folder, label, domain] = "" if normalise_name(name) == normalise_name(domain) else name
    return {"folder": pd.Series([below.get(place, "") for place in places], rows.index)} if any(below.values()) else {}


def _without_repeats(path: Path, rows: pd.DataFrame, log: ReaderLog) -> pd.DataFrame:
    repeated = rows[rows["file"].duplicated(keep=False)]
    for role in ("label", "domain", "group", "split"):
        if role in rows:
            differs = repeated[role].map(normalise_name).groupby(repeated["file"]).transform("nunique") > 1
            cells = repeated["path"] + " has " + repeated[role].map(repr).astype(str)
            _refuse(path, f"repeat an image with another {role}", cells[differs], log)
    message = f"row(s) of {path} repeat an earlier one, and are left out."
    advice = "Remove them, or correct their paths if they were meant for other images."
    log.count("rows_repeated", _row_names(rows["path"][rows["file"].duplicated()]), message, advice, Outcome.FIXED)
    return rows.drop_duplicates("file")
