"""A trained model, from a run folder or a bundle. Opening it checks that its files are whole."""

import collections
import dataclasses
import functools
import itertools
import logging
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from pdg_jax.config import DataConfig, RuntimeConfig
from pdg_jax.data.images import decoding
from pdg_jax.data.loader import PlainImages
from pdg_jax.data.records import Records
from pdg_jax.devices.hardware import choose_kernels, choose_layout
from pdg_jax.devices.mesh import Layout
from pdg_jax.devices.passes import BatchedForward
from pdg_jax.errors import UserError, brief, listing, require
from pdg_jax.files.storage import read_tensors
from pdg_jax.files.threads import threaded
from pdg_jax.inference.answers import answers
from pdg_jax.inference.heat_maps import choose_map, class_number, enlarged, heat_maps
from pdg_jax.inference.predictor import Predictor
from pdg_jax.inference.stored_graph import stored_graph
from pdg_jax.methods.base import Prediction
from pdg_jax.methods.model import Model
from pdg_jax.models.arrays import Params
from pdg_jax.models.kernels import FULL_PRECISION
from pdg_jax.runs.run_start import method_digest
from pdg_jax.scoring.calibration import Calibration
from pdg_jax.store import bundle, run_folder
from pdg_jax.store.in_bucket import has_checkpoints

log = logging.getLogger(__name__)

Item = TypeVar("Item")
ImageList = np.ndarray | Iterable[decoding.Source]


class LostCalibration(UserError):
    """A finished run's calibration is missing or damaged. `assessment.open_model` fits it again."""


