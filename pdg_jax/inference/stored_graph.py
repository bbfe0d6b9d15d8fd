"""Running a bundle's StableHLO graph, for a method whose `predict` is the user's own code."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pdg_jax.errors import UserError, brief
from pdg_jax.methods.base import Prediction
from pdg_jax.store.bundle import STABLEHLO, Bundle


def stored_graph(bundle: Bundle, temperature: Any) -> Callable[[Any, Array], Any]:
    """The bundle's StableHLO as a function like a `Predictor`. Only a very large model's graph takes weights."""
    file = bundle.verified_file(STABLEHLO)
    try:
        exported = jax.export.deserialize(bytearray(file.read_bytes()))
        # The program inside is parsed only when it is lowered.
        batch, *weights = jax.tree.unflatten(exported.in_tree, exported.in_avals)[0]
        jax.jit(exported.call).lower(jax.ShapeDtypeStruct((1, *batch.shape[1:]), jnp.uint8), *weights)
    except Exception as error:  # FlatBuffers and MLIR raise errors of many types.
        raise UserError(f"{_why_unreadable(bundle)}\nJAX says: {brief(error)}") from error

    def predict(params: Any, images: Array) -> Any:
        outputs = exported.call(images, params) if weights else exported.call(images)
        if "logits" in outputs:
            return Prediction(outputs["logits"], outputs["features"], outputs.get("domain_weights"))
        # This graph has no logits or features. Calibrating these logits gives its probabilities back.
        logits = temperature * jnp.log(jnp.maximum(outputs["probabilities"], jnp.finfo(jnp.float32).tiny))
        return {"logits": logits, "domain_weights": outputs.get("domain_weights"), "distances": outputs.get("distance")}

    return predict


def _why_unreadable(bundle: Bundle) -> str:
    """JAX reads graphs from versions up to six months older than itself, and up to three weeks newer."""
    file, written = bundle.folder / STABLEHLO, bundle.record.jax_version
    if STABLEHLO not in bundle.record.sha256:
        return f"{file} is damaged, or was written by a JAX that this one cannot read. {bundle.advice}"
    install = f"install jax=={written}" if written else "install the JAX that exported it"
    onnx = " model.onnx does not depend on JAX." if "model.onnx" in bundle.record.sha256 else ""
    return (
        f"Export the bundle again from its run on this machine, or {install}. {file} is intact, but JAX "
        f"{jax.__version__} cannot run it. JAX above 0.10 needs Python 3.12 or later.{onnx}"
    )
