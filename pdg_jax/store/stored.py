"""What a run and a bundle both offer, so that a command need not ask which of them it has."""

import abc
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from pdg_jax.data.readers.source import ImageFile
from pdg_jax.errors import require
from pdg_jax.files.storage import read_tensors
from pdg_jax.scoring.calibration import Calibration
from pdg_jax.store.records import BundleRecord, ModelTask, PredictorRecord, RunRecord
from pdg_jax.store.seen import Seen
from pdg_jax.store.upgrade import first_decoder


@dataclass(frozen=True)
class Stored(abc.ABC):
    """Each file is verified and upgraded when it is first read. Reading never writes."""

    folder: Path

    # The names of the files that hold the record and the weights, and what to do if one is damaged.
    record_name: ClassVar[str]
    weights_name: ClassVar[str]
    advice: ClassVar[str]

    @property
    @abc.abstractmethod
    def record(self) -> RunRecord | BundleRecord: ...

    @property
    def predictor(self) -> PredictorRecord:
        return self.record.predictor

    @property
    def task(self) -> ModelTask:
        return self.record.task

    @property
    @abc.abstractmethod
    def method_name(self) -> str: ...

    @property
    @abc.abstractmethod
    def metric(self) -> str:
        """`train.metric`."""

    @property
    def finished(self) -> bool:
        return True

    @property
    def verdict(self) -> str | None:
        """A sentence, if `adapt` found the model unfit for its site."""
        return None

    @property
    def sources(self) -> tuple[str, ...]:
        """The domains that the model trained on, as far as it names them."""
        return self.predictor.domains

    @property
    def own_files(self) -> list[Path]:
        """What no `--out` may replace."""
        return []

    @abc.abstractmethod
    def weights(self) -> tuple[dict[str, np.ndarray], int]:
        """The selected model's parameters, and its step."""

    @abc.abstractmethod
    def calibration(self) -> Calibration | None:
        """None for a run that has not got that far."""

    @abc.abstractmethod
    def seen(self) -> Seen: ...

    @abc.abstractmethod
    def source_summary(self) -> dict[str, Any]:
        """Source validation, to compare a new site with: its scores and sums, and no row for any image."""

    def _read_calibration(self, file: Path) -> Calibration:
        tensors, classes = read_tensors(file), len(self.predictor.classes)
        damaged = f"{file} is damaged. Restore it from a copy."
        require({"temperature"} <= set(tensors) <= {each.name for each in fields(Calibration)}, damaged)
        require(all(np.isfinite(each).all() for each in tensors.values()), damaged)
        calibration = Calibration.from_tensors(tensors)
        require(np.all(calibration.temperature > 0) and set(calibration.positive) <= set(range(classes)), damaged)
        require(calibration.set_thresholds is None or np.shape(calibration.set_thresholds) == (classes,), damaged)
        return calibration

    def checking_decoding(self, images: Iterator[ImageFile]) -> Iterator[ImageFile]:
        """Passes on new images, and warns at the end of any that the model's own decoder would have read otherwise."""
        return first_decoder.warning_of_changed_decoding(images) if self.record.first_decoder else images
