"""Batches of bytes for the device, through Grain.

A row depends on (seed, step, row) alone. So the number of workers or hosts changes nothing, and a run can resume at
any step.
"""

import contextlib
import functools
import logging
import multiprocessing
import os
import shutil
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import grain
import numpy as np

from pdg_jax.config import DataConfig, Settings
from pdg_jax.data.dataset import Dataset
from pdg_jax.data.images.augment import augment, preset_of
from pdg_jax.data.images.decoding import resize
from pdg_jax.data.records import Records
from pdg_jax.files.threads import cores

# How many uniform numbers each row carries for `colour.augment_colour`.
DRAWS = 18
# A process takes seconds to start, in which threads would have decoded about this many images.
MIN_FOR_WORKERS = 30_000
log = logging.getLogger(__name__)

# Grain's processes pass their batches through it.
SHARED_MEMORY = Path("/dev/shm")
# A worker has this many batches queued, and besides one that it is filling and one that is being read.
QUEUED = 2
MAX_PREFETCH_BYTES = 2**31
# A terminal or a scheduler sends these to the workers too.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass(frozen=True)
class Sampler:
    """Draws with replacement. The batch is cut equally among the pools, in order.

    A pool is a list of strata, and a stratum holds positions in the training split. A stratum is picked uniformly, or
    with `square_root` in proportion to the square root of its size.
    """

    pools: list[list[np.ndarray]]
    batch_size: int
    square_root: bool = False

    @classmethod
    def create(cls, dataset: Dataset, batch_size: int, pooled: bool, balance: str) -> "Sampler":
        def divided(positions: np.ndarray, keys: np.ndarray) -> list[np.ndarray]:
            order = np.argsort(keys[positions], kind="stable")
            return np.split(positions[order], np.flatnonzero(np.diff(keys[positions][order])) + 1)

        everything = np.arange(len(dataset.train_rows))
        pools = [everything] if pooled else divided(everything, dataset.train_domains)
        by_class = balance in ("sampling", "square_root")
        strata = [divided(pool, dataset.train_strata) if by_class else [pool] for pool in pools]
        return cls(strata, batch_size, balance == "square_root")

    def frequencies(self) -> np.ndarray:
        """How often each position is drawn, beside the mean."""
        found = np.zeros(sum(len(stratum) for pool in self.pools for stratum in pool))
        for pool in self.pools:
            shares = np.array([len(stratum) ** (0.5 if self.square_root else 0) for stratum in pool])
            for stratum, share in zip(pool, shares / shares.sum(), strict=True):
                found[stratum] = share / len(stratum)
        return found / found.mean()

    def draw(self, row: int, rng: np.random.Generator) -> int:
        pool = self.pools[row * len(self.pools) // self.batch_size]
        if self.square_root:
            roots = np.sqrt([len(each) for each in pool])
            stratum = pool[rng.choice(len(pool), p=roots / roots.sum())]
        else:
            stratum = pool[rng.integers(len(pool))]
        return stratum[rng.integers(len(stratum))]


class TrainingBatches:
    """Item `step` is this process's rows of that step's batch."""

    def __init__(self, dataset: Dataset, config: DataConfig, sampler: Sampler, rows: range, size: int, seed: int):
        # Only arrays are kept, because this object is sent to each loader process.
        self.records, self.record_of = dataset.prepared.records, dataset.train_rows
        self.labels, self.domains = dataset.train_labels, dataset.train_domains
        self.offsets = dataset.offsets
        self.preset, self.sampler, self.rows, self.size, self.seed = preset_of(config), sampler, rows, size, seed

    @classmethod
    def of(cls, dataset: Dataset, settings: Settings, pooled: bool, rows: range) -> "TrainingBatches":
        sampler = Sampler.create(dataset, settings.train.batch_size, pooled, settings.data.balance)
        return cls(dataset, settings.data, sampler, rows, settings.model.image_size, settings.seed)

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
        batch: dict[str, np.ndarray] = {
            "images": images,
            "examples": examples,
            "draws": draws,
            "labels": labels,
            "domains": domains,
        }
        if self.offsets:
            batch["offsets"] = self.offsets.sampled[self.offsets.cells[self.record_of[examples]]]
        return batch


def training_stream(
    batches: TrainingBatches, start: int, stop: int, workers: int
) -> AbstractContextManager[Iterator[Any]]:
    """Steps `start` to `stop`, prefetched by threads, or by `workers` processes."""
    return prefetched(batches, range(start, stop), len(batches.rows) * 3 * batches.size**2, workers)


@dataclass(frozen=True)
class PlainImages:
    """Some rows of the records, only resized, for a pass without gradients."""

    records: Records
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def batches(self, size: int, batch_size: int, own: range, workers: int = 0) -> Iterator[np.ndarray]:
        """Batches that are padded with black. Of each, this process gets the rows `own`."""
        make, starts = functools.partial(self._batch, size, own), range(0, len(self), batch_size)
        workers = workers if len(self) >= MIN_FOR_WORKERS else 0
        with prefetched(make, starts, len(own) * 3 * size**2, workers) as stream:
            yield from stream

    def _batch(self, size: int, own: range, start: int) -> np.ndarray:
        images = np.zeros((len(own), size, size, 3), np.uint8)
        for index, row in enumerate(self.rows[start + own.start : start + own.stop]):
            images[index] = resize(self.records.image(row), size)
        return images


@contextlib.contextmanager
def prefetched(make: Callable[[int], Any], indices: range, batch_bytes: int, workers: int) -> Iterator[Iterator[Any]]:
    """`map(make, indices)`, by up to `workers` processes or else by a thread for each core."""
    batches = grain.MapDataset.range(indices.start, indices.stop, indices.step).map(make)
    with contextlib.ExitStack() as stack:
        if workers := workers_that_fit(workers, batch_bytes):
            stack.enter_context(_children_on_the_cpu())
            options = grain.MultiprocessingOptions(workers, per_worker_buffer_size=QUEUED)
            stream = batches.to_iter_dataset(grain.ReadOptions(0, 0)).mp_prefetch(options, _follow_parent)
        else:
            threads = max(min(cores(), MAX_PREFETCH_BYTES // batch_bytes), 1)
            stream = batches.to_iter_dataset(grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads + 1))
        iterator = stack.enter_context(contextlib.closing(iter(stream)))
        if workers:
            with _signals_blocked():
                iterator.start_prefetch()
        yield iterator


def workers_that_fit(wanted: int, batch_bytes: int) -> int:
    """As many as half of the free shared memory has room for. Past its end, a process dies with a bus error."""
    if not wanted or not SHARED_MEMORY.is_dir():
        return wanted
    free, each = shutil.disk_usage(SHARED_MEMORY).free, 2 * (QUEUED + 2) * batch_bytes
    if free // each < wanted:
        room = f"{free // 10**6} MB free, which is room for {free // each} of {wanted} loader processes"
        fix = f"Give it {wanted * each // 10**6 + 1} MB, as with docker run --shm-size."
        log.warning("%s has %s, so the device may wait for images. %s", SHARED_MEMORY, room, fix)
    return min(wanted, free // each)


@contextlib.contextmanager
def _children_on_the_cpu() -> Iterator[None]:
    """A worker imports the user's script again. If that starts JAX, it must not claim the accelerator's memory."""
    before = os.environ.get("JAX_PLATFORMS")
    os.environ["JAX_PLATFORMS"] = "cpu"
    try:
        yield
    finally:
        if before is None:
            del os.environ["JAX_PLATFORMS"]
        else:
            os.environ["JAX_PLATFORMS"] = before


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """Grain's threads inherit this, and the workers from them. So no signal kills a worker while it starts."""
    # Starting Python's tracker would unblock them.
    resource_tracker.ensure_running()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _follow_parent(index: int, count: int) -> None:
    """A loader process leaves signals to the run, which saves first, and does not outlive a run that is killed."""

    def watch(parent: Any) -> None:
        parent.join()
        os._exit(1)

    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=watch, args=(multiprocessing.parent_process(),), daemon=True).start()
