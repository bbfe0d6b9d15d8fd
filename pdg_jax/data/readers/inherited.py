"""Reading new data by a model's task: its headings, its group pattern and its label map, where they fit.

A label is mapped once. So a cell that is both a class and a code that the map gives to another class is a code if the
data have other codes and no other classes, or if the user gives the map. Otherwise the user must say which it is.
`class 1` always means the class 1.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from pdg_jax.config import DataConfig
from pdg_jax.data.manifest import Manifest, normalise_name
from pdg_jax.data.readers.labels import parse_map
from pdg_jax.data.readers.patients import NO_PATTERN
from pdg_jax.data.readers.sheets import NoHeader
from pdg_jax.data.readers.source import Source
from pdg_jax.data.readers.sources import open_source
from pdg_jax.data.readers.tables import one_hot_columns
from pdg_jax.errors import UserError, bullets, listing
from pdg_jax.files.spreadsheets import as_text
from pdg_jax.labels import LabelSpace

MARKED = "class {}"


def with_task(config: DataConfig, classes: Sequence[str], task: dict[str, Any], blanks: bool = False) -> DataConfig:
    """The config by which to read new data for a model. A key that is not at its default is the user's, and stays.

    `task` is `ModelTask.data_keys()`. With `blanks`, a blank label stays blank, whatever the model's map says.
    """
    if config.benchmark:
        return config
    unset = {key: task[key] for key in task.keys() & config.left_at_default() if task[key]}
    try:
        source = open_source(config).with_headings({key: unset[key] for key in unset if key.endswith("_column")})
    except NoHeader:  # The reader gives a fuller message.
        return config
    keys = {"group_scope": unset.get("group_scope", config.group_scope)}
    if unset.get("group_pattern", NO_PATTERN) != NO_PATTERN and source.fits_group_pattern(unset["group_pattern"]):
        keys["group_pattern"] = unset["group_pattern"]
    # A plain column of labels may be another task's, so only the model's own heading shows that there are several.
    if config.multilabel or (task.get("multilabel") and source.config.label_column == task["label_column"] != "label"):
        same_form = ("," in source.config.label_column) == ("," in task.get("label_column", ""))
        if source.config.label_column == DataConfig.label_column and not (source.table and source.table.has("label")):
            # A column for each of the model's labels, as `adapt` writes them.
            source, same_form = source.with_headings({"label_column": ",".join(classes)}), False
        keys |= {"multilabel": True, "label_map": config.label_map or (unset.get("label_map", ()) if same_form else ())}
    elif source.config.label_column:
        inherited = {old: new for old, new in parse_map(unset.get("label_map", ())).items() if old or not blanks}
        if label_map := _label_map(source, classes, inherited):
            keys["label_map"] = _pairs(label_map)
    return dataclasses.replace(source.config, **keys)


def read_partly_labelled(config: DataConfig, classes: tuple[str, ...], task: dict[str, Any]) -> Manifest:
    """The images that `adapt` is given, of which all, some or none have one of the model's `classes`."""
    config = with_task(dataclasses.replace(config, multilabel=bool(task.get("multilabel"))), classes, task, blanks=True)
    space = LabelSpace.of(classes, "multilabel" if config.multilabel else "classes")
    manifest = open_source(config).manifest("optional", [*classes, *parse_map(task.get("label_map", ()))])
    if not config.label_column:
        manifest = dataclasses.replace(manifest, rows=manifest.rows.assign(label=""))
    if unknown := manifest.unknown_labels(space):
        paths = bullets(manifest.rows["path"][manifest.rows["label"].isin(unknown)], 3)
        raise UserError(
            f"{config.path} has labels that the model does not know: {listing(unknown)}. It knows {listing(classes)}. "
            f"Correct them, blank them, or rename them with --config.data.label_map=FROM=TO. They are those of:{paths}"
        )
    return manifest.in_space(space)


def renamed_classes(classes: Iterable[str], *maps: dict[str, str]) -> set[str]:
    """Those whose names a label map takes for codes of something else."""
    codes = {old for each in maps for old, new in each.items() if normalise_name(new) != old}
    return {name for name in classes if normalise_name(name) in codes}


def _label_map(source: Source, classes: Sequence[str], inherited: dict[str, str]) -> dict[str, str]:
    """The map by which to read the new data. Empty if their config needs no change."""
    config, table = source.config, source.table
    if table is None and not inherited:
        return {}
    given, known = parse_map(config.label_map), {normalise_name(name): name for name in classes}
    found = set(map(normalise_name, source.raw_labels(given or inherited)))
    # The tables that we write have these, with an apostrophe before a class such as +ve.
    spellings = {normalise_name(each): name for name in classes for each in (MARKED.format(name), as_text(name))}
    ours = {cell: name for cell, name in spellings.items() if cell in found and cell not in known}
    if given:
        return known | given | ours if ours else {}

    marked = {name for cell, name in ours.items() if cell == normalise_name(MARKED.format(name))}
    ambiguous = found & set(map(normalise_name, renamed_classes(classes, inherited) | marked))
    has_codes, has_classes = found & set(inherited) - set(known), found & set(known) - set(inherited)
    if ambiguous and (has_classes or not has_codes):
        as_classes, as_codes = (",".join(_pairs(each)) for each in (known | _only(inherited, has_codes), inherited))
        raise UserError(
            f"The labels of {config.path} may be the model's classes, or codes that are mapped to them. Say which, "
            f"with --config.data.label_map={as_classes} or --config.data.label_map={as_codes or 'CODE=CLASS,...'}"
        )
    if not (has_codes or ours):
        # One-hot columns are found by the map's keys.
        one_hot = table is not None and one_hot_columns(table, config, inherited) and found <= set(inherited)
        return inherited if one_hot else {}
    return _only(known, found) | inherited | ours


def _only(label_map: dict[str, str], keys: set[str]) -> dict[str, str]:
    return {old: new for old, new in label_map.items() if old in keys}


def _pairs(label_map: dict[str, str]) -> tuple[str, ...]:
    return tuple(f"{old}={new}" for old, new in label_map.items())
