"""Which images and patients a model has learnt from, so that they are never scored as new."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from pdg_jax.data.dataset import Dataset
from pdg_jax.data.findings import Finding
from pdg_jax.data.identity import NO_KEY, ImageKeys, copy_sets, linked_rows, numbered
from pdg_jax.data.leaks import Side, leaked_rows, scope_question
from pdg_jax.data.manifest import ONLY_DOMAIN
from pdg_jax.data.near_copies import matching_hashes
from pdg_jax.files.storage import write_tensors
from pdg_jax.store import run_folder

# How the model used an image of each role, and the side that this puts it on.
ROLES = {
    "validation": ("validated the model", Side.VALIDATION),
    "site": ("already fitted the model", Side.TRAINING),
    "training": ("trained the model", Side.TRAINING),
}
# This key is there if the weights go back to a model that could not tell which images it had seen.
INCOMPLETE = "incomplete"
CANNOT_TELL = (
    "The weights go back to a model that kept no list of the images it learnt from. If any of those are scored here, "
    "the scores are optimistic."
)
# This key is there if they go back to a bundle, so that the groups that are listed are not all.
FROM_BUNDLE = "from_bundle"
NO_PATIENTS = "A bundle keeps no patients' ids, so it recognises a patient only by a picture that it has seen."


class Recognised(NamedTuple):
    """For each image, the `Side` on which the model saw it or its patient, and why; or `UNUSED` and a blank."""

    sides: np.ndarray
    reasons: np.ndarray
    # Whether ids that recur are the same patients, where only the user can say.
    questions: list[Finding]


@dataclass(frozen=True)
class Seen:
    """As `seen.safetensors` has them: for each role, ROLE has files' keys, ROLE_pictures their hashes, and ROLE_groups
    the keys of their groups. `groups` has those of groups whose role was not stored."""

    tensors: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, dataset: Dataset, earlier: Sequence["Seen"] = ()) -> "Seen":
        """Of a run on `dataset` that took the weights of the `earlier` models."""
        seen = cls().with_images("training", dataset.keys.take(dataset.train_rows))
        seen = seen.with_images("validation", dataset.keys.take(dataset.validation_rows))
        for each in earlier:
            seen = seen._with(each._marked().tensors or {INCOMPLETE: np.ones(1, np.uint8)})
        return seen

    @property
    def complete(self) -> bool:
        """Whether it lists all the images that the weights were trained on."""
        return "training" in self.tensors and INCOMPLETE not in self.tensors

    @property
    def knows_groups(self) -> bool:
        return any(name.endswith("groups") for name in self.tensors) and FROM_BUNDLE not in self.tensors

    def blind_spots(self, groups: pd.Series) -> list[Finding]:
        """What it cannot recognise among images of these groups."""
        if not self.complete:
            return [Finding("earlier_images_unknown", 1, CANNOT_TELL, "", note=CANNOT_TELL)]
        if self.knows_groups or (groups == "").all():
            return []
        advice = "Start from the run that it was exported from, which has them."
        return [Finding("earlier_patients_unknown", 1, NO_PATIENTS, advice, note=NO_PATIENTS)]

    def _marked(self) -> "Seen":
        """To be called before groups are added, which would hide that others are missing."""
        return self._with({FROM_BUNDLE: np.ones(1, np.uint8)}) if self.tensors and not self.knows_groups else self

    def write(self, folder: Path, name: str = run_folder.SEEN) -> None:
        write_tensors(folder / name, self.tensors)

    def with_images(self, role: str, keys: ImageKeys) -> "Seen":
        pictures, groups = keys.pictures[keys.pictures.any(1)], np.union1d(keys.groups, keys.loose_groups)
        more = {role: keys.files, f"{role}_pictures": pictures, f"{role}_groups": groups[groups != NO_KEY]}
        return self._marked()._with(more)

    def without_groups(self) -> "Seen":
        """For a bundle. Anyone could find a patient's id from its digest, by trying all ids."""
        return Seen({name: each for name, each in self.tensors.items() if not name.endswith("groups")})

    def _with(self, more: dict[str, np.ndarray]) -> "Seen":
        parts = {name: [self.tensors.get(name, each[:0]), each] for name, each in more.items()}
        return Seen(self.tensors | {name: np.unique(np.concatenate(both), axis=0) for name, both in parts.items()})

    def recognise(self, keys: ImageKeys) -> Recognised:
        """Each image by itself. `leaks.leaked_rows` extends this to the images that are tied to it."""
        sides, reasons = np.full(len(keys.files), Side.UNUSED), np.full(len(keys.files), "", object)

        def mark(rows: np.ndarray, role: str, how: str) -> None:
            use, side = ROLES[role]
            rows = rows & (side < sides)
            sides[rows], reasons[rows] = side, how + use

        for role in ROLES:
            mark(self._has(role, keys.files), role, "")
        same_file = sides != Side.UNUSED
        for role in ROLES:
            copies = np.zeros(len(sides), bool)
            copies[matching_hashes(keys.hashes, self.tensors.get(f"{role}_pictures", keys.pictures[:0]))[0]] = True
            # A file that validated was told apart from the training images then, by a finer test.
            mark(copies & ~same_file, role, "is a near copy of an image that ")
        patient = "is of a patient or other group that "
        mark(self._has_group("groups", keys) & ~same_file, "training", patient)
        for role in ROLES:
            mark(self._has_group(f"{role}_groups", keys), role, patient)
        return Recognised(sides, reasons, self._scope_questions(keys, same_file))

    def reasons(self, keys: ImageKeys, ties: np.ndarray | None = None) -> Recognised:
        """For images that are to be scored or fitted: a reason for each that is not new, itself or by its `ties`."""
        found = self.recognise(keys)
        if ties is None:
            ties = linked_rows(copy_sets(keys), numbered(keys.groups[:, 1], NO_KEY))
        leaked = leaked_rows(np.full(len(ties), Side.TARGET), ties, found.sides)
        found.reasons[leaked & (found.reasons == "")] = "shares a group or a picture with an image that is not new"
        return found

    def _has(self, name: str, keys: np.ndarray) -> np.ndarray:
        return np.isin(keys, self.tensors.get(name, keys[:0])) & (keys != NO_KEY)

    def _has_group(self, name: str, keys: ImageKeys) -> np.ndarray:
        if keys.scope == "domain":
            return self._has_ids(name, keys)[:, 1] & (keys.domains != ONLY_DOMAIN)
        return self._has_ids(name, keys)[:, 0]

    def _has_ids(self, name: str, keys: ImageKeys) -> np.ndarray:
        """In either spelling. Shaped like `keys.groups`."""
        return self._has(name, keys.groups) | self._has(name, keys.loose_groups)

    def _scope_questions(self, keys: ImageKeys, same_file: np.ndarray) -> list[Finding]:
        """Ids are surely the same patients' in a domain that the model knows, by its name or by one of its files."""
        names = [name for name in self.tensors if name.endswith("groups")]
        if keys.scope != "auto" or not names:
            return []
        anywhere, in_domain = np.any([self._has_ids(name, keys) for name in names], axis=0).T
        sure = anywhere & (same_file | (in_domain & (keys.domains != ONLY_DOMAIN)))
        rows = pd.DataFrame({"domain": keys.domains, "id": keys.groups[:, 0], "known": anywhere, "sure": sure})
        groups = rows[rows["id"] != NO_KEY].groupby(["domain", "id"]).any().groupby("domain").mean()
        doubtful = groups.index[(groups["known"] > 0.5) & (groups["sure"] == 0)].tolist()
        return [scope_question(doubtful, "the data that the model learnt from")] if doubtful else []