@dataclass(frozen=True, eq=False, repr=False)
class TrainedModel:
    """What `load_model` returns.

    Its public members are `classes`, `predict`, `features`, `heat_maps`, `pixels` and `module`.

    Each takes `images` as a uint8 array of (images, height, width, 3), or as a list of uint8 or uint16 arrays, Pillow
    images, files' bytes or paths. They may have any size: they are decoded and resized as the run's own images were.
    A picture gives one answer in all these forms, except that to a model of an earlier release a large JPEG looks
    a little unlike its array.

    Example:
        >>> import jax, numpy as np, pdg_jax
        >>> model = pdg_jax.load_model("runs/demo")
        >>> pixels = model.pixels([np.zeros((40, 30, 3), np.uint8)])
        >>> slopes = jax.jit(jax.grad(lambda pixels: model.module(pixels)[0, 0]))(pixels)
        >>> slopes.shape == pixels.shape
        True
    """

    predictor: Predictor
    params: dict[str, np.ndarray]
    calibration: Calibration
    step: int
    layout: Layout
    # Answers in place of `predictor`, for the bundle of a method whose `predict` is the user's own code.
    graph: Callable[[Params, Any], Any] | None = None

    @classmethod
    def open(cls, folder: Path, runtime: RuntimeConfig, calibration: Calibration | None = None) -> "TrainedModel":
        """A run is opened with `calibration`, if that is given, in place of its own."""
        layout = choose_layout(runtime)
        trained = _from_bundle(folder, layout) if is_bundle(folder) else _from_run(folder, layout, calibration)
        kernels = choose_kernels(runtime, layout, trained.predictor.architecture)
        return dataclasses.replace(trained, predictor=dataclasses.replace(trained.predictor, kernels=kernels))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of step {self.step}: {listing(self.classes)}>"

    @property
    def classes(self) -> tuple[str, ...]:
        """The classes' names, in the order of `predict`'s columns."""
        return self.predictor.classes

    def predict(self, images: ImageList) -> np.ndarray:
        """Calibrated probabilities, (images, classes), from the mean logits of the flips that the run uses."""
        parts = [answers(outputs, self.calibration).probabilities for outputs in self._outputs_of(images)]
        return np.concatenate([np.zeros((0, len(self.classes))), *parts])

    def features(self, images: ImageList) -> np.ndarray:
        """What the head sees, (images, width), averaged over the same flips."""
        empty = np.zeros((0, self.predictor.spec.task.width), np.float32)
        return np.concatenate([empty, *(outputs.features for outputs in self._outputs_of(images))])

    def heat_maps(
        self, images: ImageList, *, kind: str = "auto", for_class: str | Sequence[str] | None = None
    ) -> np.ndarray:
        """Where each image speaks for a class.

        Args:
            images: As for `predict`.
            kind: "gradcam", "rollout" or "occlusion". "auto" is the best that the model allows.
            for_class: A class's name, or one for each image. By default each image's own answer.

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
        size = self.predictor.architecture.image_size
        pixels = np.array(list(self._decoded(images)), np.uint8).reshape(-1, size, size, 3)
        classes = None
        if for_class is not None:
            names = for_class if np.ndim(for_class) else [for_class] * len(pixels)
            require(len(names) == len(pixels), f"for_class has {len(names)} names, for {len(pixels)} images.")
            classes = np.array([class_number(name, self.classes) for name in names], int)
        maps = heat_maps(self, pixels, classes, choose_map(self, kind))
        return np.array([enlarged(each, size, size) for each in maps], np.float32).reshape(-1, size, size)

    def pixels(self, images: ImageList) -> np.ndarray:
        """The images as `module` takes them: float32 in 0..1, of shape (images, size, size, 3)."""
        size = self.predictor.architecture.image_size
        return np.array(list(self._decoded(images)), np.float32).reshape(-1, size, size, 3) / 255

    @functools.cached_property
    def module(self) -> Model:
        """The Flax module, in float32 and in evaluation mode: from `pixels` to logits, with no flips or calibration."""
        spec = dataclasses.replace(self.predictor, kernels=FULL_PRECISION).spec
        with jax.ensure_compile_time_eval():
            return spec.bind(jax.tree.map(jnp.asarray, self.params))

    def _decoded(self, images: ImageList, ahead: int = 0) -> Iterator[np.ndarray]:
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

        def decode(numbered: tuple[int, Any]) -> np.ndarray:
            index, image = numbered
            try:
                return decoding.load(image, self.predictor.architecture.image_size, self.predictor.recipe)
            except decoding.UnreadableImage as error:
                name = f" ({image})" if isinstance(image, str | os.PathLike) else ""
                raise UserError(f"Image {index}{name} {error}.") from error

        return threaded(decode, enumerate(images), ahead)

    def _outputs_of(self, images: ImageList) -> Iterator[Any]:
        decoded = self._decoded(images, ahead=2 * self.forward.batch_size)
        return (outputs for _, outputs in self.in_batches(decoded, lambda pixels: pixels))

    def in_batches(
        self,
        items: Iterable[Item],
        pixels_of: Callable[[Item], np.ndarray | None],
        function: Callable[[Params, Any], Any] | None = None,
    ) -> Iterator[tuple[list[Item], Any]]:
        """Yields a batch of `items` at a time, with a row of outputs for each. One with no pixels counts as black.

        The outputs are the predictor's, or those of `function(params, images)`.
        """
        forward = BatchedForward(function, self.predictor.architecture, self.layout) if function else self.forward
        remaining, waiting = iter(items), collections.deque[list[Item]]()

        def batches() -> Iterator[np.ndarray]:
            while part := list(itertools.islice(remaining, forward.batch_size)):
                waiting.append(part)
                batch = np.zeros((forward.batch_size, forward.size, forward.size, 3), np.uint8)
                for row, pixels in enumerate(map(pixels_of, part)):
                    batch[row] = 0 if pixels is None else pixels
                yield batch

        for outputs in forward.stream(self.placed, batches()):
            part = waiting.popleft()
            yield part, jax.tree.map(operator.itemgetter(slice(len(part))), outputs)

    def with_group_rule(self, rule: str) -> "TrainedModel":
        return dataclasses.replace(self, predictor=dataclasses.replace(self.predictor, group_rule=rule))

    def with_decoding(self, config: DataConfig) -> "TrainedModel":
        return dataclasses.replace(self, predictor=self.predictor.with_decoding(config))

    @functools.cached_property
    def placed(self) -> Params:
        return self.layout.put_state(self.params)

    @functools.cached_property
    def forward(self) -> BatchedForward:
        return BatchedForward(self.graph or self.predictor, self.predictor.architecture, self.layout)

    def outputs(self, records: Records, rows: np.ndarray) -> Prediction:
        return self.forward.over(self.placed, PlainImages(records, rows))


def is_bundle(folder: Path) -> bool:
    """Also one that has lost its description, so that the message names that file."""
    lost = (folder / bundle.STABLEHLO).exists() and not (folder / run_folder.RECORD).exists()
    return lost or (folder / bundle.DESCRIPTION).exists()


def read_weights(folder: Path) -> tuple[Predictor, dict[str, np.ndarray]]:
    """Of a run or a bundle, checked, without its calibration and without importing a user's method."""
    from pdg_jax.store.checkpoint import Checkpoints

    if is_bundle(folder):
        stored, file, cure = bundle.read_description(folder), folder / bundle.DESCRIPTION, bundle.CURE
        predictor, weights = _bundle_predictor(stored, file), bundle.whole_file(folder, bundle.WEIGHTS, stored)
        params = read_tensors(weights)
    else:
        file, weights, cure = folder / run_folder.RECORD, folder / "checkpoints", run_folder.RESTORE
        predictor = _predictor(run_folder.read_record(folder), file, cure)
        require(has_checkpoints(folder), f"{weights} is missing. {cure}")
        params = jax.device_get(Checkpoints(folder).arrays("selected"))
    known = dataclasses.replace(predictor, method=None) if predictor.has_own_code else predictor
    _check_weights(known, params, weights, file, cure)
    return predictor, params


