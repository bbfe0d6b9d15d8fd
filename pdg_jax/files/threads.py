"""Spreading the host's work over its cores."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Each may hold a decoded photograph of tens of megabytes.
MOST_THREADS = 64


def threaded(
    function: Callable[[Item], Result], items: Iterable[Item], ahead: int = 0, threads: int = 0
) -> Iterator[Result]:
    """Like `map`, on all cores, or on `threads` if that is more. Pillow works outside Python's lock.

    It runs `ahead` items before the reader, and at least two for each thread.
    """
    threads = min(max(cores(), threads), MOST_THREADS)
    pending: collections.deque = collections.deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > max(ahead, 2 * threads):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def cores() -> int:
    """Those that this process may use, which under Slurm are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
