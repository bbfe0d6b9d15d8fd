"""`data.label_map`, which renames, merges and drops the labels of any kind of source."""

import shlex
from collections.abc import Iterable, Sequence

import pandas as pd

from pdg_jax.config import DataConfig
from pdg_jax.data.findings import Outcome
from pdg_jax.data.manifest import Manifest, ReaderLog, normalise_name
from pdg_jax.data.readers.naming import NO_LABEL
from pdg_jax.data.readers.sheets import whole_numbers
from pdg_jax.errors import UserError, bullets, listing, require


def parse_map(pairs: Sequence[str]) -> dict[str, str]:
    """Maps normalised old labels, read like a table's cells, to new ones. A blank is a label like any other."""
    require(not pairs or "=" in pairs[-1], "data.label_map takes FROM=TO pairs, as in MEL=melanoma,NV=benign,unsure=.")
    label_map: dict[str, str] = {}
    pieces: list[str] = []
    for pair in pairs:
        # The command line cuts the map at every comma, and so also inside a label such as `nevus, blue`.
        if "=" not in pair:
            pieces.append(pair)
            continue
        old, _, new = pair.rpartition("=")
        spellings = pd.Series([comma.join([*pieces, old]).strip() for comma in (",", ", ")])
        for key in map(normalise_name, whole_numbers(spellings)):
            earlier = label_map.setdefault(key, new.strip())
            if normalise_name(earlier) != normalise_name(new):
                raise UserError(f"data.label_map maps {key!r} to both {earlier!r} and {new!r}.")
        pieces = []
    return label_map


def map_key(pairs: Sequence[str], labels: Iterable[str], changes: dict[str, str]) -> str:
    """The whole `data.label_map` that is `pairs` followed by these `changes` to the `labels` that it gives."""
    label_map = parse_map(pairs)
    reached = set(map(normalise_name, label_map.values()))
    changed = {normalise_name(old): new for old, new in changes.items()}
    entries = {old: changed.get(normalise_name(new), new) for old, new in label_map.items()}
    entries |= {name: changes.get(name, name) for name in labels if normalise_name(name) not in reached}
    return f"data.label_map={shlex.quote(','.join(map('='.join, entries.items())))}"


def relabelled(manifest: Manifest, config: DataConfig) -> Manifest:
    """Applies the label map to data that are not a table. A table applies it earlier, to name rows by number."""
    if not config.label_map:
        return manifest
    log = ReaderLog(list(manifest.reading), list(manifest.findings))
    rows = mapped(manifest.rows, config.label_map, config.path, manifest.rows["path"], log)
    return Manifest.create(rows, notes=manifest.notes, log=log)


def mapped(rows: pd.DataFrame, pairs: Sequence[str], where: object, names: pd.Series, log: ReaderLog) -> pd.DataFrame:
    """Applies a label map. `where` is the source, and `names` what messages call each row.

    A label that the map leads to needs no entry of its own, and a map of blanks and placeholders alone leaves the
    others as they are. A label mapped to nothing is left out.
    """
    label_map, found = parse_map(pairs), rows["label"].unique()
    known = {normalise_name(name): name for name in label_map.values()} | label_map
    only_blanks = all(not old or NO_LABEL.fullmatch(old) for old in label_map)
    renamed = {name: known.get(normalise_name(name), name if only_blanks else None) for name in found}
    lacking = [name for name, new in renamed.items() if new is None]
    unmapped = rows["label"].isin(lacking)
    if lacking:
        problem = f"{unmapped.sum()} image(s) have a label that data.label_map lacks ({listing(lacking)})"
        fix = f"Add LABEL=CLASS for each, or LABEL= to leave it out:{bullets(names[unmapped])}"
        log.refuse(f"{where}: {problem}.", fix)
        renamed |= {name: name for name in lacking}
    if changes := [f"{old or 'a blank'} to {new}" for old, new in sorted(renamed.items()) if new and new != old]:
        log.say(f"The label map turns {listing(changes, 12)}.")
    labels = rows["label"].map(renamed)
    dropped = listing(sorted(old or "a blank" for old, new in renamed.items() if not new))
    message = f"image(s) are left out, because the label map drops {dropped}."
    advice = "Scores say nothing about such images."
    note = "image(s) are left out by the label map, so the scores say nothing about their kind."
    log.count("labels_dropped", names[labels == ""], message, advice, Outcome.FIXED, note)
    return rows.assign(label=labels)[labels != ""]
