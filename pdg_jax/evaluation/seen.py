"""Which images a run trained or validated on, so that they are not later scored as new without a word."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from pdg_jax.data.dataset import Collection, Dataset
from pdg_jax.data.manifest import folded, plain_domain
from pdg_jax.errors import UserError
from pdg_jax.files.storage import read_tensors, write_tensors
from pdg_jax.runs import run_folder

# This key is there if the run went on from a model that could not tell which images it had seen.
INCOMPLETE = "incomplete"
CANNOT_TELL = (
    "This model goes back to a bundle or an older run, which cannot tell which images it trained on. If any of them "
    "are scored here, the scores are optimistic."
)


def write_seen(run: Path, dataset: Dataset, earlier: Sequence[dict[str, np.ndarray]] = ()) -> None:
    """With the keys of the `earlier` models whose weights the run took. Those of one that cannot tell are empty."""
    parts = [seen_keys(dataset), *(each or {INCOMPLETE: np.ones(1, np.uint8)} for each in earlier)]
    names = {name for each in parts for name in each}
    keys = {name: np.unique(np.concatenate([each[name] for each in parts if name in each])) for name in names}
    write_tensors(run / run_folder.SEEN, keys)


def stored_seen(run: Path) -> dict[str, np.ndarray]:
    """Empty if the run's file is absent or damaged."""
    try:
        return read_tensors(run_folder.whole_file(run, run_folder.SEEN))
    except UserError:
        return {}


def seen_keys(dataset: Dataset) -> dict[str, np.ndarray]:
    """64-bit digests of the files' bytes and of the groups' names, with and without their source's."""
    training = dataset.train_rows
    validation = np.concatenate([np.zeros(0, int), *dataset.parts.validation.values()])
    groups = dataset.manifest.rows["group"].iloc[np.concatenate([training, validation])]
    files = file_keys(dataset.prepared.digests)
    group_keys = _group_keys(groups[groups != ""], dataset.manifest.sources)
    keys = {"training": files[training], "validation": files[validation], "groups": group_keys}
    return {name: np.unique(each) for name, each in keys.items()}


def notes_on_seen(run: Path, collection: Collection, parts: dict[str, np.ndarray]) -> list[str]:
    """A note for each domain of `parts` that has files, or groups, on which the run trained or validated."""
    seen = stored_seen(run)
    if not seen:
        cause = "is damaged" if (run / run_folder.SEEN).exists() else "is absent, as in unfinished and older runs"
        return [
            f"This run cannot tell whether it trained or validated on any of these images: its {run_folder.SEEN} "
            f"{cause}. If it did, the scores are optimistic."
        ]
    return _notes(seen, collection, parts, "the model")


def notes_on_earlier(seen: dict[str, np.ndarray], sources: Sequence[str], dataset: Dataset) -> list[str]:
    """Which of a run's scored images are not new to the model that it goes on from, which trained on `sources`."""
    targets, model = dataset.parts.targets, "the model that this run started from"
    notes = [
        f"{name} is held out here, but a domain of that name trained {model}. So it may not be a new site."
        for name in targets
        if plain_domain(name) in map(plain_domain, sources)
    ]
    if not seen:
        return [*notes, CANNOT_TELL]
    validation = np.concatenate([np.zeros(0, int), *dataset.parts.validation.values()])
    if count := np.isin(file_keys(dataset.prepared.digests)[validation], seen["training"]).sum():
        notes.append(
            f"{count:,} of the {len(validation):,} validation images trained {model}. The validation scores are "
            "optimistic, and the calibration is too confident. A domain keeps its split only with the same "
            "seed, images and name; with data.split=domainbed, its place among the domains counts and not its name."
        )
    return notes + _notes(seen, dataset, targets, model)


def _notes(seen: dict[str, np.ndarray], collection: Collection, parts: dict[str, np.ndarray], model: str) -> list[str]:
    notes, files = [CANNOT_TELL] if INCOMPLETE in seen else [], file_keys(collection.prepared.digests)
    for name, rows in parts.items():
        trained = np.isin(files[rows], seen["training"])
        validated = np.isin(files[rows], seen["validation"]) & ~trained
        if count := int((trained | validated).sum()):
            notes.append(
                f"{count:,} of the {len(rows):,} images of {name} are not new: {trained.sum():,} trained {model} and "
                f"{validated.sum():,} validated it. Their scores are optimistic."
            )
        groups = collection.manifest.rows["group"].iloc[rows[~trained & ~validated]]
        known = groups[in_seen_group(seen, groups, collection.manifest.sources)]
        if len(known):
            notes.append(
                f"{len(known):,} new image(s) of {name} are in {known.nunique():,} group(s) with the name of one that "
                f"trained or validated {model}. If those are the same patients, the scores are optimistic."
            )
    return notes


def in_seen_group(seen: dict[str, np.ndarray], groups: pd.Series, sources: tuple[str, ...]) -> np.ndarray:
    """Whether each image's group has the name of one that trained or validated the model."""
    return np.asarray(np.isin(_group_keys(groups, sources), seen["groups"]).any(axis=1))


def file_keys(digests: np.ndarray) -> np.ndarray:
    return digests.astype("S8").view("<u8")


def _group_keys(groups: pd.Series, sources: tuple[str, ...]) -> np.ndarray:
    """Two for each row: of `north/17`, as `data.sources` names a group, and of `17`, as its own table does."""
    numbers, names = pd.factorize(groups)
    prefixes = sorted((f"{folded(source)}/" for source in sources), key=len, reverse=True)
    prefix = re.compile(f"^(?:{'|'.join(map(re.escape, prefixes))})")
    spellings = (each for name in map(folded, names) for each in (name, folded(prefix.sub("", name))))
    digests = b"".join(hashlib.sha256(ascii(each).encode()).digest()[:8] for each in spellings)
    return np.frombuffer(digests, "<u8").reshape(-1, 2)[numbers]
