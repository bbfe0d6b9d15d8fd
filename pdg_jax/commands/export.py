"""`export`: a finished run to a bundle that can be deployed."""

import logging
import os
from pathlib import Path

from pdg_jax.config import FLOAT32
from pdg_jax.deploy.bundling import require_empty, write_bundle
from pdg_jax.deploy.card import model_card
from pdg_jax.devices.hardware import enable_compilation_cache
from pdg_jax.errors import UserError, require
from pdg_jax.files.arguments import in_buckets, read, written_folder
from pdg_jax.files.paths import local_path
from pdg_jax.inference.assessment import open_model
from pdg_jax.store.opening import open_stored
from pdg_jax.store.run import Run

log = logging.getLogger(__name__)


@in_buckets(workdir=read, out=written_folder)
def export(workdir: str | os.PathLike[str], out: str | os.PathLike[str]) -> Path:
    """Writes a bundle that can be deployed: weights, ONNX and StableHLO graphs, the image decoder and a model card.

    Args:
        workdir: A finished run's folder.
        out: A new or empty folder.

    Returns:
        The path of `out`, or its URL as a string.

    Example:
        >>> import pdg_jax
        >>> (pdg_jax.export("runs/demo", "bundle") / "model.onnx").exists()
        True
    """
    run, folder = open_stored(local_path(workdir, "--workdir")), local_path(out, "--out").resolve()
    if not isinstance(run, Run):
        raise UserError(f"export needs a run's folder, which training wrote. {run.folder} is already a bundle.")
    require(run.finished, f"{run.folder} has not finished. Resume it with the command that began it.")
    require_empty(folder)
    enable_compilation_cache()
    trained = open_model(run, FLOAT32)
    write_bundle(
        folder, trained, lambda has_onnx: model_card(run, has_onnx), run.seen(), run.source_summary(), run.task
    )
    log.info("Wrote %s. Its README.md is the model card.", out)
    return folder
