"""A frozen backbone's features of prepared images. They are cached beside the images, so that none is embedded twice.

So a probe that is stopped loses little, and one that holds out another domain starts with nearly all that it needs.
"""

import contextlib
import functools
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from jax import Array

from pdg_jax.data.loader import PlainImages
from pdg_jax.data.records import Records
from pdg_jax.devices.mesh import Layout, own_rows
from pdg_jax.devices.passes import BatchedForward
from pdg_jax.devices.processes import several
from pdg_jax.errors import UserError
from pdg_jax.files.progress import Progress
from pdg_jax.files.storage import digest_of, fingerprint, read_tensors, write_tensors
from pdg_jax.inference.predictor import VIEWS
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.methods.base import Prediction
from pdg_jax.models.architecture import AnyArchitecture
from pdg_jax.models.arrays import Params, within
from pdg_jax.models.binders import backbone_binder
from pdg_jax.models.kernels import Kernels
from pdg_jax.pretrained.weights import Weights

ROWS_PER_FILE = 256


@dataclass(frozen=True)
class Embed:
    """From bytes to features. Equal ones share a compiled function."""

    architecture: AnyArchitecture
    kernels: Kernels

    def __call__(self, params: Params, images: Array) -> Array:
        return backbone_binder(self.architecture, self.kernels)(params)(self.architecture.from_bytes(images))


@dataclass(frozen=True)
class FrozenBackbone:
    weights: Weights
    kernels: Kernels
    layout: Layout

    @functools.cached_property
    def forward(self) -> BatchedForward:
        architecture = self.weights.architecture
        return BatchedForward(Embed(architecture, self.kernels), architecture, self.layout)

    def features(self, records: Records, rows: np.ndarray, reversed_axes: tuple[int, ...] = ()) -> np.ndarray:
        """`reversed_axes` flips a batch of images, as the entries of `VIEWS` do."""
        folder = self._folder(records, reversed_axes)
        known = _read(folder) if folder else {}
        missing = np.array([row for row in dict.fromkeys(rows.tolist()) if row not in known], int)
        if len(missing):
            forward, size, unsaved = self.forward, self.forward.batch_size, list[int]()
            batches = PlainImages(records, missing).batches(forward.size, size, own_rows(size), self.layout.workers)
            flipped = (np.flip(batch, reversed_axes) for batch in batches)
            with Progress("Embedding", len(missing)) as progress:
                for features in forward.stream(self.layout.put_state(self.weights.params), flipped):
                    done = missing[progress.done : progress.done + size].tolist()
                    known.update(zip(done, features, strict=False))
                    unsaved += done
                    progress.advance(len(done))
                    if folder and (len(unsaved) >= ROWS_PER_FILE or progress.done == len(missing)):
                        _write(folder, {row: known[row] for row in unsaved})
                        unsaved.clear()
        return np.stack([known[row] for row in rows.tolist()])

    def count_new(self, records: Records, rows: np.ndarray, reversed_axes: tuple[int, ...] = ()) -> int:
        """How many images `features` would have to embed."""
        folder = self._folder(records, reversed_axes)
        return len(set(rows.tolist()).difference(_read(folder) if folder else ()))

    @property
    def keeps_features(self) -> bool:
        """Hosts would disagree on what is cached, and a GPU's rounding may depend on an image's place in a batch."""
        return not (several() or self.layout.deterministic)

    def _folder(self, records: Records, reversed_axes: tuple[int, ...]) -> Path | None:
        if not self.keeps_features:
            return None
        model = [self._fingerprint, self.weights.architecture.to_json(), self.kernels.describe()]
        return records.folder / f"features-{fingerprint([*model, self.layout.describe(), reversed_axes])}"

    @functools.cached_property
    def _fingerprint(self) -> str:
        return self.weights.fingerprint


def _read(folder: Path) -> dict[int, np.ndarray]:
    """Each file is named by its digest. A damaged one is passed over, so its images are embedded again."""
    known: dict[int, np.ndarray] = {}
    for file in sorted(folder.glob("*.safetensors")):
        with contextlib.suppress(OSError, UserError):
            if digest_of(part := read_tensors(file)) == file.stem:
                known.update(zip(part["rows"].tolist(), part["features"], strict=True))
    return known


def _write(folder: Path, features: dict[int, np.ndarray]) -> None:
    """The cache only saves time, so a run continues if it cannot be written."""
    part = {"rows": np.array(list(features)), "features": np.stack(list(features.values()))}
    with contextlib.suppress(OSError, UserError):
        folder.mkdir(exist_ok=True)
        write_tensors(folder / f"{digest_of(part)}.safetensors", part)


class TrainedProbe(TrainedModel):
    """A model that is only a head on a frozen backbone, and so is scored on the cached features."""

    @classmethod
    def where_frozen(cls, trained: TrainedModel, method_name: str) -> TrainedModel:
        """`trained` itself, unless the run of that method is a probe."""
        if method_name != "probe" or trained.predictor.method or trained.predictor.members > 1:
            return trained
        return cls(**{each.name: getattr(trained, each.name) for each in fields(trained)})

    def outputs(self, records: Records, rows: np.ndarray) -> Prediction:
        weights = Weights(self.predictor.architecture, within("backbone", self.params))
        backbone = FrozenBackbone(weights, self.predictor.kernels, self.layout)
        features = np.mean([backbone.features(records, rows, axes) for axes in [(), *VIEWS[self.predictor.flips]]], 0)
        return Prediction(features @ self.params["head.kernel"] + self.params["head.bias"], features)