def _bundle_predictor(stored: dict[str, Any], file: Path) -> Predictor:
    predictor = dataclasses.replace(_predictor(stored, file, bundle.CURE), may_import=False)
    unedited = stored.get("predictor_digest") in (None, run_folder.predictor_digest(stored["predictor"]))
    require(unedited, f'The "predictor" of {file} was edited. {bundle.CURE}')
    return predictor


def _from_bundle(folder: Path, layout: Layout) -> TrainedModel:
    stored, described_in = bundle.read_description(folder), folder / bundle.DESCRIPTION
    predictor = _bundle_predictor(stored, described_in)
    weights = bundle.whole_file(folder, bundle.WEIGHTS, stored)
    params = read_tensors(weights)
    calibration = Calibration.read(bundle.whole_file(folder, run_folder.CALIBRATION, stored), len(predictor.classes))
    in_use = predictor.summary() | calibration.fitted_numbers()
    if predictor.draft_decoder and stored.get("preprocess") == predictor.preprocess:
        del in_use["preprocess"]  # Such a bundle's own preprocess.py is the earlier decoder, and needs no telling.
    bundle.warn_of_edits(folder, stored, in_use)
    if predictor.has_own_code:
        log.info("The bundle's method is not one of pdg_jax's, so its %s answers.", bundle.STABLEHLO)
        graph = stored_graph(folder, stored, calibration.temperature)
        return TrainedModel(predictor, params, calibration, stored["selected_step"], layout, graph)
    _check_weights(predictor, params, weights, described_in, bundle.CURE)
    return TrainedModel(predictor, params, calibration, stored["selected_step"], layout)


def _from_run(run: Path, layout: Layout, calibration: Calibration | None) -> TrainedModel:
    from pdg_jax.store.checkpoint import Checkpoints

    record = run_folder.read_record(run)
    predictor = _predictor(record, run / run_folder.RECORD, run_folder.RESTORE)
    finished = (run / run_folder.RESULTS).exists()
    if calibration is None and (finished or (run / run_folder.CALIBRATION).exists()):
        calibration = _run_calibration(run, predictor, finished)
    require(
        has_checkpoints(run),
        f"{run / 'checkpoints'} is missing. {run_folder.RESTORE}" if finished else f"{run} has no checkpoint yet.",
    )
    checkpoints = Checkpoints(run)
    params, step = checkpoints.arrays("selected"), checkpoints.progress()["selected_step"]
    if calibration is None:
        log.warning("%s has not finished. Using its model of step %d, without calibration.", run, step)
    if predictor.method:
        run_folder.announce_import(run, predictor.method["name"])
    if predictor.method and predictor.has_own_code:
        require(
            record.get("method_digest") in (None, method_digest(predictor.spec.method)),
            f"The file of the method {predictor.method['name']} was edited after the run in {run} began. Its code "
            "makes the answers, so the run's scores and calibration may no longer hold. Undo the edit, and keep "
            "your changes in a copy of the file; or use a bundle that was exported before it; or train again in "
            "another --workdir.",
        )
    _check_weights(predictor, params, checkpoints.folder, run / run_folder.RECORD, run_folder.RESTORE)
    return TrainedModel(predictor, params, calibration or Calibration(), step, layout)


def _run_calibration(run: Path, predictor: Predictor, finished: bool) -> Calibration:
    file = run / run_folder.CALIBRATION
    if not finished:
        return Calibration.read(file, len(predictor.classes))
    reported = run_folder.read_results(run)["calibration"]
    try:
        calibration = Calibration.read(run_folder.whole_file(run, run_folder.CALIBRATION), len(predictor.classes))
    except UserError as error:
        raise LostCalibration(f"{file} is missing or damaged.") from error
    # Runs without digests have only this check.
    if any(reported.get(name) != value for name, value in calibration.fitted_numbers().items()):
        raise LostCalibration(f"{file} disagrees with {run_folder.RESULTS}.")
    return calibration


def _predictor(stored: dict[str, Any], file: Path, cure: str) -> Predictor:
    try:
        return Predictor.from_json(stored["predictor"])
    except (KeyError, TypeError, ValueError, UserError) as error:
        raise UserError(f'The "predictor" of {file} is damaged or was edited ({brief(error)}). {cure}') from error


def _check_weights(predictor: Predictor, params: dict[str, np.ndarray], weights: Path, file: Path, cure: str) -> None:
    """Catches what a digest would, as far as can be done for the files that have none."""
    shapes = predictor.spec.shapes
    unfit = [name for name, each in shapes.items() if name not in params or params[name].shape != each.shape]
    require(not unfit, f"{file} does not describe the weights in {weights}: see {listing(unfit, 3)}. {cure}")
    broken = [name for name, each in params.items() if not np.isfinite(each).all()]
    require(not broken, f"{weights} is damaged: there are values that are not finite in {listing(broken, 3)}. {cure}")
