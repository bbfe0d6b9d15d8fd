"""SIGTERM and Ctrl-C as a request to save and stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils


class StopRequest:
    def __init__(self) -> None:
        self.signal = 0

    def receive(self, number: int, frame: object) -> None:
        """A second Ctrl-C does not wait."""
        if self.signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number

    def agreed(self, may_ask: bool) -> int:
        """The signal, or 0. Several processes must stop at one step, so they ask one another when `may_ask`."""
        if jax.process_count() == 1:
            return self.signal
        return int(multihost_utils.process_allgather(np.int32(self.signal)).max()) if may_ask else 0


@contextlib.contextmanager
def listening() -> Iterator[StopRequest]:
    request = StopRequest()
    # Python lets only the main thread handle signals.
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, request.receive) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
