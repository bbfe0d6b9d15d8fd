"""Batches of bytes for the device, through Grain.

A row depends on (seed, step, row) alone. So workers and processes change nothing, and resuming is slicing.
"""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import grain
import numpy as np

from pdg_jax.config import DataConfig
from pdg_jax.data.dataset import Dataset
from pdg_jax.data.images.augment import PRESETS, augment
from pdg_jax.data.images.decoding import resize
from pdg_jax.data.records import Records
from pdg_jax.files.threads import cores

# How many uniform numbers each row carries for `colour.augment_colour`.
DRAWS = 18


@dataclass(frozen=True)
class Sampler:
    """Draws with replacement. The batch is cut equally among the pools, in order.

    A pool is a list of strata, and a stratum holds positions in the training split. Each is picked uniformly.
    """

    pools: list[list[np.ndarray]]
    batch_size: int

    @classmethod
    def create(cls, dataset: Dataset, batch_size: int, pooled: bool, by_class: bool) -> "Sampler":
        def divided(positions: np.ndarray, keys: np.ndarray) -> list[np.ndarray]:
            order = np.argsort(keys[positions], kind="stable")
            return np.split(positions[order], np.flatnonzero(np.diff(keys[positions][order])) + 1)

        everything = np.arange(len(dataset.train_rows))
        pools = [everything] if pooled else divided(everything, dataset.train_domains)
        return cls([divided(pool, dataset.train_labels) if by_class else [pool] for pool in pools], batch_size)

    def draw(self, row: int, rng: np.random.Generator) -> int:
        pool = self.pools[row * len(self.pools) // self.batch_size]
        stratum = pool[rng.integers(len(pool))]
        return stratum[rng.integers(len(stratum))]


class TrainingBatches:
    """Item `step` is this process's rows of that step's batch."""

    def __init__(self, dataset: Dataset, config: DataConfig, sampler: Sampler, rows: range, size: int, seed: int):
        # Only arrays are kept, because this object is sent to each loader process.
        self.records, self.record_of = dataset.prepared.records, dataset.train_rows
        self.labels, self.domains = dataset.train_labels, dataset.train_domains
        self.preset, self.sampler, self.rows, self.size, self.seed = (
            PRESETS[config.augmentation],
            sampler,
            rows,
            size,
            seed,
        )

    def __call__(self, step: int) -> dict[str, np.ndarray]:
        images = np.empty((len(self.rows), self.size, self.size, 3), np.uint8)
        examples = np.empty(len(self.rows), np.int32)
        draws = np.empty((len(self.rows), DRAWS), np.float32)
        for index, row in enumerate(self.rows):
            rng = np.random.default_rng([self.seed, step, row])
            examples[index] = self.sampler.draw(row, rng)
            draws[index] = rng.random(DRAWS, np.float32)
            images[index] = augment(self.records.image(self.record_of[examples[index]]), self.size, self.preset, rng)
        labels, domains = self.labels[examples], self.domains[examples]
        return {"images": images, "examples": examples, "draws": draws, "labels": labels, "domains": domains}


@contextlib.contextmanager
def training_stream(batches: TrainingBatches, start: int, stop: int, workers: int) -> Iterator[Iterator[Any]]:
    """Steps `start` to `stop`, made ahead by threads, or by `workers` processes."""
    steps = grain.MapDataset.range(start, stop).map(batches)
    if workers:
        stream = steps.to_iter_dataset(grain.ReadOptions(0, 0))
        stream = stream.mp_prefetch(grain.MultiprocessingOptions(workers, per_worker_buffer_size=2), _follow_parent)
    else:
        stream = steps.to_iter_dataset(_threads())
    with contextlib.closing(iter(stream)) as iterator:
        yield iterator


def _follow_parent(index: int, count: int) -> None:
    """A loader process leaves Ctrl-C to the run, which saves first, and does not outlive a run that is killed."""

    def watch(parent: Any) -> None:
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, args=(multiprocessing.parent_process(),), daemon=True).start()


@dataclass(frozen=True)
class PlainImages:
    """Some rows of the records, only resized, for a pass without gradients."""

    records: Records
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def batches(self, size: int, batch_size: int, own: range) -> Iterator[np.ndarray]:
        """Batches that are padded with black. Of each, this process gets the rows `own`."""

        def batch(start: int) -> np.ndarray:
            images = np.zeros((len(own), size, size, 3), np.uint8)
            for index, row in enumerate(self.rows[start + own.start : start + own.stop]):
                images[index] = resize(self.records.image(row), size)
            return images

        stream = grain.MapDataset.range(0, len(self), batch_size).map(batch).to_iter_dataset(_threads())
        with contextlib.closing(iter(stream)) as iterator:
            yield from iterator


def _threads() -> grain.ReadOptions:
    threads = min(cores(), 8)
    return grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads + 1)
