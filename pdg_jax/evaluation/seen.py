"""Which images a run trained or validated on, so that they are not later scored as new without a word."""

import hashlib
import re
from pathlib import Path

import numpy as np
import pandas as pd

from pdg_jax.data.dataset import Collection, Dataset
from pdg_jax.data.manifest import folded
from pdg_jax.errors import UserError
from pdg_jax.files.storage import read_tensors, write_tensors
from pdg_jax.runs import run_folder


def write_seen(run: Path, dataset: Dataset) -> None:
    write_tensors(run / run_folder.SEEN, seen_keys(dataset))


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
    try:
        seen = read_tensors(run_folder.whole_file(run, run_folder.SEEN))
    except UserError:
        cause = "is damaged" if (run / run_folder.SEEN).exists() else "is absent, as in unfinished and older runs"
        return [
            f"This run cannot tell whether it trained or validated on any of these images: its {run_folder.SEEN} "
            f"{cause}. If it did, the scores are optimistic."
        ]
    notes, files = [], file_keys(collection.prepared.digests)
    for name, rows in parts.items():
        trained = np.isin(files[rows], seen["training"])
        validated = np.isin(files[rows], seen["validation"]) & ~trained
        if count := int((trained | validated).sum()):
            notes.append(
                f"{count:,} of the {len(rows):,} images of {name} are not new: {trained.sum():,} trained the model and "
                f"{validated.sum():,} validated it. Their scores are optimistic."
            )
        groups = collection.manifest.rows["group"].iloc[rows[~trained & ~validated]]
        known = groups[in_seen_group(seen, groups, collection.manifest.sources)]
        if len(known):
            notes.append(
                f"{len(known):,} new image(s) of {name} are in {known.nunique():,} group(s) with the name of one that "
                "trained or validated the model. If those are the same patients, the scores are optimistic."
            )
    return notes


def in_seen_group(seen: dict[str, np.ndarray], groups: pd.Series, sources: tuple[str, ...]) -> np.ndarray:
    """Whether each image's group has the name of one that trained or validated the model."""
    return np.isin(_group_keys(groups, sources), seen["groups"]).any(axis=1)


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
