"""SWAD: the mean of the weights over the valley of the validation loss."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]

# The valley starts at a loss that is the lowest of the next 3, and ends at 6 in a row that exceed the threshold.
START_PATIENCE, END_PATIENCE = 3, 6


@dataclass
class Valley:
    """Sums the segments that lie in the valley. A segment is the steps between two evaluations."""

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
