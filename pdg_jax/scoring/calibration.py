"""From logits to predictions: a temperature, a threshold, a grade rule, prediction sets, and an outlier distance.

Training fits them on source data only. `adapt` fits the sets, and refits some of the others.
"""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from scipy import optimize, special

from pdg_jax.labels import LabelSpace, require_known
from pdg_jax.scoring.decision import Rule, rounded_grade
from pdg_jax.scoring.metrics import Scores

TEMPERATURES = (0.1, 10.0)
# This share of the validation images is not flagged.
FAMILIAR_SHARE = 0.95
# The sensitivities for which a model keeps a threshold, so that `--sensitivity` needs no validation image.
SENSITIVITIES = np.arange(1, 201) / 200


@dataclass(frozen=True)
class Calibration(Rule):
    """A `Rule`, with what gives the distances, and what sets another threshold."""

    # Both or none, with `farthest`. The centres are the training classes' means, whitened.
    whitening: np.ndarray | None = None
    centres: np.ndarray | None = None
    # Whether the threshold was fitted on groups, so that their decisions are the main result.
    by_group: bool = False
    # The threshold for each of `SENSITIVITIES`.
    operating_points: np.ndarray | None = None

    def distances(self, features: Any) -> Any:
        """The Mahalanobis distance of unit-length features from the nearest training class. For NumPy or JAX."""
        assert self.centres is not None
        white = _unit(features) @ self.whitening
        squared = (white**2).sum(1, keepdims=True) - 2 * white @ self.centres.T + (self.centres**2).sum(1)
        return abs(squared.min(1)) ** 0.5

    def fitted_numbers(self) -> dict[str, Any]:
        """Under their names in `results.json` and `bundle.json`."""
        numbers = {"temperature": self.temperature, "threshold": self.threshold, "distance_threshold": self.farthest}
        return {name: np.asarray(value).tolist() for name, value in numbers.items()}

    def describe(self, space: LabelSpace) -> dict[str, Any]:
        """The fields of a `CalibrationRecord`."""
        positive, rule = (
            [space.names[index] for index in self.positive],
            "expected" if self.by_expected_grade else "likeliest",
        )
        return self.fitted_numbers() | {
            "positive": ",".join(positive) or None,
            "positive_classes": positive,
            "grade_rule": rule if space.kind == "grades" else None,
            "decision": ("group" if self.by_group else "image") if self.by_threshold else None,
            "quality_floors": None if self.quality_floors is None else self.quality_floors.tolist(),
        }

    def tensors(self) -> dict[str, np.ndarray]:
        """What is unset is left out, and one positive class is a scalar."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        values["positive"] = np.squeeze(self.positive) if self.positive else None
        values |= {name: values[name] or None for name in ("by_expected_grade", "by_threshold", "by_group")}
        return {name: np.asarray(value) for name, value in values.items() if value is not None}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Any]) -> "Calibration":
        values = {name: tensor if tensor.ndim else tensor.item() for name, tensor in tensors.items()}
        values["positive"] = tuple(np.ravel(tensors.get("positive", ())).tolist())
        return cls(**values)


def kappa_by_grade_rule(labels: np.ndarray, probabilities: np.ndarray) -> dict[str, float | None]:
    rules = {"likeliest": None, "expected": rounded_grade(probabilities)}
    return {name: Scores(labels, probabilities, predictions=each).block()["kappa"] for name, each in rules.items()}


def prefers_expected_grade(labels: np.ndarray, probabilities: np.ndarray) -> bool:
    """Whether its kappa is higher than the most probable grade's, which wins a tie."""
    likeliest, expected = kappa_by_grade_rule(labels, probabilities).values()
    return likeliest is not None and expected is not None and expected > likeliest + 1e-12


def _unit(features: Any) -> Any:
    return features / ((features**2).sum(1, keepdims=True) + 1e-12) ** 0.5


def fit_temperature(logits: np.ndarray, labels: np.ndarray, offsets: np.ndarray | float = 0.0) -> float:
    """Minimises the cross-entropy of logits / temperature + offsets.

    As in Platt's method the targets are softened by 1 / (n + 2), so that a small validation set with no mistakes does
    not make the model infinitely confident.
    """
    logits, smoothing = logits.astype(np.float64), 1 / (len(labels) + 2)
    require_known(labels)
    own = logits[np.arange(len(labels)), labels]
    target = (1 - smoothing) * own + smoothing * (logits.sum(1) - own) / max(logits.shape[1] - 1, 1)

    def cross_entropy(log_temperature: float) -> float:
        scale = np.exp(-log_temperature)
        return np.mean(special.logsumexp(scale * logits + offsets, axis=1) - scale * target)

    return float(np.exp(optimize.minimize_scalar(cross_entropy, bounds=np.log(TEMPERATURES), method="bounded").x))


def fit_threshold(
    scores: np.ndarray, is_positive: np.ndarray, sensitivity: float, weights: np.ndarray | None = None
) -> float | None:
    """The highest threshold with this sensitivity or, for 0, that with the best sensitivity + specificity.

    It lies halfway between two scores, so that rounding moves no validation image across it.
    """
    if is_positive.all() or not is_positive.any():
        return None
    if sensitivity:
        return float(thresholds_for(scores, is_positive, np.array([sensitivity]), weights)[0])
    cuts, missed, specificity = _roc(scores, is_positive, weights)
    return float(cuts[np.argmax(specificity - missed)])


def thresholds_for(
    scores: np.ndarray, is_positive: np.ndarray, sensitivities: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """The highest threshold for each sensitivity, which it gives both with the weights and without."""
    cuts, missed, _ = _roc(scores, is_positive, None)
    missed = np.maximum(missed, _roc(scores, is_positive, weights)[1])
    return cuts[np.searchsorted(missed, 1 - sensitivities + 1e-12, "right") - 1]


def _roc(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray | None) -> list[np.ndarray]:
    """A threshold just below each distinct score, and the shares of the positives and of the negatives below it."""
    levels, places = np.unique(scores, return_inverse=True)
    masses = [np.bincount(places, side if weights is None else side * weights) for side in (is_positive, ~is_positive)]
    cuts = (levels + np.append(0, levels[:-1])) / 2
    return [cuts, *(np.append(0, each.cumsum()[:-1]) / (each.sum() or 1) for each in masses)]


def fit_familiarity(features: np.ndarray, labels: np.ndarray, validation: np.ndarray) -> dict[str, Any]:
    """`whitening`, `centres` and `farthest`, from training features and their labels, and validation features."""
    from sklearn.covariance import ledoit_wolf

    unit = _unit(features.astype(np.float64))
    present, members = np.unique(labels, return_inverse=True)
    means = np.stack([unit[labels == each].mean(0) for each in present])
    values, vectors = np.linalg.eigh(ledoit_wolf(unit - means[members], assume_centered=True)[0])
    whitening = vectors / np.sqrt(np.maximum(values, 1e-7))
    fitted = {"whitening": whitening.astype(np.float32), "centres": (means @ whitening).astype(np.float32)}
    distances = Calibration.from_tensors(fitted).distances(validation.astype(np.float64))
    return fitted | {"farthest": float(np.quantile(distances, FAMILIAR_SHARE))}
