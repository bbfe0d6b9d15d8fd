"""A bundle. Nothing here imports or runs code that the bundle names."""

import functools
import logging
from pathlib import Path
from typing import Any

import numpy as np

from pdg_jax.errors import listing, require
from pdg_jax.files.storage import digest_of, file_digest, read_tensors, read_versioned, require_keys, write_json
from pdg_jax.scoring.calibration import Calibration
from pdg_jax.store.records import BundleRecord, as_json, convert, predictor_digest, verify_predictor
from pdg_jax.store.run_folder import CALIBRATION, SEEN
from pdg_jax.store.seen import Seen
from pdg_jax.store.stored import Stored
from pdg_jax.store.upgrade import records as upgrade

log = logging.getLogger(__name__)

KIND, VERSION = "bundle", 5
DESCRIPTION, WEIGHTS, STABLEHLO = "bundle.json", "model.safetensors", "model.stablehlo"
# Beside an adapted bundle, and private: its `Seen`, with the groups that the bundle's own lacks.
SITE_PATIENTS = "patients.safetensors"


class Bundle(Stored):
    record_name, weights_name, advice = DESCRIPTION, WEIGHTS, "Copy the bundle again, or export it again."

    @functools.cached_property
    def record(self) -> BundleRecord:
        file = self.folder / DESCRIPTION
        content = read_versioned(file, KIND, VERSION)
        require_keys(content, {"predictor": dict}, file, self.advice)
        verify_predictor(content, file, self.advice)
        content = upgrade.bundle_record(content, file, self.advice)
        own = ("format", "format_version", "predictor_digest", *BundleRecord.__struct_fields__)
        served = {key: value for key, value in content.items() if key not in own}
        return convert(content | {"served": served}, BundleRecord, file, self.advice)

    @property
    def method_name(self) -> str:
        return self.record.source.get("method", "the bundle's model")

    @property
    def metric(self) -> str:
        return self.record.source.get("metric", "accuracy")

    @property
    def verdict(self) -> str | None:
        return self.record.verdict

    def verified_file(self, name: str) -> Path:
        file, expected = self.folder / name, self.record.sha256.get(name)
        require(file.is_file(), f"{file} is missing. {self.advice}")
        unedited = expected in (None, file_digest(file))
        require(unedited, f"{file} is damaged or was edited: its SHA-256 differs. {self.advice}")
        return file

    def weights(self) -> tuple[dict[str, np.ndarray], int]:
        return read_tensors(self.verified_file(WEIGHTS)), self.record.selected_step

    def calibration(self) -> Calibration:
        return self._read_calibration(self.verified_file(CALIBRATION))

    def seen(self) -> Seen:
        """With its patients, while it lies in the folder that `adapt` wrote."""
        if SEEN not in self.record.sha256 and not (self.folder / SEEN).exists():
            return Seen(upgrade.seen_at_site(self.folder))
        own, private = Seen(read_tensors(self.verified_file(SEEN))), self.folder.parent / SITE_PATIENTS
        if not private.is_file():
            return own
        # The file may be another model's, if this bundle was copied over the one that `adapt` wrote.
        full = Seen(read_tensors(private))
        return full if digest_of(full.without_groups().tensors) == digest_of(own.tensors) else own

    def source_summary(self) -> dict[str, Any]:
        return self.record.source

    def warn_of_edits(self, in_use: dict[str, Any]) -> None:
        """Editing the copy in `record.served` changes no prediction, but may mislead a program that reads it."""
        differing = [
            f"{key} is {self.record.served[key]!r}, and the model's is {value!r}"
            for key, value in in_use.items()
            if self.record.served.get(key, value) != value
        ]
        if differing:
            log.warning(
                "%s disagrees with the model beside it: %s. The model's values are used.",
                *(self.folder / DESCRIPTION, listing(differing, separator="; ")),
            )


def write_bundle_record(folder: Path, record: BundleRecord) -> None:
    content = as_json(record)
    digest = {"predictor_digest": predictor_digest(content["predictor"])}
    served = content.pop("served")
    write_json(folder / DESCRIPTION, {"format": KIND, "format_version": VERSION} | served | content | digest)
