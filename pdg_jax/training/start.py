"""The start of a run: its automatic clustering settings, and its first state with an optional warm-started head."""

import dataclasses

import jax
import numpy as np

from pdg_jax.config import AUTO
from pdg_jax.data.dataset import Dataset
from pdg_jax.data.loader import PlainImages
from pdg_jax.devices.mesh import Layout
from pdg_jax.devices.passes import BatchedForward
from pdg_jax.discovery.choosing import candidate_views, choose, needs_choosing
from pdg_jax.discovery.features import Embedder
from pdg_jax.methods.model import keys_of, rngs_for
from pdg_jax.models.architecture import Architecture
from pdg_jax.models.arrays import Params, parameters
from pdg_jax.models.kernels import Kernels
from pdg_jax.models.vit import ViT
from pdg_jax.pretrained.weights import Weights
from pdg_jax.runs.experiment import Experiment
from pdg_jax.scoring.heads import FOR_EACH_CLASS, MOST_FOR_HEAD, Examples, fit_probe
from pdg_jax.scoring.sampling import sample
from pdg_jax.training.run_step import RunState, RunStep

MAX_IMAGES_FOR_CHOOSING = 2000
# Random features are small and about to change. A head scaled up to fit them would make the first steps unstable.
SCRATCH_C = 0.01


def with_chosen_discovery(
    experiment: Experiment, weights: Weights, dataset: Dataset, kernels: Kernels, layout: Layout
) -> Experiment:
    plan, seed, architecture = experiment.method.discovery, experiment.settings.seed, weights.architecture
    if not (plan and needs_choosing(plan)):
        return experiment
    assert isinstance(architecture, Architecture)
    params = weights.params or jax.device_get(parameters(ViT(architecture, rngs_for(keys_of(seed)[0], "backbone"))))
    rows = sample(dataset.train_rows, MAX_IMAGES_FOR_CHOOSING)
    embedder = Embedder(architecture, kernels, layout, candidate_views(plan, architecture.depth))
    features = embedder(layout.put_state(_in_model(params)), PlainImages(dataset.prepared.records, rows))
    chosen = choose(plan, features, dataset.labels[rows], seed, layout)
    return dataclasses.replace(experiment, method=experiment.method.with_discovery(chosen))


def _in_model(backbone: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {f"backbone.{name}": value for name, value in backbone.items()}


def first_state(step: RunStep, weights: Weights, inherited: Params, dataset: Dataset) -> RunState:
    """`inherited` are an earlier model's head and prompts, in continued training."""
    settings, architecture = step.settings, step.architecture
    state = step.initial_state(keys_of(settings.seed)[0], _in_model(weights.params) | inherited)
    if not settings.train.warm_start:
        return state

    def embed(params: dict[str, jax.Array], images: jax.Array) -> jax.Array:
        model, pixels = step.train_step.bind(params), architecture.from_bytes(images)
        # Untrained prompts would only add noise, but trained ones are part of the features that the head reads.
        trained_prompts = any(name.startswith("prompts.") for name in inherited)
        return step.method.predict(model, pixels).features if trained_prompts else model.backbone(pixels)

    rows = sample(dataset.train_rows, max(MOST_FOR_HEAD, FOR_EACH_CLASS * step.task.classes))
    features = BatchedForward(embed, architecture, step.layout).over(
        state.params | state.variables, PlainImages(dataset.prepared.records, rows), "Embedding"
    )
    examples = Examples(
        features, dataset.labels[rows], dataset.manifest.rows["domain"].to_numpy()[rows], dataset.ties[rows]
    )
    earlier = inherited if "head.kernel" in inherited else None
    c = settings.train.probe_c
    if c == AUTO and not weights.params and step.method.takes_steps:
        c = SCRATCH_C
    head = fit_probe(examples, step.task.classes, c, settings.data.balance != "none", earlier)
    return state.replace(params=state.params | step.layout.put_state(head))
