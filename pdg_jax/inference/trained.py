"""A trained model, from a run folder or a bundle. Opening it checks that its files are intact."""

import dataclasses
import functools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from pdg_jax.config import DataConfig, RuntimeConfig
from pdg_jax.data.images import decoding
from pdg_jax.devices.hardware import choose_kernels, choose_layout
from pdg_jax.devices.mesh import Layout
from pdg_jax.errors import UserError, listing, require
from pdg_jax.files.threads import threaded
from pdg_jax.inference.heat_maps import choose_map, classes_named, enlarged, heat_maps
from pdg_jax.inference.placed import Forward, PlacedModel, by_name
from pdg_jax.inference.predictor import Predictor, check_weights, stored_predictor
from pdg_jax.inference.stored_graph import stored_graph
from pdg_jax.methods import METHODS
from pdg_jax.methods.model import Model
from pdg_jax.models.kernels import FULL_PRECISION
from pdg_jax.runs.run_start import method_digest
from pdg_jax.scoring.calibration import Calibration
from pdg_jax.scoring.columns import group_columns, image_columns
from pdg_jax.scoring.operating import at_operating_point
from pdg_jax.scoring.quality import measure_quality, quality_faults
from pdg_jax.scoring.table import PredictionTable
from pdg_jax.store.bundle import STABLEHLO, Bundle
from pdg_jax.store.run import Run
from pdg_jax.store.stored import Stored

log = logging.getLogger(__name__)

ImageList = np.ndarray | Iterable[decoding.Source]


