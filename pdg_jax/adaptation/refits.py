"""New logits from a frozen model's logits l and features z: scale * l + z @ kernel + bias.

Each refit minimises the summed cross-entropy plus a penalty that pulls it towards the original model.

A class that the site's labels lack or barely have gets synthetic examples, so that a refit still predicts it. Each is
a labelled image's features, moved towards the rare class until the original model predicts that class. So it has the
site's appearance, and the class as the model learned it.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from pdg_jax.inference.trained import TrainedModel
from pdg_jax.scoring.heads import Regression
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
# A class is rare if it is labelled in fewer groups than this.
FEWEST_OF_A_CLASS = 5
# In all and for one class, from each of the two estimates of the class means.
MOST_SYNTHETIC, MOST_FOR_A_CLASS = 1000, 100
# Multiples of the distance between two classes. An example moves by the first at which its new class is predicted.
STRIDES = np.array([1, 1.25, 1.5, 2, 3, 5, 10])


@dataclass(frozen=True)
class Refit:
    # With several labels, it may have an entry for each.
    scale: np.ndarray | float = 1.0
    bias: np.ndarray | float = 0.0
    kernel: np.ndarray | None = None

    @classmethod
    def combined(cls, parts: Sequence[tuple[float, "Refit"]]) -> "Refit":
        """The refit whose logits are the sum of these refits' logits, each times its weight."""
        kernels = [weight * each.kernel for weight, each in parts if each.kernel is not None]
        scale, bias = (sum(weight * getattr(each, name) for weight, each in parts) for name in ("scale", "bias"))
        return cls(scale, bias, np.sum(kernels, axis=0) if kernels else None)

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
        return replace(trained, params=params)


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
    return replace(refit, bias=refit.bias + raised)


def _fit(kind: RefitKind, images: PredictionTable, counts: np.ndarray, repeats: float) -> Refit:
    features = images.features[:, : None if kind == "head" else 0].astype(np.float64)
    mean = counts @ features / counts.sum()
    features -= mean
    deviation = max(np.sqrt(counts @ np.square(features).sum(1) / counts.sum()), 1e-12)
    # The best kernel lies in the span of the features, which has no more dimensions than there are images.
    basis = np.linalg.qr(features.T)[0] / deviation
    # The regression penalises all weights alike, so each input is scaled by the deviation of its weight's prior.
    basis /= np.sqrt(KERNEL_PENALTY * repeats)
    inputs = np.column_stack([features @ basis, np.full(len(images), BIAS_DEVIATION)])
    regression = Regression(images.space, inputs, images.labels, counts)
    scale, weights = regression.on_top_of(images.logits.astype(np.float64), (1, 1) if kind == "bias" else SCALES)
    kernel = basis @ weights[:-1]
    return Refit(scale, BIAS_DEVIATION * weights[-1] - mean @ kernel, kernel if kind == "head" else None)


def rare_classes(labelled: PredictionTable) -> np.ndarray:
    labels = np.unique(np.column_stack([labelled.labels, labelled.groups]), axis=0)[:, 0]
    return np.flatnonzero(np.bincount(labels, minlength=len(labelled.space)) < FEWEST_OF_A_CLASS)


def synthetic_examples(trained: TrainedModel, labelled: PredictionTable, classes: np.ndarray) -> PredictionTable:
    """Each has the group of the image that it was made from, and so stays in that image's fold."""
    kernel, parts = trained.params["head.kernel"] / trained.calibration.temperature, []
    estimates = _class_means(trained, labelled.take(sample(np.arange(len(labelled)), MOST_FITTED)))
    most = min(max(MOST_SYNTHETIC // len(classes), 2), MOST_FOR_A_CLASS)
    for means, label in itertools.product(estimates, classes):
        bases = labelled.take(sample(np.flatnonzero(labelled.labels != label), most))
        moves = means[label] - means[bases.labels]
        logits = bases.logits + STRIDES[:, None, None] * (moves @ kernel)
        predicted = np.array([bases.space.decide(each) == label for each in logits])
        first = predicted.argmax(0)
        moved = replace(
            bases, features=bases.features + STRIDES[first, None] * moves, labels=np.full(len(bases), label)
        )
        parts.append(moved.with_logits(logits[first, np.arange(len(bases))]).take(np.flatnonzero(predicted.any(0))))
    return PredictionTable.concatenate(parts)


def _class_means(trained: TrainedModel, images: PredictionTable) -> Iterator[np.ndarray]:
    """Two estimates of each class's mean feature at the site, up to an offset. A refit must suit both."""
    calibration, features = trained.calibration, images.features.astype(np.float64)
    logits = images.logits - images.logits.mean(1, keepdims=True)
    # The direction in which the site's features covary with the class's logit.
    at_site = (logits - logits.mean(0)).T @ features / len(features) / np.maximum(logits.std(0), 1e-12)[:, None]
    whitening, centres = calibration.whitening, calibration.centres
    if whitening is not None and centres is not None and len(centres) == logits.shape[1]:
        in_training = np.linalg.solve(whitening.T.astype(np.float64), centres.T).T
        in_training *= np.linalg.norm(features, axis=1).mean()
    else:
        # The class means were not stored, but the head's weights point towards them.
        kernel = trained.params["head.kernel"].T / calibration.temperature
        in_training = kernel * np.ptp(logits, axis=1).mean() / max((kernel**2).sum(1).mean(), 1e-12)
    for means in (at_site, in_training):
        # Classes lie closer together at a new site. The labelled ones show by how much.
        expected = means[images.labels] - means[images.labels].mean(0)
        yield means * np.clip((expected * features).sum() / max((expected**2).sum(), 1e-12), 0.25, 1)
