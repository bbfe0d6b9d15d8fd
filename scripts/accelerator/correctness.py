"""What must be right on an accelerator. Each function runs in a worker process."""

import dataclasses
import math
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import pdg_jax
from accelerator.sizes import SMALL, Row, Size, required
from measure.ours import Ours, random_backbone
from measure.work import Work
from pdg_jax.config import RuntimeConfig
from pdg_jax.devices.hardware import accelerator_kernels, choose_kernels, choose_layout
from pdg_jax.devices.mesh import Layout
from pdg_jax.models.architecture import AnyArchitecture
from pdg_jax.models.arrays import Params
from pdg_jax.models.binders import backbone_binder
from pdg_jax.models.kernels import FULL_PRECISION, Kernels
from pdg_jax.store.bundle import STABLEHLO
from pdg_jax.store.checkpoint import Checkpoints

# bfloat16 has 8 bits, so each product errs by about 0.4%. A wrong kernel errs by tens of percent.
MOST_ROUNDING = 0.05
SMALL_RUN = {
    "data.path": "synthetic:shapes:10",
    "model.image_size": 16,
    "train.steps": 60,
    "train.batch_size": 24,
    "train.eval_every": 60,
    "train.checkpoint_every": 20,
    "runtime.workers": 0,
}


def flags_of(keys: dict[str, object]) -> list[str]:
    return [f"--config.{key}={value}" for key, value in keys.items()]


def tuned_kernels(layout: Layout, architecture: AnyArchitecture) -> Kernels:
    """What a run would choose here. A CPU does the accelerator's arithmetic instead, so that the check is checked."""
    if layout.platform == "cpu":
        return accelerator_kernels(RuntimeConfig(), "xla")
    return choose_kernels(RuntimeConfig(), layout, architecture)


def arithmetic(size: Size) -> list[Row]:
    """A ViT's features and gradient in the tuned arithmetic, beside those in float32."""
    architecture = dataclasses.replace(size.architecture, depth=size.tuning_depth + 1)
    layout, rng = choose_layout(RuntimeConfig()), np.random.default_rng(0)
    params, side = random_backbone(architecture).params, architecture.image_size
    images = rng.normal(size=(2 * layout.size, side, side, 3)).astype("f")
    directions = rng.normal(size=(len(images), architecture.width)).astype("f")

    def outputs(kernels: Kernels) -> list[np.ndarray]:
        def projected(params: Params, images: jax.Array) -> tuple[jax.Array, jax.Array]:
            features = backbone_binder(architecture, kernels)(params)(images)
            return (features * directions).sum(), features

        differentiate = layout.jit(jax.grad(projected, has_aux=True))
        gradient, features = differentiate(layout.put_state(params), layout.put_rows(images))
        return [np.asarray(features), np.concatenate([np.ravel(each) for each in gradient.values()])]

    kernels = tuned_kernels(layout, architecture)
    chosen = ", ".join(f"{name} {value}" for name, value in kernels.describe().items())
    rows = [Row("The kernels", chosen)]
    for name, found, exact in zip(("Features", "Gradient"), outputs(kernels), outputs(FULL_PRECISION), strict=True):
        error = np.linalg.norm(found - exact) / np.linalg.norm(exact)
        rows.append(required(f"{name}: distance from float32", f"{error:.2%}", bool(error < MOST_ROUNDING)))
    return rows


def method_steps(method: str) -> list[Row]:
    side = Ours(Work(method, True, SMALL, 6 * jax.device_count(), "auto", 1, Path()), {})
    losses = [side.once() for _ in range(3)]
    found = ", ".join(f"{loss:.4f}" for loss in losses)
    return [required(f"Three steps of {method}", found, all(map(math.isfinite, losses)) and losses[0] != losses[2])]


def resuming_and_export(folder: Path) -> list[Row]:
    keys = SMALL_RUN | {"model.pretrained": folder / "small", "method.centre_classes": True}
    keys |= {"runtime.deterministic": True, "method.cluster_epochs": "0,8"}
    config, unbroken, killed = pdg_jax.load_config("demo:pldg", keys), folder / "unbroken", folder / "killed"
    pdg_jax.train(config, unbroken)

    command = [sys.executable, "-m", "pdg_jax.main", "--config", "demo:pldg", "--workdir", str(killed)]
    with subprocess.Popen([*command, *flags_of(keys)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (killed / "checkpoints/20").exists():
            time.sleep(0.01)
        process.kill()
    saved = Checkpoints(killed).latest
    pdg_jax.train(config, killed)
    ours, expected = (Checkpoints(run).arrays("state") for run in (killed, unbroken))
    differing = sum(not np.array_equal(ours[name], expected[name]) for name in expected)
    found = f"resumed after step {saved} of 60; {differing} of {len(expected)} arrays differ"
    resumed = required("PLDG, killed and resumed, with runtime.deterministic", found, saved != 60 and not differing)
    return [resumed, _export(unbroken, folder / "bundle")]


def _export(run: Path, out: Path) -> Row:
    bundle, table = pdg_jax.export(run, out), pd.read_csv(run / "predictions.csv")
    pixels = (255 * pdg_jax.load_model(bundle).pixels(table["path"])).round().astype(np.uint8)
    graph = jax.export.deserialize(bytearray((bundle / STABLEHLO).read_bytes()))
    gap = np.abs(graph.call(pixels)["probabilities"] - table.filter(like="p_").to_numpy()).mean()
    return required("The exported graph beside the run: mean gap in probability", f"{gap:.2g}", gap < MOST_ROUNDING / 5)


def sweep_command(folder: Path) -> list[str]:
    """The parent and its run would not both fit on the GPU if the parent claimed its usual three quarters."""
    command = [
        sys.executable,
        "-m",
        "pdg_jax.main",
        "sweep",
        "--config",
        "demo:erm",
        "--workdir",
        str(folder / "sweep"),
    ]
    return [*command, *flags_of(SMALL_RUN | {"model.pretrained": folder / "small", "train.steps": 20})]
