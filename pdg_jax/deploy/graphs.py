"""The whole predictor, from an image's bytes to its calibrated answer, as StableHLO and as ONNX."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import Array

from pdg_jax.deploy.onnx_graph import Untranslatable, to_onnx
from pdg_jax.errors import require
from pdg_jax.evaluation.trained import TrainedModel

log = logging.getLogger(__name__)

Serve = Callable[[Array], dict[str, Array]]

# Both formats hold their weights in one message, whose size is a signed 32-bit number.
MOST_BYTES = 2_000_000_000
PLATFORMS = ("cpu", "cuda", "tpu")


def serving_function(trained: TrainedModel, raw: bool = False) -> Serve:
    """With `raw` it also gives the `features` and the uncalibrated `logits`."""
    size, calibration = sum(each.nbytes for each in trained.params.values()), trained.calibration
    require(size < MOST_BYTES, f"The model has {size / 1e9:.1f} GB of weights, and export takes up to 2 GB.")

    def serve(images: Array) -> dict[str, Array]:
        prediction = trained.predictor(jax.tree.map(jnp.asarray, trained.params), images)
        outputs = {"probabilities": jax.nn.softmax(prediction.logits / calibration.temperature)}
        if calibration.centres is not None:
            with jax.default_matmul_precision("highest"):
                outputs["distance"] = calibration.distances(prediction.features)
        if raw:
            outputs |= {"logits": prediction.logits, "features": prediction.features}
        return outputs | ({} if prediction.domain_weights is None else {"domain_weights": prediction.domain_weights})

    return serve


@contextlib.contextmanager
def _without_source_locations() -> Iterator[None]:
    """They would put this machine's paths in the bundle."""
    before = jax.config.values["jax_traceback_in_locations_limit"]
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        yield
    finally:
        jax.config.update("jax_traceback_in_locations_limit", before)


def write_stablehlo(path: Path, serve: Serve, size: int) -> None:
    images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), size, size, 3), jnp.uint8)
    with _without_source_locations():
        path.write_bytes(jax.export.export(jax.jit(serve), platforms=PLATFORMS)(images).serialize())


def write_onnx(path: Path, serve: Serve, size: int) -> None:
    try:
        path.write_bytes(to_onnx(serve, "images", (size, size, 3), "uint8").SerializeToString())
    except Untranslatable as error:
        log.warning(
            "The bundle has no %s: the method's `predict` uses %s, which we cannot translate.", path.name, error
        )
