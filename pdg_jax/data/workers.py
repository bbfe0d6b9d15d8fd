"""Prefetching batches for the device, in threads or in processes."""

import contextlib
import logging
import multiprocessing
import os
import shutil
import signal
import threading
from collections.abc import Callable, Iterator
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import grain

from pdg_jax.files.threads import cores

log = logging.getLogger(__name__)

# Grain's processes pass their batches through it.
SHARED_MEMORY = Path("/dev/shm")
# A worker has this many batches queued, and besides one that it is filling and one that is being read.
QUEUED = 2
MAX_PREFETCH_BYTES = 2**31
# A terminal or a scheduler sends these to the workers too.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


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
        log.warning(
            "%s has %d MB free, which is room for %d of %d loader processes, so the device may wait for images. "
            "Give it %d MB, as with docker run --shm-size.",
            *(SHARED_MEMORY, free // 10**6, free // each, wanted, wanted * each // 10**6 + 1),
        )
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
