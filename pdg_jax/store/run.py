"""A run: its record, results, weights and calibration."""

import dataclasses
import functools
import logging
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
import pandas as pd
from msgspec.structs import replace

from pdg_jax.config import DataConfig, RuntimeConfig, Settings, flatten, parse_section
from pdg_jax.data.dataset import Collection
from pdg_jax.errors import UserError, require
from pdg_jax.files import storage
from pdg_jax.files.storage import file_digest, fingerprint, require_keys, write_json
from pdg_jax.scoring.calibration import Calibration
from pdg_jax.scoring.columns import probability_columns
from pdg_jax.store import run_folder
from pdg_jax.store.records import Results, RunRecord, convert, predictor_digest, verify_predictor
from pdg_jax.store.run_folder import CALIBRATION, DIGESTS, FINISH_AGAIN, RECORD, RESTORE, RESULTS, SEEN
from pdg_jax.store.seen import Seen
from pdg_jax.store.stored import Stored
from pdg_jax.store.upgrade import first_decoder
from pdg_jax.store.upgrade import records as upgrade
from pdg_jax.store.workdir import stored_steps

log = logging.getLogger(__name__)

KIND, VERSION = "run folder", 5
LIBRARIES = ("pdg_jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy", "pillow")
SECTIONS = tuple(each.name for each in dataclasses.fields(Settings))


class LostCalibration(UserError):
    """A finished run's calibration is missing or damaged. It can be fitted again from the run's data."""


class Cost(msgspec.Struct, frozen=True):
    """`cost.json`. The time includes compiling, clustering and validation."""

    steps: int
    images: int
    seconds: float
    parameters: int
    devices: str


