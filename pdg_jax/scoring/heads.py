"""Fitting a linear head to frozen features: logistic regression, with a penalty that is given or chosen."""

import functools
import logging
import math
import warnings
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg, optimize

from pdg_jax.config import AUTO
from pdg_jax.errors import require
from pdg_jax.files.progress import Progress
from pdg_jax.labels import UNKNOWN, LabelSpace, strata_of
from pdg_jax.scoring.folds import FOLDS, draw_folds
from pdg_jax.scoring.sampling import sample

log = logging.getLogger(__name__)

# The bias of a class that has no image, so that it is never predicted.
UNTRAINED_BIAS = -30
# The head is fitted on at most this many images, or this many for each class if that is more.
MOST_FOR_HEAD, FOR_EACH_CLASS = 20_000, 100
MOST_FOR_PENALTY = 4000
# The values of C to try, for features with a total variance of 1. The recipe was tuned with a head near the first.
SCALED_CS = (12.0, 40.0, 120.0, 400.0, 1200.0, 4000.0, 12_000.0)
# L-BFGS's options. A fit that only compares penalties may stop sooner.
FINAL_FIT: dict[str, float] = {"maxiter": 1000}
TRIAL_FIT = {"maxiter": 100, "ftol": 1e-5}
REFIT = {"maxiter": 200, "ftol": 1e-7}

# A linear head, as "head.kernel" and "head.bias".
Head = dict[str, np.ndarray]


@dataclass(frozen=True)
class Examples:
    """What a head is fitted on. Every array has an entry for each image."""

    features: np.ndarray
    labels: np.ndarray
    domains: np.ndarray
    # The images of one patient or picture share a number.
    groups: np.ndarray
    # Added to the logits while the head is fitted, for `train.debias`.
    offsets: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Examples":
        return Examples(*(None if each is None else each[rows] for each in vars(self).values()))  # type: ignore[arg-type]

    def regression(self, classes: int, c: float, balanced: bool) -> "Regression":
        """It minimises c * (the summed cross-entropy) + |matrix - prior|^2 / 2. The features end with a 1."""
        space, weights = LabelSpace.numbered(classes, self.labels.ndim == 2), c * _image_weights(self.labels, balanced)
        return Regression(space, self.features, self.labels, weights, 0.0 if self.offsets is None else self.offsets)


