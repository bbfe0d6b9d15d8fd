"""Which weights a run keeps. Only source validation decides."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import special

from pdg_jax.data.dataset import Dataset
from pdg_jax.data.loader import PlainImages
from pdg_jax.data.splits import joined
from pdg_jax.devices.passes import BatchedForward
from pdg_jax.inference.predictor import Predictor
from pdg_jax.models.arrays import Params
from pdg_jax.scoring.metrics import Scores, selection_score
from pdg_jax.store.checkpoint import Arrays, Checkpoints
from pdg_jax.training.budget import averaging_start
from pdg_jax.training.run_step import RunState, RunStep
from pdg_jax.training.swad import Valley

log = logging.getLogger(__name__)


class Selection:
    def __init__(self, step: RunStep, predictor: Predictor, dataset: Dataset) -> None:
        self.step, self.dataset, self.config = step, dataset, step.settings.train
        self.forward = BatchedForward(predictor, step.architecture, step.layout)
        self.best: Arrays = {}
        self.best_step, self.best_score, self.stale = 0, -np.inf, 0
        self.valley = Valley(self.config.swad_tolerance) if self.config.average == "swad" else None
        # Until a moving average begins, the weights are raw. They are scored, but kept only if it never begins.
        averages = self.config.average == "moving" and self.config.average_from <= self.config.steps
        self.first_candidate = self.config.average_from if averages else 0

    @property
    def ended(self) -> bool:
        """Whether to stop early."""
        return self.valley.ended if self.valley else 0 < self.config.patience <= self.stale

    def _model(self, state: RunState, done: int) -> Params:
        """The weights that validation sees: a moving average's, but not SWAD's."""
        averaged = self.config.average == "moving" and done > 0
        return self.step.compiled_finished(state) | (state.average if averaged else {})

    def evaluate(self, state: RunState, done: int) -> dict[str, Any]:
        """Scores the model after `done` updates, keeps it if it is the best, and returns what to log.

        Nothing changes before the last pass is over, since a stop may abandon any of them.
        """
        model, parts, notes = self._model(state, done), self.dataset.parts, {}
        if parts.validation:
            score, loss = self._validate(model)
            notes = {f"validation/{self.config.metric}": score, "validation/loss": loss}
        if self.config.track_targets:
            for role, sets in (("target", parts.targets), ("oracle", parts.oracle)):
                for name, (labels, logits) in self._logits(model, sets).items():
                    notes[f"{role}/{name}/{self.config.metric}"] = self._score(labels, logits)
        if parts.validation and self.valley:
            self._add_segment(state, done, loss)
        elif parts.validation and done >= self.first_candidate:
            self._consider(model, done, score)
        return notes

    def _consider(self, model: Params, done: int, score: float | None) -> None:
        """Of equal scores the earliest is kept; but of a moving average's the latest, which averages more."""
        gain = score is None or score > self.best_score
        longer_average = self.config.average == "moving" and score == self.best_score
        self.stale = 0 if gain else self.stale + 1
        if gain and score is not None:
            self.best_score = score
        if (gain or longer_average) and self.config.select == "validation":
            self.best, self.best_step = self.step.layout.fetch(model), done

    def _add_segment(self, state: RunState, done: int, loss: float) -> None:
        assert self.valley
        task, every = self.step.task, self.config.eval_every
        if (done - 1) // every * every >= averaging_start(self.step.method, task.steps, task.steps_per_epoch):
            self.valley.add(done, self.step.layout.fetch(state.average), loss)

    def _logits(self, model: Params, sets: Mapping[str, np.ndarray]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        if not sets:
            return {}
        outputs = self.forward.over(model, PlainImages(self.dataset.prepared.records, joined(sets)))
        logits = outputs.logits.astype(np.float64)
        parts = np.split(logits, np.cumsum([len(rows) for rows in sets.values()])[:-1])
        return {name: (self.dataset.labels[rows], part) for (name, rows), part in zip(sets.items(), parts, strict=True)}

    def _score(self, labels: np.ndarray, logits: np.ndarray) -> float | None:
        return Scores(labels, special.softmax(logits, axis=1)).block()[self.config.metric]

    def _validate(self, model: Params) -> tuple[float | None, float]:
        """The score that selects, and the unweighted mean of the domains' losses."""
        parts = list(self._logits(model, self.dataset.parts.validation).values())
        if not all(np.isfinite(logits).all() for _, logits in parts):
            raise FloatingPointError
        losses = [
            -special.log_softmax(logits, axis=1)[np.arange(len(labels)), labels].mean() for labels, logits in parts
        ]
        pooled = self._score(*map(np.concatenate, zip(*parts, strict=True)))
        score = selection_score((self._score(*part) for part in parts), pooled, self.config.pool_validation)
        return score, float(np.mean(losses))

    def selected(self, state: RunState, done: int, final: bool) -> tuple[int, Arrays]:
        if self.best:
            return self.best_step, self.best
        latest = self.step.layout.fetch(self._model(state, done))
        if not (final and self.valley):
            return done, latest
        if not self.valley.weights:
            log.warning("SWAD had no segment after the last clustering, so the last step's raw weights are kept.")
            return done, latest
        if self.valley.threshold is None:
            log.warning(
                "SWAD found no valley, so only the steps since the last evaluation but one are averaged. It needs "
                "three evaluations of which the first has the lowest loss: train longer, or lower train.eval_every."
            )
        last, mean = self.valley.close()
        return last, latest | mean

    def stored(self) -> tuple[dict[str, Any], Arrays]:
        """For a checkpoint, which holds `selected` besides."""
        valley, segments = self.valley.stored() if self.valley else (None, {})
        score = None if self.best_score == -np.inf else self.best_score
        return {"best_step": self.best_step, "best_score": score, "stale": self.stale, "valley": valley}, segments

    def restore(self, stored: dict[str, Any], checkpoints: Checkpoints) -> None:
        self.best_step, self.stale = stored["best_step"], stored["stale"]
        self.best_score = -np.inf if stored["best_score"] is None else stored["best_score"]
        self.best = checkpoints.arrays("selected") if self.best_step else {}
        if valley := stored["valley"]:
            held = valley["waiting"] or valley["summed"]
            self.valley = Valley.restored(valley, checkpoints.arrays("segments") if held else {})