class Run(Stored):
    record_name, weights_name, advice = RECORD, run_folder.CHECKPOINTS, RESTORE

    @classmethod
    def begin(cls, folder: Path, record: RunRecord, writing: bool = True) -> Self:
        """A new run. Of several processes, only one is `writing`."""
        versions = {"python": platform.python_version(), **{name: version(name) for name in LIBRARIES}}
        run = cls(folder)
        pinned = record.pinned or upgrade.former_defaults(record.requested)
        run._store(replace(record, versions=versions, pinned=pinned), writing)
        return run

    def _store(self, record: RunRecord, writing: bool = True) -> None:
        """The only writer of config.json, so a file of the current version always holds a fully upgraded record."""
        vars(self)["record"] = record
        if writing:
            content = record.to_json()
            digest = {"predictor_digest": predictor_digest(content["predictor"])}
            write_json(self.folder / RECORD, {"format": KIND, "format_version": VERSION} | content | digest)

    @functools.cached_property
    def record(self) -> RunRecord:
        require(self.folder.is_dir(), f"{self.folder} does not exist, or is not a folder.")
        file = self.folder / RECORD
        content = storage.read_versioned(file, KIND, VERSION)
        require_keys(content, {"requested": dict, "predictor": dict, "method": dict}, file, RESTORE)
        require_keys(content["requested"], dict.fromkeys(("data", "train", "runtime", "method"), dict), file, RESTORE)
        # A setting that was lost would otherwise take its default.
        require_keys(flatten(content), dict.fromkeys(flatten(content["requested"]), object), file, RESTORE)
        verify_predictor(content, file, RESTORE)
        content = upgrade.run_record(content, file, RESTORE)
        try:
            settings = parse_section(Settings, {name: content.get(name) for name in SECTIONS})
        except UserError as error:
            raise UserError(f"{file} is damaged or was edited: {error} {RESTORE}") from error
        return convert(content | {"settings": settings}, RunRecord, file, RESTORE)

    @property
    def settings(self) -> Settings:
        return self.record.settings

    @property
    def method_name(self) -> str:
        return self.record.method["name"]

    @property
    def metric(self) -> str:
        return self.settings.train.metric

    @property
    def begun(self) -> bool:
        return (self.folder / RECORD).exists()

    @property
    def finished(self) -> bool:
        return (self.folder / RESULTS).exists()

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(self.record.training_images)

    @property
    def runtime(self) -> RuntimeConfig:
        """For its own images: the precision that it asked for, since `auto` may come to another on these devices."""
        asked = self.record.requested["runtime"]
        residual = "float32" if asked.get("residual") == "float32" else "auto"
        return parse_section(RuntimeConfig, {"precision": asked["precision"], "residual": residual})

    @property
    def own_files(self) -> list[Path]:
        """The run's files, and the tables that it was trained from."""
        data = Path(self.settings.data.path)
        sources = (data / Path(source.path).expanduser() for source in self.settings.data.sources)
        return [*(self.folder / name for name in run_folder.OWN_FILES), data, *sources]

    @property
    def has_groups(self) -> bool:
        """Whether the data name any patient or other group. The results tell, if the record does not."""
        if self.record.has_groups is None:
            listed = (self.folder / run_folder.IMAGE_GROUPS).exists()
            return bool(listed or self.results.validation_by_group or self.results.targets_by_group)
        return self.record.has_groups

    def trained_on(self, collection: Collection) -> bool:
        """Whether these are the run's images and labels. Refuses if they are, but now decode to other pixels."""
        recorded = self.record.fingerprints.data
        return recorded == collection.fingerprint or first_decoder.has_fingerprint(collection, recorded)

    def follow_data(self, data: DataConfig) -> None:
        """Records where the run's data lie now, so that `evaluate` and `report` find them."""
        moved = dataclasses.replace(self.settings.data, **data.location())
        if moved != self.settings.data:
            self._store(replace(self.record, settings=dataclasses.replace(self.settings, data=moved)))

    def change_steps(self, steps: int, writing: bool) -> None:
        """For a run that is scored only at its last step."""
        old, train = self.settings.train.steps, dataclasses.replace(self.settings.train, steps=steps, eval_every=steps)
        choices = tuple(line.replace(f"train.steps={old} ", f"train.steps={steps} ") for line in self.record.choices)
        settings = dataclasses.replace(self.settings, train=train)
        self._store(replace(self.record, settings=settings, choices=choices), writing)

    def note_machine(self, step: int, machine: dict[str, Any]) -> None:
        """Records the devices and kernels that train after `step`, unless they are those that trained up to it."""
        machines = [each for each in self.record.machines if each["after_step"] < step]
        if not machines or machines[-1] != machines[-1] | machine:
            machines.append({"after_step": step, **machine})
        self._store(replace(self.record, machines=tuple(machines)))

    @functools.cached_property
    def results(self) -> Results:
        content, file = self._read_json(RESULTS), self.folder / RESULTS
        self._verify(RESULTS, fingerprint(content))
        require_keys(content, {"calibration": dict, "notes": list}, file, FINISH_AGAIN)
        return convert(upgrade.results(content, self.record), Results, file, FINISH_AGAIN)

    def write_results(self, results: Results) -> None:
        """Marks the run as finished, after recording the digests of the files that `export` later relies on."""
        digests = {name: file_digest(self.folder / name) for name in (CALIBRATION, SEEN)}
        write_json(self.folder / DIGESTS, digests | {RESULTS: fingerprint(results.to_json())})
        write_json(self.folder / RESULTS, results.to_json())

    def validation_chose(self, results: Results) -> bool:
        """Whether source validation had a say in which weights were kept. That takes more than one evaluation."""
        train = self.settings.train
        chooses = train.select == "validation" or train.average == "swad" or train.patience
        return bool(chooses and not self.record.folds and results.selected_step and train.eval_every < train.steps)

    def cost(self) -> Cost:
        return convert(self._read_json(run_folder.COST), Cost, self.folder / run_folder.COST, FINISH_AGAIN)

    def weights(self) -> tuple[dict[str, np.ndarray], int]:
        # Orbax takes seconds to import, and `train` reports errors in the data before that.
        from pdg_jax.store.checkpoint import Checkpoints

        folder = self.folder / self.weights_name
        missing = f"{folder} is missing. {RESTORE}" if self.finished else f"{self.folder} has no checkpoint yet."
        require(folder.is_dir() or stored_steps(self.folder), missing)
        return Checkpoints(self.folder).selected()

    def calibration(self) -> Calibration | None:
        file = self.folder / CALIBRATION
        if not self.finished:
            return self._read_calibration(file) if file.exists() else None
        reported = self.results.calibration
        try:
            calibration = self._read_calibration(self._verified_file(CALIBRATION))
        except UserError as error:
            raise LostCalibration(f"{file} is missing or damaged.") from error
        # This is the only check for a run without digests.json.
        if any(getattr(reported, name) != value for name, value in calibration.fitted_numbers().items()):
            raise LostCalibration(f"{file} disagrees with {RESULTS}.")
        return calibration

    def seen(self) -> Seen:
        """Empty if its file is absent or damaged."""
        try:
            return Seen(storage.read_tensors(self._verified_file(SEEN)))
        except UserError:
            return Seen()

    def source_summary(self) -> dict[str, Any]:
        """The scores are as in `results.json`, and the two lists have an entry for each class."""
        results, classes, file = self.results, self.predictor.classes, self.folder / run_folder.VALIDATION
        summary = {
            "metric": results.metric,
            "named_positive": bool(self.task.positive),
            "sensitivity": self.task.sensitivity or None,
            **{name: getattr(results, name) for name in ("validation", "validation_intervals", "validation_by_group")},
            "method": Path(results.method).name,
        }
        if not results.validation:
            return summary
        columns = probability_columns(self.predictor.space)
        try:
            table = run_folder.read_table(file, ["prediction", *columns])
            probabilities = table[columns].apply(pd.to_numeric, errors="coerce")
            intact = len(table) == results.validation["n"] and probabilities.notna().all(axis=None)
            require(intact, f"{file} was cut or edited.")
        except UserError as error:
            log.warning("A new site's answers cannot be compared with source validation's. %s", error)
            return summary
        named = self.predictor.space.names_in(table["prediction"])
        shares = named.value_counts().reindex(classes, fill_value=0) / len(table)
        return summary | {"predicted_shares": shares.tolist(), "mean_prediction": probabilities.mean().tolist()}

    def _read_json(self, name: str) -> Any:
        require((self.folder / name).exists(), f"{self.folder / name} is missing. {FINISH_AGAIN}")
        try:
            return storage.read_json(self.folder / name)
        except UserError as error:
            raise UserError(f"{error}. {FINISH_AGAIN}") from error

    def _verify(self, name: str, found: str) -> None:
        """A run without digests.json passes."""
        if (self.folder / DIGESTS).exists():
            digests = self._read_json(DIGESTS)
            require_keys(digests, {RESULTS: str}, self.folder / DIGESTS, FINISH_AGAIN)
            require(digests.get(name, found) == found, f"{self.folder / name} is damaged or was edited. {FINISH_AGAIN}")

    def _verified_file(self, name: str) -> Path:
        file = self.folder / name
        require(file.is_file(), f"{file} is missing. {FINISH_AGAIN}")
        self._verify(name, file_digest(file))
        return file
