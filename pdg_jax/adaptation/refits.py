"""New logits from a frozen model's logits l and features z: scale * l + z @ kernel + bias.

Each refit minimises the summed cross-entropy plus a penalty that pulls it towards the original model.
"""

import dataclasses
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import optimize, special

from pdg_jax.inference.trained import TrainedModel
from pdg_jax.labels import LabelSpace
from pdg_jax.scoring.sampling import sample
from pdg_jax.scoring.table import PredictionTable

# "temperature" also fits the bias, and "head" fits all three.
RefitKind = Literal["bias", "temperature", "head"]

# A weak prior, in logits. It keeps a class with no labelled image from being ruled out.
BIAS_DEVIATION = 2.0
# On the kernel, for features that are centred and scaled to a total variance of 1.
KERNEL_PENALTY = 0.01
# A group's images partly repeat one another, so the penalty grows with their mean number, up to this.
MOST_REPEATS = 10
SCALES = (0.05, 10.0)
# A refit reads at most this many images, which bounds its time and memory.
MOST_FITTED = 10_000
# A refit must predict a rare class for at least this share of its synthetic examples.
SYNTHETIC_RECALL = 0.95


def Embedded(logits: np.ndarray, features: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> PredictionTable:
    """The name by which tests/commands/test_adapt.py builds a table."""
    space = LabelSpace.numbered(logits.shape[1])
    return PredictionTable.of_logits(logits, space, features=features, labels=labels, groups=groups)


@dataclass(frozen=True)
class Refit:
    scale: float = 1.0
    bias: np.ndarray | float = 0.0
    kernel: np.ndarray | None = None

    def logits(self, images: PredictionTable, rows: np.ndarray) -> np.ndarray:
        logits = self.scale * images.logits[rows].astype(np.float64) + self.bias
        if self.kernel is not None:
            for start in range(0, len(rows), 1000):
                logits[start : start + 1000] += images.features[rows[start : start + 1000]] @ self.kernel
        return logits

    def applied_to(self, trained: TrainedModel) -> TrainedModel:
        """Folds this into the head, so the model keeps its form and its speed."""
        kernel, bias = (self.scale * trained.params[name] for name in ("head.kernel", "head.bias"))
        temperature = trained.calibration.temperature
        head = {
            "head.kernel": kernel if self.kernel is None else kernel + temperature * self.kernel,
            "head.bias": bias + temperature * self.bias,
        }
        params = trained.params | {name: each.astype(np.float32) for name, each in head.items()}
        return dataclasses.replace(trained, params=params)


def fit_refit(
    kind: RefitKind, images: PredictionTable, rows: np.ndarray, synthetic: PredictionTable | None = None
) -> Refit:
    """A rare class's `synthetic` examples together weigh as much as an average class."""
    fitted = images.take(sample(rows, MOST_FITTED))
    counts, repeats = np.ones(len(fitted)), min(len(fitted) / len(np.unique(fitted.groups)), MOST_REPEATS)
    if synthetic is None:
        return _fit(kind, fitted, counts, repeats)
    added = synthetic.take(np.isin(synthetic.groups, fitted.groups))
    counts = np.append(counts, len(fitted) / len(images.space) / np.bincount(added.labels)[added.labels])
    return _with_raised_bias(_fit(kind, PredictionTable.concatenate([fitted, added]), counts, repeats), added)


def _with_raised_bias(refit: Refit, synthetic: PredictionTable) -> Refit:
    """Raises each rare class's bias until its synthetic examples beat the classes that are not rare."""
    rows, labels = np.arange(len(synthetic)), synthetic.labels
    logits, rare = refit.logits(synthetic, rows), np.unique(labels)
    shortfalls = np.delete(logits, rare, 1).max(1, initial=-np.inf) - logits[rows, labels]
    raised = np.zeros(logits.shape[1])
    raised[rare] = [np.quantile(shortfalls[labels == each].clip(0), SYNTHETIC_RECALL) for each in rare]
    return dataclasses.replace(refit, bias=refit.bias + raised)


def _fit(kind: RefitKind, images: PredictionTable, counts: np.ndarray, repeats: float) -> Refit:
    logits, labels = images.logits.astype(np.float64), images.labels
    if kind != "head":
        scale, bias, _ = _regression(logits, labels, counts, np.zeros((len(labels), 0)), 0, kind == "temperature")
        return Refit(scale, bias)
    features = images.features.astype(np.float64)
    mean = np.average(features, 0, counts)
    features -= mean
    weighted = features * counts[:, None] ** 0.5
    deviation = max(np.linalg.norm(weighted) / counts.sum() ** 0.5, 1e-12)
    # Along the principal axes there are no more unknowns than images, and each has a curvature of its own.
    axes = np.linalg.svd(weighted, full_matrices=False)[2].T / deviation
    scale, bias, weights = _regression(
        logits, labels, counts, features @ axes, KERNEL_PENALTY * repeats, free_scale=True
    )
    return Refit(scale, bias - mean @ axes @ weights, axes @ weights)


def _regression(
    logits: np.ndarray,
    labels: np.ndarray,
    counts: np.ndarray,
    features: np.ndarray,
    kernel_penalty: float,
    free_scale: bool,
) -> tuple[float, np.ndarray, np.ndarray]:
    """The logits' scale, the bias, and the weights of `features`, whose columns are orthogonal and centred."""
    own, inputs = (np.arange(len(labels)), labels), np.column_stack([np.ones(len(labels)), features])
    penalties = np.append(BIAS_DEVIATION**-2, np.full(features.shape[1], kernel_penalty))[:, None]
    # The optimiser needs far fewer steps in units that give every unknown about the same curvature.
    units = (0.1 * (counts @ inputs**2)[:, None] + penalties) ** -0.5
    scale_unit = (0.1 * counts @ logits.var(1) + 1) ** -0.5

    def unpack(unknowns: np.ndarray) -> tuple[float, np.ndarray]:
        return float(unknowns[0] * scale_unit), unknowns[1:].reshape(len(units), -1) * units

    def objective(unknowns: np.ndarray) -> tuple[float, np.ndarray]:
        scale, weights = unpack(unknowns)
        log_probabilities = special.log_softmax(scale * logits + inputs @ weights, axis=1)
        errors = np.exp(log_probabilities)
        errors[own] -= 1
        errors *= counts[:, None]
        penalty = (np.log(scale) ** 2 + (penalties * weights**2).sum()) / 2
        by_scale, by_weights = (errors * logits).sum() + np.log(scale) / scale, inputs.T @ errors + penalties * weights
        return penalty - counts @ log_probabilities[own], np.append(by_scale * scale_unit, by_weights * units)

    start = np.append(1 / scale_unit, np.zeros(len(units) * logits.shape[1]))
    lowest, highest = np.full(len(start), -np.inf), np.full(len(start), np.inf)
    lowest[0], highest[0] = np.array(SCALES if free_scale else (1, 1)) / scale_unit
    bounds, options = optimize.Bounds(lowest, highest), {"maxiter": 200, "ftol": 1e-7}
    found = optimize.minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    scale, weights = unpack(found.x)
    return scale, weights[0], weights[1:]
