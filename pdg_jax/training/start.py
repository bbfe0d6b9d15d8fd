"""What a run starts from: a backbone, a choice of how to cluster, and perhaps a fitted head."""

import dataclasses
import warnings

import jax
import numpy as np
from scipy import optimize, special

from pdg_jax.data.dataset import Dataset, sample
from pdg_jax.data.loader import PlainImages
from pdg_jax.devices.mesh import Layout
from pdg_jax.devices.passes import BatchedForward
from pdg_jax.discovery.choosing import candidate_views, choose, is_open
from pdg_jax.discovery.features import Embedder
from pdg_jax.methods.model import keys_of, rngs_for
from pdg_jax.methods.prompts.base import PromptModel
from pdg_jax.models.architecture import Architecture
from pdg_jax.models.arrays import Params, parameters
from pdg_jax.models.kernels import Kernels
from pdg_jax.models.vit import ViT
from pdg_jax.pretrained.weights import Weights
from pdg_jax.runs.experiment import Experiment
from pdg_jax.training.inheritance import UNTRAINED_BIAS
from pdg_jax.training.run_step import RunState, RunStep

MOST_FOR_CHOOSING = 2000
# The head is fitted on at most this many images, or this many for each class if that is more.
MOST_FOR_HEAD, FOR_EACH_CLASS = 20_000, 100


def with_discovery_settled(
    experiment: Experiment, weights: Weights, dataset: Dataset, kernels: Kernels, layout: Layout
) -> Experiment:
    plan, seed, architecture = experiment.method.discovery, experiment.settings.seed, weights.architecture
    if not (plan and is_open(plan) and isinstance(experiment.method, PromptModel)):
        return experiment
    assert isinstance(architecture, Architecture)
    params = weights.params or jax.device_get(parameters(ViT(architecture, rngs_for(keys_of(seed)[0], "backbone"))))
    rows = sample(dataset.train_rows, MOST_FOR_CHOOSING)
    embedder = Embedder(architecture, kernels, layout, candidate_views(plan, architecture.depth))
    features = embedder(layout.put_state(_in_model(params)), PlainImages(dataset.prepared.records, rows))
    chosen = choose(plan, features, dataset.labels[rows], seed, layout)
    return dataclasses.replace(experiment, method=experiment.method.with_discovery(chosen))


def _in_model(backbone: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {f"backbone.{name}": value for name, value in backbone.items()}


def first_state(step: RunStep, weights: Weights, inherited: Params, dataset: Dataset) -> RunState:
    """`inherited` are an earlier model's head and prompts, if the run goes on from one."""
    settings, architecture = step.settings, step.architecture
    state = step.initial_state(keys_of(settings.seed)[0], _in_model(weights.params) | inherited)
    if not settings.train.warm_start:
        return state

    def embed(params: dict[str, jax.Array], images: jax.Array) -> jax.Array:
        model, pixels = step.train_step.bind(params), architecture.from_bytes(images)
        # Prompts that are only drawn would add noise. Trained ones belong to the features that the head must read.
        trained_prompts = any(name.startswith("prompts.") for name in inherited)
        return step.method.predict(model, pixels).features if trained_prompts else model.backbone(pixels)

    rows = sample(dataset.train_rows, max(MOST_FOR_HEAD, FOR_EACH_CLASS * step.task.classes))
    features = BatchedForward(embed, architecture, step.layout).over(
        state.params | state.variables, PlainImages(dataset.prepared.records, rows)
    )
    labels, c, balanced = dataset.labels[rows], settings.train.probe_c, settings.data.balance != "none"
    if "head.kernel" in inherited:
        head = refit_head(features, labels, inherited, c, balanced)
    else:
        head = fit_head(features, labels, step.task.classes, c, balanced)
    return state.replace(params=state.params | step.layout.put_state(head))


def fit_head(features: np.ndarray, labels: np.ndarray, classes: int, c: float, balanced: bool) -> dict[str, np.ndarray]:
    """Logistic regression. A class with no image gets a bias so low that it is never predicted."""
    from sklearn.linear_model import LogisticRegression

    kernel, bias = np.zeros((features.shape[1], classes), np.float32), np.full(classes, UNTRAINED_BIAS, np.float32)
    present = np.unique(labels)
    bias[present] = 0
    if len(present) > 1:
        fitted = LogisticRegression(C=c, max_iter=1000, class_weight="balanced" if balanced else None)
        with warnings.catch_warnings():
            # scikit-learn before 1.10 has only C. pyproject.toml stops short of the release that drops it.
            warnings.filterwarnings("ignore", "'C' was deprecated", FutureWarning)
            fitted.fit(features.astype(np.float64), labels)
        # For two classes scikit-learn gives one logit: their difference.
        sides = np.array([-0.5, 0.5]) if len(present) == 2 else 1
        kernel[:, present], bias[present] = fitted.coef_.T * sides, fitted.intercept_ * sides
    return {"head.kernel": kernel, "head.bias": bias}


def refit_head(features: np.ndarray, labels: np.ndarray, head: Params, c: float, balanced: bool) -> Params:
    """The same regression, with a penalty that pulls towards `head` and not towards zero.

    It minimises c * (the summed cross-entropy) + |change|^2 / 2, over the kernel and the bias.
    """
    first = np.vstack([head["head.kernel"], head["head.bias"]]).astype(np.float64)
    inputs, wanted = np.hstack([features, np.ones((len(features), 1))]), np.eye(first.shape[1])[labels]
    counts = np.bincount(labels)
    weights = c * (len(labels) / np.count_nonzero(counts) / counts[labels, None] if balanced else 1)

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        change = flat.reshape(first.shape)
        logs = special.log_softmax(inputs @ (first + change), axis=1)
        gradient = inputs.T @ (weights * (np.exp(logs) - wanted)) + change
        return flat @ flat / 2 - (weights * wanted * logs).sum(), gradient.ravel()

    found = optimize.minimize(objective, np.zeros(first.size), jac=True, method="L-BFGS-B", options={"maxiter": 1000})
    fitted = (first + found.x.reshape(first.shape)).astype(np.float32)
    return {"head.kernel": fitted[:-1], "head.bias": fitted[-1]}
