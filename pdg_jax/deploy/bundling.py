"""Writing a bundle: the weights, the graphs, the decoder, the card, and a description with their digests."""

import contextlib
import dataclasses
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from pdg_jax.deploy.graphs import write_graphs
from pdg_jax.deploy.standalone import decider_source, decoder_source
from pdg_jax.errors import require
from pdg_jax.files.arguments import SITE_BUNDLE
from pdg_jax.files.storage import file_digest, write_json, write_tensors
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.pretrained.describe import timm_config
from pdg_jax.pretrained.translate import to_timm
from pdg_jax.store import bundle, run_folder
from pdg_jax.store.records import BundleRecord, ModelTask
from pdg_jax.store.seen import Seen

SCRATCH = ".incomplete"
LARGE_MODEL = """

The weights are too large to be stored in the graphs. `model.onnx` reads them from `model.onnx.data`, which must stay
beside it. `model.stablehlo` takes the arrays of `model.safetensors`, as a dictionary, after `images`.
"""


def require_empty(folder: Path) -> None:
    """Ignores the scratch folder of an interrupted export."""
    empty = folder.is_dir() and all(each.name.startswith(SCRATCH) for each in folder.iterdir())
    require(empty or not folder.exists(), f"{folder} already exists. A bundle needs a new or empty folder.")


def write_bundle(
    destination: Path,
    trained: TrainedModel,
    card: Callable[[bool], str],
    seen: Seen,
    source: dict[str, Any],
    task: ModelTask,
    verdict: str | None = None,
) -> None:
    """Writes all of a bundle, or nothing. No file of it has an image, a group's id, a file's name or a local path.

    `card` is told whether the bundle has an ONNX graph. The last three are stored as in `BundleRecord`.
    """
    predictor, calibration, architecture = trained.predictor, trained.calibration, trained.predictor.architecture
    if predictor.method and predictor.has_own_code:
        # The graph replaces a user's method, whose folder and settings may be local paths.
        predictor = dataclasses.replace(predictor, method={"name": Path(predictor.method["name"]).name})
    with filling(destination) as folder:
        write_tensors(folder / bundle.WEIGHTS, trained.params)
        write_tensors(folder / run_folder.CALIBRATION, calibration.tensors())
        if seen.tensors:
            seen.without_groups().write(folder)
        (folder / "preprocess.py").write_text(decoder_source(), encoding="utf-8")
        large = write_graphs(folder / bundle.STABLEHLO, folder / "model.onnx", trained)
        if (folder / "model.onnx").exists():
            (folder / "decide.py").write_text(decider_source(), encoding="utf-8")
        if predictor.members == 1:
            backbone = {name.removeprefix("backbone."): value for name, value in trained.params.items()}
            write_tensors(folder / "timm" / "model.safetensors", to_timm(backbone, architecture))
            write_json(folder / "timm" / "config.json", timm_config(architecture))
        files = sorted(each for each in folder.rglob("*") if each.is_file())
        digests = {each.relative_to(folder).as_posix(): file_digest(each) for each in files}
        sets = None if calibration.set_thresholds is None else calibration.set_thresholds.tolist()
        rules = {"set_thresholds": sets, "severities": predictor.space.severities(calibration.positive).tolist()}
        record = BundleRecord(
            served=predictor.summary() | calibration.describe(predictor.space) | rules,
            selected_step=trained.step,
            predictor=predictor.record(),
            source=source,
            task=task,
            verdict=verdict,
            sha256=digests,
            jax_version=jax.__version__,
        )
        bundle.write_bundle_record(folder, record)
        text = card((folder / "model.onnx").exists())
        (folder / "README.md").write_text(text + LARGE_MODEL if large else text, encoding="utf-8")


@contextlib.contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder inside `folder`, which may be a mount. The file that marks a bundle is moved in last."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=SCRATCH, dir=folder) as scratch:
        yield Path(scratch)
        # Another export may have finished here meanwhile.
        require_empty(folder)
        for each in sorted(Path(scratch).iterdir(), key=lambda each: each.name in (bundle.DESCRIPTION, SITE_BUNDLE)):
            each.rename(folder / each.name)
    for abandoned in folder.glob(f"{SCRATCH}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