@dataclass(frozen=True, eq=False, repr=False)
class TrainedModel(PlacedModel):
    """What `load_model` returns.

    Its public members are `classes`, `decide`, `predict`, `features`, `heat_maps`, `pixels` and `module`.

    Each takes `images` as a uint8 array of (images, height, width, 3), or as a list of uint8 or uint16 arrays, Pillow
    images, files' bytes or paths. They may have any size: they are decoded and resized as the run's own images were.
    An image gets the same prediction in all these forms, unless the model's `preprocess` decodes a large JPEG at a
    fraction of its size.

    Example:
        >>> import jax, numpy as np, pdg_jax
        >>> model = pdg_jax.load_model("runs/demo")
        >>> pixels = model.pixels([np.zeros((40, 30, 3), np.uint8)])
        >>> gradient = jax.jit(jax.grad(lambda pixels: model.module(pixels)[0, 0]))(pixels)
        >>> gradient.shape == pixels.shape
        True
    """

    predictor: Predictor
    params: dict[str, np.ndarray]
    calibration: Calibration
    step: int
    layout: Layout
    # Runs in place of `predictor`, for the bundle of a method whose `predict` is the user's own code.
    graph: Forward | None = None

    @classmethod
    def open(cls, stored: Stored, runtime: RuntimeConfig, calibration: Calibration | None = None) -> "TrainedModel":
        """A `calibration` that is given replaces the stored one."""
        layout, predictor, graph = choose_layout(runtime), stored_predictor(stored), None
        calibration = calibration or stored.calibration()
        params, step = stored.weights()
        if calibration is None:
            log.warning("%s has not finished. Using its model of step %d, without calibration.", stored.folder, step)
            calibration = Calibration()
        if isinstance(stored, Run) and predictor.method:
            name, digest = predictor.method["name"], stored.record.method_digest
            announce_import(stored, name)
            require(
                not predictor.has_own_code or digest in (None, method_digest(predictor.spec.method)),
                f"The file of the method {name} was edited after the run in {stored.folder} began, so its scores may "
                "no longer hold. Undo the edit, use a bundle exported before it, or train again in another --workdir.",
            )
        if isinstance(stored, Bundle):
            stored.warn_of_edits(predictor.summary() | calibration.fitted_numbers())
            if predictor.has_own_code:
                log.info("The bundle's method is not one of pdg_jax's, so its %s makes the predictions.", STABLEHLO)
                graph = stored_graph(stored, calibration.temperature)
        if not graph:
            check_weights(stored, predictor, params)
        kernels = choose_kernels(runtime, layout, predictor.architecture)
        return cls(dataclasses.replace(predictor, kernels=kernels), params, calibration, step, layout, graph)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of step {self.step}: {listing(self.classes)}>"

    @property
    def classes(self) -> tuple[str, ...]:
        """The classes' names, in the order of `predict`'s columns."""
        return self.predictor.classes

    def decide(self, images: ImageList, *, groups: Sequence[str] | None = None) -> pd.DataFrame:
        """The whole decision, as the `predict` command writes it: the threshold, the grade rule and the quality check.

        Args:
            images: As for `predict`. One that cannot be read gets an `error` and blanks.
            groups: Each image's patient or other group, for a row for each of those in place of each image's.

        Returns:
            The columns of `predict`'s CSV file. `path` is an image's position, unless it was given by its path.

        Example:
            >>> import numpy as np, pdg_jax
            >>> list(pdg_jax.load_model("runs/demo").decide(np.zeros((2, 64, 48, 3), np.uint8)))[:2]
            ['path', 'prediction']
        """
        parts, domains = [], self.predictor.domains
        for batch, outputs in self.in_batches(self._loaded(images, 2 * self.forward.batch_size), lambda each: each[1]):
            rows = pd.DataFrame([(path, error) for path, _, error in batch], columns=["path", "error"], dtype=object)
            parts.append(image_columns(self.table(outputs, rows, self.quality([each[1] for each in batch])), domains))
        require(parts, "decide takes one image or more.")
        decided = pd.concat(parts, ignore_index=True)
        if groups is None:
            return decided
        require(len(groups) == len(decided), f"groups has {len(groups)} entries, for {len(decided)} images.")
        members = pd.DataFrame({"group": pd.Series(list(groups), dtype=object).fillna("").astype(str)})
        return group_columns(members, decided, self.predictor.space, self.calibration, self.predictor.group_rule)

    def predict(self, images: ImageList) -> np.ndarray:
        """Calibrated probabilities, (images, classes), from the mean logits of the flips that the run uses."""
        parts = [self.table(outputs).probabilities for outputs in self._outputs_of(images)]
        return np.concatenate([np.zeros((0, len(self.classes))), *parts])

    def features(self, images: ImageList) -> np.ndarray:
        """What the head sees, (images, width), averaged over the same flips."""
        empty = np.zeros((0, self.predictor.feature_width), np.float32)
        return np.concatenate([empty, *(outputs.features for outputs in self._outputs_of(images))])

    def heat_maps(
        self, images: ImageList, *, kind: str = "auto", for_class: str | Sequence[str] | None = None
    ) -> np.ndarray:
        """Which regions of each image support a class.

        Args:
            images: As for `predict`.
            kind: "gradcam", "rollout" or "occlusion". "auto" is the best that the model allows.
            for_class: A class's name, or one for each image; "positive" is the sum of the positive classes. By default
                each image's predicted class.

        Returns:
            float32 of shape (images, size, size), to lay over `pixels(images)`. Higher is hotter. Occlusion is in
            logits and may be negative; the others are not negative, and compare only within an image.

        Example:
            >>> import numpy as np, pdg_jax
            >>> model = pdg_jax.load_model("runs/demo")
            >>> images = np.zeros((2, 64, 48, 3), np.uint8)
            >>> model.heat_maps(images, for_class=model.classes[0]).shape == model.pixels(images).shape[:3]
            True
        """
        pixels, size = self._bytes(images), self.predictor.architecture.image_size
        if for_class is None:
            classes = self.table(self.run(pixels)).leading_classes if len(pixels) else np.zeros(0, int)
        else:
            names = for_class if np.ndim(for_class) else [for_class] * len(pixels)
            require(len(names) == len(pixels), f"for_class has {len(names)} names, for {len(pixels)} images.")
            # Each row repeats its classes to one length.
            classes = np.array([np.resize(self.classes_named(name), len(self.classes)) for name in names], int)
        maps = heat_maps(self, pixels, classes, choose_map(self, kind))
        return np.array([enlarged(each, size, size) for each in maps], np.float32).reshape(-1, size, size)

    def pixels(self, images: ImageList) -> np.ndarray:
        """The images as `module` takes them: float32 in 0..1, of shape (images, size, size, 3)."""
        return self._bytes(images).astype(np.float32) / 255

    @functools.cached_property
    def module(self) -> Model:
        """The Flax module, in float32 and in evaluation mode: from `pixels` to logits, with no flips or calibration."""
        require(self.predictor.members == 1, "An ensemble is no single module. Open one of its folds.")
        spec = dataclasses.replace(self.predictor, kernels=FULL_PRECISION).spec
        with jax.ensure_compile_time_eval():
            return spec.bind(jax.tree.map(jnp.asarray, self.params))

    def _bytes(self, images: ImageList) -> np.ndarray:
        size = self.predictor.architecture.image_size
        return np.array(list(self._decoded(images)), np.uint8).reshape(-1, size, size, 3)

    def _decoded(self, images: ImageList, ahead: int = 0) -> Iterator[np.ndarray]:
        for index, (path, pixels, error) in enumerate(self._loaded(images, ahead)):
            if pixels is None:
                raise UserError(f"Image {index}{'' if path == str(index) else f' ({path})'} {error}.")
            yield pixels

    def _loaded(self, images: ImageList, ahead: int) -> Iterator[tuple[str, np.ndarray | None, str]]:
        """Each image's path or else its position, and its pixels or else why it has none."""
        if isinstance(images, np.ndarray | jax.Array):
            images = np.asarray(images)
            require(
                images.ndim == 4 or images.dtype.kind in "OU",
                f"An array of images has the shape (images, height, width, 3), not {images.shape}. "
                "Put a single image in a list.",
            )
        require(
            isinstance(images, Iterable) and not isinstance(images, str | bytes | bytearray),
            "images takes a list. Put a single image in one.",
        )

        def decode(numbered: tuple[int, Any]) -> tuple[str, np.ndarray | None, str]:
            index, image = numbered
            path = str(image if isinstance(image, str | os.PathLike) else index)
            try:
                return path, decoding.load(image, self.predictor.architecture.image_size, self.predictor.recipe), ""
            except decoding.UnreadableImage as error:
                return path, None, str(error)

        return threaded(decode, enumerate(images), ahead)

    def _outputs_of(self, images: ImageList) -> Iterator[Any]:
        decoded = self._decoded(images, ahead=2 * self.forward.batch_size)
        return (outputs for _, outputs in self.in_batches(decoded, lambda pixels: pixels))

    def quality(self, pixels: Sequence[np.ndarray | None]) -> np.ndarray | None:
        """`measure_quality`, if the model checks that. An image with no pixels counts as black."""
        black = np.zeros((1, 1, 3), np.uint8)
        checks = self.calibration.quality_floors is not None
        return measure_quality(black if each is None else each for each in pixels) if checks else None

    def faults(self, quality: np.ndarray | None) -> np.ndarray | None:
        floors = self.calibration.quality_floors
        return None if quality is None or floors is None else quality_faults(quality, floors)

    def table(
        self, outputs: Any, rows: pd.DataFrame | None = None, quality: np.ndarray | None = None
    ) -> PredictionTable:
        """Without the images' `quality`, all of them are judged."""
        arrays: dict[str, Any] = by_name(outputs) | {"faults": self.faults(quality)}
        return PredictionTable.of_outputs(self.predictor.space, self.calibration, rows, **arrays)

    def classes_named(self, name: Any) -> tuple[int, ...]:
        return classes_named(name, self.classes, self.calibration.positive)

    def at_operating_point(self, sensitivity: float | None, threshold: float | None) -> "TrainedModel":
        labels = len(self.classes) if self.predictor.multilabel else 0
        return dataclasses.replace(
            self, calibration=at_operating_point(self.calibration, sensitivity, threshold, labels)
        )

    def with_group_rule(self, rule: str) -> "TrainedModel":
        """With "auto", the model keeps its own rule."""
        if rule == "auto":
            return self
        return dataclasses.replace(self, predictor=dataclasses.replace(self.predictor, group_rule=rule))

    def with_decoding(self, config: DataConfig) -> "TrainedModel":
        return dataclasses.replace(self, predictor=self.predictor.with_decoding(config))


def announce_import(run: Run, method: str) -> None:
    """Call this before importing a method that a run's record names, since the user did not ask for that code."""
    if method not in METHODS:
        file = run.folder / run.record_name
        log.warning("Importing %s, the method that %s names. This runs the code in its file.", method, file)
