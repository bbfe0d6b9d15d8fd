"""Running a predictor with its weights on the devices, a batch at a time."""

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from pdg_jax.data.loader import PlainImages
from pdg_jax.data.records import Records
from pdg_jax.devices.mesh import Layout
from pdg_jax.devices.passes import BatchedForward
from pdg_jax.inference.predictor import Predictor
from pdg_jax.methods.base import Prediction
from pdg_jax.models.arrays import Params

Item = TypeVar("Item")
Forward = Callable[[Params, Any], Any]


def by_name(outputs: Any) -> dict[str, Any]:
    """The outputs are a `Prediction`, or a dictionary from a bundle's graph."""
    return outputs if isinstance(outputs, dict) else outputs._asdict()


class PlacedModel:
    """The part of a `TrainedModel` that needs no calibration."""

    predictor: Predictor
    params: dict[str, np.ndarray]
    layout: Layout
    graph: Forward | None

    @functools.cached_property
    def placed(self) -> Params:
        return self.layout.put_state(self.params)

    @functools.cached_property
    def forward(self) -> BatchedForward:
        return BatchedForward(self.graph or self.predictor, self.predictor.architecture, self.layout)

    def outputs(self, records: Records, rows: np.ndarray) -> Prediction:
        return self.forward.over(self.placed, PlainImages(records, rows))

    def run(self, inputs: Any, function: Forward | None = None, cost: int = 1) -> Any:
        """The predictor's outputs, or those of `function(params, inputs)`, for a tree of arrays with at least one row.

        The batches are `cost` times smaller than usual.
        """
        forward = BatchedForward(function or self.graph or self.predictor, self.predictor.architecture, self.layout)
        size, count = self.layout.round_up(max(forward.batch_size // cost, 1)), len(jax.tree.leaves(inputs)[0])
        # The last batch is padded with the last row.
        batches = (np.minimum(np.arange(start, start + size), count - 1) for start in range(0, count, size))
        parts = forward.stream(self.placed, (jax.tree.map(operator.itemgetter(rows), inputs) for rows in batches))
        return jax.tree.map(lambda *each: np.concatenate(each)[:count], *parts)

    def in_batches(
        self, items: Iterable[Item], pixels_of: Callable[[Item], np.ndarray | None]
    ) -> Iterator[tuple[list[Item], Any]]:
        """Yields a batch of `items` at a time, with a row of outputs for each. One with no pixels counts as black."""
        forward, remaining, waiting = self.forward, iter(items), collections.deque[list[Item]]()

        def batches() -> Iterator[np.ndarray]:
            while part := list(itertools.islice(remaining, forward.batch_size)):
                waiting.append(part)
                batch = np.zeros((forward.batch_size, forward.size, forward.size, 3), np.uint8)
                for row, pixels in enumerate(map(pixels_of, part)):
                    batch[row] = 0 if pixels is None else pixels
                yield batch

        for outputs in forward.stream(self.placed, batches()):
            part = waiting.popleft()
            yield part, jax.tree.map(operator.itemgetter(slice(len(part))), outputs)