@dataclass(frozen=True)
class Regression:
    """Logistic regression with a ridge penalty: minimises weights @ cross-entropy + |matrix - prior|^2 / 2."""

    space: LabelSpace
    # The last column is the bias's.
    inputs: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray | float = 0.0

    def fit(self, prior: np.ndarray, guess: np.ndarray, options: dict[str, float], progress: Progress) -> np.ndarray:
        """The matrix for the logits inputs @ matrix + offsets. The search starts at `guess`."""

        def objective(unknowns: np.ndarray) -> tuple[float, np.ndarray]:
            progress.advance()
            return self._objective(unknowns, prior, self.offsets)[:2]

        start = (self._root @ (guess - prior)).ravel()
        found = optimize.minimize(objective, start, jac=True, method="L-BFGS-B", options=options)
        return prior + self._change(found.x)

    def on_top_of(self, logits: np.ndarray, scales: tuple[float, float]) -> tuple[float, np.ndarray]:
        """The scale, within `scales`, and the matrix for scale * logits + inputs @ matrix.

        The matrix's prior is 0, and the scale adds log(scale)^2 / 2 to the penalty.
        """
        prior = np.zeros((self.inputs.shape[1], len(self.space)))
        # In this unit the scale has about the same curvature as the other unknowns.
        unit = (0.1 * self.weights @ logits.var(1) + 1) ** -0.5

        def objective(unknowns: np.ndarray) -> tuple[float, np.ndarray]:
            scale = unknowns[0] * unit
            loss, by_matrix, by_logits = self._objective(unknowns[1:], prior, scale * logits)
            by_scale = (by_logits * logits).sum() + np.log(scale) / scale
            return loss + np.log(scale) ** 2 / 2, np.append(by_scale * unit, by_matrix)

        start, free = np.append(1 / unit, prior), np.full(prior.size, np.inf)
        bounds = optimize.Bounds(np.append(scales[0] / unit, -free), np.append(scales[1] / unit, free))
        found = optimize.minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=REFIT)
        return float(found.x[0] * unit), self._change(found.x[1:])

    @functools.cached_property
    def _root(self) -> np.ndarray:
        """The Cholesky factor of a rough Hessian. As a preconditioner, it saves most of the iterations."""
        curvature = (self.inputs.T * self.weights) @ self.inputs / (4 * len(self.space))
        return linalg.cholesky(np.eye(len(curvature)) + curvature, check_finite=False)

    def _change(self, unknowns: np.ndarray) -> np.ndarray:
        return linalg.solve_triangular(self._root, unknowns.reshape(-1, len(self.space)), check_finite=False)

    def _objective(
        self, unknowns: np.ndarray, prior: np.ndarray, offset: np.ndarray | float
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """The loss, and its gradients with respect to the unknowns and to the logits."""
        change = self._change(unknowns)
        losses, errors = self.space.log_loss_and_gradient(self.inputs @ (prior + change) + offset, self.labels)
        errors *= self.weights[:, None]
        gradient = linalg.solve_triangular(self._root, self.inputs.T @ errors + change, "T", check_finite=False)
        return np.square(change).sum() / 2 + self.weights @ losses, gradient.ravel(), errors


def fit_probe(examples: Examples, classes: int, c: float, balanced: bool, inherited: Head | None = None) -> Head:
    """The head for `train.probe_c`. With AUTO its predictions do not depend on the features' scale or offset."""
    features, labels = examples.features, examples.labels
    require(np.isfinite(features).all(), "The backbone's features are not finite. Check model.pretrained.")
    if c != AUTO and inherited:
        return refit_head(examples, inherited, c, balanced)
    if c != AUTO and labels.ndim == 1 and examples.offsets is None:
        return fit_head(features, labels, classes, c, balanced)

    centre, variance = features.mean(0, np.float64), features.var(0, np.float64).sum()
    # Features that differ only by rounding must not be magnified.
    variance = variance if variance > 1e-12 * (centre @ centre) else 1.0
    # Two classes share one logit in `fit_head`, which penalises it twice as hard as a logit for each would be.
    scale = math.sqrt(variance * (2 if not inherited and labels.ndim == 1 and len(np.unique(labels)) == 2 else 1))
    head = inherited or _blank_head(features.shape[1], labels, classes)
    kernel, bias = head["head.kernel"].astype(np.float64), head["head.bias"]
    prior = np.vstack([kernel * scale, bias + centre @ kernel])
    scaled = replace(examples, features=_with_ones((features - centre) / scale))
    with Progress("Fitting the head", unit="iteration") as progress:
        if c == AUTO:
            c = _chosen_c(scaled.take(sample(np.arange(len(labels)), MOST_FOR_PENALTY)), prior, balanced, progress)
            log.info("Chose the head's penalty on the source images: about train.probe_c=%.2g.", c / variance)
        else:
            c *= variance
        found = scaled.regression(classes, c, balanced).fit(prior, prior, FINAL_FIT, progress)
    kernel = found[:-1] / scale
    return {"head.kernel": kernel.astype(np.float32), "head.bias": (found[-1] - centre @ kernel).astype(np.float32)}


def fit_head(features: np.ndarray, labels: np.ndarray, classes: int, c: float, balanced: bool) -> Head:
    """scikit-learn's logistic regression, on the features as they are."""
    from sklearn.linear_model import LogisticRegression

    head, present = _blank_head(features.shape[1], labels, classes), np.unique(labels)
    if len(present) > 1:
        fitted = LogisticRegression(C=c, max_iter=1000, class_weight="balanced" if balanced else None)
        with warnings.catch_warnings():
            # scikit-learn before 1.10 has only C. pyproject.toml stops short of the release that drops it.
            warnings.filterwarnings("ignore", "'C' was deprecated", FutureWarning)
            fitted.fit(features.astype(np.float64), labels)
        # For two classes scikit-learn gives one logit: their difference.
        sides = np.array([-0.5, 0.5]) if len(present) == 2 else 1
        head["head.kernel"][:, present], head["head.bias"][present] = fitted.coef_.T * sides, fitted.intercept_ * sides
    return head


def refit_head(examples: Examples, head: Head, c: float, balanced: bool) -> Head:
    """The same regression, with a penalty that pulls towards `head` and not towards zero."""
    prior = np.vstack([head["head.kernel"], head["head.bias"]]).astype(np.float64)
    regression = replace(examples, features=_with_ones(examples.features)).regression(prior.shape[1], c, balanced)
    with Progress("Fitting the head", unit="iteration") as progress:
        found = regression.fit(prior, prior, FINAL_FIT, progress)
    return {"head.kernel": found[:-1].astype(np.float32), "head.bias": found[-1].astype(np.float32)}


def out_of_fold_predictions(examples: Examples, classes: int, altered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each image's class by a probe that did not see it or its domain: from its features, and its row of `altered`."""
    features, labels = examples.features.astype(np.float64), examples.labels
    centre, scale = features.mean(0), math.sqrt(features.var(0).sum()) or 1.0
    inputs = np.stack([_with_ones((each - centre) / scale) for each in (features, altered)])
    space, zeros = LabelSpace.numbered(classes), np.zeros((inputs.shape[2], classes))
    predictions = np.full((2, len(labels)), UNKNOWN)
    with Progress("Fitting the head", unit="iteration") as progress:
        for fitted, left_out in _folds(examples):
            regression = replace(examples, features=inputs[0]).take(fitted).regression(classes, SCALED_CS[1], True)
            head = regression.fit(zeros, zeros, TRIAL_FIT, progress)
            predictions[:, left_out] = [space.decide(each) for each in inputs[:, left_out] @ head]
    return predictions[0], predictions[1]


def _blank_head(width: int, labels: np.ndarray, classes: int) -> dict[str, np.ndarray]:
    """A class with no image gets a bias so low that it is never predicted. Each of several labels gets its log odds."""
    if labels.ndim == 1:
        bias = np.where(np.bincount(labels, minlength=classes), 0, UNTRAINED_BIAS)
    else:
        bias = np.log(((labels == 1).sum(0) + 0.5) / ((labels == 0).sum(0) + 0.5))
    return {"head.kernel": np.zeros((width, classes), np.float32), "head.bias": bias.astype(np.float32)}


def _with_ones(features: np.ndarray) -> np.ndarray:
    return np.hstack([features, np.ones((len(features), 1))])


def _image_weights(labels: np.ndarray, balanced: bool) -> np.ndarray:
    strata = strata_of(labels)
    counts = np.bincount(strata)
    return len(labels) / np.count_nonzero(counts) / counts[strata] if balanced else np.ones(len(labels))


def _chosen_c(examples: Examples, prior: np.ndarray, balanced: bool, progress: Progress) -> float:
    """The strongest penalty whose cross-entropy out of fold is within one standard error of the lowest."""
    inputs, folds, classes = examples.features, _folds(examples), prior.shape[1]
    if not folds:
        return SCALED_CS[0]
    scored = np.concatenate([left_out for _, left_out in folds])
    scoring = examples.take(scored).regression(classes, 1 / len(scored), balanced)
    shares = scoring.weights
    heads, means, error = [prior] * len(folds), list[float](), 0.0
    for c in SCALED_CS:
        heads = [
            examples.take(fitted).regression(classes, c, balanced).fit(prior, guess, TRIAL_FIT, progress)
            for (fitted, _), guess in zip(folds, heads, strict=True)
        ]
        logits = np.vstack([inputs[left_out] @ head for (_, left_out), head in zip(folds, heads, strict=True)])
        losses = scoring.space.log_loss(logits + scoring.offsets, scoring.labels)
        if means and shares @ losses >= means[-1]:
            break
        means.append(shares @ losses)
        error = float(np.linalg.norm(np.bincount(examples.groups[scored], shares * (losses - means[-1]))))
    return next(c for c, mean in zip(SCALED_CS, means, strict=False) if not mean > means[-1] + error)


def _folds(examples: Examples) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each fit's rows, and those that score it. Whole domains are left out, if that lets most images be scored."""
    labels, groups = strata_of(examples.labels), examples.groups
    by_domain = np.unique(examples.domains, return_inverse=True)[1] % FOLDS
    for parts in (by_domain, draw_folds(labels, groups, seed=0)):
        folds = []
        for part in np.unique(parts):
            fitted = np.flatnonzero(~np.isin(groups, groups[parts == part]))
            left_out = np.flatnonzero((parts == part) & np.isin(labels, labels[fitted]))
            if len(left_out) and len(np.unique(labels[fitted])) > 1:
                folds.append((fitted, left_out))
        if 2 * sum(len(left_out) for _, left_out in folds) > len(labels):
            return folds
    return []
