"""Our side of the step benchmark: the very step and predictor that a run uses."""

import dataclasses
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from measure.sides import peak_gigabytes
from measure.work import CLASSES, DOMAINS, SHARE, Work
from pdg_jax import load_config
from pdg_jax.data.loader import DRAWS
from pdg_jax.devices.hardware import accelerator_kernels, choose_kernels, choose_layout
from pdg_jax.devices.passes import BatchedForward
from pdg_jax.files.storage import write_tensors
from pdg_jax.inference.predictor import Predictor
from pdg_jax.methods.base import Batch
from pdg_jax.methods.mixing import mix
from pdg_jax.methods.model import ModelSpec
from pdg_jax.methods.prompts.pldg import PLDG
from pdg_jax.models.architecture import AnyArchitecture
from pdg_jax.models.binders import backbone_binder
from pdg_jax.models.classifier import Task
from pdg_jax.models.kernels import Kernels
from pdg_jax.pretrained.translate import to_timm
from pdg_jax.pretrained.weights import Weights
from pdg_jax.runs.experiment import Experiment
from pdg_jax.training.run_step import RunStep

# What a run would make of the recipe's `auto`s.
SETTLED = {"model.tune": "attention", "optim.lr": 2e-5, "optim.head_lr": 1e-4, "optim.warmup_steps": 100}
SETTLED |= {"train.average_from": 251}


@dataclass(frozen=True)
class FixedPartners(PLDG):
    clusters: int = DOMAINS

    def prepare(self, batch: Batch, task: Task, key: jax.Array) -> Batch:
        rows = len(batch.labels)
        return batch._replace(extras=mix(batch, jnp.roll(jnp.arange(rows), rows // DOMAINS), jnp.float32(SHARE)))


def build_step(
    work: Work,
    overrides: dict[str, Any],
    examples: int,
    kernels: Kernels | None = None,
    planned: Sequence[Any] | None = None,
    recipe: str | None = None,
) -> tuple[RunStep, Predictor]:
    """For this machine, or for `planned` devices, on which no kernel can be tried first."""
    plain = {"model.dropout": 0, "data.augmentation": "none", "runtime.precision": work.precision}
    config = load_config(
        f"pacs:{work.method}", plain | (SETTLED if recipe == "recommended" else {}) | overrides, recipe=recipe
    )
    experiment = Experiment.parse(config)
    method, runtime = experiment.method, experiment.settings.runtime
    layout = choose_layout(runtime, planned)
    if planned:
        kernels = accelerator_kernels(runtime, "matmul" if runtime.attention == "matmul" else "cudnn")
    kernels = kernels or choose_kernels(runtime, layout, work.architecture)
    if work.method == "pldg" and not planned:
        method = FixedPartners()
    task = Task(CLASSES, DOMAINS, work.architecture.feature_width, steps=1000, lr=experiment.settings.optim.lr)
    spec = ModelSpec(work.architecture, method, task, 0.0, kernels)
    predictor = Predictor.create(experiment, work.architecture, tuple("abcdefg"), tuple("xyz"))
    return RunStep(spec, experiment.settings, layout, examples), dataclasses.replace(predictor, kernels=kernels)


def random_backbone(architecture: AnyArchitecture) -> Weights:
    """Drawn on the host, which is quicker than compiling the initialisation. Norms and biases are drawn too."""
    rng, params = np.random.default_rng(0), {}
    for name, each in backbone_binder(architecture).shapes.items():
        deviation = 0.5 / math.sqrt(math.prod(each.shape[:-1])) if name.endswith("kernel") else 0.05
        params[name] = name.endswith(("scale", "variance")) + deviation * rng.standard_normal(each.shape, np.float32)
    return Weights(architecture, params)


def compile_step(step: RunStep, work: Work) -> Any:
    rows = {name: jax.ShapeDtypeStruct(each.shape, each.dtype) for name, each in work.rows().items()}
    rows |= {"examples": rows["labels"], "draws": jax.ShapeDtypeStruct((work.batch, DRAWS), "float32")}
    jitted: Any = step.compiled
    return jitted.lower(step.abstract_state, rows, jax.eval_shape(jax.random.key, 0)).compile()


class Ours:
    def __init__(self, work: Work, overrides: dict[str, Any], kernels: Kernels | None = None) -> None:
        # The peer needs room on the same GPU.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        self.work, self.rows = work, work.rows()
        self.step, predictor = build_step(work, overrides, work.batch, kernels)
        layout, self.key = self.step.layout, jax.random.key(0)
        if not work.training:
            # As in `predict`, there is no optimiser.
            self.params = self.step.compiled_finished(self._first_state())
            self.forward = BatchedForward(predictor, work.architecture, layout)
            return
        self.state = self._first_state()
        if self.state.clusters is not None:
            clusters = np.resize(self.rows["domains"], self.step.examples)
            self.state = self.state.replace(clusters=layout.put_state(clusters))
        self.rows |= {"examples": np.arange(work.batch, dtype=np.int32), "draws": np.zeros((work.batch, DRAWS), "f")}

    def _first_state(self) -> Any:
        backbone = random_backbone(self.work.architecture).params
        return self.step.initial_state(self.key, {f"backbone.{name}": each for name, each in backbone.items()})

    def share_weights(self) -> None:
        state = self._first_state()
        params = jax.device_get(state.params | state.variables)
        backbone = {name.removeprefix("backbone."): each for name, each in params.items()}
        write_tensors(self.work.folder / "backbone.safetensors", to_timm(backbone, self.work.architecture))
        rest = {name: each for name, each in params.items() if not name.startswith("backbone.")}
        write_tensors(self.work.folder / "rest.safetensors", rest)

    def _launch(self) -> Any:
        if self.work.training:
            self.state, metrics = self.step.compiled(self.state, self.step.layout.put_rows(self.rows), self.key)
            return metrics["loss"]
        size, images = min(self.forward.batch_size, self.work.batch), self.rows["images"]
        parts = self.forward.stream(self.params, (images[at : at + size] for at in range(0, len(images), size)))
        return np.abs(np.concatenate([part.logits for part in parts])).mean()

    def once(self) -> float:
        """The loss, or the mean size of a logit."""
        return float(self._launch())

    def round(self) -> None:
        jax.block_until_ready([self._launch() for _ in range(self.work.steps)])

    def peak(self) -> float:
        stats = jax.local_devices()[0].memory_stats()
        return stats["peak_bytes_in_use"] / 1e9 if stats else peak_gigabytes()

    def product_rate(self, side: int = 0) -> float:
        """FLOP/s of one large product, at best."""
        kernels, side = self.step.spec.kernels, side or (2048 if self.step.layout.platform == "cpu" else 8192)
        matrix = jax.random.normal(self.key, (side, side), kernels.dtype)
        product, seconds = jax.jit(lambda x: kernels.dense(x, x)), []
        for _ in range(6):
            began = time.perf_counter()
            product(matrix).block_until_ready()
            seconds.append(time.perf_counter() - began)
        return 2 * side**3 / min(seconds)
