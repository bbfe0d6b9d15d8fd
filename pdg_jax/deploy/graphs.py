"""The whole predictor, from an image's bytes to its calibrated probabilities, as StableHLO and as ONNX."""

import contextlib
import logging
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdg_jax.deploy.onnx_graph import Untranslatable, to_onnx
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.models.arrays import Params

log = logging.getLogger(__name__)

# A file of either format is one message, whose size is a signed 32-bit number. Larger weights stay outside it.
MOST_BYTES = 2_000_000_000
PLATFORMS = ("cpu", "cuda", "tpu")
LOCATIONS = "jax_traceback_in_locations_limit"


def _serving_function(trained: TrainedModel, raw: bool = False) -> Callable[..., dict[str, Array]]:
    """From images, and optionally weights, to named outputs. `raw` adds `features` and uncalibrated `logits`."""
    calibration = trained.calibration

    def serve(images: Array, weights: Params = trained.params) -> dict[str, Array]:
        prediction = trained.predictor(jax.tree.map(jnp.asarray, weights), images)
        link = jax.nn.sigmoid if trained.predictor.multilabel else jax.nn.softmax
        outputs = {"probabilities": link(prediction.logits / np.asarray(calibration.temperature, np.float32))}
        if calibration.centres is not None:
            with jax.default_matmul_precision("highest"):
                outputs["distance"] = calibration.distances(prediction.features)
        if raw:
            outputs |= {"logits": prediction.logits, "features": prediction.features}
        return outputs | ({} if prediction.domain_weights is None else {"domain_weights": prediction.domain_weights})

    return serve


def write_graphs(stablehlo: Path, onnx: Path, trained: TrainedModel) -> bool:
    """Returns whether the weights are too large to be stored in the graphs.

    If so, the StableHLO takes them as its second argument, and the ONNX reads them from a file whose name adds `.data`.
    """
    large = sum(each.nbytes for each in trained.params.values()) >= MOST_BYTES
    size, data = trained.predictor.architecture.image_size, onnx.with_name(f"{onnx.name}.data")
    images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), size, size, 3), jnp.uint8)
    export = jax.export.export(jax.jit(_serving_function(trained, raw=True)), platforms=PLATFORMS)
    # Source locations would put this machine's paths in the bundle.
    before = jax.config.values[LOCATIONS]
    jax.config.update(LOCATIONS, 0)
    try:
        stablehlo.write_bytes((export(images, trained.params) if large else export(images)).serialize())
    finally:
        jax.config.update(LOCATIONS, before)
    try:
        with data.open("wb") if large else contextlib.nullcontext() as file:
            graph = to_onnx(_serving_function(trained), "images", (size, size, 3), "uint8", file)
        onnx.write_bytes(graph.SerializeToString())
    except Untranslatable as error:
        data.unlink(missing_ok=True)
        log.warning("The bundle has no %s: the method's `predict` uses %s, which cannot be exported.", onnx.name, error)
    return large
