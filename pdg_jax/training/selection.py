"""Model selection: which weights a run keeps. Only source validation decides."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from pdg_jax.data.dataset import Dataset
from pdg_jax.data.loader import PlainImages
from pdg_jax.data.offsets import Offsets
from pdg_jax.data.splits import joined
from pdg_jax.devices.passes import BatchedForward
from pdg_jax.inference.predictor import Predictor
from pdg_jax.labels import LabelSpace
from pdg_jax.methods.base import Prediction
from pdg_jax.models.arrays import Params
from pdg_jax.scoring.metrics import selection_score
from pdg_jax.scoring.table import PredictionTable
from pdg_jax.store.checkpoint import Arrays, Checkpoints
from pdg_jax.store.records import SelectionRecord
from pdg_jax.training.budget import averaging_start
from pdg_jax.training.run_step import RunState, RunStep

log = logging.getLogger(__name__)

# SWAD's valley starts at a loss that is the lowest of the next 3, and ends at 6 in a row that exceed the threshold.
START_PATIENCE, END_PATIENCE = 3, 6


@dataclass
class Valley:
    """SWAD: the mean weights over the validation loss's valley. A segment is the steps between two evaluations."""

    tolerance: float
    threshold: float | None = None
    ended: bool = False
    # The step and loss of each undecided segment, and of each summed one.
    waiting: list[tuple[int, float]] = field(default_factory=list)
    summed: list[tuple[int, float]] = field(default_factory=list)
    # Each undecided segment's mean weights, by its step. The key 0 holds the sum.
    weights: dict[int, Arrays] = field(default_factory=dict)

    def add(self, step: int, weights: Arrays, loss: float) -> None:
        self.waiting.append((step, loss))
        self.weights[step] = weights
        losses = [loss for _, loss in self.waiting]
        if self.threshold is None and len(losses) == START_PATIENCE:
            if losses[0] <= min(losses):
                self.threshold = (1 + self.tolerance) * float(np.mean(losses))
            else:
                del self.weights[self.waiting.pop(0)[0]]
        if len(self.waiting) == END_PATIENCE:
            self._decide_oldest()

    def _decide_oldest(self) -> None:
        assert self.threshold is not None
        self.ended = all(loss > self.threshold for _, loss in self.waiting)
        if not self.ended:
            self.summed.append(self.waiting.pop(0))
            weights, total = self.weights.pop(self.summed[-1][0]), self.weights.get(0)
            self.weights[0] = weights if total is None else {name: total[name] + weights[name] for name in total}

    def close(self) -> tuple[int, Arrays]:
        """The last step averaged, and the mean weights. Undecided segments are judged on the losses that remain."""
        if self.threshold is None:
            return self.waiting[-1][0], self.weights[self.waiting[-1][0]]
        while self.waiting and not self.ended:
            self._decide_oldest()
        return self.summed[-1][0], {name: total / len(self.summed) for name, total in self.weights[0].items()}

    def stored(self) -> tuple[dict[str, Any], Arrays]:
        arrays = {f"{step}:{name}": value for step, each in self.weights.items() for name, value in each.items()}
        return {name: value for name, value in vars(self).items() if name != "weights"}, arrays

    @classmethod
    def restored(cls, scalars: dict[str, Any], arrays: Arrays) -> "Valley":
        valley = cls(**scalars)
        for key, value in arrays.items():
            step, _, name = key.partition(":")
            valley.weights.setdefault(int(step), {})[name] = value
        return valley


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
        self.mean_explained = False
        # The outputs on validation of the weights that would be selected, so that the final scores need no second pass.
        self.outputs: Prediction | None = None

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

        It changes nothing until all its passes over images are done, because a stop may interrupt any of them.
        """
        model, parts, metric, notes = self._model(state, done), self.dataset.parts, self.config.metric, {}
        if parts.validation:
            outputs = self._outputs(model, parts.validation)
            score, loss = self._validate(self._table(outputs, parts.validation, self.dataset.offsets))
            notes = {f"validation/{metric}": score, "validation/loss": loss}
        if self.config.track_targets:
            for role, sets in (("target", parts.targets), ("oracle", parts.oracle)):
                tables = self._table(self._outputs(model, sets), sets).by("domain") if sets else {}
                notes |= {f"{role}/{name}/{metric}": table.block()[metric] for name, table in tables.items()}
        if parts.validation and self.valley:
            task, every = self.step.task, self.config.eval_every
            if (done - 1) // every * every >= averaging_start(self.step.method, task.steps, task.steps_per_epoch):
                self.valley.add(done, self.step.layout.fetch(state.average), loss)
        elif parts.validation and done >= self.first_candidate:
            self._consider(model, done, score)
            if self.best_step == done or (not self.best and done == self.config.steps):
                self.outputs = outputs
        return notes

    def _consider(self, model: Params, done: int, score: float | None) -> None:
        """A tie keeps the earlier step, or with a moving average the later one, which averages more steps."""
        gain = score is None or score > self.best_score
        longer_average = self.config.average == "moving" and score == self.best_score
        self.stale = 0 if gain else self.stale + 1
        if gain and score is not None:
            self.best_score = score
        if (gain or longer_average) and self.config.select == "validation":
            self.best, self.best_step = self.step.layout.fetch(model), done

    def _outputs(self, model: Params, sets: Mapping[str, np.ndarray]) -> Prediction:
        return self.forward.over(model, PlainImages(self.dataset.prepared.records, joined(sets)))

    def _table(
        self, outputs: Prediction, sets: Mapping[str, np.ndarray], offsets: Offsets | None = None
    ) -> PredictionTable:
        """With the `offsets` of training, so that a step gains nothing by having learnt the shortcut."""
        rows, logits = joined(sets), np.asarray(outputs.logits, np.float64)
        if not np.isfinite(logits).all():
            raise FloatingPointError
        logits = logits + offsets.of(rows) if offsets else logits
        domains = pd.DataFrame({"domain": [name for name, own in sets.items() for _ in own]})
        # As grades, so that every metric is defined. Whether kappa may select was decided when the run began.
        space = self.dataset.manifest.space
        space = space if space.multilabel else LabelSpace(space.names, "grades")
        return PredictionTable.of_logits(logits, space, rows=domains, labels=self.dataset.labels[rows])

    def _validate(self, table: PredictionTable) -> tuple[float | None, float]:
        """The score that selects, and the unweighted mean of the domains' losses."""
        domains, metric = table.by("domain").values(), self.config.metric
        scores = [each.block()[metric] for each in domains]
        loss = float(np.mean([each.log_loss() for each in domains]))
        pooled = table.block()[metric]
        score = selection_score(scores, pooled, self.config.pool_validation)
        if score != pooled and not self.mean_explained:
            log.info("validation/%s is the mean over the source domains. The final scores pool their images.", metric)
            self.mean_explained = True
        return score, loss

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

    def stored(self) -> tuple[SelectionRecord, Arrays]:
        """The state to checkpoint, apart from the weights that `selected` returns."""
        valley, segments = self.valley.stored() if self.valley else (None, {})
        score = None if self.best_score == -np.inf else self.best_score
        return SelectionRecord(self.best_step, score, self.stale, valley), segments

    def restore(self, stored: SelectionRecord, checkpoints: Checkpoints) -> None:
        self.best_step, self.stale = stored.best_step, stored.stale
        self.best_score = -np.inf if stored.best_score is None else stored.best_score
        self.best = checkpoints.arrays("selected") if self.best_step else {}
        if valley := stored.valley:
            held = valley["waiting"] or valley["summed"]
            self.valley = Valley.restored(valley, checkpoints.arrays("segments") if held else {})
