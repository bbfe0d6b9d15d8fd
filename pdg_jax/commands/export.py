"""`export`: a finished run to a bundle that can be deployed."""

import contextlib
import dataclasses
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from pdg_jax.config import RuntimeConfig
from pdg_jax.data.images import decoding
from pdg_jax.deploy.card import model_card
from pdg_jax.deploy.graphs import serving_function, write_onnx, write_stablehlo
from pdg_jax.errors import require
from pdg_jax.evaluation.trained import BUNDLE, BUNDLE_KIND, BUNDLE_VERSION, BUNDLE_WEIGHTS, Trained
from pdg_jax.files.storage import read_json, write_json, write_tensors
from pdg_jax.pretrained.describe import timm_config
from pdg_jax.pretrained.translate import to_timm
from pdg_jax.runs import run_folder

log = logging.getLogger(__name__)

SCRATCH = ".incomplete"


def export(workdir: str | os.PathLike[str], out: str | os.PathLike[str]) -> Path:
    """Writes the bundle to the new or empty folder `out`, and returns that."""
    run, bundle = Path(workdir).expanduser(), Path(out).expanduser().resolve()
    record = run_folder.read_record(run)
    require((run / run_folder.RESULTS).exists(), f"{run} has not finished. Resume it with the command that began it.")
    empty = bundle.is_dir() and all(each.name == SCRATCH for each in bundle.iterdir())
    require(empty or not bundle.exists(), f"{out} already exists. A bundle needs a new or empty folder.")
    trained = Trained.open(run, RuntimeConfig(precision="float32"))
    results, architecture = read_json(run / run_folder.RESULTS), trained.predictor.architecture
    with _filling(bundle) as folder:
        write_json(folder / BUNDLE, _description(trained, results))
        write_tensors(folder / BUNDLE_WEIGHTS, trained.params)
        write_tensors(folder / run_folder.CALIBRATION, trained.calibration.tensors())
        shutil.copyfile(decoding.__file__, folder / "preprocess.py")
        serve = serving_function(trained)
        write_stablehlo(folder / "model.stablehlo", serve, architecture.image_size)
        write_onnx(folder / "model.onnx", serve, architecture.image_size)
        backbone = {name.removeprefix("backbone."): value for name, value in trained.params.items()}
        write_tensors(folder / "timm" / "model.safetensors", to_timm(backbone, architecture))
        write_json(folder / "timm" / "config.json", timm_config(architecture))
        card = model_card(record, results, has_onnx=(folder / "model.onnx").exists())
        (folder / "README.md").write_text(card, encoding="utf-8")
    log.info("Wrote %s. Its README.md is the model card.", out)
    return bundle


@contextlib.contextmanager
def _filling(bundle: Path) -> Iterator[Path]:
    """Works inside the folder, which may be a mount or the working folder. What marks a bundle is moved in last."""
    scratch = bundle / SCRATCH
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        for each in sorted(scratch.iterdir(), key=lambda each: each.name == BUNDLE):
            each.rename(bundle / each.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _description(trained: Trained, results: dict) -> dict:
    """The keys before `predictor` are for programs that serve the graphs."""
    predictor = trained.predictor
    if predictor.method:
        # A user's method keeps its file's name, but not its folder.
        predictor = dataclasses.replace(
            predictor, method=predictor.method | {"name": Path(predictor.method["name"]).name}
        )
    return {
        "format": BUNDLE_KIND,
        "format_version": BUNDLE_VERSION,
        "classes": predictor.classes,
        "domains": predictor.domains,
        "image_size": predictor.architecture.image_size,
        "preprocess": predictor.preprocess,
        **results["calibration"],
        "selected_step": trained.step,
        "predictor": predictor.to_json(),
    }
