"""The whole predictor, from an image's bytes to its calibrated probabilities, as StableHLO and as ONNX."""

import contextlib
import logging
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import Array

from pdg_jax.deploy.onnx_graph import Untranslatable, to_onnx
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.models.arrays import Params

log = logging.getLogger(__name__)

# From images, and optionally the weights to use, to the named outputs.
Serve = Callable[..., dict[str, Array]]

# A file of either format is one message, whose size is a signed 32-bit number. Larger weights stay outside it.
MOST_BYTES = 2_000_000_000
PLATFORMS = ("cpu", "cuda", "tpu")
LOCATIONS = "jax_traceback_in_locations_limit"


def is_large(trained: TrainedModel) -> bool:
    return sum(each.nbytes for each in trained.params.values()) >= MOST_BYTES


def serving_function(trained: TrainedModel, raw: bool = False) -> Serve:
    """With `raw` it also gives the `features` and the uncalibrated `logits`."""
    calibration = trained.calibration

    def serve(images: Array, weights: Params = trained.params) -> dict[str, Array]:
        prediction = trained.predictor(jax.tree.map(jnp.asarray, weights), images)
        outputs = {"probabilities": jax.nn.softmax(prediction.logits / calibration.temperature)}
        if calibration.centres is not None:
            with jax.default_matmul_precision("highest"):
                outputs["distance"] = calibration.distances(prediction.features)
        if raw:
            outputs |= {"logits": prediction.logits, "features": prediction.features}
        return outputs | ({} if prediction.domain_weights is None else {"domain_weights": prediction.domain_weights})

    return serve


def write_stablehlo(path: Path, serve: Serve, size: int, weights: Params | None = None) -> None:
    """Given `weights`, the graph does not hold them, and takes them as its second argument."""
    images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), size, size, 3), jnp.uint8)
    arguments = (images,) if weights is None else (images, weights)
    # Source locations would put this machine's paths in the bundle.
    before = jax.config.values[LOCATIONS]
    jax.config.update(LOCATIONS, 0)
    try:
        path.write_bytes(jax.export.export(jax.jit(serve), platforms=PLATFORMS)(*arguments).serialize())
    finally:
        jax.config.update(LOCATIONS, before)


def write_onnx(path: Path, serve: Serve, size: int, external_data: bool = False) -> None:
    """With `external_data`, the weights go into a second file, whose name adds `.data`."""
    data = path.with_name(f"{path.name}.data")
    try:
        with data.open("wb") if external_data else contextlib.nullcontext() as file:
            path.write_bytes(to_onnx(serve, "images", (size, size, 3), "uint8", file).SerializeToString())
    except Untranslatable as error:
        data.unlink(missing_ok=True)
        log.warning(
            "The bundle has no %s: the method's `predict` uses %s, which we cannot translate.", path.name, error
        )
